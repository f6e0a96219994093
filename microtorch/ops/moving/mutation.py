"""Changing tensors in place, and keeping the history of views and their bases true when that happens.

A view's place in its base is a window: an offset, a shape and strides, in bytes. Writing through a view makes the
base the result of "Overwrite", and each view of that base a fresh "Window" onto it when it is next used.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core.attributes import layout
from microtorch.core.dtypes import can_cast
from microtorch.core.grad_mode import enable_grad
from microtorch.core.primitive import Primitive, check_memory
from microtorch.core.tensor import Tensor, describe, is_grad_enabled, type_name
from microtorch.ops.arguments import Operand, Shape, broadcasts_to
from microtorch.ops.binding import method


class Window(NamedTuple):
    base_shape: Shape
    base_strides: Shape
    base_dtype: np.dtype
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype

    @classmethod
    def of(cls, view: Tensor, base: Tensor) -> "Window":
        inner, outer = view._array, base._array
        offset = view._backend.address(inner) - base._backend.address(outer) if inner.size else 0
        return cls(outer.shape, outer.strides, outer.dtype, offset, inner.shape, inner.strides, inner.dtype)

    def lay_out(self, backend: Backend) -> tuple[Array, Array]:
        """New zeros with the base's layout, and the window onto them."""
        reaches = [(n - 1) * stride for n, stride in zip(self.base_shape, self.base_strides) if n]
        start = -sum(reach for reach in reaches if reach < 0)
        memory = backend.xp.zeros(sum(map(abs, reaches)) + self.base_dtype.itemsize, np.uint8)

        def view(at: int, dtype: np.dtype, shape: Shape, strides: Shape) -> Array:
            return backend.strided(memory[at : at + dtype.itemsize].view(dtype), shape, strides)

        base = view(start, self.base_dtype, self.base_shape, self.base_strides)
        return base, view(start + self.offset, self.dtype, self.shape, self.strides)


def _read(backend: Backend, base: Array, window: Window) -> Array:
    whole, part = window.lay_out(backend)
    backend.assign(whole, base)
    return part.copy()


def _spread(backend: Backend, values: Array, window: Window) -> Array:
    """Zeros but for `values`, which add up where the window meets an element more than once."""
    whole, part = window.lay_out(backend)
    reach, overlaps = part.itemsize, False
    for stride, n in sorted((abs(stride), n) for stride, n in zip(window.strides, window.shape) if n > 1):
        overlaps, reach = overlaps or stride < reach, reach + stride * (n - 1)
    if overlaps:
        # Each element of the window takes the whole sum for its place, so that 16-bit floats are rounded once.
        places = sum(at * (stride // part.itemsize) for at, stride in zip(backend.grid(window.shape), window.strides))
        sums = backend.xp.zeros(reach // part.itemsize, values.dtype)
        backend.scatter_add(sums, places, values)
        part[...] = sums[places]
    else:
        backend.assign(part, values)
    return whole


def _overwritten(backend: Backend, base: Array, values: Array, window: Window) -> Array:
    whole, part = window.lay_out(backend)
    backend.assign(whole, base)
    part[...] = values
    return whole


def _written(backend: Backend, base: Array, values: Array, window: Window) -> Array:
    return base  # which holds the values already: the call is made for the history that it records


_spread_window: Primitive = Primitive("Spread", _spread, values=lambda grad, window: _read_window(grad, window))
_read_window: Primitive = Primitive(
    "ReadWindow", _read, name="Window", base=lambda grad, window: _spread_window(grad, window)
)
_window = Primitive(
    "Window", lambda backend, base, view, window: view, base=lambda grad, window: _spread_window(grad, window)
)
_OVERWRITE_RULES: dict[str, Any] = {
    "base": lambda grad, window: _overwrite(grad, 0, window),
    "values": lambda grad, window: _read_window(grad, window),
}
_overwrite: Primitive = Primitive("Overwrite", _overwritten, **_OVERWRITE_RULES)
_note_overwrite = Primitive("NoteOverwrite", _written, name="Overwrite", **_OVERWRITE_RULES)
_note_copy = Primitive(
    "NoteCopy",
    lambda backend, old, new: old,
    name="Copy",
    old=lambda grad: grad.new_zeros(grad.shape),
    new=lambda grad: grad,
)
_write = Primitive("Write", "assign(destination, values)", writes="destination", labelled=True)


@method
def _replay_view(self: Tensor) -> None:
    assert self._base is not None
    if self._base.layout is not layout.strided:
        return  # its history never changes in place
    with enable_grad():
        self._take_history(_window(self._base, self._array, Window.of(self, self._base)))


def is_recorded(destination: Tensor, *sources: Any) -> bool:
    return is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in (destination, *sources))


def check_writable(op: str, destination: Tensor, recorded: bool) -> None:
    base = destination._base
    if recorded and (destination if base is None else base).layout is not layout.strided:
        raise RuntimeError(f"{op}: a sparse tensor's values cannot be changed in place while history is recorded")
    check_memory(op, destination)
    if not recorded:
        return
    if any(x is not None and x.requires_grad and x.is_leaf for x in (destination, base)):
        raise RuntimeError(
            f"{op}: a leaf that requires grad, or a view of one, cannot be changed by an in-place operation"
        )
    if destination._is_untracked_view:
        raise RuntimeError(
            f"{op}: a view made under no_grad or by a Function cannot be changed in place while history is recorded"
        )


def write(op: str, destination: Tensor, values: Tensor, history_is_whole: bool = False) -> Tensor:
    """Copy `values` into `destination`, broadcasting and converting them.

    `history_is_whole` says that they were computed from the destination, so they carry all of its history.
    """
    recorded = is_recorded(destination, values)
    check_writable(op, destination, recorded)
    if values._backend is not destination._backend:
        values = values.to(destination.device)
    if destination.layout is not layout.strided:
        _write(op, destination, values)
        return destination
    if values.layout is not layout.strided:
        values = values.to_dense()
    if not broadcasts_to(values, destination._shape):
        raise RuntimeError(f"{op}: cannot broadcast {describe(values)} into {describe(destination)}")
    base = destination._base
    if not recorded or not (destination.dtype.is_floating_point or destination.dtype.is_complex):
        history = None
    elif base is not None:
        history = _note_overwrite(base, values, Window.of(destination, base))
    elif history_is_whole and values.dtype is destination.dtype:
        history = values
    else:
        history = _note_copy(destination, values)
    _write(op, destination, values)
    if history is not None:
        (destination if base is None else base)._take_history(history)
    return destination


def _check_fits(op: str, result: Tensor, destination: Tensor) -> None:
    if not can_cast(result.dtype, destination.dtype):
        raise RuntimeError(f"{op}: the result, {describe(result)}, can't be cast to {destination.dtype}")


@method
def _change(
    self: Tensor, op: str, function: Callable[..., Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """The in-place form of any op."""
    if is_recorded(self, *args, *kwargs.values()):
        check_writable(op, self, True)
        old = self.clone()  # the op may save its operands, and this one is about to change
        result = function(old, *(old if x is self else x for x in args), **kwargs)
    else:
        result = function(self, *args, **kwargs)
    _check_fits(op, result, self)
    if result._shape != self._shape:
        raise RuntimeError(f"{op}: the result, {describe(result)}, does not fit {describe(self)}")
    return write(op, self, result, history_is_whole=True)


@method
def _copy_to(self: Tensor, out: Tensor, op: str) -> Tensor:
    """The `out=` of any op. The result is complete before it is copied, so `out` may be one of the operands."""
    if not isinstance(out, Tensor):
        raise TypeError(f"{op}: out must be a Tensor, not {type_name(out)}")
    if is_recorded(out, self):
        raise RuntimeError(f"{op}: out= does not support automatic differentiation, but an argument requires grad")
    if out._backend is not self._backend:
        raise RuntimeError(f"{op}: the result is on {self.device}, but out is on {out.device}")
    _check_fits(op, self, out)
    if out._shape != self._shape:
        if out._array.size:
            raise RuntimeError(
                f"{op}: the result is {describe(self)}, but out is {describe(out)}; only an empty out is resized"
            )
        out.data = out.new_empty(self._shape)
    return write(op, out, self)


def filling(op: str, like: Tensor, value: Operand) -> Tensor:
    """A number to fill a tensor with, in its dtype and on its device."""
    if not isinstance(value, Tensor):
        return like.new_full((), value)
    if value.ndim:
        raise RuntimeError(f"{op}: expected a number or a tensor without dimensions, got {describe(value)}")
    return value.to(like)


@method
def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Copy `src` into this tensor, broadcasting it and converting its dtype and device."""
    return write("copy_", self, src) if isinstance(src, Tensor) else fill_(self, src)


@method
def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to a number."""
    return write("fill_", self, filling("fill_", self, value))


@method
def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill_(self, 0)
