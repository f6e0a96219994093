"""Activation functions. Each is a formula, with the checks and the signature that PyTorch gives it."""

from microtorch.core import dtypes
from microtorch.core.promotion import promote
from microtorch.core.seam import composite
from microtorch.core.shortcuts import Direct, change_by
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import Formula, activations as formulas, elementary
from microtorch.ops.arguments import axis_of, check_floating, check_tensors
from microtorch.ops.binding import op
from microtorch.ops.elementwise.primitives import primitive_of

__all__ = ["relu", "sigmoid", "tanh"]

_relu, _tanh, _sigmoid = map(primitive_of, (formulas.relu, elementary.tanh, formulas.sigmoid))


def activate(formula: Formula, input: Tensor, inplace: bool = False, *settings: float) -> Tensor:
    if not (isinstance(input, Tensor) and input.dtype.is_floating_point):
        check_floating(formula.name, input)
    operands = (input, *map(float, settings)) if settings else (input,)
    return change_by(formula.name, primitive_of(formula), operands) if inplace else primitive_of(formula)(*operands)


@op(in_place=True, direct=Direct(_relu))
def relu(input: Tensor) -> Tensor:
    """Return `max(input, 0)`."""
    if input.dtype.is_complex or input.dtype is dtypes.bool_:
        raise NotImplementedError(f"relu: not implemented for {describe(input)}")
    return _relu(input)


@op(in_place=True, direct=Direct(_tanh))
def tanh(input: Tensor) -> Tensor:
    """Return the hyperbolic tangent of each element."""
    return _tanh(*promote("tanh", input, floating=True))


@op(in_place=True, direct=Direct(_sigmoid))
def sigmoid(input: Tensor) -> Tensor:
    """Return `1 / (1 + exp(-input))`."""
    return _sigmoid(*promote("sigmoid", input, floating=True))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """Return `input` times the normal distribution function at `input`, or that function's "tanh" approximation."""
    check_floating("gelu", input)
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return activate(formulas.gelu if approximate == "none" else formulas.gelu_tanh, input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `input * sigmoid(input)`."""
    if isinstance(input, Tensor) and input.dtype.is_complex:  # the formula's gradient is for real numbers
        return input.copy_(silu(input.clone())) if inplace else input * sigmoid(input)
    return activate(formulas.silu, input, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `negative_slope * input` elsewhere."""
    return activate(formulas.leaky_relu, input, inplace, negative_slope)


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input) - 1)` elsewhere."""
    return activate(formulas.elu, input, inplace, alpha)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """Return `log(1 + exp(beta * input)) / beta`, or `input` itself where `beta * input` passes `threshold`."""
    return activate(formulas.softplus, input, False, beta, threshold)


def logsigmoid(input: Tensor) -> Tensor:
    """Return the logarithm of `sigmoid`, computed stably."""
    return activate(formulas.logsigmoid, input)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Limit each element to the range from `min_val` to `max_val`."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val, {min_val}, is greater than max_val, {max_val}")
    return activate(formulas.hardtanh, input, inplace, min_val, max_val)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Limit each element to the range from 0 to 6."""
    return activate(formulas.relu6, input, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `relu6(input + 3) / 6`."""
    return activate(formulas.hardsigmoid, input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `input * hardsigmoid(input)`."""
    return activate(formulas.hardswish, input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `input * tanh(softplus(input))`."""
    return activate(formulas.mish, input, inplace)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `elu`, scaled so that standard normal input gives a mean of 0 and a variance of 1."""
    return activate(formulas.selu, input, inplace)


@composite("prelu")
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Return `input` where it is positive, and `weight * input` elsewhere: one weight for all, or for each channel."""
    check_floating("prelu", input)
    check_tensors("prelu", weight=weight)
    channels = input._shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(f"prelu: expected one weight, or one a channel of {describe(input)}, got {describe(weight)}")
    slopes = weight if weight.dtype is input.dtype else weight.to(input.dtype)
    if not 1 <= input.ndim <= 2:
        slopes = slopes.view((-1, *[1] * (input.ndim - 2)) if input.ndim else ())
    return primitive_of(formulas.prelu)(input, slopes)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Return the first half of `input` along `dim`, times the sigmoid of the second half."""
    check_floating("glu", input)
    if not input.ndim or input._shape[axis_of("glu", dim, input.ndim)] % 2:
        raise RuntimeError(f"glu: dimension {dim} of {describe(input)} must have an even size")
    return primitive_of(formulas.glu)(*input.tensor_split(2, dim))
