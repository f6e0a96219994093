"""Looking up rows of a table."""

import math
import operator

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.grad_mode import no_grad
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import (
    Shape,
    check_floating,
    check_index,
    check_one_dtype,
    check_tensors,
    narrowed,
    widened,
)
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.rearranging import pad


def _rows(backend: Backend, weight: Array, indices: Array, padding: int, by_frequency: bool) -> Array:
    try:
        return backend.take(weight, 0, indices)
    except IndexError as error:
        raise IndexError(f"{error}, as the table has {len(weight)} rows") from None


def _summed_by_row(backend: Backend, values: Array, indices: Array, rows: int, padding: int) -> Array:
    """A table whose every row is the sum of the values with that index. Row `padding`, unless -1, is zero."""
    table = backend.full(values.dtype, (rows, values.shape[-1]), 0)
    backend.scatter(table, 0, indices, values, False, True, True, True)
    if padding >= 0:
        backend.assign(table[padding], backend.full(values.dtype, (), 0))
    return table


def _frequencies(backend: Backend, indices: Array) -> Array:
    flat = indices.reshape(-1)
    return (backend.xp.bincount(flat)[flat] if flat.size else flat.astype(np.int64)).reshape(*indices.shape, 1)


def _table_gradient(grad: Tensor, indices: Tensor, weight_shape: Shape, padding: int, by_frequency: bool) -> Tensor:
    return _sum_by_row(widened(grad) / _count(indices) if by_frequency else grad, indices, weight_shape[0], padding)


def _sparse_gradient(grad: Tensor, indices: Tensor, weight_shape: Shape, padding: int, by_frequency: bool) -> Tensor:
    if padding >= 0:
        grad, indices = grad[indices != padding], indices[indices != padding]
    rows, places = indices.unique(return_inverse=True)
    return _table_gradient(grad, places, rows._shape, -1, by_frequency)._as_rows_of(weight_shape, rows)


_look_up = Primitive("Embedding", _rows, inspects=True, weight=_table_gradient)
_look_up_sparsely = Primitive("SparseEmbedding", _rows, name="Embedding", inspects=True, weight=_sparse_gradient)
_count = Primitive("EmbeddingFrequencies", _frequencies, inspects=True)
_sum_by_row = Primitive(
    "EmbeddingBackward",
    _summed_by_row,
    inspects=True,
    values=lambda grad, indices, padding: where(
        (indices == padding).unsqueeze(-1), 0, _look_up(grad, indices, padding, False)
    ),
)


@no_grad()
def _renormalize(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> None:
    rows = widened(_look_up(weight, indices, -1, False))
    norms = rows.norm(norm_type, -1, True)
    if (norms > max_norm).any():  # a GPU reports a bad index at this read, before the table is changed
        weight[indices] = where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """Return the row of `weight` for each index in `input`. An index outside the table, or negative, is an error.

    Row `padding_idx` gets no gradient. With `max_norm`, the rows looked up are first scaled down to that norm, in
    `weight` itself. `scale_grad_by_freq` divides a row's gradient by how often `input` names it. With `sparse`
    the gradient is a COO matrix, which stores only the rows looked up.
    """
    if not (isinstance(input, Tensor) and isinstance(weight, Tensor)):
        check_tensors("embedding", input=input, weight=weight)
    if input.dtype is not dtypes.int64 and input.dtype is not dtypes.int32:
        raise RuntimeError(f"embedding: indices must be int64 or int32, got {describe(input)}")
    if weight.ndim != 2:
        raise RuntimeError(f"embedding: weight must be a matrix, got {describe(weight)}")
    padding = None if padding_idx is None else padding_row("embedding", padding_idx, weight._shape[0])
    if max_norm is not None:
        _renormalize(weight, input, max_norm, norm_type)
    look_up = _look_up_sparsely if sparse else _look_up
    return look_up(weight, input, -1 if padding is None else padding, bool(scale_grad_by_freq))


def _bags_of(backend: Backend, offsets: Array, count: int) -> Array:
    """The bag of each of so many indices."""
    if count and (not len(offsets) or offsets[0] != 0 or offsets[-1] > count or (offsets[1:] < offsets[:-1]).any()):
        raise ValueError(f"offsets must rise from 0 to at most {count}")
    return backend.xp.bincount(offsets, minlength=count + 1)[:count].cumsum() - 1 if count else offsets[:0].astype("i8")


_bag_numbers = Primitive("BagNumbers", _bags_of, name="embedding_bag", inspects=True)


def _largest_by_bag(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """Among equal elements the first takes the whole gradient. An empty bag picks a last row of zeros."""
    values, end = rows.detach(), len(rows)
    best = values.new_full((count, rows._shape[1]), -math.inf).index_reduce(0, bags, values, "amax")
    numbers = arange(end, dtype=dtypes.float64 if end >> 24 else dtypes.float32, device=rows.device).unsqueeze(1)
    places = where((values == best.index_select(0, bags)) | values.isnan(), numbers, end)
    firsts = places.new_full(best._shape, end).index_reduce(0, bags, places, "amin")
    return pad(rows, (0, 0, 0, 1)).gather(0, firsts.long())


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Return the "mean", "sum" or "max" of the `embedding`s in each bag of indices. An empty bag gives zeros.

    The bags are the rows of a matrix, or the runs of a vector that start at `offsets`, of which with
    `include_last_offset` the last is the end. `padding_idx` is in no bag. `per_sample_weights` weight a sum.
    """
    op = "embedding_bag"
    check_index(op, input)
    check_floating(op, weight)
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{op}: mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if input.ndim == 2 and offsets is None:
        count, bags = len(input), arange(len(input), device=input.device).repeat_interleave(input._shape[1])
    elif input.ndim == 1 and isinstance(offsets, Tensor) and offsets.ndim == 1 and len(offsets) >= include_last_offset:
        check_index(op, offsets)
        count, bags = len(offsets) - include_last_offset, _bag_numbers(offsets, len(input))
    else:
        raise ValueError(
            f"{op}: expected a matrix of indices, or a vector and a vector of offsets, got {describe(input)}"
        )
    indices = input.flatten()
    rows = widened(embedding(indices, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse))
    if per_sample_weights is not None:
        check_one_dtype(op, weight, per_sample_weights)
        if per_sample_weights._shape != input._shape:
            raise ValueError(f"{op}: per_sample_weights is {describe(per_sample_weights)}, for {describe(input)}")
        if mode != "sum":
            raise NotImplementedError(f"{op}: per_sample_weights needs the mode 'sum', not {mode!r}")
        rows = rows * per_sample_weights.reshape(len(rows), 1)
    if padding_idx is not None:  # what is in no bag goes to a spare one at the end
        bags = where(indices == padding_idx % len(weight), count, bags)
    if mode == "max":
        return narrowed(_largest_by_bag(rows, bags, count + 1)[:count], weight)
    sums = rows.new_zeros(count + 1, rows._shape[1]).index_add(0, bags, rows)[:count]
    if mode == "mean":
        sums = sums / rows.new_zeros(count + 1, 1).index_add(0, bags, rows.new_ones(len(rows), 1))[:count].clamp_min(1)
    return narrowed(sums, weight)


def padding_row(op: str, padding_idx: int | None, rows: int) -> int | None:
    """`padding_idx`, counted from the front."""
    if padding_idx is None:
        return None
    if not -rows <= operator.index(padding_idx) < rows:
        raise AssertionError(f"{op}: padding_idx {padding_idx} is out of range for {rows} rows")  # PyTorch's type
    return operator.index(padding_idx) % rows
