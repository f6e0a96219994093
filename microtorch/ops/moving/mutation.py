"""Changing tensors in place, and keeping the history of views and their bases true when that happens.

A view's place in its base is a window: an offset, a shape and strides, in bytes. Writing through a view makes the
base the result of "Overwrite", and each view of that base a fresh "Window" onto it when it is next used.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core.attributes import layout
from microtorch.core.dtypes import can_cast
from microtorch.core.grad_mode import enable_grad
from microtorch.core.levels import levels
from microtorch.core.primitive import Primitive, check_memory
from microtorch.core.recording import Origin
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe, is_grad_enabled, type_name
from microtorch.ops.arguments import Operand, Shape, broadcasts_to
from microtorch.ops.binding import method
from microtorch.ops.making.creation import full_of

STRIDED = layout.strided  # looking a member up takes as long as a small op
PLAIN_NUMBERS = (float, int, bool)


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
        is_empty = not inner.size or (view._batch is not None and 0 in view._batch._shape)  # a sample then lies nowhere
        offset = 0 if is_empty else view._backend.address(inner) - base._backend.address(outer)
        return cls(outer.shape, outer.strides, outer.dtype, offset, inner.shape, inner.strides, inner.dtype)

    def stacked(self, count: int) -> "Window":
        """The same window onto each of so many bases, which lie one after another."""
        step = self._extent()[1]
        return self._replace(
            base_shape=(count, *self.base_shape),
            base_strides=(step, *self.base_strides),
            shape=(count, *self.shape),
            strides=(step, *self.strides),
        )

    def new_base(self, backend: Backend, zeros: bool) -> Array:
        """A new array with the base's layout."""
        start, length = self._extent()
        make = (lambda shape, dtype: backend.full(dtype, shape, 0)) if zeros else backend.xp.empty
        if length == math.prod(self.base_shape) * self.base_dtype.itemsize:
            plain = make(self.base_shape, self.base_dtype)
            if plain.strides == self.base_strides:
                return plain  # it owns its memory, so the engine may keep it as a gradient
        else:
            plain = make((-(-length // self.base_dtype.itemsize),), self.base_dtype)
        first = plain.reshape(-1).view(np.uint8)[start : start + self.base_dtype.itemsize].view(self.base_dtype)
        return backend.strided(first, self.base_shape, self.base_strides)

    def copy_of(self, backend: Backend, base: Array) -> Array:
        """The values of `base`, in the layout of the one that the window was taken from."""
        backend.assign(whole := self.new_base(backend, zeros=False), base)
        return whole

    def onto(self, backend: Backend, base: Array) -> Array:
        """The window, as a view of an array that has the base's layout."""
        start, length = self._extent()
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides)]
        low, high = (start + self.offset + sum([side(reach, 0) for reach in reaches]) for side in (min, max))
        if 0 not in self.shape and (low < 0 or high + self.dtype.itemsize > length):
            raise ValueError("a view from as_strided reaches beyond its tensor, and either was changed in place")
        lowest = base[(*[slice(None, None, -1 if stride < 0 else 1) for stride in base.strides], ...)]
        memory = backend.strided(lowest, (-(-length // base.itemsize),), (base.itemsize,)).view(np.uint8)
        first = memory[start + self.offset :][: self.dtype.itemsize].view(self.dtype)
        return backend.strided(first, self.shape, self.strides)

    def reach_if_overlapping(self) -> int:
        """The bytes that the window spans, if it may meet an element more than once, and otherwise 0."""
        reach, overlaps = self.dtype.itemsize, False
        for stride, n in sorted((abs(stride), n) for stride, n in zip(self.strides, self.shape) if n > 1):
            overlaps, reach = overlaps or stride < reach, reach + stride * (n - 1)
        return reach * overlaps

    def _extent(self) -> tuple[int, int]:
        """The bytes of the base's memory that lie before its first element, and those that it spans in all."""
        reaches = [(n - 1) * stride for n, stride in zip(self.base_shape, self.base_strides) if n]
        return -sum([reach for reach in reaches if reach < 0]), sum(map(abs, reaches)) + self.base_dtype.itemsize


def _read(backend: Backend, base: Array, window: Window) -> Array:
    is_laid_out = base.strides == window.base_strides and base.size
    return backend.contiguous_copy(window.onto(backend, base if is_laid_out else window.copy_of(backend, base)))


def _spread(backend: Backend, values: Array, window: Window) -> Array:
    """Zeros but for `values`, which add up where the window meets an element more than once."""
    whole = window.new_base(backend, zeros=True)
    part = window.onto(backend, whole)
    if reach := window.reach_if_overlapping():
        # Each element of the window takes the whole sum for its place, so that 16-bit floats are rounded once.
        places = sum(at * (stride // part.itemsize) for at, stride in zip(backend.grid(window.shape), window.strides))
        sums = backend.full(values.dtype, (reach // part.itemsize,), 0)
        backend.scatter_add(sums, places, values)
        part[...] = sums[places]
    else:
        backend.assign(part, values)
    return whole


def _cleared(backend: Backend, base: Array, window: Window) -> Array:
    whole = window.copy_of(backend, base)
    backend.assign(window.onto(backend, whole), backend.full(window.dtype, (), 0))
    return whole


def _written(backend: Backend, base: Array, values: Array, window: Window) -> Array:
    return base  # which holds the values already: the call is made for the history that it records


spread_window: Primitive = Primitive("Spread", _spread, values=lambda grad, window: read_window(grad, window))
read_window: Primitive = Primitive(
    "ReadWindow", _read, name="Window", base=lambda grad, window: spread_window(grad, window)
)
_window = Primitive(
    "Window", lambda backend, base, view, window: view, base=lambda grad, window: spread_window(grad, window)
)
_clear_window: Primitive = Primitive("Overwrite", _cleared, base=lambda grad, window: _clear_window(grad, window))
_note_overwrite = Primitive(
    "NoteOverwrite",
    _written,
    name="Overwrite",
    base=lambda grad, window: _clear_window(grad, window),
    values=lambda grad, window: read_window(grad, window),
)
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
    if self._base.layout is not STRIDED:
        return  # its history never changes in place
    with enable_grad():
        window = Window.of(self, self._base)
        if self._batch is None:
            self._take_history(_window(self._base, self._array, window))
        else:  # under vmap this is the sample's history alone, and the batch sees to its own
            self._take_history(_window.claim((self._base, None, window), self._alias()))


def is_recorded(*operands: Any) -> bool:
    if is_grad_enabled():
        for x in operands:
            if isinstance(x, Tensor) and x.requires_grad:
                return True
    return False


def is_differentiated(*operands: Any) -> bool:
    """Whether a result of these needs a derivative, in either mode. If not, an op may take a way that has none."""
    return is_recorded(*operands) or (bool(levels.tangents) and any(map(_has_tangent, operands)))


def _has_tangent(x: Any) -> bool:
    return isinstance(x, Tensor) and bool(x._tangents or _has_tangent(x._base) or _has_tangent(x._batch))


def check_writable(op: str, destination: Tensor, recorded: bool) -> None:
    base = destination._base
    if recorded and (destination if base is None else base).layout is not STRIDED:
        raise RuntimeError(f"{op}: a sparse tensor's values cannot be changed in place while history is recorded")
    check_memory(op, destination)
    if not recorded:
        return
    if any(x is not None and x.requires_grad and x.is_leaf for x in (destination, base)):
        raise RuntimeError(
            f"{op}: a leaf that requires grad, or a view of one, cannot be changed by an in-place operation"
        )
    if type(_root_of(destination).grad_fn) is Origin:
        raise RuntimeError(
            f"{op}: the argument that a transform differentiates by cannot be changed in place; clone() it"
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
    if recorded:
        check_writable(op, destination, True)
    if values._backend is not destination._backend:
        values = values.to(destination.device)
    if destination.layout is not STRIDED:
        check_memory(op, destination)
        _write(op, destination, values)
        return destination
    if values.layout is not STRIDED:
        values = values.to_dense()
    if values._shape and values._shape != destination._shape and not broadcasts_to(values, destination._shape):
        raise RuntimeError(f"{op}: cannot broadcast {describe(values)} into {describe(destination)}")
    history = _history(destination, values, history_is_whole) if recorded else None
    _write(op, destination, values)
    if history is not None:
        _root_of(destination)._take_history(history)
    return destination


def _root_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _history(destination: Tensor, values: Tensor, history_is_whole: bool) -> Tensor | None:
    """A tensor with the history that the destination, or its base, is to have once it holds `values`."""
    if not (destination.dtype.is_floating_point or destination.dtype.is_complex):
        return None
    if (base := destination._base) is not None:
        return _note_overwrite(base, values, Window.of(destination, base))
    return values if history_is_whole and values.dtype is destination.dtype else _note_copy(destination, values)


class Alteration:
    """A change to some of a tensor's elements, `change(backend, x, values, *arguments)`, and its gradient rules.

    In place, it touches only those elements, whether or not history is recorded. On a copy, `change` is also told
    that `x` `is_new`, so that it may meet a bad index part of the way through. The copy is laid out like
    `x`, or else is `contiguous`.
    """

    def __init__(
        self, key: str, change: Callable[..., Any], name: str | None = None, contiguous: bool = False, **rules: Any
    ) -> None:
        def changed(backend: Backend, x: Array, values: Array, *arguments: Any) -> Array:
            whole = backend.contiguous_copy(x) if contiguous else backend.copy(x)
            change(backend, whole, values, *arguments, is_new=True)
            return whole

        def noted(backend: Backend, x: Array, values: Array, *arguments: Any) -> Array:
            return x  # the call is made for the history that it records

        self.on_a_copy = Primitive(key, changed, name=name, inspects=True, **rules)
        self._note = Primitive(f"Note{key}", noted, name=name or key, **rules)
        self._in_place = Primitive(f"{key}_", change, writes="x", labelled=True, inspects=True)

    def in_place(self, op: str, x: Tensor, *arguments: Any) -> None:
        history = None
        if is_recorded(x, *arguments):
            check_writable(op, x, True)
            history = _history(x, self._note(x, *arguments), history_is_whole=True)
        self._in_place(op, x, *arguments)
        if history is not None:
            _root_of(x)._take_history(history)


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
    if type(value) in PLAIN_NUMBERS:
        return full_of(op, like._backend, like.dtype._numpy, (), value)
    if not isinstance(value, Tensor):
        return like.new_full((), value)
    if value.ndim:
        raise RuntimeError(f"{op}: expected a number or a tensor without dimensions, got {describe(value)}")
    return value.to(like)


@method
@remembered
def copy_(self: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Copy `src` into this tensor, broadcasting it and converting its dtype and device."""
    return write("copy_", self, src) if isinstance(src, Tensor) else fill_(self, src)


@method
@remembered
def fill_(self: Tensor, value: Operand) -> Tensor:
    """Set every element to a number."""
    return write("fill_", self, filling("fill_", self, value))


@method
@remembered
def zero_(self: Tensor) -> Tensor:
    """Set every element to zero."""
    return fill_(self, 0)
