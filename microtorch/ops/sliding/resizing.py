"""Resizing the spatial dimensions of (batch, channels, *extents), one dimension at a time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from microtorch.core import dtypes
from microtorch.core.attributes import memory_format
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, check_floating, check_tensors, narrowed, widened
from microtorch.ops.making.creation import tensor
from microtorch.ops.moving.gathering import index_select
from microtorch.ops.sliding.convolution import Sizes, sizes_of

LINEAR_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3}
SMALL_IMAGE = 128  # PyTorch resizes by other rules while the new height and width add up to no more than this


def _taken(input: Tensor, axis: int, places: np.ndarray) -> Tensor:
    places = np.minimum(places.astype(np.int64), input._shape[axis] - 1)
    return index_select(input, axis, tensor(places, device=input.device))


def _nearest_places(input: Tensor, sizes: Shape, axis: int, step: float, exact: bool) -> np.ndarray:
    """Where each result comes from along a spatial axis. Rounding decides the element, so it follows PyTorch's."""
    extent, size = input._shape[2 + axis], sizes[axis]
    small = len(sizes) == 2 and sum(sizes) <= SMALL_IMAGE
    if small and not exact and size in (extent, 2 * extent):
        step = extent / size
    if small or input.dtype is not dtypes.float64:
        step = float(np.float32(step))
    return ((np.arange(size) + 0.5 * exact) * step).astype(np.float32).astype(np.int64)


def _nearest(input: Tensor, axis: int, places: np.ndarray) -> Tensor:
    before, extent, after, size = input._shape[:axis], input._shape[axis], input._shape[axis + 1 :], len(places)
    if size % extent or (places != np.arange(size) // (size // extent)).any():
        return _taken(input, axis, places)
    repeated = input.unsqueeze(axis + 1).expand(*before, extent, size // extent, *after)
    return repeated.clone().reshape(*before, size, *after)


def _linear(input: Tensor, axis: int, size: int, step: float, align_corners: bool) -> Tensor:
    if size == input._shape[axis]:
        return input.clone()
    if align_corners:
        places = np.linspace(0, input._shape[axis] - 1, size)
    else:
        places = np.maximum((np.arange(size) + 0.5) * step - 0.5, 0)
    share = tensor((places % 1).reshape(-1, *[1] * (input.ndim - axis - 1)), dtype=input.dtype, device=input.device)
    return _taken(input, axis, places) * (1 - share) + _taken(input, axis, places + 1) * share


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
    sizes = sizes_of("interpolate", "the output size", wanted, rank)
    if 0 in input._shape[1:]:
        raise RuntimeError(f"interpolate: only the batch may be empty, got {describe(input)}")
    if linear:
        check_floating("interpolate", input)
    result = widened(input) if linear else input
    for axis in reversed(range(rank)):  # the last is the slowest to resize, so it goes while the data is small
        step = extents[axis] / sizes[axis] if size is not None or recompute_scale_factor else 1 / values[axis]
        if linear:
            result = _linear(result, 2 + axis, sizes[axis], step, bool(align_corners))
        else:
            result = _nearest(result, 2 + axis, _nearest_places(input, sizes, axis, step, mode == "nearest-exact"))
    return narrowed(result, input).contiguous()


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Rearrange `(*, channels * r * r, height, width)` into `(*, channels, height * r, width * r)`."""
    check_tensors("pixel_shuffle", input=input)
    r = upscale_factor
    if input.ndim < 3 or r < 1 or input._shape[-3] % r**2:
        raise RuntimeError(f"pixel_shuffle: the channels of {describe(input)} do not make squares of side {r}")
    *batch, channels, height, width = input._shape
    squares = input.reshape(math.prod(batch) * channels // r**2, r, r, height, width).permute(0, 3, 1, 4, 2)
    return squares.clone(memory_format=memory_format.contiguous_format).view(
        *batch, channels // r**2, height * r, width * r
    )
