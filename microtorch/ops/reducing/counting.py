"""Finding and counting values."""

from typing import Any

from microtorch.backends.common.arrays import widen
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Operand, axis_of
from microtorch.ops.binding import op
from microtorch.ops.making.creation import arange, as_tensor
from microtorch.ops.moving.joining import cat

__all__ = ["argwhere", "bincount", "count_nonzero", "isin", "nonzero", "unique", "unique_consecutive"]

_argwhere = Primitive("nonzero", "argwhere(x)", inspects=True)
_isin = Primitive("isin", lambda backend, a, b: backend.xp.isin(widen(a), widen(b)))


@op()
def argwhere(input: Tensor) -> Tensor:
    """Return a row of indices for each element that is not zero."""
    return _argwhere(input)


@op()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """Return `argwhere`, or with `as_tuple` one vector for each dimension."""
    return _argwhere(input if input.ndim else input.view(1)).unbind(1) if as_tuple else _argwhere(input)


@op()
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """Count the elements that are not zero, along `dim` or in all."""
    return input.bool().sum(dim)


@op()
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Count each of 0, 1, 2... in a vector, or add up their weights."""
    if input.dtype._category != dtypes.INTEGER:
        raise NotImplementedError(f"bincount: expected integers, got {describe(input)}")
    if input.ndim != 1 or minlength < 0 or (len(input) and input.min() < 0):
        raise RuntimeError(f"bincount: expected a vector and a minlength with nothing negative, got {describe(input)}")
    if weights is not None and weights._shape != input._shape:
        raise RuntimeError(f"bincount: expected a weight for each of {describe(input)}, got {describe(weights)}")
    if weights is None or not len(input):
        weights = input.new_ones((), dtype=dtypes.int64).expand(input._shape)
    elif weights.dtype is not dtypes.float32:
        weights = weights.double()
    bins = max(minlength, int(input.max()) + 1 if len(input) else 0)
    return weights.new_zeros(bins).index_add(0, input.long(), weights)


@op(is_method=False)
def isin(elements: Operand, test_elements: Operand, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Return where `elements` are among `test_elements` or, with `invert`, are not."""
    operands = promote("isin", elements, test_elements)
    like = next(x for x in operands if isinstance(x, Tensor))
    found = _isin(*(x if isinstance(x, Tensor) else as_tensor(x, like.dtype, like.device) for x in operands))
    return ~found if invert else found


def _runs(op: str, input: Tensor, dim: int | None, sort: bool, return_inverse: bool, return_counts: bool) -> Any:
    """Merge the equal neighbours among the elements or the slices along `dim`."""
    items = input.detach().flatten() if dim is None else input.detach().movedim(axis_of(op, dim, input.ndim), 0)
    count = len(items)
    keys, order = items.unsqueeze(1).flatten(1), arange(count, device=input.device)
    if sort:
        for column in keys.unbind(1)[::-1]:  # stable sorts, from the least significant column
            order = order[column[order].argsort()]
        keys = keys[order]
    is_first = cat([keys.new_ones(min(count, 1), dtype=dtypes.bool_), (keys[1:] != keys[:-1]).any(1)])
    starts = _argwhere(is_first).flatten()
    results = [items[order[starts]].movedim(0, dim or 0)]
    if return_inverse:
        inverse = order.scatter(0, order, is_first.cumsum(0) - 1)
        results.append(inverse.view(input._shape) if dim is None else inverse)
    if return_counts:
        results.append(starts.diff(append=starts.new_full((1,), count)))
    return tuple(results) if results[1:] else results[0]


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
