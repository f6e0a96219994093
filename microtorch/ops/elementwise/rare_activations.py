"""The less common activations, the in-place spellings, and those that draw random numbers."""

import math
from collections.abc import Callable
from typing import Any

from microtorch.core.tensor import Tensor
from microtorch.formulas.activations import SELU_ALPHA, SELU_SCALE
from microtorch.formulas.arithmetic import where as choose
from microtorch.formulas.elementary import expm1, tanh
from microtorch.formulas.formula import define
from microtorch.ops.arguments import check_floating, check_tensors, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.activations import activate, elu, hardtanh, leaky_relu, selu
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.sampling import dropout

_celu = define("celu", lambda x, *, alpha: choose(x > 0, x, alpha * expm1(choose(x > 0, 0, x) / alpha)))
_threshold = define("threshold", lambda x, *, limit, value: choose(x <= limit, value, x))
_hardshrink = define("hardshrink", lambda x, *, width: choose(abs(x) <= width, 0, x))
_softshrink = define("softshrink", lambda x, *, width: choose(abs(x) <= width, 0, choose(x > 0, x - width, x + width)))
_tanhshrink = define("tanhshrink", lambda x: x - tanh(x))
_softsign = define("softsign", lambda x: x / (1 + abs(x)), x=lambda grad, x: grad / (1 + abs(x)) / (1 + abs(x)))


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Return `input` where it is positive, and `alpha * (exp(input / alpha) - 1)` elsewhere."""
    if not alpha:
        raise RuntimeError("celu: alpha must not be zero")
    return activate(_celu, input, inplace, alpha)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Return `input` where it is above `threshold`, and `value` elsewhere."""
    check_tensors("threshold", input=input)
    if input.dtype.is_floating_point:
        return activate(_threshold, input, inplace, threshold, value)
    return (input if inplace else input.clone()).masked_fill_(input <= threshold, value)


@op()
def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Zero the elements that are within `lambd` of zero."""
    return activate(_hardshrink, input, False, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """Move each element towards zero by `lambd`, and no further than zero."""
    if not lambd >= 0:
        raise RuntimeError(f"softshrink: lambd must not be negative, got {lambd}")
    return activate(_softshrink, input, False, lambd)


def tanhshrink(input: Tensor) -> Tensor:
    """Return `input - tanh(input)`."""
    check_tensors("tanhshrink", input=input)
    return activate(_tanhshrink, input) if input.dtype.is_floating_point else input - input.tanh()


def softsign(input: Tensor) -> Tensor:
    """Return `input / (1 + |input|)`."""
    check_tensors("softsign", input=input)
    return activate(_softsign, input) if input.dtype.is_floating_point else input / (1 + input.abs())


def rrelu(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with a slope for each element drawn from `lower` to `upper`, or outside training their mean."""
    check_floating("rrelu", input)
    if not lower <= upper:
        raise RuntimeError(f"rrelu: lower, {lower}, must not be greater than upper, {upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    slopes = where(input > 0, 1, input.new_empty(input._shape).uniform_(lower, upper))
    return input.mul_(slopes) if inplace else input * slopes


def _in_place(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def change(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return function(input, *args, **kwargs, inplace=True)

    change.__name__ = change.__qualname__ = f"{function.__name__}_"
    change.__doc__ = f"`{function.__name__}`, in place."
    return change


celu_, elu_, selu_, rrelu_ = _in_place(celu), _in_place(elu), _in_place(selu), _in_place(rrelu)
hardtanh_, leaky_relu_, threshold_ = _in_place(hardtanh), _in_place(leaky_relu), _in_place(threshold)


def relu_(input: Tensor) -> Tensor:
    """`relu`, in place."""
    check_tensors("relu_", input=input)
    return input.relu_()


def gumbel_softmax(logits: Tensor, tau: float = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1) -> Tensor:
    """Draw a class along `dim`, softened to shares by the temperature `tau` so that the draw has a gradient.

    With `hard` the result is one-hot, and its gradient is still that of the shares. `eps` is unused, as in PyTorch.
    """
    check_floating("gumbel_softmax", logits)
    wide = widened(logits)
    waits = wide.new_empty(wide._shape).exponential_().clamp_min_(1e-37)  # a draw of zero would give NaN
    shares = ((wide - waits.log_()) / tau).softmax(dim)
    if hard:
        shares = shares.new_zeros(shares._shape).scatter_(dim, shares.argmax(dim, True), 1) + (shares - shares.detach())
    return narrowed(shares, logits)


def _saturated(op: str, input: Tensor, leading: int | None, p: float, training: bool, inplace: bool) -> Tensor:
    """Alpha dropout, with one draw for each index of the leading dimensions, or of all."""
    check_floating(op, input)
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: p must be between 0 and 1, got {p}")
    if not training or p == 0:
        return input
    shape, least = input._shape[:leading], -SELU_ALPHA * SELU_SCALE
    kept = dropout(input.new_ones(shape + (1,) * (input.ndim - len(shape))), p) > 0
    scale = 1 / math.sqrt((1 - p) * (1 + p * least**2)) if p < 1 else 0.0
    result = narrowed((where(kept, widened(input), least) - p * least) * scale, input)
    return input.copy_(result) if inplace else result


def alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout for `selu`: it drops to that function's least value, and keeps a mean of 0 and a variance of 1."""
    return _saturated("alpha_dropout", input, None, p, training, inplace)


def feature_alpha_dropout(input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """`alpha_dropout` of whole channels of `(batch, channels, *)`."""
    return _saturated("feature_alpha_dropout", input, 2, p, training, inplace)
