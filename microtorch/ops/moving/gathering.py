"""Reading and writing the elements that an index tensor or a mask names."""

from collections.abc import Callable
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import (
    Number,
    Operand,
    Shape,
    axis_of,
    check_index,
    check_one_dtype,
    check_tensors,
    widened,
)
from microtorch.ops.binding import method, op
from microtorch.ops.elementwise.arithmetic import scaled
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.moving.broadcasting import broadcast_tensors
from microtorch.ops.moving.indexing import pick, take_slices, unslice
from microtorch.ops.moving.mutation import Alteration, filling

__all__ = [
    "gather", "index_add", "index_copy", "index_fill", "index_select", "masked_fill", "masked_scatter", "masked_select",
    "scatter", "scatter_add", "take", "take_along_dim",
]  # fmt: skip


def _scattering(slices: bool, adds: bool, wraps: bool = False) -> Callable[..., None]:
    def change(backend: Backend, x: Array, values: Array, axis: int, index: Array, *, is_new: bool = False) -> None:
        backend.scatter(x, axis, index, values, wraps, slices, adds, is_new)

    return change


def _filling_gradient(grad: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    """An index that is repeated names its slice only once."""
    axis, index = arguments
    named = grad.new_zeros(grad._shape[axis], dtype=dtypes.bool_).index_fill(0, index, True)
    return where(named[(..., *[None] * (grad.ndim - axis - 1))], grad, 0)


def _elements_spread(backend: Backend, values: Array, axis: int, index: Array, wraps: bool, shape: Shape) -> Array:
    whole = backend.full(values.dtype, shape, 0)
    backend.scatter(whole, axis, index, values, wraps, False, True, True)
    return whole


def _filled_in_order(backend: Backend, x: Array, mask: Array, source: Array) -> Array:
    if (count := int(backend.xp.count_nonzero(mask))) > len(source):
        raise ValueError(f"the mask names {count} elements, but the source has only {len(source)}")
    backend.put(whole := backend.contiguous_copy(x), source[:count], (mask,), False)
    return whole


def _source_gradient(grad: Tensor, mask: Tensor, source_shape: Shape) -> Tensor:
    used = pick(grad, mask)
    return unslice(used, (slice(len(used)), ...), source_shape)


def _one_hot_rows(backend: Backend, classes: Array, num_classes: int) -> Array:
    count = num_classes
    if count < 1 or backend.kind == "cpu":  # otherwise a GPU checks as it scatters, and need not be waited for
        flat = classes.reshape(-1)
        least, most = (int(flat[flat.argmin()]), int(flat[flat.argmax()])) if flat.size else (0, -1)
        count = most + 1 if num_classes == -1 else num_classes
        if least < 0 or most >= count or count < 1:
            raise ValueError(f"classes {least} to {most} do not suit num_classes={num_classes}")
    rows = backend.full(classes.dtype, (*classes.shape, count), 0)
    backend.scatter(
        rows, classes.ndim, classes[..., None], backend.full(classes.dtype, (), 1), False, False, False, True
    )
    return rows


_gather: Primitive = Primitive(
    "Gather",
    "gather(x, axis, index, wraps)",
    inspects=True,
    x=lambda grad, axis, index, wraps, x_shape: _spread_elements(grad, axis, index, wraps, x_shape),
)
_spread_elements: Primitive = Primitive(
    "SpreadElements",
    _elements_spread,
    name="ScatterAdd",
    inspects=True,
    values=lambda grad, axis, index, wraps: _gather(grad, axis, index, wraps),
)
SCATTER: Alteration = Alteration(
    "Scatter",
    _scattering(slices=False, adds=False),
    x=lambda grad, arguments: SCATTER.on_a_copy(grad, filling("scatter", grad, 0), *arguments),
    values=lambda grad, arguments: _gather(grad, *arguments, False),
)
SCATTER_ADD = Alteration(
    "ScatterAdd",
    _scattering(slices=False, adds=True),
    contiguous=True,
    x=lambda grad: grad,
    values=lambda grad, arguments: _gather(grad, *arguments, False),
)
INDEX_ADD = Alteration(
    "IndexAdd",
    _scattering(slices=True, adds=True),
    contiguous=True,
    x=lambda grad: grad,
    values=lambda grad, arguments: take_slices(grad, *arguments, False),
)
INDEX_COPY: Alteration = Alteration(
    "IndexCopy",
    _scattering(slices=True, adds=False, wraps=True),
    "IndexPut",
    x=lambda grad, arguments: INDEX_COPY.on_a_copy(grad, filling("index_copy", grad, 0), *arguments),
    values=lambda grad, arguments: take_slices(grad, *arguments, True),
)
INDEX_FILL: Alteration = Alteration(
    "IndexFill",
    _scattering(slices=True, adds=False, wraps=True),
    "Where",
    x=lambda grad, arguments: INDEX_COPY.on_a_copy(grad, filling("index_fill", grad, 0), *arguments),
    values=_filling_gradient,
)
_masked_scatter = Primitive(
    "MaskedScatter",
    _filled_in_order,
    name="IndexPut",
    inspects=True,
    x=lambda grad, mask: where(mask, 0, grad),
    source=_source_gradient,
)
_one_hot = Primitive("one_hot", _one_hot_rows, inspects=True)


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


def _updated(op: str, alteration: Alteration, input: Tensor, axis: int, index: Tensor, values: Tensor) -> Tensor:
    """Apply a change by index: in place if `op` ends in "_"."""
    if alteration in (INDEX_COPY, INDEX_FILL) and index.is_cpu:  # as in `x[index]`, it may come from the host
        index = index.to(input.device)
    if op.endswith("_"):
        alteration.in_place(op, _with_a_dimension(input), values, axis, index)
        return input
    return _shaped(alteration.on_a_copy(_with_a_dimension(input), values, axis, index), input._shape)


def scattered_operands(op: str, input: Tensor, dim: int, index: Tensor, src: Tensor) -> tuple[int, Tensor, Tensor]:
    """The axis of a scatter, its index, and the part of the source that has the index's shape."""
    _, axis, places = _aligned(op, input, dim, index)
    check_one_dtype(op, input, src)
    values = _with_a_dimension(src) if places.numel() else src.flatten()[:0].view(places._shape)
    if values._shape != places._shape:
        if values.ndim != places.ndim or any(n > m for n, m in zip(places._shape, values._shape)):
            raise RuntimeError(f"{op}: the index, {describe(index)}, must fit in the source, {describe(src)}")
        values = values[tuple(map(slice, places._shape))]
    return axis, places, values


def _scatter_with(op: str, input: Tensor, dim: int, index: Tensor, src: Any, value: Any, reduce: str | None) -> Tensor:
    if reduce not in (None, "add"):
        raise NotImplementedError(f"{op}: reduce must be None or 'add', not {reduce!r}; scatter_reduce has the others")
    if (src is None) == (value is None):
        raise TypeError(f"{op}: expected either src or value")
    if not isinstance(src, Tensor):
        check_tensors(op, index=index)
        src = input.new_full((), value if src is None else src).expand(index._shape)
    return _updated(op, SCATTER_ADD if reduce else SCATTER, input, *scattered_operands(op, input, dim, index, src))


@op(remembered=True)
def gather(input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """Pick along `dim`: for matrices and `dim=0`, `result[i, j] = input[index[i, j], j]`."""
    if sparse_grad:
        raise NotImplementedError("gather: sparse gradients are not supported; pass sparse_grad=False")
    return _shaped(_gather(*_aligned("gather", input, dim, index), False), index._shape)


@op(remembered=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """Add `src` at the places that `gather` would read. A repeated index adds each time."""
    return _scatter_with("scatter_add", input, dim, index, src, None, "add")


@method
@remembered
def scatter_add_(self: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`scatter_add`, in place."""
    return _scatter_with("scatter_add_", self, dim, index, src, None, "add")


@op(remembered=True)
def scatter(
    input: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """Write `src`, a tensor or a number, at the places that `gather` would read."""
    return _scatter_with("scatter", input, dim, index, src, value, reduce)


@method
@remembered
def scatter_(
    self: Tensor, dim: int, index: Tensor, src: Any = None, *, value: Any = None, reduce: str | None = None
) -> Tensor:
    """`scatter`, in place."""
    return _scatter_with("scatter_", self, dim, index, src, value, reduce)


@op(remembered=True)
def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """`gather`, where the other dimensions broadcast. Without `dim`, both tensors are flattened."""
    check_index("take_along_dim", indices)
    if dim is None:
        return take(input, indices.flatten())
    if input.ndim != indices.ndim:
        raise RuntimeError(f"take_along_dim: expected one rank, got {describe(input)} and {describe(indices)}")
    axis = axis_of("take_along_dim", dim, input.ndim)
    shape = [-1 if i == axis else m if n == 1 else n for i, (n, m) in enumerate(zip(input._shape, indices._shape))]
    if any(n != m for i, (n, m) in enumerate(zip(input._shape, indices._shape)) if i != axis):
        input, indices = input.expand(shape), indices.expand(shape)
    return _shaped(_gather(*_aligned("take_along_dim", input, axis, indices), True), indices._shape)


@op(remembered=True)
def take(input: Tensor, index: Tensor) -> Tensor:
    """Pick from the flattened tensor."""
    check_index("take", index)
    return _shaped(take_slices(input.flatten(), 0, _with_a_dimension(index), True), index._shape)


def _slice_index(op: str, index: Tensor) -> Tensor:
    check_index(op, index)
    if index.ndim > 1:
        raise IndexError(f"{op}: the index must be a vector, got {describe(index)}")
    return _with_a_dimension(index)


@op(remembered=True)
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """Return the slices along `dim` that the vector `index` names."""
    axis, index = axis_of("index_select", dim, input.ndim), _slice_index("index_select", index)
    return take_slices(input, axis, index, False) if input._shape else take(input, index).view(())


def slice_operands(
    op: str, input: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Number = 1
) -> tuple[int, Tensor, Tensor]:
    axis, index = axis_of(op, dim, input.ndim), _slice_index(op, index)
    check_one_dtype(op, input, source)
    shape, values = input._shape or (1,), _with_a_dimension(source)
    if values._shape != (expected := (*shape[:axis], len(index), *shape[axis + 1 :])):
        raise RuntimeError(f"{op}: expected a source of shape {expected} for {describe(input)}, got {describe(source)}")
    return axis, index, values if alpha == 1 else scaled(op, widened(values), alpha, input.dtype)


@op(remembered=True)
def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """Add `alpha * source` to the slices along `dim` that `index` names. A repeated index adds each time."""
    return _updated("index_add", INDEX_ADD, input, *slice_operands("index_add", input, dim, index, source, alpha))


@method
@remembered
def index_add_(self: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1) -> Tensor:
    """`index_add`, in place."""
    return _updated("index_add_", INDEX_ADD, self, *slice_operands("index_add_", self, dim, index, source, alpha))


@op(remembered=True)
@composite("index_copy")
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """Write `source` to the slices along `dim` that `index` names."""
    return _updated("index_copy", INDEX_COPY, input, *slice_operands("index_copy", input, dim, index, source))


@method
@remembered
def index_copy_(self: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """`index_copy`, in place."""
    return _updated("index_copy_", INDEX_COPY, self, *slice_operands("index_copy_", self, dim, index, source))


def _filled(op: str, input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    axis, index = axis_of(op, dim, input.ndim), _slice_index(op, index)
    return _updated(op, INDEX_FILL, input, axis, index, filling(op, input, value))


@op(remembered=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """Set the slices along `dim` that `index` names to one number."""
    return _filled("index_fill", input, dim, index, value)


@method
@remembered
def index_fill_(self: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """`index_fill`, in place."""
    return _filled("index_fill_", self, dim, index, value)


def _check_mask(op: str, mask: Tensor) -> None:
    check_tensors(op, mask=mask)
    if mask.dtype is not dtypes.bool_:
        raise RuntimeError(f"{op}: expected a boolean mask, got {describe(mask)}")


@op(in_place=True, remembered=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """Return `value` where `mask` holds, and `input` elsewhere."""
    _check_mask("masked_fill", mask)
    plain = type(value) in (int, float) and input.dtype.is_floating_point
    filled = where(mask, value if plain else filling("masked_fill", input, value), input)
    return filled.contiguous()  # as in PyTorch, whatever the layout of the mask


@op(remembered=True)
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """Return the elements where `mask` holds, as a vector."""
    return pick(*_with_its_mask("masked_select", input, mask))


@op(in_place=True, remembered=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """Write the first elements of `source`, in order, where `mask` holds."""
    check_one_dtype("masked_scatter", input, source)
    return _masked_scatter(*_with_its_mask("masked_scatter", input, mask), source.flatten())


def _with_its_mask(op: str, input: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    _check_mask(op, mask)
    return (input, mask) if input._shape == mask._shape else broadcast_tensors(input, mask)


@remembered
def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Add a last dimension that is 1 at each element's class and 0 elsewhere. -1 counts up to the largest class."""
    check_tensors("one_hot", tensor=tensor)
    if tensor.dtype is not dtypes.int64:
        raise RuntimeError(f"one_hot: expected int64 classes, got {describe(tensor)}")
    return _one_hot(tensor, num_classes)
