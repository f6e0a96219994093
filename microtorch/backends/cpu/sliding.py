"""Convolution, pooling and resizing on the CPU's kernels."""

import math

import numpy as np

from microtorch._kernels.jobs import Job
from microtorch._kernels.products import dense
from microtorch._kernels.sliding import convolution, pooling
from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.common.sliding import Geometry, Slide, Taps, TapsCache, taps_of

WHOLE_TILES = 16  # pixels: planes of a multiple of this leave no ragged tile in a GEMM


def _is_product(geometry: Geometry, *images: Array) -> bool:
    """Whether each window is one pixel, and the planes are best multiplied where they lie, with no staging."""
    extents, slides, groups = geometry
    if slides[-1].size > 1 or groups > 1 or math.prod(extents) % WHOLE_TILES:
        return False
    plain = all(image.flags.c_contiguous and image.size and image.shape[2:] == extents for image in images)
    return plain and all(slide == (n, 1, 1, slide.dilation, 0) for n, slide in zip(extents, slides))


def _mix_channels(x: Array, weight: Array, bias: Array) -> Job | None:
    out = np.empty((len(x), len(weight), *x.shape[2:]), x.dtype)
    addend = None if bias is None else bias[:, None, *[None] * (x.ndim - 2)]
    if (job := dense.contract(weight, x[:, None], out[:, :, None], addend)) is not None:
        job.result = out
    return job


def convolve(x: Array, weight: Array, bias: Array, geometry: Geometry) -> Job | None:
    if _is_product(geometry, x):
        return _mix_channels(x, weight, bias)
    return convolution.convolve(x, weight, bias, geometry)


def convolve_transposed(grad: Array, weight: Array, bias: Array, geometry: Geometry) -> Job | None:
    if _is_product(geometry, grad):
        return _mix_channels(grad, weight.swapaxes(0, 1), bias)
    return convolution.convolve_transposed(grad, weight, bias, geometry)


def convolve_weight(x: Array, grad: Array, geometry: Geometry) -> Job | None:
    if _is_product(geometry, x, grad):
        out = np.empty((grad.shape[1], x.shape[1], *[1] * (x.ndim - 2)), x.dtype)
        return dense.contract(grad[:, :, None], x[:, None], out)
    return convolution.convolve_weight(x, grad, geometry)


@TapsCache
def _tables(axes: tuple[Slide | Taps, ...], extents: Shape) -> tuple[pooling.TapTable, ...]:
    """There are none if an axis is empty, or too long for a table's 32-bit places."""
    if not all(0 < n < 1 << 30 for n in (*extents, *(axis.windows for axis in axes))):
        return ()
    return tuple(pooling.TapTable(taps_of(axis, extent)) for axis, extent in zip(axes, extents, strict=True))


def weigh_taps(x: Array, axes: tuple[Taps, ...]) -> Job | None:
    return pooling.weigh(x, _tables[axes, x.shape[-len(axes) :]])


def max_pool(x: Array, axes: tuple[Slide | Taps, ...], with_indices: bool) -> Job | None:
    return pooling.largest(x, _tables[axes, x.shape[-len(axes) :]], with_indices)


unpool = pooling.unpool
