"""Sparse tensors. Importing this gives Tensor its sparse methods, and the dense ops their sparse forms.

A sparse tensor is a fixed pattern and a dense tensor of values. Every op works on those values, with the pattern as a
constant, so gradients of any order stay on the pattern.
"""

from microtorch._missing import publish
from microtorch.sparse import conversion, protocols, solving
from microtorch.sparse.arithmetic import sum
from microtorch.sparse.exchange import from_scipy, to_scipy
from microtorch.sparse.products import addmm, mm, sampled_addmm

__all__ = ["addmm", "from_scipy", "mm", "sampled_addmm", "sum", "to_scipy"]

publish(__name__)
