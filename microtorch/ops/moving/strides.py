"""Ops that see a tensor as strides into its storage: all of the memory that it is a view of."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Unpack

from microtorch.backends import Array, Backend
from microtorch.core.attributes import memory_format as formats
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, current_recorder, describe, is_grad_enabled
from microtorch.ops.arguments import Shape, check_one_dtype, check_tensors, integers_of
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import Options, empty, like
from microtorch.ops.moving.mutation import Window, read_window, spread_window
from microtorch.ops.moving.views import bind_in_place

__all__ = ["as_strided", "as_strided_scatter", "empty_strided", "resize_as_"]


def _reach(shape: Shape, strides: Shape) -> range:
    """The elements, counted from a view's first, that it spans."""
    steps = [(n - 1) * stride for n, stride in zip(shape, strides)]
    return range(sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps) + (0 not in shape))


def _restrided(backend: Backend, x: Array, shape: Shape, strides: Shape, shift: int, x_strides: Shape) -> Array:
    size, storage = x.itemsize, backend.storage(x)
    if 0 in shape:
        return backend.strided(x, shape, [stride * size for stride in strides])
    first = backend.address(x) + shift * size
    if first < storage.start or first + _reach(shape, strides).stop * size > storage.stop:
        offset, length = (first - storage.start) // size, len(storage) // size
        raise ValueError(f"shape {shape}, strides {strides} and offset {offset} leave a storage of {length} elements")
    start = backend.strided(x, (2,), (shift * size,))[1:] if shift else x
    return backend.strided(start, shape, [stride * size for stride in strides])


def _window(length: int, first: int, shape: Shape, strides: Shape, of: Tensor) -> Window:
    """Where a view lies in a vector of `length` elements."""
    size, dtype = of.dtype.itemsize, of.dtype._numpy
    return Window((length,), (size,), dtype, first * size, shape, tuple(stride * size for stride in strides), dtype)


def _restrided_gradient(grad: Tensor, strides: Shape, shift: int, x_shape: Shape, x_strides: Shape) -> Tensor:
    """The gradient is summed for each place in memory, and shared among the elements of `x` that lie there."""
    if not grad.numel() or 0 in x_shape:
        return grad.new_zeros(x_shape)
    own = _reach(x_shape, x_strides)
    start, stop = min(own.start, shift), max(own.stop, shift + _reach(grad._shape, strides).stop)
    sums = spread_window(grad, _window(stop - start, shift - start, grad._shape, strides, grad))
    window = _window(stop - start, -start, x_shape, x_strides, grad)
    if window.reach_if_overlapping():
        sums = sums / spread_window(grad.new_ones(x_shape), window).real.clamp_min(1)
    return read_window(sums, window)


# Whether it raises depends on the memory around its operand, which the operand's shape and strides do not show.
_as_strided = Primitive("AsStrided", _restrided, name="as_strided", view=True, inspects=True, x=_restrided_gradient)


def _geometry(op: str, size: Sequence[int], stride: Sequence[int]) -> tuple[Shape, Shape]:
    shape, strides = integers_of(op, (size,)), integers_of(op, (stride,))
    if len(shape) != len(strides) or min((*shape, *strides), default=0) < 0:
        raise RuntimeError(f"{op}: expected a stride for each size, and nothing negative, got {shape} and {strides}")
    return shape, strides


def storage_span(x: Tensor) -> range:
    """The addresses of a tensor's storage. A trace is told, since its arguments lie elsewhere at each call."""
    if (recorder := current_recorder()) is not None:
        recorder.note(x, "storage")
    return x._backend.storage(x._array)


def spans_its_storage(x: Tensor) -> bool:
    return len(_reach(x._shape, x.stride())) * x.dtype.itemsize == len(x._backend.storage(x._array))


@method
def storage_offset(self: Tensor) -> int:
    """Return how many elements of the storage lie before this tensor's first."""
    return (self.data_ptr() - storage_span(self).start) // self.dtype.itemsize


@op()
def as_strided(input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None) -> Tensor:
    """Return the view with these sizes and strides, from this offset in the storage or else from the tensor's own."""
    shift = 0 if storage_offset is None else operator.index(storage_offset) - input.storage_offset()
    return _as_strided(input, *_geometry("as_strided", size, stride), shift, input.stride())


bind_in_place("as_strided")


@op()
def as_strided_scatter(
    input: Tensor, src: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """Return a copy that has `src` in place of that `as_strided` view."""
    check_tensors("as_strided_scatter", src=src)
    if input._batch is not None:
        raise RuntimeError("as_strided_scatter: under vmap, the samples have no storage of their own")
    if src._shape != _geometry("as_strided_scatter", size, stride)[0]:
        raise RuntimeError(f"as_strided_scatter: expected a source of shape {tuple(size)}, got {describe(src)}")
    whole = as_strided(input, [len(storage_span(input)) // input.dtype.itemsize], [1], 0).clone()
    own = input.storage_offset()
    as_strided(whole, size, stride, own if storage_offset is None else storage_offset).copy_(src)
    return read_window(whole, _window(len(whole), own, input._shape, input.stride(), input))


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """Return a tensor with these strides, whose elements are not set."""
    shape, strides = _geometry("empty_strided", size, stride)
    storage = empty(_reach(shape, strides).stop * (0 not in shape), **options)
    return as_strided(storage, shape, strides).detach().requires_grad_(storage.requires_grad)


@method
def new_empty_strided(self: Tensor, size: Sequence[int], stride: Sequence[int], **options: Unpack[Options]) -> Tensor:
    """`empty_strided`, with this tensor's dtype and device."""
    return empty_strided(size, stride, **like(self, options))


@method
def resize_(self: Tensor, *sizes: Any, memory_format: formats = formats.contiguous_format) -> Tensor:
    """Read the storage from this tensor's first element on in another shape. Elements past its end are not set.

    A storage that is too short is replaced, and other views keep the old one.
    """
    shape = integers_of("resize_", sizes)
    if shape == self._shape:
        return self
    if self.requires_grad:
        raise RuntimeError(f"resize_: {describe(self)} requires grad, so it cannot take the shape {shape}")
    fresh = self.new_empty(shape, memory_format=memory_format)
    room = (storage_span(self).stop - self.data_ptr()) // self.dtype.itemsize
    if room >= math.prod(shape):
        return set_(self, as_strided(self.detach(), shape, fresh.stride()))
    as_strided(fresh, [room], [1]).copy_(as_strided(self.detach(), [room], [1]))
    return set_(self, fresh)


@method
def resize_as_(self: Tensor, the_template: Tensor, *, memory_format: formats = formats.contiguous_format) -> Tensor:
    """`resize_`, to another tensor's shape."""
    return resize_(self, the_template.shape, memory_format=memory_format)


@method
def set_(
    self: Tensor,
    source: Any = None,
    storage_offset: int = 0,
    size: Sequence[int] | None = None,
    stride: Sequence[int] | None = None,
) -> Tensor:
    """Become another tensor's twin, or a view of a storage with this offset, size and stride, or else empty."""
    if size is None and (storage_offset or stride is not None):
        raise TypeError("set_: an offset or a stride needs a size")
    source = self.new_empty(0) if source is None else source
    if hasattr(source, "untyped"):
        elements = source._elements
        whole = elements[: len(elements) - len(elements) % self.itemsize]
        source = elements if hasattr(source, "dtype") else whole.view(self.dtype)
    check_one_dtype("set_", self, source)
    if size is not None:
        stride = stride or [math.prod(max(n, 1) for n in size[axis + 1 :]) for axis in range(len(size))]
        source = as_strided(source.detach(), size, stride, source.storage_offset() + storage_offset)
    if self.requires_grad and is_grad_enabled():
        raise RuntimeError(f"set_: {describe(self)} requires grad; call this under no_grad")
    self.data = source
    self._count_change()
    return self


@method
def is_set_to(self: Tensor, tensor: Tensor) -> bool:
    """Return whether the two are the same view of the same memory."""
    check_tensors("is_set_to", tensor=tensor)
    return (self.data_ptr(), self._shape, self.stride()) == (tensor.data_ptr(), tensor._shape, tensor.stride())
