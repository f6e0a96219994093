"""Products on the CPU's kernels. The reference composes those of complex numbers and narrow integers from these."""

from microtorch._kernels.products.dense import contract, gemm, matmul

__all__ = ["contract", "gemm", "matmul"]
