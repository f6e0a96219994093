"""Activation functions. Each has a fused gradient kernel, which is itself an op."""

import math

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import axis_of, check_floating, narrowed, widened
from microtorch.ops.arithmetic import conjugate
from microtorch.ops.binding import op
from microtorch.ops.comparison import where

__all__ = ["log_softmax", "relu", "sigmoid", "softmax", "tanh"]

_relu = Primitive("Relu", "relu(x)", x=lambda grad, result: _relu_backward(grad, result))
_relu_backward: Primitive = Primitive(
    "ReluBackward",
    "relu_backward(g, y)",
    g=lambda grad, y: _relu_backward(grad, y),
    y=lambda: None,
)
_tanh = Primitive("Tanh", "tanh(x)", x=lambda grad, result: _tanh_backward(grad, conjugate(result)))
_tanh_backward: Primitive = Primitive(
    "TanhBackward",
    "tanh_backward(g, y)",
    g=lambda grad, y: _tanh_backward(grad, conjugate(y)),
    y=lambda grad, g, y: grad * conjugate(g * y) * -2,
)
_sigmoid = Primitive("Sigmoid", "sigmoid(x)", x=lambda grad, result: _sigmoid_backward(grad, conjugate(result)))
_sigmoid_backward: Primitive = Primitive(
    "SigmoidBackward",
    "sigmoid_backward(g, y)",
    g=lambda grad, y: _sigmoid_backward(grad, conjugate(y)),
    y=lambda grad, g, y: grad * conjugate(g * (1 - 2 * y)),
)
_gelu = Primitive("Gelu", "gelu(x)", x=lambda grad, x: _gelu_backward(grad, x))
_gelu_backward: Primitive = Primitive(
    "GeluBackward",
    "gelu_backward(g, x)",
    g=lambda grad, x: _gelu_backward(grad, x),
    x=lambda grad, g, x: grad * g * (2 - x * x) * (-0.5 * x * x).exp() / math.sqrt(2 * math.pi),
)
_silu = Primitive("Silu", "silu(x)", x=lambda grad, x: _silu_backward(grad, x))
_silu_backward: Primitive = Primitive(
    "SiluBackward",
    "silu_backward(g, x)",
    g=lambda grad, x: _silu_backward(grad, x),
    x=lambda grad, g, x: _sigmoid_backward(grad * g, _sigmoid(x)) * (2 - x * _tanh(x / 2)),
)
_leaky_relu = Primitive("LeakyRelu", "leaky_relu(x, slope)", x=lambda grad, x, slope: _leaky_backward(grad, x, slope))
_leaky_backward: Primitive = Primitive(
    "LeakyReluBackward",
    "leaky_relu_backward(g, x, slope)",
    g=lambda grad, x, slope: _leaky_backward(grad, x, slope),
    x=lambda: None,
)
_elu = Primitive("Elu", "elu(x, alpha)", x=lambda grad, x, alpha: _elu_backward(grad, x, alpha))
_elu_backward: Primitive = Primitive(
    "EluBackward",
    "elu_backward(g, x, alpha)",
    g=lambda grad, x, alpha: _elu_backward(grad, x, alpha),
    x=lambda grad, g, x, alpha: _elu_backward(grad * g, x, alpha) * (x <= 0),
)
log_one_plus_exp = Primitive("Softplus", "softplus(x)", x=lambda grad, x: grad * _sigmoid(x))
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


@op(in_place=True)
def relu(input: Tensor) -> Tensor:
    """Return `max(input, 0)`."""
    if input.dtype.is_complex or input.dtype is dtypes.bool_:
        raise NotImplementedError(f"relu: not implemented for {describe(input)}")
    return _relu(input)


@op(in_place=True)
def tanh(input: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return _tanh(*promote("tanh", input, floating=True))


@op(in_place=True)
def sigmoid(input: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-input))`."""
    return _sigmoid(*promote("sigmoid", input, floating=True))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Return `input` times the normal distribution function at `input`, or that function's "tanh" approximation."""
    check_floating("gelu", input)
    if approximate == "none":
        return _gelu(input)
    if approximate != "tanh":
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    x = widened(input)
    return narrowed(x * _sigmoid(x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi)), input)


def _apply(op: str, input: Tensor, inplace: bool, primitive: Primitive, *settings: float) -> Tensor:
    check_floating(op, input)
    return input._change(op, primitive, settings, {}) if inplace else primitive(input, *settings)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`."""
    return _apply("silu", input, inplace, _silu)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `negative_slope * input` elsewhere."""
    return _apply("leaky_relu", input, inplace, _leaky_relu, float(negative_slope))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return _apply("elu", input, inplace, _elu, float(alpha))


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * input)) / beta`, or `input` itself where `beta * input` passes `threshold`."""
    check_floating("softplus", input)
    scaled = input if beta == 1 else input * beta
    smooth = log_one_plus_exp(scaled)
    return where(scaled > threshold, input, smooth if beta == 1 else smooth / beta)


def logsigmoid(input: Tensor) -> Tensor:
    """Return the logarithm of `sigmoid`, computed stably."""
    check_floating("logsigmoid", input)
    return -log_one_plus_exp(-input)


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
