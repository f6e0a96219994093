"""Reductions along dimensions."""

import functools
import math

from microtorch.backends import Array, Backend
from microtorch.backends.common.reducing import kept_shape
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import arithmetic, statistics
from microtorch.ops.arguments import Dims, Shape, axes_of, integers_of, is_empty, widened
from microtorch.ops.binding import method, op
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.moving.views import expand_to

__all__ = ["all", "any", "count_nonzero", "mean", "nanmean", "nansum", "sum"]


def kept(values: Tensor, axes: Shape, shape: Shape) -> Tensor:
    """A reduction's result, or its gradient, in a shape that broadcasts to the input's."""
    return values.reshape(kept_shape(shape, axes)) if 0 < values.ndim < len(shape) else values


def spread(grad: Tensor, axes: Shape, shape: Shape) -> Tensor:
    """Repeat a reduction's result, or its gradient, along the axes that were reduced."""
    return expand_to(kept(grad, axes, shape), shape)


def check_inexact(op: str, input: Tensor) -> None:
    if input.dtype._category < dtypes.FLOATING:
        raise RuntimeError(f"{op}: expected a floating-point or complex tensor, got {describe(input)}")


def accumulating(input: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    """The tensor in the dtype of its sum or product."""
    if dtype is not None:
        return input.to(dtype)
    return input.long() if input.dtype._category < dtypes.FLOATING else input


def _count(shape: Shape, axes: Shape) -> int:
    return math.prod(map(shape.__getitem__, axes))


def _average(backend: Backend, x: Array, axes: Shape, keepdim: bool) -> Array:
    count = _count(x.shape, axes)
    if x.dtype.kind == "c":
        return backend.div(backend.sum(x, axes, keepdim), count)
    return backend.sum_of(arithmetic.copy, [x], axes, keepdim, count)


_sum = Primitive(
    "Sum",
    "sum(x, axes, keepdim)",
    x=lambda grad, axes, x_shape: spread(grad, axes, x_shape),
)
_mean = Primitive("Mean", _average, x=lambda grad, axes, x_shape: spread(grad / _count(x_shape, axes), axes, x_shape))
_nansum = Primitive(
    "Nansum",
    "reduce(x, axes, keepdim, how)",
    x=lambda grad, x, axes: primitive_of(statistics.where_number)(x, kept(grad, axes, x._shape)),
)
reduce_exactly = Primitive("reduce", "reduce(x, axes, keepdim, how)", labelled=True)  # where there is no gradient


@op(remembered=True)
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Sum along `dim`, or over everything. Integers and booleans add up as int64."""
    axes = axes_of("sum", dim, input.ndim)
    if input.dtype._category < dtypes.FLOATING and dtype in (None, dtypes.int64) and input.layout is layout.strided:
        return reduce_exactly("sum", input, axes, keepdim, "sum")
    return _sum(accumulating(input, dtype), axes, keepdim)


@op(remembered=True)
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Average along `dim`, or over everything."""
    input = input if dtype is None else input.to(dtype)
    check_inexact("mean", input)
    return _mean(input, axes_of("mean", dim, input.ndim), keepdim)


@op(remembered=True)
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """`sum`, leaving out NaN."""
    if input.dtype.is_floating_point and (dtype is None or dtype.is_floating_point):
        return _nansum(
            input if dtype is None else input.to(dtype), axes_of("nansum", dim, input.ndim), keepdim, "nansum"
        )
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@op(remembered=True)
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """`mean`, leaving out NaN."""
    check_inexact("nanmean", input)
    total = nansum(widened(input), dim, keepdim, dtype=dtype)
    count = reduce_exactly("nanmean", input == input, axes_of("nanmean", dim, input.ndim), keepdim, "count")
    return (total / count).to(dtype or input.dtype)


@op(remembered=True)
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """Count the elements that are not zero, along `dim` or in all."""
    if input.layout is not layout.strided:
        return input.bool().sum(dim)
    return reduce_exactly("count_nonzero", input, axes_of("count_nonzero", dim, input.ndim), False, "count")


@functools.lru_cache(maxsize=1024)
def _broadcast_axes(shape: Shape, size: Shape) -> Shape:
    extra = len(shape) - len(size)
    if extra < 0 or [n for n, m in zip(size, shape[extra:]) if n not in (1, m)]:
        raise RuntimeError(f"sum_to_size: {size} does not broadcast to {shape}")
    return (*range(extra), *(extra + axis for axis, n in enumerate(size) if n != shape[extra + axis]))


@method
def sum_to_size(self: Tensor, *size: int | Shape) -> Tensor:
    """Sum along the axes over which a tensor of this size would be broadcast."""
    shape = size[0] if len(size) == 1 and type(size[0]) is tuple else integers_of("sum_to_size", size)
    total = _sum(accumulating(self, None), _broadcast_axes(self._shape, shape), len(shape) == self.ndim)
    return total if total._shape == shape else total.reshape(shape)


def _truth(op: str, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    result = reduce_exactly(op, input, () if is_empty(dim) else axes_of(op, dim, input.ndim), keepdim, op)
    return result.to(dtypes.uint8) if input.dtype is dtypes.uint8 else result


@op(remembered=True)
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return whether any element is non-zero, along `dim` or over everything."""
    return _truth("any", input, dim, keepdim)


@op(remembered=True)
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return whether every element is non-zero, along `dim` or over everything."""
    return _truth("all", input, dim, keepdim)
