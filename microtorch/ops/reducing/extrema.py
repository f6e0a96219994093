"""The largest and the smallest: of all, and along dimensions."""

from typing import Any, NamedTuple

from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import statistics
from microtorch.ops.arguments import Dims, Shape, axes_of, axis_of, check_real, is_empty, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.bounds import maximum, minimum
from microtorch.ops.elementwise.primitives import primitive_of, sum_of
from microtorch.ops.moving.mutation import is_differentiated
from microtorch.ops.reducing.reductions import kept

__all__ = ["amax", "amin", "argmax", "argmin", "max", "min"]


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


def shared_among_ties(grad: Tensor, x: Tensor, axes: Shape, result: Tensor) -> Tensor:
    """The gradient of a reduction whose result is one of the elements."""
    x, extreme = x.detach(), kept(result.detach(), axes, x._shape)
    wide = widened(extreme).reshape(extreme._shape or (1,) * x.ndim)  # makes the count float32 at least
    share = kept(grad, axes, x._shape) / sum_of(statistics.ties)(axes, True, 1, x, wide)
    return primitive_of(statistics.tied_share)(x, extreme, share.to(x.dtype))


_amax = Primitive("Amax", "reduce(x, axes, keepdim, how)", x=shared_among_ties)
_amin = Primitive("Amin", "reduce(x, axes, keepdim, how)", x=shared_among_ties)
_extreme = Primitive("extreme", "extreme(x, axes, keepdim, largest)", labelled=True)


def _reduce(op: str, largest: bool, input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    shape = input._shape
    if input.dtype.is_complex:
        check_real(op, input)
    axes = axes_of(op, dim, len(shape))
    if 0 in shape and not all(shape[axis] for axis in axes):
        kind = RuntimeError if dim is None or is_empty(dim) else IndexError
        raise kind(f"{op}: cannot reduce an empty dimension of {describe(input)}")
    return _amax(input, axes, keepdim, "max") if largest else _amin(input, axes, keepdim, "min")


@op(remembered=True)
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the largest element along `dim`, or of all. Ties share the gradient."""
    return _reduce("amax", True, input, dim, keepdim)


@op(remembered=True)
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Return the smallest element along `dim`, or of all. Ties share the gradient."""
    return _reduce("amin", False, input, dim, keepdim)


def picked(input: Tensor, dim: int, values: Tensor, indices: Tensor) -> ValuesAndIndices:
    """The result of an op that chose these elements along `dim`. For a history, they are gathered again."""
    if is_differentiated(input):
        drops = indices.ndim < input.ndim
        values = input.gather(dim, indices.unsqueeze(dim)).squeeze(dim) if drops else input.gather(dim, indices)
    return ValuesAndIndices(values, indices)


def _located(op: str, largest: bool, input: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    shape = input._shape
    if input.dtype.is_complex:
        check_real(op, input)
    axes = tuple(range(len(shape))) if dim is None else (axis_of(op, dim, len(shape)),)[: len(shape)]
    if 0 in shape and not all(shape[axis] for axis in axes):
        raise IndexError(f"{op}: cannot reduce an empty dimension of {describe(input)}")
    return _extreme(op, input, axes, keepdim, largest)


@op(remembered=True)
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the index of the first largest element along `dim`, or in the flattened tensor."""
    return _located("argmax", True, input, dim, keepdim)[1]


@op(remembered=True)
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the index of the first smallest element along `dim`, or in the flattened tensor."""
    return _located("argmin", False, input, dim, keepdim)[1]


def _max_or_min(op: str, largest: bool, input: Tensor, dim: Any, keepdim: bool, other: Tensor | None) -> Any:
    if dim is None and other is None:
        return _reduce(op, largest, input, None, keepdim)
    if other is not None and dim is not None:
        raise TypeError(f"{op}: give dim or other, not both")
    if other is not None or isinstance(dim, Tensor):
        return (maximum if largest else minimum)(input, dim if other is None else other)
    return picked(input, dim, *_located(op, largest, input, dim, keepdim))


@op(remembered=True)
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Return the largest element; or, along `dim`, the values and indices; or, given a tensor, `maximum`."""
    return _max_or_min("max", True, input, dim, keepdim, other)


@op(remembered=True)
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Tensor | None = None) -> Any:
    """Return the smallest element; or, along `dim`, the values and indices; or, given a tensor, `minimum`."""
    return _max_or_min("min", False, input, dim, keepdim, other)
