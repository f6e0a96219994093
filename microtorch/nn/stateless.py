"""The functions whose signatures in `nn.functional` differ from those of the ops that they call, or that no op has."""

import warnings

from microtorch.core import dtypes
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import check_tensors
from microtorch.ops.products import linear
from microtorch.ops.sliding.convolution import conv1d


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


def softmin(input: Tensor, dim: int | None = None, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the `softmax` of `-input`."""
    dim = _class_axis("softmin", input, dim)
    return (-input).softmax(dim, dtype)


@composite("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `x1 @ weight[k] @ x2 + bias[k]` for each `k`, and each pair of vectors along the last dimensions."""
    check_tensors("bilinear", input1=input1, input2=input2, weight=weight)
    given, batch = (input1, input2, weight, *([] if bias is None else [bias])), input1._shape[:-1]
    outputs, first, second = weight._shape if weight.ndim == 3 else (-1, -1, -1)
    if [x._shape for x in given] != [(*batch, first), (*batch, second), weight._shape, (outputs,)][: len(given)]:
        raise RuntimeError(f"bilinear: the inputs, weight and bias do not fit: {', '.join(map(describe, given))}")
    halves = linear(input2, weight.flatten(0, 1)).unflatten(-1, (outputs, first))
    result = (halves @ input1.unsqueeze(-1)).squeeze(-1)
    return result if bias is None else result + bias


def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of `(time, batch, channels)`, with a weight of `(width, channels, outputs)`."""
    check_tensors("conv_tbc", input=input, weight=weight)
    return conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad).permute(2, 0, 1).contiguous()
