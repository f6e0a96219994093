"""The functions whose signatures in `nn.functional` differ from those of the ops that they call."""

import warnings

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_tensors


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `max(input, 0)`."""
    if not isinstance(input, Tensor):
        check_tensors("relu", input=input)
    return input.relu_() if inplace else input.relu()


def _class_axis(op: str, input: Tensor, dim: int | None) -> int:
    check_tensors(op, input=input)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(f"{op}: no dim was given, so dim={dim} is used", stacklevel=3)
    return dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return `exp(input)`, scaled to sum to 1 along `dim`."""
    dim = _class_axis("softmax", input, dim)
    return input.softmax(dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the logarithm of `softmax`, computed stably."""
    dim = _class_axis("log_softmax", input, dim)
    return input.log_softmax(dim, dtype)
