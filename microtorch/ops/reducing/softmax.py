"""Softmax and its logarithm."""

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.ops.arguments import axis_of, check_floating
from microtorch.ops.binding import op

__all__ = ["log_softmax", "softmax"]

_softmax = Primitive(
    "Softmax",
    "softmax(x, axis, log)",
    x=lambda grad, result, axis, log: _softmax_gradient(grad, result, axis, log),
)
_softmax_backward = Primitive("SoftmaxBackward", "softmax_backward(g, y, axis, log)")


def _softmax_gradient(grad: Tensor, result: Tensor, axis: int, log: bool) -> Tensor:
    if not is_grad_enabled():
        return _softmax_backward(grad, result, axis, log)
    if log:
        return grad - result.exp() * grad.sum(axis, True)
    return result * (grad - (grad * result).sum(axis, True))


def _normalised(op: str, input: Tensor, dim: int, dtype: dtypes.dtype | None, log: bool) -> Tensor:
    input = input if dtype is None else input.to(dtype)
    check_floating(op, input)
    axis = axis_of(op, dim, input.ndim)
    return _softmax(input, axis, log) if input.ndim else _softmax(input.view(1), 0, log).view(())


@op()
def softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return `exp(input)`, scaled to sum to 1 along `dim`."""
    return _normalised("softmax", input, dim, dtype, False)


@op()
def log_softmax(input: Tensor, dim: int, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the logarithm of `softmax`, computed stably."""
    return _normalised("log_softmax", input, dim, dtype, True)
