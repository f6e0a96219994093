"""Convolution, pooling and resizing on the CPU's kernels."""

from functools import lru_cache

from microtorch._kernels.jobs import Job
from microtorch._kernels.sliding import convolution, pooling
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sliding import REMEMBERED, Slide, Taps, taps_of


@lru_cache(REMEMBERED)
def _tables(axes: tuple[Slide | Taps, ...], extents: tuple[int, ...]) -> tuple[pooling.TapTable, ...]:
    return tuple(pooling.TapTable(taps_of(axis, extent)) for axis, extent in zip(axes, extents, strict=True))


def _is_supported(x: Array, axes: tuple[Slide | Taps, ...]) -> bool:
    return x.size > 0 and max(x.shape) < 1 << 30 and all(axis.windows for axis in axes)


def weigh_taps(x: Array, axes: tuple[Taps, ...]) -> Job | None:
    return pooling.weigh(x, _tables(axes, x.shape[-len(axes) :])) if _is_supported(x, axes) else None


def max_pool(x: Array, axes: tuple[Slide | Taps, ...], with_indices: bool) -> Job | None:
    return pooling.largest(x, _tables(axes, x.shape[-len(axes) :]), with_indices) if _is_supported(x, axes) else None


convolve, convolve_transposed = convolution.convolve, convolution.convolve_transposed
convolve_weight, unpool = convolution.convolve_weight, pooling.unpool
