"""Copies with the elements moved, repeated, padded or cut to a triangle."""

import math
import operator
from collections.abc import Sequence
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.backends.common.moving import Runs
from microtorch.core.attributes import memory_format
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Shape, axes_of, axis_of, check_index, check_tensors, integers_of
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.indexing import slice_view, take_slices
from microtorch.ops.moving.joining import cat
from microtorch.ops.moving.mutation import filling

__all__ = ["flip", "fliplr", "flipud", "repeat_interleave", "roll", "tile", "tril", "triu"]


def _folded(backend: Backend, x: Array, runs: Runs, shape: Shape) -> Array:
    """The reverse of `splice`: each element is added to the place that it came from."""
    first = next((axis for axis, n in enumerate(shape) if runs[axis] != ((0, n, 1),)), len(shape) - 1)
    channels_last = x.ndim > 3 and first > 1 and x.strides[1] == x.itemsize
    if channels_last:  # they stay so, and are added as whole rows
        first, whole = 2, backend.full(x.dtype, (shape[0], math.prod(shape[2:]), shape[1]), 0).swapaxes(1, 2)
    else:
        whole = backend.full(x.dtype, (*shape[:first], math.prod(shape[first:])), 0)
    xp, dtype = backend.xp, "int32" if whole.shape[-1] < 2**31 else "int64"
    places = xp.zeros((), dtype)
    for n, along in zip(shape[first:], runs[first:]):
        origins = xp.concatenate([start + step * xp.arange(count, dtype=dtype) for start, count, step in along])
        places = backend.add(n * places[..., None], origins)
    backend.scatter(whole, first, places, x, False, True, True, True)
    return backend.view(whole, shape)


def _each_repeated(backend: Backend, x: Array, axis: int, count: int) -> Array:
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    whole = backend.xp.empty((*before[:-1], before[-1] * count, *after), x.dtype)
    backend.assign(whole.reshape(*before, count, *after), x[(slice(None),) * (axis + 1) + (None,)])
    return whole


def _inside(corner: Sequence[int], shape: Sequence[int]) -> tuple[Any, ...]:
    """The basic index of the block that has this corner and this shape."""
    return (*[slice(start, start + n) for start, n in zip(corner, shape)], ...)


_flip: Primitive = Primitive("Flip", "flip(x, axes)", x=lambda grad, axes: _flip(grad, axes))
_splice: Primitive = Primitive(
    "Splice", "splice(x, runs)", name="IndexSelect", x=lambda grad, runs, x_shape: _fold(grad, runs, x_shape)
)
_fold: Primitive = Primitive("Unsplice", _folded, name="IndexAdd", x=lambda grad, runs: _splice(grad, runs))
_pad = Primitive(
    "Pad", "pad(x, shape, corner, value)", x=lambda grad, corner, x_shape: slice_view(grad, _inside(corner, x_shape))
)
_repeat_each = Primitive(
    "RepeatEach",
    _each_repeated,
    name="IndexSelect",
    x=lambda grad, axis, count, x_shape: grad.unflatten(axis, (x_shape[axis], count)).sum(axis + 1),
)
_repeated_indices = Primitive("repeat_interleave", "repeated_indices(counts)", inspects=True)
_triangle: Primitive = Primitive(
    "Triangle", "triangle(x, diagonal, lower)", x=lambda grad, diagonal, lower: _triangle(grad, diagonal, lower)
)


@op(remembered=True)
def flip(input: Tensor, *axes: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Return a copy with the order along these dimensions reversed."""
    given = integers_of("flip", axes, dims)
    return _flip(input, axes_of("flip", given, input.ndim) if given else ())


@op(remembered=True)
def flipud(input: Tensor) -> Tensor:
    """Reverse the first dimension."""
    return flip(input, 0)


@op(remembered=True)
def fliplr(input: Tensor) -> Tensor:
    """Reverse the second dimension."""
    return flip(input, 1)


@op(remembered=True)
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
@remembered
def repeat(self: Tensor, *sizes: Any, repeats: Sequence[int] | None = None) -> Tensor:
    """Return the whole tensor repeated so many times along each dimension, and along new leading ones."""
    counts = integers_of("repeat", sizes, repeats)
    if len(counts) < self.ndim or min(counts, default=0) < 0:
        raise RuntimeError(
            f"repeat: expected a count of 0 or more for each dimension of {describe(self)}, got {counts}"
        )
    shape = (1,) * (len(counts) - self.ndim) + self._shape
    copies = self.view([m for n in shape for m in (1, n)]).expand([m for pair in zip(counts, shape) for m in pair])
    return copies.clone(memory_format=memory_format.contiguous_format).view(tuple(map(operator.mul, counts, shape)))


@op(remembered=True)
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
    result = _interleaved(input, repeats, dim)
    if output_size is not None and output_size != (made := result.size(dim or 0)):
        raise RuntimeError(f"repeat_interleave: output_size is {output_size}, but the repeats make {made}")
    return result


@remembered
def _interleaved(input: Tensor, repeats: Tensor | int, dim: int | None) -> Tensor:
    input, axis = (input.flatten(), 0) if dim is None else (input, axis_of("repeat_interleave", dim, input.ndim))
    extent = input.size(axis)
    if not isinstance(repeats, Tensor):
        if operator.index(repeats) < 0:
            raise RuntimeError(f"repeat_interleave: repeats must not be negative, got {repeats}")
        return _repeat_each(input, axis, operator.index(repeats))
    check_index("repeat_interleave", repeats)
    if repeats.ndim > 1 or repeats.numel() not in (1, extent):
        raise RuntimeError(f"repeat_interleave: repeats, {describe(repeats)}, do not suit {describe(input)}")
    return take_slices(input, axis, _repeated_indices(repeats.expand(extent)), False)


@op(in_place=True, remembered=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies above this diagonal of each matrix."""
    return _triangle(input, operator.index(diagonal), True)


@op(in_place=True, remembered=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero what lies below this diagonal of each matrix."""
    return _triangle(input, operator.index(diagonal), False)


def _pad_constant(input: Tensor, margins: list[Shape], value: float) -> Tensor:
    shape = tuple(n + before + after for n, (before, after) in zip(input._shape, margins))
    kept = [n + min(before, 0) + min(after, 0) for n, (before, after) in zip(input._shape, margins)]
    if min(kept, default=0) < 0:
        raise RuntimeError(f"pad: margins {margins} cut more than there is of {describe(input)}")
    if tuple(kept) != input._shape:
        input = slice_view(input, _inside([max(-before, 0) for before, _ in margins], kept))
    is_zero = type(value) in (int, float) and not value and math.copysign(1, value) > 0
    corner = tuple(max(before, 0) for before, _ in margins)
    return _pad(input, shape, corner, None if is_zero else filling("pad", input, value))


def _runs(mode: str, n: int, before: int, after: int) -> tuple[tuple[int, int, int], ...]:
    """Where the slices along one padded axis come from."""
    first, stop = -before, n + after  # the result's ends, as positions in the input
    if mode == "circular":  # what is cropped does not come round
        start = min(max(first, 0), n - 1)
        period, runs = max(min(stop, n) - max(first, 0), 1), []
        while first < stop:
            skipped = (first - start) % period
            runs.append((start + skipped, min(period - skipped, stop - first), 1))
            first += runs[-1][1]
        return tuple(runs) or ((0, 0, 1),)
    step, inner, outer = -1 if mode == "reflect" else 0, max(first, 0), max(first, n)
    runs = [
        (before if step else 0, min(stop, 0) - first, step),
        (inner, min(stop, n) - inner, 1),
        (2 * (n - 1) - outer if step else n - 1, stop - outer, step),
    ]
    return tuple(run for run in runs if run[1] > 0)


@remembered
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
    runs: list[Any] = [((0, n, 1),) for n in input._shape[:first]]
    for axis, (before, after) in enumerate(margins, first):
        n = input._shape[axis]
        widest = {"reflect": n - 1, "circular": n}.get(mode, math.inf)
        if not n or max(before, after) > widest or n + before + after < (mode != "circular"):
            raise RuntimeError(
                f"pad: margins {before, after} do not suit dimension {axis} of {describe(input)} ({mode})"
            )
        runs.append(_runs(mode, n, before, after))
    return _splice(input, tuple(runs))
