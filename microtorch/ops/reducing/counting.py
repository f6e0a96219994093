"""Finding and counting values."""

import math
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Operand, axis_of, check_real
from microtorch.ops.binding import op
from microtorch.ops.making.creation import as_tensor

__all__ = ["argwhere", "bincount", "isin", "nonzero", "unique", "unique_consecutive"]

WORTH_COUNTING = 2048  # integers: fewer are sorted in less time than the calls take that count them

_argwhere = Primitive("nonzero", "argwhere(x)", inspects=True)
_isin = Primitive("isin", "isin(values, among)")


@op()
def argwhere(input: Tensor) -> Tensor:
    """Return a row of indices for each element that is not zero."""
    return _argwhere(input)


@op()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Return `argwhere`, or with `as_tuple` one vector for each dimension."""
    return _argwhere(input if input.ndim else input.view(1)).unbind(1) if as_tuple else _argwhere(input)


def _counts(backend: Backend, labels: Array, weights: Array, minlength: int) -> Array:
    most = int(backend.reduce(labels, (0,), False, "max")) if labels.size else -1
    counts = backend.tally(labels, weights, max(minlength, most + 1))
    return counts if weights is None or not labels.size else counts.astype(weights.dtype, copy=False)


_bincount = Primitive(
    "Bincount", _counts, name="bincount", inspects=True, weights=lambda grad, labels: grad[labels.long()]
)


@op(remembered=True)
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Count each of 0, 1, 2... in a vector, or add up their weights."""
    if input.dtype._category != dtypes.INTEGER:
        raise NotImplementedError(f"bincount: expected integers, got {describe(input)}")
    if input.ndim != 1 or minlength < 0:
        raise RuntimeError(f"bincount: expected a vector and no negative minlength, got {describe(input)}, {minlength}")
    if weights is not None and weights._shape != input._shape:
        raise RuntimeError(f"bincount: expected a weight for each of {describe(input)}, got {describe(weights)}")
    return _bincount(
        input, weights if weights is None or weights.dtype is dtypes.float32 else weights.double(), minlength
    )


@op(is_method=False, remembered=True)
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Return where `elements` are among `test_elements` or, with `invert`, are not."""
    if isinstance(elements, Tensor) and isinstance(test_elements, Tensor) and elements.dtype is test_elements.dtype:
        found = _isin(elements, test_elements)
    else:
        operands = promote("isin", elements, test_elements)
        like = next(x for x in operands if isinstance(x, Tensor))
        found = _isin(*(x if isinstance(x, Tensor) else as_tensor(x, like.dtype, like.device) for x in operands))
    return ~found if invert else found


def _distinct_slices(backend: Backend, x: Array, axis: int, sort: bool, wants_inverse: bool) -> tuple[Array, ...]:
    """What `backend.runs` gives, for the slices along an axis."""
    xp, count = backend.xp, x.shape[axis]
    columns = xp.moveaxis(x, axis, -1).reshape(math.prod(x.shape[:axis] + x.shape[axis + 1 :]), count)
    order = xp.arange(count)
    for column in columns[::-1] if sort else ():  # stable sorts, from the least significant column
        order = order[backend.top(column[order], 0, count, False)[1]]
    columns = columns.take(order, 1) if sort else columns
    numbers = xp.zeros(count, "int64")
    numbers[1:] = xp.cumsum(backend.reduce(columns[:, 1:] != columns[:, :-1], (0,), False, "any"))
    _, starts, inverse = backend.runs(numbers, order, wants_inverse)
    return x.take(order[starts[:-1]], axis), starts, inverse


def _distinct_labels(backend: Backend, x: Array, wants_inverse: bool, wants_counts: bool) -> tuple[Array, ...] | None:
    """Integers of a narrow range are counted sooner than they are sorted. None says that the range is wide."""
    labels = x.ravel().astype("int64", copy=False)
    least, most = (int(backend.reduce(labels, (0,), False, how)) for how in ("min", "max"))
    if most - least >= labels.size:
        return None
    labels = backend.sub(labels, least) if least else labels
    counts = backend.tally(labels, None, most - least + 1)
    found = backend.xp.flatnonzero(counts)
    inverse = [(backend.xp.cumsum(counts > 0) - 1).take(labels).reshape(x.shape)] if wants_inverse else []
    return (found + least).astype(x.dtype), *inverse, *([counts[found]] if wants_counts else [])


def _distinct(
    backend: Backend, x: Array, axis: int | None, sort: bool, wants_inverse: bool, wants_counts: bool
) -> tuple[Array, ...]:
    are_labels = axis is None and sort and x.dtype.kind in "biu" and x.size >= WORTH_COUNTING
    if are_labels and (found := _distinct_labels(backend, x, wants_inverse, wants_counts)):
        return found
    if axis is not None:
        values, starts, inverse = _distinct_slices(backend, x, axis, sort, wants_inverse)
    else:
        items, order = backend.top(x.ravel(), 0, x.size, False) if sort else (x.ravel(), None)
        values, starts, inverse = backend.runs(items, order, wants_inverse)
        inverse = inverse.reshape(x.shape) if wants_inverse else None
    return (
        values,
        *([inverse] if wants_inverse else []),
        *([backend.sub(starts[1:], starts[:-1])] if wants_counts else ()),
    )


_unique = Primitive("unique", _distinct, labelled=True, inspects=True)


def _runs(op: str, input: Tensor, dim: int | None, sort: bool, return_inverse: bool, return_counts: bool) -> Any:
    """Merge the equal neighbours among the elements or the slices along `dim`."""
    if sort and input.dtype.is_complex:
        check_real(op, input)
    axis = None if dim is None else axis_of(op, dim, input.ndim)
    results = _unique(op, input, axis if input.ndim else None, sort, return_inverse, return_counts)
    return results if results[1:] else results[0]


@op()
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Return the distinct elements, or slices along `dim`, always sorted; on request each one's place, and counts."""
    return _runs("unique", input, dim, True, return_inverse, return_counts)


@op()
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """`unique`, but merging only neighbours."""
    return _runs("unique_consecutive", input, dim, False, return_inverse, return_counts)
