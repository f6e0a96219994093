"""Sorting, and what follows from an order."""

import math
import operator
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Operand, Shape, axis_of, check_floating, check_real, check_tensors
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.pointwise import require
from microtorch.ops.making.creation import as_tensor
from microtorch.ops.reducing.extrema import ValuesAndIndices, picked, shared_among_ties

__all__ = ["argsort", "bucketize", "kthvalue", "median", "quantile", "searchsorted", "sort", "topk"]


def _middle(backend: Backend, x: Array, axes: Shape) -> Array:
    return backend.select(x.ravel("K"), 0, (x.size - 1) // 2, False, True)[0]


_top = Primitive("top", "top(x, axis, k, largest)", labelled=True)
_select = Primitive("select_rank", "select(x, axis, rank, keepdim, nan_wins)", labelled=True)
_median = Primitive("Median", _middle, x=shared_among_ties)
_search = Primitive("searchsorted", "search(rows, values, right)")


def _axis_and_length(op: str, input: Tensor, dim: int) -> tuple[int, int]:
    if input.dtype.is_complex:
        check_real(op, input)
    axis = axis_of(op, dim, input.ndim)
    return axis, (input._shape or (1,))[axis]


def _first_ranks(op: str, input: Tensor, dim: int, k: int | None, largest: bool) -> tuple[Tensor, Tensor]:
    """The first `k` of a sort, or all."""
    axis, length = _axis_and_length(op, input, dim)
    if k is not None and not 0 <= k <= length:
        raise RuntimeError(f"{op}: k={k} is out of range for dimension {dim} of {describe(input)}")
    if not input.ndim:
        return _select(op, input.view(1), 0, 0, False, False)
    return _top(op, input, axis, length if k is None else k, largest)


@op(remembered=True)
def argsort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> Tensor:
    """Return the indices that sort along `dim`, with NaN as the largest number. The sort is always stable."""
    return _first_ranks("argsort", input, dim, None, descending)[1]


@op()
def sort(input: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = False) -> ValuesAndIndices:
    """Return the values in the order of `argsort`, and their indices."""
    return picked(input, dim, *_first_ranks("sort", input, dim, None, descending))


@op()
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
    """Return the `k` largest or smallest values along `dim`, always sorted, and their indices."""
    return picked(input, dim, *_first_ranks("topk", input, dim, operator.index(k), largest))


def _at_rank(op: str, input: Tensor, dim: int, k: int | None, keepdim: bool) -> ValuesAndIndices:
    """The `k`th smallest or, for None, the median."""
    axis, length = _axis_and_length(op, input, dim)
    if not length:
        raise IndexError(f"{op}: cannot reduce an empty dimension of {describe(input)}")
    if k is not None and not 1 <= k <= length:
        raise RuntimeError(f"{op}: k={k} is out of range for dimension {dim} of {describe(input)}")
    lines, keepdim = (input, keepdim) if input.ndim else (input.view(1), False)
    return picked(input, dim, *_select(op, lines, axis, (length - 1) // 2 if k is None else k - 1, keepdim, k is None))


@op()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Return the `k`th smallest value along `dim`, counting from 1, and its index."""
    return _at_rank("kthvalue", input, dim, operator.index(k), keepdim)


@op(remembered=True)
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Return the lower middle value, or NaN if there is one: of all, or along `dim` with its index."""
    if dim is not None:
        return _at_rank("median", input, dim, None, keepdim)
    if input.dtype.is_complex:
        check_real("median", input)
    return _median(input, tuple(range(input.ndim))) if input.numel() else input.sum() * math.nan


def quantiles(op: str, input: Tensor, q: float | Tensor, dim: int | None, keepdim: bool, interpolation: str) -> Tensor:
    check_floating(op, input)
    if interpolation not in ("linear", "lower", "higher", "nearest", "midpoint"):
        raise RuntimeError(f"{op}: unknown interpolation {interpolation!r}")
    shares = as_tensor(q, dtypes.promote_types(input.dtype, dtypes.float32), input.device)
    is_number = not (isinstance(q, Tensor) or shares.ndim)
    if shares.ndim > 1 or not input.numel() or (is_number and not 0 <= q <= 1):
        raise RuntimeError(f"{op}: expected shares in [0, 1] and some elements, got {q} and {describe(input)}")
    if not is_number:
        require(op, (shares >= 0) & (shares <= 1), "shares in [0, 1]")
    axis = None if dim is None else axis_of(op, dim, input.ndim)
    rows = sort(input.flatten() if axis is None or not input.ndim else input.movedim(axis, -1)).values
    last = rows._shape[-1] - 1
    # The product rounds as the share did, or 0.7 of 10 would fall below 7. Only a long row needs more digits.
    flat = (shares if last <= 2**24 else shares.double()).flatten()
    if op == "nanquantile":
        ranks = flat * ((rows == rows).sum(-1, True) - 1).clamp_min(0)
    else:
        ranks = where(rows[..., -1:].isnan(), last, flat * last)
    if interpolation in ("linear", "midpoint"):
        weight = ranks.frac().to(input.dtype) if interpolation == "linear" else 0.5
        result = rows.gather(-1, ranks.long()).lerp(rows.gather(-1, ranks.ceil().long()), weight)
    else:
        rounded = {"lower": ranks.floor, "higher": ranks.ceil, "nearest": ranks.round}[interpolation]()
        result = rows.gather(-1, rounded.long())
    reduced = [1 if axis in (None, i) else n for i, n in enumerate(input._shape) if keepdim or axis not in (None, i)]
    return result.movedim(-1, 0).reshape([*shares._shape, *reduced])


@op()
@composite("quantile")
def quantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """Return the value below which a share `q` lies. A vector of shares makes a new first dimension."""
    return quantiles("quantile", input, q, dim, keepdim, interpolation)


@op(is_method=False, remembered=True)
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
    rows, values = sorted_sequence, input
    if not isinstance(values, Tensor) or values.dtype is not rows.dtype or rows.dtype.is_complex:
        check_real("searchsorted", rows, values)
        rows, values = promote("searchsorted", rows, values)
        values = as_tensor(values, rows.dtype, None if isinstance(values, Tensor) else rows.device)
    if rows.ndim != 1 and (not rows.ndim or not values.ndim or rows._shape[:-1] != values._shape[:-1]):
        raise RuntimeError(f"searchsorted: cannot search {describe(rows)} for {describe(values)}")
    places = _search(rows if sorter is None else rows.gather(-1, sorter), values, right or side == "right")
    return places.int() if out_int32 else places


@op(is_method=False, remembered=True)
def bucketize(input: Operand, boundaries: Tensor, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """Return the bucket of each value, among sorted boundaries."""
    if not isinstance(boundaries, Tensor):
        check_tensors("bucketize", boundaries=boundaries)
    if boundaries.ndim != 1:
        raise RuntimeError(f"bucketize: the boundaries must be a vector, got {describe(boundaries)}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
