"""Copies with the elements moved, repeated, padded or cut to a triangle."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Shape, axes_of, axis_of, check_index, check_tensors, integers_of
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import arange, full
from microtorch.ops.moving.indexing import slice_view, take_slices
from microtorch.ops.moving.joining import cat

__all__ = ["flip", "fliplr", "flipud", "repeat_interleave", "roll", "tile", "tril", "triu"]


def _flipped(backend: Backend, x: Array, axes: Shape) -> Array:
    return backend.contiguous_copy(x[(*(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)), ...)])


def _padded(backend: Backend, x: Array, shape: Shape, inside: tuple[Any, ...], value: Array) -> Array:
    whole = backend.xp.empty(shape, x.dtype)
    backend.assign(whole, value)
    backend.assign(whole[inside], x)
    return whole


def _repeats(backend: Backend, counts: Array) -> Array:
    ends = backend.xp.cumsum(counts)
    if counts.size and counts.min() < 0:
        raise ValueError(f"repeats must not be negative, got {counts.min()}")
    return backend.xp.searchsorted(ends, backend.xp.arange(int(ends[-1]) if ends.size else 0), "right")


_flip: Primitive = Primitive("Flip", _flipped, x=lambda grad, axes: _flip(grad, axes))
_pad = Primitive("Pad", _padded, x=lambda grad, inside: slice_view(grad, inside))
_repeated_indices = Primitive("repeat_interleave", _repeats)


@op()
def flip(input: Tensor, *axes: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Return a copy with the order along these dimensions reversed."""
    given = integers_of("flip", axes, dims)
    return _flip(input, axes_of("flip", given, input.ndim) if given else ())


@op()
def flipud(input: Tensor) -> Tensor:
    """Reverse the first dimension."""
    return flip(input, 0)


@op()
def fliplr(input: Tensor) -> Tensor:
    """Reverse the second dimension."""
    return flip(input, 1)


@op()
def roll(input: Tensor, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
    """Shift along `dims`, or along the flattened tensor. What leaves one end comes back at the other."""
    steps, axes = integers_of("roll", (shifts,)), () if dims is None else integers_of("roll", (dims,))
    if len(steps) != max(len(axes), 1):
        raise RuntimeError(f"roll: expected a shift for each dimension, got shifts={shifts} and dims={dims}")
    if not axes:
        return roll(input.flatten(), steps, 0).view(input._shape)
    for step, dim in zip(steps, axes):
        extent = input.size(dim)
        moved = step % extent if extent else 0
        input = cat(input.split((extent - moved, moved), dim)[::-1], dim)
    return input


@method
def repeat(self: Tensor, *sizes: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """Return the whole tensor repeated so many times along each dimension, and along new leading ones."""
    counts = integers_of("repeat", sizes, repeats)
    if len(counts) < self.ndim or min(counts, default=0) < 0:
        raise RuntimeError(
            f"repeat: expected a count of 0 or more for each dimension of {describe(self)}, got {counts}"
        )
    shape = (1,) * (len(counts) - self.ndim) + self._shape
    copies = self.view([m for n in shape for m in (1, n)]).expand([m for pair in zip(counts, shape) for m in pair])
    return _flip(copies, ()).view(tuple(map(operator.mul, counts, shape)))


@op()
def tile(input: Tensor, *sizes: Any, dims: Sequence[int] | None = None) -> Tensor:
    """`repeat`, where missing leading counts are 1."""
    counts = integers_of("tile", sizes, dims)
    return repeat(input, (1,) * (input.ndim - len(counts)) + counts)


@op()
def repeat_interleave(
    input: Tensor, repeats: Tensor | int | None = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Repeat each slice along `dim`, or each element, in its place. Given counts alone, repeat their indices."""
    if repeats is None:
        input, repeats = arange(input.numel(), dtype=input.dtype, device=input.device), input
    input, axis = (input.flatten(), 0) if dim is None else (input, axis_of("repeat_interleave", dim, input.ndim))
    counts = repeats if isinstance(repeats, Tensor) else full((), operator.index(repeats), device=input.device)
    check_index("repeat_interleave", counts)
    if counts.ndim > 1 or counts.numel() not in (1, input.size(axis)):
        raise RuntimeError(f"repeat_interleave: repeats, {describe(counts)}, do not suit {describe(input)}")
    index = _repeated_indices(counts.expand(input._shape[axis]))
    if output_size not in (None, len(index)):
        raise RuntimeError(f"repeat_interleave: output_size is {output_size}, but the repeats make {len(index)}")
    return take_slices(input, axis, index, False)


def _triangle_of(backend: Backend, x: Array, diagonal: int, lower: bool) -> Array:
    if x.ndim < 2:
        raise ValueError("expected at least 2 dimensions")
    if not x.size:
        return x.copy()
    rows, columns = x.shape[-2:]
    below = backend.xp.tri(rows, columns, min(max(diagonal if lower else diagonal - 1, -rows), columns), bool)
    zero = False if x.dtype.kind == "b" else 0
    return backend.where(below, x, zero) if lower else backend.where(below, zero, x)


_triangle: Primitive = Primitive(
    "Triangle", _triangle_of, x=lambda grad, diagonal, lower: _triangle(grad, diagonal, lower)
)


@op(in_place=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies above this diagonal of each matrix."""
    return _triangle(input, operator.index(diagonal), True)


@op(in_place=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies below this diagonal of each matrix."""
    return _triangle(input, operator.index(diagonal), False)


def _pad_constant(input: Tensor, margins: list[Shape], value: float) -> Tensor:
    shape = tuple(n + before + after for n, (before, after) in zip(input._shape, margins))
    kept = [n + min(before, 0) + min(after, 0) for n, (before, after) in zip(input._shape, margins)]
    if min(kept, default=0) < 0:
        raise RuntimeError(f"pad: margins {margins} cut more than there is of {describe(input)}")

    def region(sign: int) -> tuple[Any, ...]:
        starts = [max(sign * before, 0) for before, _ in margins]
        return (*(slice(start, start + n) for start, n in zip(starts, kept)), ...)

    cropped = input if tuple(kept) == input._shape else slice_view(input, region(-1))
    return _pad(cropped, shape, region(1), input.new_full((), value))


@composite("pad")
def pad(input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Add margins, listed before and after each dimension from the last backwards. A negative margin crops.

    They hold `value` in "constant" mode. "reflect", "replicate" and "circular" take them from the tensor.
    """
    check_tensors("pad", input=input)
    widths = integers_of("pad", (pad,))
    if len(widths) % 2 or len(widths) > 2 * input.ndim:
        raise RuntimeError(f"pad: expected a pair for each padded dimension of {describe(input)}, got {widths}")
    margins = [widths[i : i + 2] for i in range(0, len(widths), 2)][::-1]
    first = input.ndim - len(margins)
    if mode == "constant":
        return _pad_constant(input, [(0, 0)] * first + margins, value or 0)
    if mode not in ("reflect", "replicate", "circular") or not margins:
        raise NotImplementedError(f"pad: cannot pad by {widths} in mode {mode!r}")
    if value:
        raise RuntimeError(f"pad: mode {mode!r} takes no value, got {value}")
    for axis, (before, after) in enumerate(margins, first):
        n = input._shape[axis]
        widest = {"reflect": n - 1, "circular": n}.get(mode, math.inf)
        if not n or max(before, after) > widest or n + before + after < (mode != "circular"):
            raise RuntimeError(
                f"pad: margins {before, after} do not suit dimension {axis} of {describe(input)} ({mode})"
            )
        index = arange(-before, n + after, device=input.device)
        if mode == "reflect":
            index = n - 1 - (n - 1 - index.abs()).abs()
        elif mode == "circular":  # what is cropped does not come round
            start = max(-before, 0)
            index = (index - start) % max(n - start + min(after, 0), 1) + start
        input = take_slices(input, axis, index.clamp(0, n - 1), False)
    return input
