"""Other shapes of the same memory."""

import math
from collections.abc import Sequence
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.attributes import CHANNELS_LAST, layout, memory_format as formats
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Shape, axes_of, axis_of, integers_of, is_empty
from microtorch.ops.binding import BOUND, attribute, bind, method, op
from microtorch.ops.moving.mutation import is_recorded

__all__ = [
    "broadcast_to", "clone", "detach", "flatten", "movedim", "permute", "ravel", "reshape", "squeeze", "swapaxes", "t",
    "transpose", "unflatten", "unsqueeze",
]  # fmt: skip

CONTIGUOUS = formats.contiguous_format  # looking a member up takes as long as a small op


def _inverse(order: Shape) -> Shape:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _read_as(backend: Backend, x: Array, dtype: dtypes.dtype) -> Array:
    result = x.view(dtype._numpy)
    if any(step % dtype.itemsize for step in (backend.address(result), *result.strides)):
        raise ValueError(f"its offset and its strides must be whole elements of {dtype}")
    return result


_view = Primitive("View", "view(x, shape)", view=True, x=lambda grad, x_shape: _reshape(grad, x_shape))
_reinterpret = Primitive("Reinterpret", _read_as, name="view", view=True)
_permute: Primitive = Primitive(
    "Permute",
    lambda backend, x, order: x.transpose(order),
    view=True,
    x=lambda grad, order: _permute(grad, _inverse(order)),
)
_transpose: Primitive = Primitive(
    "Transpose", lambda backend, x, i, j: x.swapaxes(i, j), view=True, x=lambda grad, i, j: _transpose(grad, i, j)
)
expand_to = Primitive("Expand", "expand(x, shape)", view=True, x=lambda grad: grad)
_clone = Primitive(
    "Clone",
    lambda backend, x, in_order: backend.contiguous_copy(x) if in_order else backend.copy(x),
    x=lambda grad: grad,
)


def _resolve(op: str, input: Tensor, shape: Shape) -> Shape:
    """Fill in a -1, and check the number of elements."""
    count, known = math.prod(input._shape), math.prod(shape)
    resolved = shape
    if known < 0 and shape.count(-1) == 1:
        unknown = shape.index(-1)
        resolved = (*shape[:unknown], count // -known, *shape[unknown + 1 :])
    if math.prod(resolved) != count or (resolved and min(resolved) < 0):
        raise RuntimeError(f"{op}: shape {shape} is invalid for {describe(input)}, which has {count} elements")
    return resolved


@remembered
def _reshape(input: Tensor, shape: Shape) -> Tensor:
    """`reshape`, for a shape known to be right."""
    if (
        input.layout is layout.strided
        and not input._form.flags.c_contiguous
        and input._backend.reshape(input._form, shape) is None
    ):
        input = _clone(input, True)
    return _view(input, shape)


@op(remembered=True)
def reshape(input: Tensor, *sizes: Any, shape: Sequence[int] | None = None) -> Tensor:
    """Return the elements in another shape, where one size may be -1: a view if the strides allow, else a copy."""
    return _reshape(input, _resolve("reshape", input, integers_of("reshape", sizes, shape)))


@method
@remembered
def view(self: Tensor, *shape: Any, size: Sequence[int] | None = None, dtype: dtypes.dtype | None = None) -> Tensor:
    """Return the same memory in another shape, or, given a dtype, read as that dtype."""
    if dtype is not None and (shape or size is not None):
        raise TypeError("view: give a shape or a dtype, not both")
    if dtype is not None or (len(shape) == 1 and isinstance(shape[0], dtypes.dtype)):
        return _reinterpret(self, dtypes.as_dtype("view", dtype or shape[0]))
    return _view(self, _resolve("view", self, integers_of("view", shape, size)))


@op(remembered=True)
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merge the dimensions from `start_dim` to `end_dim` into one."""
    shape = input._shape
    start, end = axis_of("flatten", start_dim, len(shape)), axis_of("flatten", end_dim, len(shape))
    if start > end:
        raise RuntimeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim} in {describe(input)}")
    if start == end and shape:
        return input
    return _reshape(input, (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :]))


@op(remembered=True)
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Split one dimension into several, of which one size may be -1."""
    axis, parts = axis_of("unflatten", dim, input.ndim), integers_of("unflatten", (sizes,))
    extent, known = input.size(axis), math.prod(parts)
    if known < 0 and parts.count(-1) == 1:
        parts = tuple(extent // -known if n == -1 else n for n in parts)
    if math.prod(parts) != extent or min(parts, default=-1) < 0:
        raise RuntimeError(f"unflatten: sizes {tuple(sizes)} do not make up dimension {dim} of {describe(input)}")
    return _view(input, (*input._shape[:axis], *parts, *input._shape[axis + 1 :]))


@op(remembered=True)
def ravel(input: Tensor) -> Tensor:
    """Return the elements as a contiguous vector."""
    return _view(input.contiguous(), (input.numel(),))


@op(remembered=True)
def squeeze(input: Tensor, dim: Dims = None, *more: int) -> Tensor:
    """Drop the dimensions of size 1, or those of them that are named."""
    dim = integers_of("squeeze", (dim, *more)) if more else dim
    axes = () if is_empty(dim) else axes_of("squeeze", dim, input.ndim)
    return _view(input, tuple(n for axis, n in enumerate(input._shape) if n != 1 or axis not in axes))


@op(remembered=True)
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Insert a dimension of size 1."""
    axis = axis_of("unsqueeze", dim, input.ndim + 1)
    return _view(input, (*input._shape[:axis], 1, *input._shape[axis:]))


@op(remembered=True)
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Put the dimensions in another order."""
    given = integers_of("permute", order, dims)
    return _permute(input, tuple(axis_of("permute", dim, input.ndim) for dim in given))


@op("moveaxis", remembered=True)
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """Move dimensions to new places. The others keep their order."""
    old, new = (
        [axis_of("movedim", dim, input.ndim) for dim in integers_of("movedim", (dims,))]
        for dims in (source, destination)
    )
    if not len(old) == len(new) == len(set(old)) == len(set(new)):
        raise RuntimeError(
            f"movedim: expected as many distinct sources as destinations, got {source} and {destination}"
        )
    moved, others = dict(zip(new, old)), (axis for axis in range(input.ndim) if axis not in old)
    return _permute(input, tuple(moved[axis] if axis in moved else next(others) for axis in range(input.ndim)))


@op("swapdims", remembered=True)
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swap two dimensions."""
    i, j = axis_of("transpose", dim0, input.ndim), axis_of("transpose", dim1, input.ndim)
    return _transpose(input, i, j) if input.ndim else _view(input, ())


@op(remembered=True)
def swapaxes(input: Tensor, axis0: int, axis1: int) -> Tensor:
    """`transpose`, under NumPy's name."""
    return transpose(input, axis0, axis1)


@op(remembered=True)
def t(input: Tensor) -> Tensor:
    """Transpose a matrix. Vectors and scalars stay as they are."""
    if input.ndim > 2:
        raise RuntimeError(f"t: expected at most 2 dimensions, got {describe(input)}")
    return transpose(input, 0, -1)


@attribute
def T(self: Tensor) -> Tensor:
    """The dimensions in reverse order."""
    return _transpose(self, 0, 1) if self.ndim == 2 else _permute(self, tuple(reversed(range(self.ndim))))


@attribute
@remembered
def mT(self: Tensor) -> Tensor:
    """The last two dimensions swapped."""
    if self.ndim < 2:
        raise RuntimeError(f"mT: expected at least 2 dimensions, got {describe(self)}")
    return transpose(self, -2, -1)


@method
@remembered
def expand(self: Tensor, *sizes: Any, size: Sequence[int] | None = None) -> Tensor:
    """Repeat along dimensions of size 1 and new leading ones, without a copy. A size of -1 keeps a dimension."""
    shape = integers_of("expand", sizes, size)
    current = (-1,) * (len(shape) - self.ndim) + self._shape
    return expand_to(self, tuple(old if new == -1 else new for new, old in zip(shape, current)))


@op(remembered=True)
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """Return `input.expand(size)`."""
    return expand(input, size)


@method
@remembered
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """Expand to another tensor's shape."""
    return expand(self, other.shape)


@method
@remembered
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """View in another tensor's shape."""
    return view(self, other.shape)


@method
@remembered
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """Reshape to another tensor's shape."""
    return reshape(self, other.shape)


def _with_channels_last(op: str, input: Tensor, memory_format: formats) -> Tensor:
    if input.ndim != (rank := CHANNELS_LAST[memory_format]):
        raise RuntimeError(f"{op}: {memory_format} is for {rank} dimensions, not {describe(input)}")
    return movedim(_clone(movedim(input, 1, -1), True), -1, 1)


@op(remembered=True)
def clone(input: Tensor, *, memory_format: formats = formats.preserve_format) -> Tensor:
    """Return a copy, through which gradients flow."""
    if memory_format in CHANNELS_LAST:
        return _with_channels_last("clone", input, memory_format)
    return _clone(input, memory_format is CONTIGUOUS)


@op(is_method=False)
def detach(input: Tensor) -> Tensor:
    """Return a tensor with the same memory and no history."""
    return input.detach()


@method
def is_contiguous(self: Tensor, memory_format: formats = formats.contiguous_format) -> bool:
    """Return whether the elements lie in memory without gaps: in row-major order, or with the channels last."""
    if memory_format is CONTIGUOUS or memory_format not in CHANNELS_LAST:
        return self._form.flags.c_contiguous
    rank = CHANNELS_LAST[memory_format]
    return self.ndim == rank and self._form.transpose(0, *range(2, rank), 1).flags.c_contiguous


@method
def contiguous(self: Tensor, memory_format: formats = formats.contiguous_format) -> Tensor:
    """Return this tensor if it is contiguous, else a copy that is."""
    if memory_format is CONTIGUOUS or memory_format not in CHANNELS_LAST:
        return self if self._form.flags.c_contiguous else _clone(self, True)
    return self if is_contiguous(self, memory_format) else _with_channels_last("contiguous", self, memory_format)


def bind_in_place(name: str) -> None:
    """Give Tensor the method that turns a tensor into this view of itself."""

    def change(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        recorded = is_recorded(self)
        if recorded and self.is_leaf:
            raise RuntimeError(f"{name}_: a leaf that requires grad cannot be changed by an in-place operation")
        if self.requires_grad and not recorded and not self.is_leaf:
            raise RuntimeError(f"{name}_: under no_grad, a tensor with history cannot change its shape")
        view = BOUND[name](self, *args, **kwargs)
        if self._base is None:
            self.data = view
        else:
            self._share(view)
        if recorded:
            self._take_history(view)
        self._tangents = view._tangents
        self._count_change()
        return self

    change.__name__, change.__doc__ = f"{name}_", f"`{name}`, in place."
    bind(f"{name}_", change)


for _name in ("squeeze", "unsqueeze", "swapaxes", "swapdims", "transpose", "t"):
    bind_in_place(_name)
