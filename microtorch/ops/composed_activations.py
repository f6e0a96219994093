"""The rarer activation functions, composed from the common ones."""

from collections.abc import Callable

from microtorch.core.autocasting import autocast_lowers
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.activations import elu, log_one_plus_exp
from microtorch.ops.arguments import axis_of, check_floating, check_tensors, narrowed, widened
from microtorch.ops.comparison import where

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

# Unlike `clamp`, this has no gradient at its bounds, as `relu` has none at zero.
_limit = Primitive("Clamp", "clamp(x, low, high)", x=lambda grad, x, low, high: where((x > low) & (x < high), grad, 0))


def _apply(op: str, input: Tensor, inplace: bool, formula: Callable[[Tensor], Tensor]) -> Tensor:
    def rounded_once(x: Tensor) -> Tensor:
        return narrowed(formula(widened(x)), x)

    check_floating(op, input)
    return input._change(op, rounded_once, (), {}) if inplace else rounded_once(input)


def hardtanh(input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """Limit each element to the range from `min_val` to `max_val`."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val, {min_val}, is greater than max_val, {max_val}")
    return _apply("hardtanh", input, inplace, lambda x: _limit(x, float(min_val), float(max_val)))


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Limit each element to the range from 0 to 6."""
    return _apply("relu6", input, inplace, lambda x: _limit(x, 0.0, 6.0))


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `relu6(input + 3) / 6`."""
    return _apply("hardsigmoid", input, inplace, lambda x: (_limit(x, -3.0, 3.0) + 3) / 6)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `input * hardsigmoid(input)`."""
    return _apply("hardswish", input, inplace, lambda x: x * hardsigmoid(x))


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `input * tanh(softplus(input))`."""
    return _apply("mish", input, inplace, lambda x: x * log_one_plus_exp(x).tanh())


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """Return `elu`, scaled so that standard normal input gives a mean of 0 and a variance of 1."""
    return _apply("selu", input, inplace, lambda x: elu(x, SELU_ALPHA) * SELU_SCALE)


@autocast_lowers
def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Return `input` where it is positive, and `weight * input` elsewhere: one weight for all, or for each channel."""
    check_floating("prelu", input)
    check_tensors("prelu", weight=weight)
    channels = input._shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise RuntimeError(f"prelu: expected one weight, or one a channel of {describe(input)}, got {describe(weight)}")
    slopes = weight.to(input.dtype).view((-1, *[1] * (input.ndim - 2)) if input.ndim else ())
    return where(input > 0, input, input * slopes)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """Return the first half of `input` along `dim`, times the sigmoid of the second half."""
    check_floating("glu", input)
    if not input.ndim or input._shape[axis_of("glu", dim, input.ndim)] % 2:
        raise RuntimeError(f"glu: dimension {dim} of {describe(input)} must have an even size")
    values, gates = input.tensor_split(2, dim)
    return values * gates.sigmoid()
