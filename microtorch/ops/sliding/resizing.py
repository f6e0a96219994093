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
from microtorch.ops.sliding.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d, spread_over

WEIGHING_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2, "lanczos": 2}  # by mode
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


def cubic(distance: Any, slope: float = -0.75) -> Any:
    """Keys's kernel, for arrays or tensors of distances from 0 to 2. `slope` is its derivative at 1."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return near * (distance <= 1) + slope * (distance - 1) * (distance - 2) ** 2 * (distance > 1)


def _bicubic(extent: int, size: int, step: float, align_corners: bool) -> Taps:
    """A tap beyond an end gives its weight to the element at that end."""
    places = np.linspace(0, extent - 1, size) if align_corners else (np.arange(size) + 0.5) * step - 0.5
    taps = np.floor(places).astype(np.int64)[:, None] + np.arange(-1, 3)
    inside, weights = taps.clip(0, extent - 1), np.zeros((size, 4))
    np.add.at(weights, (np.arange(size)[:, None], inside - inside[:, :1]), cubic(abs(taps - places[:, None])))
    return Taps(extent, inside[:, 0], inside[:, 3] - inside[:, 0] + 1, 4 * np.arange(size), weights.ravel())


FILTERS: dict[str, tuple[int, Any]] = {  # for antialiasing: how far each reaches, and its weight at a distance
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: cubic(distance, -0.5)),
    "lanczos": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


def _filtered(extent: int, size: int, step: float, align_corners: bool, mode: str) -> Taps:
    """When shrinking, the filter widens with the step. Taps beyond an end are dropped, and the rest add up to 1."""
    if size == extent:
        return _linear(extent, size, step, align_corners)
    if align_corners:
        step = (extent - 1) / (size - 1) if size > 1 else 0
    (reach, weigh), width, centres = FILTERS[mode], max(step, 1), (np.arange(size) + 0.5) * step
    starts, stops = ((centres + 0.5 + side * reach * width).astype(np.int64).clip(0, extent) for side in (-1, 1))
    taps = starts[:, None] + np.arange((stops - starts).max())
    weights = weigh(np.minimum(abs(taps + 0.5 - centres[:, None]) / width, reach)) * (taps < stops[:, None])
    weights /= weights.sum(1, keepdims=True)
    return Taps(extent, starts, stops - starts, taps.shape[1] * np.arange(size), weights.ravel())


class Resizing(NamedTuple):
    sizes: Shape
    factors: tuple[float, ...] | None  # None takes them from the sizes
    mode: str
    align_corners: bool
    is_float64: bool
    antialias: bool
    is_fixed_point: bool = False


def _in_fixed_point(taps: Taps) -> Taps:
    """Weights for bytes are rounded as PyTorch's are: to 16 bits, with as many after the point as will fit."""
    scale = 2.0 ** max(bits for bits in range(23) if int(0.5 + taps.weights.max() * 2**bits) < 2**15)
    return taps.replaced(weights=np.trunc(taps.weights * scale + np.copysign(0.5, taps.weights)) / scale)


@TapsCache
def taps_for(extents: Shape, resizing: Resizing) -> tuple[Taps, ...]:
    sizes, factors, mode, align_corners, is_float64, antialias, is_fixed_point = resizing
    if is_fixed_point:
        return tuple(map(_in_fixed_point, taps_for[extents, resizing._replace(is_fixed_point=False)]))
    steps = [n / size for n, size in zip(extents, sizes)] if factors is None else [1 / factor for factor in factors]
    if antialias:
        return tuple(_filtered(*axis, align_corners, mode) for axis in zip(extents, sizes, steps))
    if mode in WEIGHING_RANKS:
        return tuple(
            (_bicubic if mode == "bicubic" else _linear)(*axis, align_corners) for axis in zip(extents, sizes, steps)
        )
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


def _resized_bytes(image: Tensor, resizing: Resizing) -> Tensor:
    """The width is resized and then the height, and each result is rounded to bytes."""
    (height, width), (down, across) = resizing.sizes, resizing.factors or (1.0, 1.0)
    x = image.float()
    for sizes, factors in ((image._shape[2], width), (1.0, across)), ((height, width), (down, 1.0)):
        if sizes != x._shape[2:]:
            one_way = resizing._replace(sizes=sizes, factors=resizing.factors and factors, is_fixed_point=True)
            x = _resize(x, one_way).add_(0.5).floor_().clamp_(0, 255)
    return x.byte()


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
    """Resize to `size`, or by `scale_factor`, taking the nearest element, a mean, or a weighted sum of neighbours.

    The modes are "nearest", "nearest-exact", "area", "linear", "bilinear", "trilinear", "bicubic" and "lanczos".
    Elements stand for the centres of equal cells. With `align_corners`, the first and the last stay in place. With
    `antialias`, which "lanczos" needs, a shrunken image takes in every pixel, as Pillow's does.
    """
    check_tensors("interpolate", input=input)
    rank, extents, weighs = input.ndim - 2, input._shape[2:], mode in WEIGHING_RANKS
    if (antialias and (mode not in FILTERS or rank != 2)) or (mode == "lanczos" and not antialias):
        raise ValueError(f"interpolate: mode {mode!r} does not go with antialias={antialias} for {describe(input)}")
    if not 1 <= rank <= 3 or not (mode in ("nearest", "nearest-exact", "area") or WEIGHING_RANKS.get(mode) == rank):
        raise NotImplementedError(f"interpolate: mode {mode!r} is not implemented for {describe(input)}")
    if (align_corners is not None and not weighs) or (align_corners and mode == "lanczos"):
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
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](input, sizes)
    factors = None if size is not None or recompute_scale_factor else tuple(map(float, values))
    is_float64 = input.dtype is dtypes.float64
    resizing = Resizing(sizes, factors, mode, bool(align_corners), is_float64, bool(antialias))
    if weighs and rank == 2 and input.dtype is dtypes.uint8:
        return _resized_bytes(input, resizing)
    if weighs:
        check_floating("interpolate", input)
    return _resize(input, resizing)


def upsample(
    input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", align_corners: bool | None = None
) -> Tensor:
    """The older name of `interpolate`."""
    return interpolate(input, size, scale_factor, mode, align_corners)


def upsample_nearest(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """The older name of `interpolate` in "nearest" mode."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Tensor, size: Any = None, scale_factor: Any = None) -> Tensor:
    """The older name of `interpolate` in "bilinear" mode, with `align_corners`."""
    return interpolate(input, size, scale_factor, "bilinear", True)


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


@remembered
def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Undo `pixel_shuffle`: move each square of pixels into the channels."""
    check_tensors("pixel_unshuffle", input=input)
    r = downscale_factor
    if input.ndim < 3 or r < 1 or input._shape[-2] % r or input._shape[-1] % r:
        raise RuntimeError(f"pixel_unshuffle: the planes of {describe(input)} do not divide into squares of side {r}")
    *batch, channels, height, width = input._shape
    squares = input.reshape(math.prod(batch) * channels, height // r, r, width // r, r).permute(0, 2, 4, 1, 3)
    return squares.clone(memory_format=memory_format.contiguous_format).view(
        *batch, channels * r**2, height // r, width // r
    )


@remembered
def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleave `groups` equal runs of the channels of `(batch, channels, *)`."""
    check_tensors("channel_shuffle", input=input)
    if input.ndim < 3 or groups < 1 or input._shape[1] % groups:
        raise RuntimeError(f"channel_shuffle: the channels of {describe(input)} do not divide into {groups} groups")
    runs = input.unflatten(1, (groups, input._shape[1] // groups)).transpose(1, 2)
    return runs.clone(memory_format=memory_format.contiguous_format).view(input._shape)
