"""The table of elementwise functions. Each is written once, and nothing here knows of arrays or tensors.

One formula gives a function's reference form, its CPU kernel, its CUDA kernel, its gradients to any order, and its
place in a product's epilogue. The build reads this package to write the CPU's kernels, so it imports no other.
"""

from microtorch.formulas import activations, arithmetic, elementary, losses, normalization, post_ops
from microtorch.formulas.formula import TABLE, Formula

__all__ = ["TABLE", "Formula", "activations", "arithmetic", "elementary", "losses", "normalization", "post_ops"]
