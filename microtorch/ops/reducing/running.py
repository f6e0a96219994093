"""Running extremes and log-sums, and integrals and derivatives of sampled functions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import along, narrow, widen
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import (
    Dims,
    Operand,
    axis_of,
    check_floating,
    check_real,
    check_tensors,
    integers_of,
    widened,
)
from microtorch.ops.binding import op
from microtorch.ops.moving.joining import cat
from microtorch.ops.reducing.extrema import ValuesAndIndices, picked
from microtorch.ops.reducing.scans import shifted, sums_from_the_end

__all__ = ["cummax", "cummin", "cumulative_trapezoid", "gradient", "logcumsumexp", "trapezoid", "trapz"]

WIDEST_GAP = 64  # between logarithms: shifting by so much costs a float64 result about 1e-14


def _accumulated(backend: Backend, how: str, x: Array, axis: int) -> Array:
    """The running results of the ufunc of this name."""
    combine = getattr(backend.xp, how)
    if backend.xp is np:
        return combine.accumulate(x, axis)
    x, step = x.copy(), 1
    while step < x.shape[axis]:  # CuPy accumulates only sums and products, so the reach is doubled instead
        later = along(axis, slice(step, None))
        x[later], step = combine(x[along(axis, slice(-step))], x[later]), 2 * step
    return x


def _running_extreme(backend: Backend, x: Array, axis: int, how: str) -> tuple[Array, Array]:
    wide = backend.xp.ascontiguousarray(widen(x))
    values = _accumulated(backend, how, wide, axis)
    places = ((wide == values) | (wide != wide)) * backend.grid(x.shape)[axis]
    return narrow(values, x), _accumulated(backend, "maximum", places, axis)


def _running_log_sums(backend: Backend, x: Array, axis: int) -> Array:
    wide = backend.cast(x, np.dtype("float64"))
    if backend.xp is np and x.size:  # where no line's first term vanishes beside its largest, one shift will do
        top = backend.reduce(wide, (axis,), True, "max")
        if (top - wide[along(axis, slice(1))] < WIDEST_GAP).all():
            sums = backend.scan(backend.exp(backend.sub(wide, top)), axis, False, False)
            return backend.cast(backend.add(backend.log(sums), top), x.dtype)
    return backend.cast(_accumulated(backend, "logaddexp", wide, axis), x.dtype)


def _log_sums_gradient(grad: Tensor, x: Tensor, result: Tensor, axis: int) -> Tensor:
    """No exponent here is above zero, so nothing overflows. Elements that are minus infinity get no gradient."""
    x, result = widened(x), widened(result)

    def share(part: Tensor, whole: Tensor) -> Tensor:
        return (part - whole.masked_fill(whole == -math.inf, 0)).exp()

    return share(x, result) * sums_from_the_end(widened(grad), share(result, shifted(result, axis, -1, math.inf)), axis)


_extremes = Primitive("running_extreme", _running_extreme, labelled=True)
_log_sums = Primitive("Logcumsumexp", _running_log_sums, x=_log_sums_gradient)


def _extremes_so_far(op: str, how: str, input: Tensor, dim: int) -> ValuesAndIndices:
    check_real(op, input)
    found = _extremes(op, input if input.ndim else input.view(1), axis_of(op, dim, input.ndim), how)
    return picked(input, dim, *[part if input.ndim else part.view(()) for part in found])


@op()
def cummax(input: Tensor, dim: int) -> ValuesAndIndices:
    """Return the largest value so far along `dim`, and the last place where it was met."""
    return _extremes_so_far("cummax", "maximum", input, dim)


@op()
def cummin(input: Tensor, dim: int) -> ValuesAndIndices:
    """Return the smallest value so far along `dim`, and the last place where it was met."""
    return _extremes_so_far("cummin", "minimum", input, dim)


@op(remembered=True)
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """Return `log(cumsum(exp(input)))`, without overflow."""
    check_floating("logcumsumexp", input)
    axis = axis_of("logcumsumexp", dim, input.ndim)
    return _log_sums(input, axis) if input.ndim else input.clone()


def _areas(op: str, y: Tensor, x: Tensor | None, dx: float | None, dim: int) -> tuple[Tensor, int]:
    """The area between each sample and the next, and the axis along which they lie, counted from the end."""
    if x is not None and dx is not None:
        raise TypeError(f"{op}: give x or dx, not both")
    if not y.ndim:
        raise IndexError(f"{op}: the tensor has no dimensions")
    (y,), axis = promote(op, y, floating=True), axis_of(op, dim, y.ndim) - y.ndim
    later, earlier = (along(axis + y.ndim, part) for part in (slice(1, None), slice(-1)))
    if x is None:
        return (y[later] + y[earlier]) * ((1 if dx is None else dx) / 2), axis
    check_tensors(op, x=x)
    if x.ndim == 1 and len(x) != y._shape[axis]:
        raise RuntimeError(f"{op}: expected a point for each sample along {dim} of {describe(y)}, got {describe(x)}")
    points = x.view(len(x), *[1] * (-axis - 1)) if x.ndim == 1 else x
    return (y[later] + y[earlier]) * points.diff(dim=axis) / 2, axis


@op(is_method=False, remembered=True)
def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """Integrate along `dim` by the trapezoidal rule. The samples lie at the points `x`, or `dx` apart, or 1 apart."""
    areas, axis = _areas("trapezoid", y, x, dx, dim)
    return areas.sum(axis)


trapz = trapezoid


@op(is_method=False, remembered=True)
def cumulative_trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float | None = None, dim: int = -1) -> Tensor:
    """`trapezoid`, up to each sample after the first."""
    areas, axis = _areas("cumulative_trapezoid", y, x, dx, dim)
    return areas.cumsum(axis)


def _derivative(y: Tensor, axis: int, spacing: Operand, edge_order: int) -> Tensor:
    """The slope of the parabola through each sample and its neighbours. At the ends it may be that of a line."""
    y, is_even = y.movedim(axis, -1), not getattr(spacing, "ndim", 0)
    if y._shape[-1] <= edge_order or not (is_even or spacing.shape == y._shape[-1:]):  # type: ignore[union-attr]
        raise RuntimeError(f"gradient: dimension {axis} has {y._shape[-1]} samples: too few, or not one for each point")
    steps: Any = spacing if is_even else spacing.diff()  # type: ignore[union-attr]
    slopes = y.diff() / steps
    if is_even:  # the middle sample cancels out, and must not cost digits
        inner = (y[..., 2:] - y[..., :-2]) / (2 * steps)
    else:
        inner = slopes[..., :-1] + steps[:-1] / (steps[:-1] + steps[1:]) * slopes.diff()
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:  # a parabola's slope is a straight line, and a chord has the mean of those at its ends
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return cat([first, inner, last], -1).movedim(-1, axis)


@op(is_method=False)
def gradient(
    input: Tensor, *, spacing: Operand | Sequence[Operand] | None = None, dim: Dims = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """Estimate the derivative along each of `dim` by central differences.

    `spacing` is the distance between samples, or for each dimension that or a vector of their positions.
    """
    dims = range(input.ndim) if dim is None else integers_of("gradient", (dim,))
    spacings = spacing if isinstance(spacing, Sequence) else [1 if spacing is None else spacing] * len(dims)
    if len(spacings) != len(dims) or edge_order not in (1, 2) or input.dtype in (dtypes.bool_, dtypes.uint8):
        raise RuntimeError(
            f"gradient: expected signed numbers, {len(dims)} spacings and an edge_order of 1 or 2, "
            f"got {describe(input)}, {len(spacings)} and {edge_order}"
        )
    axes = [axis_of("gradient", each, input.ndim) for each in dims]
    return tuple(_derivative(input, axis, step, edge_order) for axis, step in zip(axes, spacings))
