"""The largest and the smallest: of all, and along dimensions."""

from typing import Any, NamedTuple

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import narrow, widen
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Shape, axes_of, check_real, is_empty
from microtorch.ops.binding import op
from microtorch.ops.elementwise.bounds import maximum, minimum
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.reducing.reductions import position, spread

__all__ = ["amax", "amin", "max", "min"]


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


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
