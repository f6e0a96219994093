"""Reductions along dimensions."""

import functools
import math

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import widen
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import arithmetic
from microtorch.ops.arguments import Dims, Shape, axes_of, axis_of, check_real, integers_of, is_empty
from microtorch.ops.binding import method, op
from microtorch.ops.moving.views import expand_to

__all__ = ["all", "any", "argmax", "argmin", "mean", "sum"]


def spread(grad: Tensor, axes: Shape, shape: Shape) -> Tensor:
    """Repeat a reduction's result, or its gradient, along the axes that were reduced."""
    if 0 < grad.ndim < len(shape):
        grad = grad.reshape([1 if axis in axes else n for axis, n in enumerate(shape)])
    return expand_to(grad, shape)


def accumulating(input: Tensor, dtype: dtypes.dtype | None) -> Tensor:
    """The tensor in the dtype of its sum or product."""
    if dtype is not None:
        return input.to(dtype)
    return input.long() if input.dtype._category < dtypes.FLOATING else input


def _average(backend: Backend, x: Array, axes: Shape, keepdim: bool) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    if x.dtype.kind == "c":
        return backend.div(backend.sum(x, axes, keepdim), count)
    return backend.sum_of(arithmetic.copy, [x], axes, keepdim, count)


_sum = Primitive(
    "Sum",
    "sum(x, axes, keepdim)",
    x=lambda grad, axes, x_shape: spread(grad, axes, x_shape),
)
_mean = Primitive(
    "Mean", _average, x=lambda grad, axes, x_shape: spread(grad / math.prod(x_shape[i] for i in axes), axes, x_shape)
)
_any = Primitive("any", lambda backend, x, axes, keepdim: backend.xp.any(widen(x), axes, keepdims=keepdim))
_all = Primitive("all", lambda backend, x, axes, keepdim: backend.xp.all(widen(x), axes, keepdims=keepdim))
_argmax = Primitive("argmax", lambda backend, x, axis, keepdim: widen(x).argmax(axis, keepdims=keepdim))
_argmin = Primitive("argmin", lambda backend, x, axis, keepdim: widen(x).argmin(axis, keepdims=keepdim))


@op()
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Sum along `dim`, or over everything. Integers and booleans add up as int64."""
    return _sum(accumulating(input, dtype), axes_of("sum", dim, input.ndim), keepdim)


@op()
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Average along `dim`, or over everything."""
    input = input if dtype is None else input.to(dtype)
    if input.dtype._category < dtypes.FLOATING:
        raise RuntimeError(f"mean: expected a floating-point or complex tensor, got {describe(input)}")
    return _mean(input, axes_of("mean", dim, input.ndim), keepdim)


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


def _truth(primitive: Primitive, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    result = primitive(input, () if is_empty(dim) else axes_of(primitive.name, dim, input.ndim), keepdim)
    return result.to(dtypes.uint8) if input.dtype is dtypes.uint8 else result


@op()
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return whether any element is non-zero, along `dim` or over everything."""
    return _truth(_any, input, dim, keepdim)


@op()
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return whether every element is non-zero, along `dim` or over everything."""
    return _truth(_all, input, dim, keepdim)


def position(op: str, largest: bool, input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    """`argmax` or `argmin`."""
    check_real(op, input)
    axis = None if dim is None else axis_of(op, dim, input.ndim)
    if not (input.numel() if axis is None or not input.ndim else input._shape[axis]):
        raise IndexError(f"{op}: cannot reduce an empty dimension of {describe(input)}")
    return (_argmax if largest else _argmin)(input, axis if input.ndim else None, keepdim)


@op()
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the index of the first largest element along `dim`, or in the flattened tensor."""
    return position("argmax", True, input, dim, keepdim)


@op()
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the index of the first smallest element along `dim`, or in the flattened tensor."""
    return position("argmin", False, input, dim, keepdim)
