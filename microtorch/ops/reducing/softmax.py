"""Softmax, its logarithm, and `logsumexp`."""

from microtorch.backends.common.reducing import kept_shape
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.ops.arguments import Dims, axes_of, axis_of, check_floating
from microtorch.ops.binding import op

__all__ = ["log_softmax", "logsumexp", "softmax"]

_softmax = Primitive(
    "Softmax",
    "softmax(x, axis, log)",
    x=lambda grad, result, axis, log: _softmax_gradient(grad, result, axis, log),
)
_softmax_backward = Primitive("SoftmaxBackward", "softmax_backward(g, y, axis, log)")
_logsumexp = Primitive("Logsumexp", "logsumexp(x, axis, keepdim)")
_logsumexp_backward = Primitive("LogsumexpBackward", "logsumexp_backward(grad, x, axis)")


@_logsumexp.gradient("x")
def _(grad: Tensor, x: Tensor, axis: int, keepdim: bool) -> Tensor:
    grad = grad if keepdim else grad.unsqueeze(axis)
    return _softmax(x, axis, False) * grad if is_grad_enabled() else _logsumexp_backward(grad, x, axis)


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


@op()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """Return `log(sum(exp(input)))` along `dim`, without overflow."""
    x = input if input.dtype.is_floating_point else promote("logsumexp", input, floating=True)[0]
    axes, shape = axes_of("logsumexp", dim, x.ndim), x._shape
    if 0 in shape:
        return x.exp().sum(axes, keepdim).log()
    if x.dtype.is_complex:
        shift = x.detach().real.amax(axes, True).nan_to_num(0, 0, 0)
        total = (x - shift).exp().sum(axes, keepdim)
        return total.log() + shift.view(total._shape)
    if len(axes) == 1:
        return _logsumexp(x, axes[0], keepdim)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    result = _logsumexp(x.permute([*others, *axes]).flatten(len(others)), len(others), False)
    return result.view(kept_shape(shape, axes)) if keepdim else result
