"""The larger or the smaller of two tensors, and keeping elements within bounds."""

from microtorch.core.dtypes import FLOATING, INTEGER
from microtorch.core.promotion import promote
from microtorch.core.shortcuts import Direct
from microtorch.core.tensor import Tensor
from microtorch.formulas import arithmetic as formulas, elementary
from microtorch.ops.arguments import Operand, check_real, check_tensors, largest_in
from microtorch.ops.binding import op
from microtorch.ops.elementwise.primitives import primitive_of

__all__ = ["clamp", "clamp_max", "clamp_min", "logaddexp", "maximum", "minimum", "nan_to_num"]

_maximum, _minimum, _clamp = map(primitive_of, (formulas.maximum, formulas.minimum, formulas.clamp))
_clamp_min, _clamp_max = primitive_of(formulas.clamp_min, "Clamp"), primitive_of(formulas.clamp_max, "Clamp")
_nan_to_num, _logaddexp = primitive_of(formulas.nan_to_num), primitive_of(elementary.logaddexp)


@op(direct=Direct(_maximum, categories=(INTEGER, FLOATING)))
def maximum(input: Tensor, other: Tensor) -> Tensor:
    """Return the larger of each pair of elements, or NaN if either is. A tie shares the gradient."""
    check_tensors("maximum", other=other)
    check_real("maximum", input, other)
    return _maximum(*promote("maximum", input, other))


@op(direct=Direct(_minimum, categories=(INTEGER, FLOATING)))
def minimum(input: Tensor, other: Tensor) -> Tensor:
    """Return the smaller of each pair of elements, or NaN if either is. A tie shares the gradient."""
    check_tensors("minimum", other=other)
    check_real("minimum", input, other)
    return _minimum(*promote("minimum", input, other))


@op(direct=Direct(_logaddexp))
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """Return `log(exp(input) + exp(other))`, without overflow."""
    check_tensors("logaddexp", other=other)
    check_real("logaddexp", input, other)
    return _logaddexp(*promote("logaddexp", input, other, floating=True))


@op("clip", in_place=True, direct=Direct(_clamp_min, _clamp, rounds_numbers=True))
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Raise the elements to at least `min`, then lower them to at most `max`."""
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of min and max must be given")
    bounds = (min,) if max is None else (max,) if min is None else (min, max)
    x, *promoted = promote("clamp", input, *bounds)
    check_real("clamp", x)
    if len(bounds) == 2:
        return _clamp(x, *promoted)
    if x.dtype.is_floating_point:
        return (_clamp_max if min is None else _clamp_min)(x, *promoted)
    return (_minimum if min is None else _maximum)(x, *promoted)


@op(in_place=True, direct=Direct(_clamp_min, rounds_numbers=True))
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raise the elements to at least `min`."""
    return clamp(input, min=min)


@op(in_place=True, direct=Direct(_clamp_max, rounds_numbers=True))
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lower the elements to at most `max`."""
    return clamp(input, max=max)


@op(in_place=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN, and each infinity: by default with the finite number nearest to it."""
    if not input.dtype.is_floating_point:
        check_real("nan_to_num", input)
        return input.clone()
    above = largest_in(input.dtype) if posinf is None else float(posinf)
    below = -largest_in(input.dtype) if neginf is None else float(neginf)
    return _nan_to_num(input, float(nan or 0), above, below)
