"""Resizing the spatial dimensions of (batch, channels, *extents)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import is_real_float
from microtorch.backends.common.sliding import Taps, TapsCache
from microtorch.core import dtypes
from microtorch.core.attributes import memory_format
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, check_floating, check_tensors
from microtorch.ops.sliding.convolution import Sizes, sizes_of
from microtorch.ops.sliding.pooling import spread_over

LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}
SMALL_IMAGE = 128  # PyTorch resizes by other rules while the new height and width add up to no more than this


def _nearest(extent: int, size: int, step: float, exact: bool, small: bool, wide: bool) -> Taps:
    """Rounding decides which element is taken, so it follows PyTorch's."""
    if small and not exact and size in (extent, 2 * extent):
        step = extent / size
    if small or not wide:
        step = float(np.float32(step))
    places = ((np.arange(size) + 0.5 * exact) * step).astype(np.float32).astype(np.int64)
    return Taps.of_ones(extent, np.minimum(places, extent - 1), np.ones_like(places))


def _linear(extent: int, size: int, step: float, align_corners: bool) -> Taps:
    if size == extent:
        return Taps.of_ones(extent, np.arange(size), np.ones(size, np.int64))
    places = np.linspace(0, extent - 1, size) if align_corners else (np.arange(size) + 0.5) * step - 0.5
    shares, starts = np.modf(places.clip(0, extent - 1))
    weights = np.stack([1 - shares, shares], 1).ravel()
    return Taps(extent, starts.astype(np.int64), 1 + (starts < extent - 1), 2 * np.arange(size), weights)


class Resizing(NamedTuple):
    sizes: Shape
    factors: tuple[float, ...] | None  # None takes them from the sizes
    mode: str
    align_corners: bool
    is_float64: bool


@TapsCache
def taps_for(extents: Shape, resizing: Resizing) -> tuple[Taps, ...]:
    sizes, factors, mode, align_corners, is_float64 = resizing
    steps = [n / size for n, size in zip(extents, sizes)] if factors is None else [1 / factor for factor in factors]
    if mode in LINEAR_RANKS:
        return tuple(_linear(*axis, align_corners) for axis in zip(extents, sizes, steps))
    small = len(sizes) == 2 and sum(sizes) <= SMALL_IMAGE
    return tuple(_nearest(*axis, mode == "nearest-exact", small, is_float64) for axis in zip(extents, sizes, steps))


def _resized(backend: Backend, x: Array, resizing: Resizing) -> Array:
    axes = taps_for[x.shape[2:], resizing]
    if is_real_float(x.dtype):
        return backend.weigh_taps(x, axes)
    for axis in reversed(range(len(axes))):  # the last is the slowest to resize, so it goes while the data is small
        x = backend.take(x, 2 + axis, backend.constant(axes[axis].starts))
    return x


_resize = Primitive(
    "Resize", _resized, x=lambda grad, x_shape, resizing: spread_over(grad, taps_for[x_shape[2:], resizing])
)


@remembered
def interpolate(
    input: Tensor,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize to `size`, or by `scale_factor`: "nearest", "nearest-exact", "linear", "bilinear" or "trilinear".

    Elements stand for the centres of equal cells. With `align_corners`, the first and the last stay in place.
    """
    check_tensors("interpolate", input=input)
    rank, extents, linear = input.ndim - 2, input._shape[2:], mode in LINEAR_RANKS
    if antialias or not 1 <= rank <= 3 or not (mode in ("nearest", "nearest-exact") or LINEAR_RANKS.get(mode) == rank):
        raise NotImplementedError(
            f"interpolate: mode {mode!r} with antialias={antialias} is not implemented for {describe(input)}"
        )
    if align_corners is not None and not linear:
        raise ValueError(f"interpolate: align_corners has no meaning in mode {mode!r}")
    if (size is None) == (scale_factor is None) or (size is not None and recompute_scale_factor):
        raise ValueError("interpolate: expected either size, or scale_factor with recompute_scale_factor if wanted")
    given = scale_factor if size is None else size
    values: list[Any] = list(given) if isinstance(given, Sequence) else [given] * rank
    if len(values) != rank:
        raise ValueError(f"interpolate: expected {rank} sizes or factors for {describe(input)}, got {given}")
    wanted = values if size is not None else [math.floor(n * factor) for n, factor in zip(extents, values)]
    sizes = sizes_of("interpolate", "the output size", tuple(wanted), rank)
    if 0 in input._shape[1:]:
        raise RuntimeError(f"interpolate: only the batch may be empty, got {describe(input)}")
    if linear:
        check_floating("interpolate", input)
    factors = None if size is not None or recompute_scale_factor else tuple(map(float, values))
    return _resize(input, Resizing(sizes, factors, mode, bool(align_corners), input.dtype is dtypes.float64))


@remembered
def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Rearrange `(*, channels * r * r, height, width)` into `(*, channels, height * r, width * r)`."""
    check_tensors("pixel_shuffle", input=input)
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input._shape[-3] % r**2:
        raise RuntimeError(f"pixel_shuffle: the channels of {describe(input)} do not make squares of side {r}")
    *batch, channels, height, width = input._shape
    squares = input.reshape(math.prod(batch), channels // r**2, r, r, height, width).permute(0, 1, 4, 2, 5, 3)
    return squares.clone(memory_format=memory_format.contiguous_format).view(
        *batch, channels // r**2, height * r, width * r
    )
