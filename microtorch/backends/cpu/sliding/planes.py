"""Padding and max pooling in one or two dimensions on the CPU's kernels."""

import math

from microtorch._kernels.sliding import planes
from microtorch.backends.common.arrays import Array, Shape, narrow, widen
from microtorch.backends.common.sliding import Margins, Slide
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend


def _as_planes(x: Array, rank: int) -> Array | None:
    """The shape (planes, rows, columns), or None where the kernels do not apply."""
    if rank > 2 or x.dtype.char not in "fd" or not x.size > 0 or math.prod(x.shape[-rank:]) >> 31:
        return None
    return x.reshape(-1, x.shape[-2] if rank == 2 else 1, x.shape[-1])


def padded(x: Array, margins: Margins, fill: float) -> Array:
    rank = len(margins)
    if (stack := _as_planes(x, rank)) is None:
        return Backend.padded(CPU, x, margins, fill)
    result = planes.pad(stack, *(margins[0] if rank == 2 else (0, 0)), *margins[-1], fill)
    return result.reshape(x.shape[:-rank] + result.shape[-rank:])


def max_pool(x: Array, slides: tuple[Slide, ...]) -> tuple[Array, Array]:
    rank = len(slides)
    if (stack := _as_planes(widen(x), rank)) is None or not all(slide.windows for slide in slides):
        return Backend.max_pool(CPU, x, slides)
    values, indices = planes.max_pool(stack, slides[0] if rank == 2 else Slide(1, 1), slides[-1])
    shape = x.shape[:-rank] + values.shape[-rank:]
    return narrow(values, x).reshape(shape), indices.reshape(shape)


def unpool(values: Array, indices: Array, extents: Shape) -> Array:
    rank, size = len(extents), math.prod(extents)
    if size >> 31 or (stack := _as_planes(widen(values), rank)) is None:
        return Backend.unpool(CPU, values, indices, extents)
    result = planes.unpool(stack, indices.reshape(stack.shape), size)
    return narrow(result, values).reshape(values.shape[:-rank] + extents)
