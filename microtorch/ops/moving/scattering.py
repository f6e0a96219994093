"""Copies of a tensor in which some elements are replaced, or combined with others by more than a sum."""

import math
from collections.abc import Callable

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import axis_of, check_index, check_one_dtype, check_real, check_tensors, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.making.creation import batched_like
from microtorch.ops.moving.gathering import scattered_operands, slice_operands

__all__ = [
    "diagonal_scatter", "fill", "index_reduce", "put", "scatter_reduce", "select_scatter", "slice_scatter", "zero_",
]  # fmt: skip

UFUNCS = {"prod": "multiply", "amax": "maximum", "amin": "minimum"}


def _combined(backend: Backend, x: Array, values: Array, axis: int, index: Array, how: str) -> Array:
    backend.scatter_reduce(whole := backend.contiguous_copy(x), axis, index, values, how)
    return whole


_product = Primitive("ScatterProduct", _combined, name="ScatterReduce", inspects=True)
_extreme = Primitive("ScatterExtreme", _combined, name="ScatterReduce", inspects=True)


@_extreme.gradient("x", "values")
def _(grad: Tensor, x: Tensor, values: Tensor, axis: int, index: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
    """Ties share the gradient."""
    own, ties = (x == result).to(grad.dtype), (values == result.detach().gather(axis, index)).to(grad.dtype)
    share = grad / own.scatter_add(axis, index, ties)
    return share * own, share.gather(axis, index) * ties


@_product.gradient("x", "values")
def _(grad: Tensor, x: Tensor, values: Tensor, axis: int, index: Tensor) -> tuple[Tensor, Tensor]:
    """Each factor's slope is the product of the others. Zeros are kept apart, since they cannot be divided out."""
    zero = values == 0
    factors, zeros, count = values.masked_fill(zero, 1), values.masked_fill(~zero, 0), zero.long()

    def of_others(terms: Tensor) -> Tensor:
        return terms.new_zeros(x._shape).scatter_add(axis, index, terms).gather(axis, index) - terms

    others = _product(x, factors, axis, index, "multiply").gather(axis, index) / factors
    other_zeros = of_others(count)
    others = others.where(other_zeros == 0, (others * of_others(zeros)).where(other_zeros == 1, 0))
    whole = _product(x.new_ones(x._shape), values, axis, index, "multiply")
    return grad * whole.conj(), grad.gather(axis, index) * others.conj()


def _neutral(reduce: str, dtype: dtypes.dtype) -> float:
    """The value that changes no result of this reduction."""
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if dtype.is_floating_point:
        return -math.inf if reduce == "amax" else math.inf
    return dtypes.whole_numbers(dtype)[0 if reduce == "amax" else -1]


def _reduced(op: str, input: Tensor, axis: int, index: Tensor, src: Tensor, reduce: str, include_self: bool) -> Tensor:
    if reduce not in ("sum", "mean", *UFUNCS):
        raise RuntimeError(f"{op}: reduce must be 'sum', 'prod', 'mean', 'amax' or 'amin', not {reduce!r}")
    if reduce in ("amax", "amin"):
        check_real(op, input)
    x, values = widened(input if input.ndim else input.view(1)), widened(src)
    # An index that repeats along the other dimensions, as a graph's edges do, is counted only once for them.
    repeats = [d != axis and not index.stride(d) and index._shape[d] == x._shape[d] for d in range(x.ndim)]
    if reduce == "mean" or not include_self:
        brief = index[tuple(slice(1 if repeated else None) for repeated in repeats)]
        counts = index.new_zeros([1 if repeated else n for n, repeated in zip(x._shape, repeats)])
        counts = counts.scatter_add(axis, brief, index.new_ones(()).expand(brief._shape))
    if not include_self:
        x = x.masked_fill(counts > 0, _neutral(reduce, x.dtype))
    if reduce in UFUNCS:
        result = (_product if reduce == "prod" else _extreme)(x, values, axis, index, UFUNCS[reduce])
    else:
        result = x.scatter_add(axis, index, values)
    if reduce == "mean":
        rounding = "floor" if x.dtype._category < dtypes.FLOATING else None
        result = result.div(counts + 1 if include_self else counts.clamp_min(1), rounding_mode=rounding)
    return narrowed(result, input).view(input._shape)


@op(in_place=True, remembered=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """Combine `src` with the elements that `gather` would read, by "sum", "prod", "mean", "amax" or "amin".

    Without `include_self`, an element that the index names does not itself take part.
    """
    operands = scattered_operands("scatter_reduce", input, dim, index, src)
    return _reduced("scatter_reduce", input, *operands, reduce, include_self)


@op(in_place=True, remembered=True)
def index_reduce(
    input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """`scatter_reduce`, for the whole slices along `dim` that the vector `index` names."""
    axis, index, values = slice_operands("index_reduce", input, dim, index, source)
    places = index.view(len(index), *[1] * (values.ndim - axis - 1)).expand(values._shape)
    return _reduced("index_reduce", input, axis, places, values, reduce, include_self)


@op(in_place=True)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """Write or add `source` at the places that `take` would read."""
    check_index("put", index)
    check_one_dtype("put", input, source)
    if index.numel() != source.numel():
        raise IndexError(f"put: expected an index for each element of {describe(source)}, got {describe(index)}")
    return input.flatten().index_put([index.flatten()], source.flatten(), accumulate).view(input._shape)


def _replaced(op: str, input: Tensor, src: Tensor, part_of: Callable[[Tensor], Tensor]) -> Tensor:
    check_tensors(op, src=src)
    part = part_of(whole := batched_like(src, input.clone()))
    if part._shape != src._shape:
        raise RuntimeError(f"{op}: expected a source of shape {part._shape}, got {describe(src)}")
    part.copy_(src)
    return whole


@op()
def select_scatter(input: Tensor, src: Tensor, dim: int, index: int) -> Tensor:
    """Return a copy that has `src` in place of `input.select(dim, index)`."""
    return _replaced("select_scatter", input, src, lambda whole: whole.select(dim, index))


@op()
def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    """Return a copy that has `src` in place of the slice `start:end:step` along `dim`."""
    index = (*[slice(None)] * axis_of("slice_scatter", dim, input.ndim), slice(start, end, step))
    return _replaced("slice_scatter", input, src, lambda whole: whole[index])


@op()
def diagonal_scatter(input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Return a copy that has `src` in place of that `diagonal`."""
    return _replaced("diagonal_scatter", input, src, lambda whole: whole.diagonal(offset, dim1, dim2))


@op(is_method=False)
def fill(input: Tensor, value: Tensor | complex) -> Tensor:
    """Return a copy with every element set to a number."""
    return input.clone().fill_(value)


def zero_(input: Tensor) -> Tensor:
    """Set every element to zero."""
    check_tensors("zero_", input=input)
    return input.zero_()
