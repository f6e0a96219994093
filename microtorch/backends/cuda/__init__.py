"""The CUDA backend, and PyTorch's switches for it. Importing this package imports no CuPy: only `gpu.py` does."""

from microtorch.backends.cuda.discovery import is_built
from microtorch.backends.cuda.precision import matmul

__all__ = ["is_built", "matmul"]
