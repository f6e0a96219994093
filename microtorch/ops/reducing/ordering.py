"""Sorting, and what follows from an order. Each op finds indices, and its values are a gather."""

import math
import operator
from typing import Any

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Operand, axis_of, check_floating, check_real, check_tensors
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import as_tensor
from microtorch.ops.reducing.extrema import ValuesAndIndices, picked

__all__ = ["argsort", "bucketize", "kthvalue", "median", "quantile", "searchsorted", "sort", "topk"]

_argsort = Primitive("argsort", "argsort(x, axis, descending)")
_top = Primitive("topk", "top(x, axis, k, largest)")
_search = Primitive("searchsorted", "search(rows, values, right)")


def _order(op: str, input: Tensor, dim: int, descending: bool = False) -> Tensor:
    check_real(op, input)
    axis = axis_of(op, dim, input.ndim)
    return _argsort(input, axis, descending) if input.ndim else input.new_zeros((), dtype=dtypes.int64)


@op()
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Tensor:
    """Return the indices that sort along `dim`, with NaN as the largest number. The sort is always stable."""
    return _order("argsort", input, dim, descending)


@op()
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> ValuesAndIndices:
    """Return the values in the order of `argsort`, and their indices."""
    return picked(input, dim, _order("sort", input, dim, descending), True)


@op()
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """Return the `k` largest or smallest values along `dim`, always sorted, and their indices."""
    check_real("topk", input)
    axis, k = axis_of("topk", dim, input.ndim), operator.index(k)
    if not 0 <= k <= (input._shape or (1,))[axis]:
        raise RuntimeError(f"topk: k={k} is out of range for dimension {dim} of {describe(input)}")
    return picked(input, dim, _top(input, axis, k, largest), True) if input.ndim else sort(input)


def _ranked(op: str, input: Tensor, dim: int) -> tuple[Tensor, int]:
    order = _order(op, input, dim)
    if not (count := (input._shape or (1,))[dim]):
        raise IndexError(f"{op}: cannot reduce an empty dimension of {describe(input)}")
    return order, count


@op()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Return the `k`th smallest value along `dim`, counting from 1, and its index."""
    order, count = _ranked("kthvalue", input, dim)
    if not 1 <= k <= count:
        raise RuntimeError(f"kthvalue: k={k} is out of range for dimension {dim} of {describe(input)}")
    return picked(input, dim, order.narrow(dim, k - 1, 1) if input.ndim else order, keepdim)


@op()
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the lower middle value, or NaN if there is one: of all, or along `dim` with its index."""
    if dim is None:
        if not input.numel():
            return input.sum() * math.nan
        middle = median(input.detach().flatten(), 0).values
        return input[(input == middle) | input.isnan()].amax()  # ties share the gradient
    order, count = _ranked("median", input, dim)
    if input.ndim:
        missing = input.isnan()
        order = where(missing.any(dim, True), missing.argmax(dim, True), order.narrow(dim, (count - 1) // 2, 1))
    return picked(input, dim, order, keepdim)


@op()
@composite("quantile")
def quantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """Return the value below which a share `q` lies. A vector of shares makes a new first dimension."""
    check_floating("quantile", input)
    if interpolation not in ("linear", "lower", "higher", "nearest", "midpoint"):
        raise RuntimeError(f"quantile: unknown interpolation {interpolation!r}")
    shares = as_tensor(q, dtypes.promote_types(input.dtype, dtypes.float32), input.device)
    if shares.ndim > 1 or not input.numel() or not ((shares >= 0) & (shares <= 1)).all():
        raise RuntimeError(f"quantile: expected shares in [0, 1] and some elements, got {q} and {describe(input)}")
    axis = None if dim is None else axis_of("quantile", dim, input.ndim)
    rows = sort(input.flatten() if axis is None or not input.ndim else input.movedim(axis, -1)).values
    last = rows._shape[-1] - 1
    # The product rounds as the share did, or 0.7 of 10 would fall below 7. Only a long row needs more digits.
    ranks = where(rows[..., -1:].isnan(), last, (shares if last <= 2**24 else shares.double()).flatten() * last)
    if interpolation in ("linear", "midpoint"):
        weight = ranks.frac().to(input.dtype) if interpolation == "linear" else 0.5
        result = rows.gather(-1, ranks.long()).lerp(rows.gather(-1, ranks.ceil().long()), weight)
    else:
        rounded = {"lower": ranks.floor, "higher": ranks.ceil, "nearest": ranks.round}[interpolation]()
        result = rows.gather(-1, rounded.long())
    reduced = input.detach().sum(dim, keepdim)._shape
    return result.movedim(-1, 0).reshape(*shares._shape, *reduced)


@op(is_method=False)
def searchsorted(
    sorted_sequence: Tensor,
    input: Operand,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Return where each value would go in its sorted row: before its equals or, with `right`, after them."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise RuntimeError(f"searchsorted: side={side!r} is unknown, or contradicts right={right}")
    check_real("searchsorted", sorted_sequence, input)
    rows, values = promote("searchsorted", sorted_sequence, input)
    values = as_tensor(values, rows.dtype, None if isinstance(values, Tensor) else rows.device)
    if rows.ndim != 1 and (not rows.ndim or not values.ndim or rows._shape[:-1] != values._shape[:-1]):
        raise RuntimeError(f"searchsorted: cannot search {describe(rows)} for {describe(values)}")
    places = _search(rows if sorter is None else rows.gather(-1, sorter), values, right or side == "right")
    return places.int() if out_int32 else places


@op(is_method=False)
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """Return the bucket of each value, among sorted boundaries."""
    check_tensors("bucketize", boundaries=boundaries)
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize: the boundaries must be a vector, got {describe(boundaries)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
