"""The largest and the smallest: of two tensors, within bounds, and along dimensions."""

import math
from typing import Any, NamedTuple

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import narrow, widen
from microtorch.core.dtypes import finfo
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import arithmetic as formulas
from microtorch.ops.arguments import Dims, Operand, Shape, axes_of, check_real, check_tensors, is_empty
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.reducing.reductions import position, spread

__all__ = ["amax", "amin", "clamp", "clamp_max", "clamp_min", "max", "maximum", "min", "minimum", "nan_to_num"]


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


_maximum, _minimum, _clamp = map(primitive_of, (formulas.maximum, formulas.minimum, formulas.clamp))
_nan_to_num = primitive_of(formulas.nan_to_num)


@op()
def maximum(input: Tensor, other: Tensor) -> Tensor:
    """Return the larger of each pair of elements, or NaN if either is. A tie shares the gradient."""
    check_tensors("maximum", other=other)
    check_real("maximum", input, other)
    return _maximum(*promote("maximum", input, other))


@op()
def minimum(input: Tensor, other: Tensor) -> Tensor:
    """Return the smaller of each pair of elements, or NaN if either is. A tie shares the gradient."""
    check_tensors("minimum", other=other)
    check_real("minimum", input, other)
    return _minimum(*promote("minimum", input, other))


@op("clip", in_place=True)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Raise the elements to at least `min`, then lower them to at most `max`."""
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        raise RuntimeError("clamp: at least one of min and max must be given")
    check_real("clamp", input, *bounds)
    x, *bounds = promote("clamp", input, *bounds)
    if not x.dtype.is_floating_point and len(bounds) == 1:
        return (_minimum if min is None else _maximum)(x, *bounds)
    return _clamp(x, -math.inf if min is None else bounds[0], math.inf if max is None else bounds[-1])


@op(in_place=True)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raise the elements to at least `min`."""
    return clamp(input, min=min)


@op(in_place=True)
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lower the elements to at most `max`."""
    return clamp(input, max=max)


@op(in_place=True)
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replace NaN, and each infinity: by default with the finite number nearest to it."""
    check_real("nan_to_num", input)
    if not input.dtype.is_floating_point:
        return input.clone()
    limits = finfo(input.dtype)
    above, below = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    return _nan_to_num(input, float(nan or 0), float(above), float(below))


def _extreme(backend: Backend, x: Array, axes: Shape, keepdim: bool, largest: bool) -> Array:
    return narrow(backend.xp.asarray((widen(x).max if largest else widen(x).min)(axes, keepdims=keepdim)), x)


def _extreme_gradient(grad: Tensor, x: Tensor, axes: Shape, result: Tensor) -> Tensor:
    chosen = (x == spread(result, axes, x._shape)) | x.isnan()
    return where(chosen, spread(grad / chosen.sum(axes).view(grad._shape), axes, x._shape), 0)


_amax = Primitive("Amax", lambda backend, x, axes, keep: _extreme(backend, x, axes, keep, True), x=_extreme_gradient)
_amin = Primitive("Amin", lambda backend, x, axes, keep: _extreme(backend, x, axes, keep, False), x=_extreme_gradient)


def _reduce(primitive: Primitive, op: str, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    check_real(op, input)
    axes = axes_of(op, dim, input.ndim)
    if not all(input._shape[axis] for axis in axes):
        kind = RuntimeError if dim is None or is_empty(dim) else IndexError
        raise kind(f"{op}: cannot reduce an empty dimension of {describe(input)}")
    return primitive(input, axes, keepdim)


@op()
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the largest element along `dim`, or of all. Ties share the gradient."""
    return _reduce(_amax, "amax", input, dim, keepdim)


@op()
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the smallest element along `dim`, or of all. Ties share the gradient."""
    return _reduce(_amin, "amin", input, dim, keepdim)


def picked(input: Tensor, dim: int, indices: Tensor, keepdim: bool) -> ValuesAndIndices:
    """The result of a reduction that chose these indices, which still have the dimension."""
    values = input.gather(dim, indices)
    return ValuesAndIndices(values, indices) if keepdim else ValuesAndIndices(values.squeeze(dim), indices.squeeze(dim))


def _max_or_min(op: str, input: Tensor, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
    largest = op == "max"
    if other is not None and dim is not None:
        raise TypeError(f"{op}: give dim or other, not both")
    if other is not None or isinstance(dim, Tensor):
        return (maximum if largest else minimum)(input, dim if other is None else other)
    if dim is None:
        return _reduce(_amax if largest else _amin, op, input, None, keepdim)
    return picked(input, dim, position(op, largest, input, dim, True), keepdim)


@op()
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Return the largest element; or, along `dim`, the values and indices; or, given a tensor, `maximum`."""
    return _max_or_min("max", input, dim, keepdim, other)


@op()
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Return the smallest element; or, along `dim`, the values and indices; or, given a tensor, `minimum`."""
    return _max_or_min("min", input, dim, keepdim, other)
