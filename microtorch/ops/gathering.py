"""Reading and writing the elements that an index tensor or a mask names."""

from typing import Any

from microtorch.backends import Array, Backend
from microtorch.backends.reference.moving import along
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Number, Operand, Shape, axis_of, check_index, check_tensors
from microtorch.ops.arithmetic import scaled
from microtorch.ops.binding import op
from microtorch.ops.comparison import where
from microtorch.ops.creation import arange
from microtorch.ops.indexing import take_slices

__all__ = [
    "gather", "index_add", "index_copy", "index_fill", "index_select", "masked_fill", "masked_scatter", "masked_select",
    "scatter", "scatter_add", "take", "take_along_dim",
]  # fmt: skip


def _scattered(backend: Backend, x: Array, axis: int, index: Array, values: Array) -> Array:
    whole = backend.copy(x)
    whole[backend.places(index, axis, x.shape[axis])] = values
    return whole


def _scatter_added(backend: Backend, x: Array, axis: int, index: Array, values: Array) -> Array:
    whole = backend.contiguous_copy(x)
    backend.add_elements(whole, axis, index, values)
    return whole


def _slices_added(backend: Backend, x: Array, axis: int, index: Array, values: Array) -> Array:
    whole = backend.contiguous_copy(x)
    backend.add_slices(whole, axis, index, values)
    return whole


def _gather_gradient(grad: Tensor, axis: int, index: Tensor, x_shape: Shape) -> Tensor:
    return _scatter_add(grad.new_zeros(()).expand(x_shape), axis, index, grad)


_gather = Primitive("Gather", "gather(x, axis, index)", x=_gather_gradient)
_scatter: Primitive = Primitive(
    "Scatter",
    _scattered,
    x=lambda grad, axis, index: _scatter(grad, axis, index, 0),
    values=lambda grad, axis, index: _gather(grad, axis, index),
)
_scatter_add: Primitive = Primitive(
    "ScatterAdd", _scatter_added, x=lambda grad: grad, values=lambda grad, axis, index: _gather(grad, axis, index)
)
_index_add = Primitive(
    "IndexAdd",
    _slices_added,
    x=lambda grad: grad,
    values=lambda grad, axis, index: take_slices(grad, axis, index, False),
)


def _with_a_dimension(x: Tensor) -> Tensor:
    return x if x._shape else x.view(1)


def _shaped(result: Tensor, shape: Shape) -> Tensor:
    return result if result._shape == shape else result.view(shape)


def _aligned(op: str, input: Tensor, dim: int, index: Tensor) -> tuple[Tensor, int, Tensor]:
    """The operands of a gather or a scatter, checked, and each with at least one dimension."""
    check_tensors(op, index=index)
    axis, x = axis_of(op, dim, input.ndim), _with_a_dimension(input)
    if not index.numel():
        return x, axis, index.long() if index.ndim == x.ndim else index.long().view([0] * x.ndim)
    check_index(op, index)
    places = _with_a_dimension(index)
    if places.ndim != x.ndim or any(n > m and i != axis for i, (n, m) in enumerate(zip(places._shape, x._shape))):
        raise RuntimeError(f"{op}: the index, {describe(index)}, must fit in {describe(input)} but for dimension {dim}")
    return x, axis, places


def _check_source(op: str, input: Tensor, source: Tensor) -> None:
    check_tensors(op, source=source)
    if source.dtype is not input.dtype:
        raise RuntimeError(f"{op}: expected one dtype, got {describe(input)} and {describe(source)}")


def _scatter_with(primitive: Primitive, op: str, input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    x, axis, places = _aligned(op, input, dim, index)
    _check_source(op, input, src)
    values = _with_a_dimension(src) if places.numel() else src.flatten()[:0].view(places._shape)
    if values._shape != places._shape:
        if values.ndim != places.ndim or any(n > m for n, m in zip(places._shape, values._shape)):
            raise RuntimeError(f"{op}: the index, {describe(index)}, must fit in the source, {describe(src)}")
        values = values[tuple(map(slice, places._shape))]
    return _shaped(primitive(x, axis, places, values), input._shape)


@op()
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """Pick along `dim`: for matrices and `dim=0`, `result[i, j] = input[index[i, j], j]`."""
    if sparse_grad:
        raise NotImplementedError("gather: sparse gradients are not supported; pass sparse_grad=False")
    return _shaped(_gather(*_aligned("gather", input, dim, index)), index._shape)


@op(in_place=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Add `src` at the places that `gather` would read. A repeated index adds each time."""
    return _scatter_with(_scatter_add, "scatter_add", input, dim, index, src)


@op(in_place=True)
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """Write `src`, a tensor or a number, at the places that `gather` would read."""
    if reduce not in (None, "add"):
        raise NotImplementedError(f"scatter: reduce must be None or 'add', not {reduce!r}")
    if not isinstance(src, Tensor):
        check_tensors("scatter", index=index)
        src = input.new_full((), value if src is None else src).expand(index._shape)
    return _scatter_with(_scatter_add if reduce else _scatter, "scatter", input, dim, index, src)


@op()
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, where the other dimensions broadcast. Without `dim`, both tensors are flattened."""
    check_index("take_along_dim", indices)
    if dim is None:
        return take(input, indices.flatten())
    if input.ndim != indices.ndim:
        raise RuntimeError(f"take_along_dim: expected one rank, got {describe(input)} and {describe(indices)}")
    axis = axis_of("take_along_dim", dim, input.ndim)
    shape = [-1 if i == axis else m if n == 1 else n for i, (n, m) in enumerate(zip(input._shape, indices._shape))]
    indices = where(indices < 0, indices + input._shape[axis], indices)
    return gather(input.expand(shape), axis, indices.expand(shape))


@op()
def take(input: Tensor, index: Tensor) -> Tensor:
    """Pick from the flattened tensor."""
    check_index("take", index)
    return _shaped(take_slices(input.flatten(), 0, _with_a_dimension(index), True), index._shape)


def _slice_index(op: str, index: Tensor) -> Tensor:
    check_index(op, index)
    if index.ndim > 1:
        raise IndexError(f"{op}: the index must be a vector, got {describe(index)}")
    return _with_a_dimension(index)


@op()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the slices along `dim` that the vector `index` names."""
    axis, index = axis_of("index_select", dim, input.ndim), _slice_index("index_select", index)
    return take_slices(input, axis, index, False) if input._shape else take(input, index).view(())


def _slices(op: str, input: Tensor, dim: int, index: Tensor, source: Tensor) -> tuple[Tensor, int, Tensor, Tensor]:
    axis, index = axis_of(op, dim, input.ndim), _slice_index(op, index)
    _check_source(op, input, source)
    x, values = _with_a_dimension(input), _with_a_dimension(source)
    if values._shape != (expected := (*x._shape[:axis], len(index), *x._shape[axis + 1 :])):
        raise RuntimeError(f"{op}: expected a source of shape {expected} for {describe(input)}, got {describe(source)}")
    return x, axis, index, values


@op(in_place=True)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """Add `alpha * source` to the slices along `dim` that `index` names. A repeated index adds each time."""
    x, axis, index, values = _slices("index_add", input, dim, index, source)
    return _shaped(
        _index_add(x, axis, index, values if alpha == 1 else scaled("index_add", values, alpha, x.dtype)), input._shape
    )


@op(in_place=True)
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Write `source` to the slices along `dim` that `index` names."""
    x, axis, index, values = _slices("index_copy", input, dim, index, source)
    result = x.clone()
    result[along(axis, index)] = values
    return _shaped(result, input._shape)


def _fill_value(op: str, input: Tensor, value: Operand) -> Tensor:
    if not isinstance(value, Tensor):
        return input.new_full((), value)
    if value.ndim:
        raise RuntimeError(f"{op}: expected a number or a tensor without dimensions, got {describe(value)}")
    return value.to(input)


@op(in_place=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """Set the slices along `dim` that `index` names to one number."""
    axis, x = axis_of("index_fill", dim, input.ndim), _with_a_dimension(input)
    named = x.new_zeros(x._shape[axis], dtype=dtypes.bool_)
    named[_slice_index("index_fill", index)] = True
    mask = named[(..., *[None] * (x.ndim - axis - 1))]
    return _shaped(where(mask, _fill_value("index_fill", input, value), x), input._shape)


def _check_mask(op: str, mask: Tensor) -> None:
    check_tensors(op, mask=mask)
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"{op}: expected a boolean mask, got {describe(mask)}")


@op(in_place=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Return `value` where `mask` holds, and `input` elsewhere."""
    _check_mask("masked_fill", mask)
    plain = type(value) in (int, float) and input.dtype.is_floating_point
    return where(mask, value if plain else _fill_value("masked_fill", input, value), input)


def _broadcast(op: str, input: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    _check_mask(op, mask)
    whole = where(mask, input, input)
    return whole, mask.expand(whole._shape)


@op()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Return the elements where `mask` holds, as a vector."""
    whole, mask = _broadcast("masked_select", input, mask)
    return whole[mask]


@op(in_place=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Write the first elements of `source`, in order, where `mask` holds."""
    _check_source("masked_scatter", input, source)
    whole, mask = _broadcast("masked_scatter", input, mask)
    if (count := int(mask.sum())) > source.numel():
        raise RuntimeError(f"masked_scatter: the mask names {count} elements, but the source is {describe(source)}")
    whole[mask] = source.flatten()[:count]
    return whole


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Add a last dimension that is 1 at each element's class and 0 elsewhere. -1 counts up to the largest class."""
    check_tensors("one_hot", tensor=tensor)
    if tensor.dtype is not dtypes.int64:
        raise RuntimeError(f"one_hot: expected int64 classes, got {describe(tensor)}")
    least, most = (int(tensor.min()), int(tensor.max())) if tensor.numel() else (0, -1)
    count = most + 1 if num_classes == -1 else num_classes
    if least < 0 or most >= count or count < 1:
        raise RuntimeError(
            f"one_hot: classes {least} to {most} in {describe(tensor)} do not suit num_classes={num_classes}"
        )
    return (tensor.unsqueeze(-1) == arange(count, device=tensor.device)).long()
