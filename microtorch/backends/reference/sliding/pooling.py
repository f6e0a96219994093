"""Pooling and resizing in reference form. An index counts along the flattened pooled axes, and -1 stands for none."""

import itertools
import math

from microtorch.backends.common.arrays import Array, Shape, narrow, widen
from microtorch.backends.common.sliding import Slide, Taps, taps_of
from microtorch.backends.reference.base import Arrays


class Pooling(Arrays):
    def weigh_taps(self, x: Array, axes: tuple[Taps, ...]) -> Array:
        """The weighted sums of windows along the last axes."""
        xp, result, divisors = self.xp, widen(x), 1
        for axis, taps in enumerate(axes, x.ndim - len(axes)):
            lined_up = (..., *[None] * (x.ndim - axis - 1))
            sums: Array = 0
            together = max(1, taps.extent // max(taps.windows, 1))  # taps, which take as much memory as the input
            for first in range(0, taps.longest, together):
                places, weights, exists = map(self.constant, taps.spelt_out(first, min(first + together, taps.longest)))
                terms = xp.take(result, places, axis) * weights.astype(result.dtype)[lined_up]
                terms = xp.where(exists[lined_up], terms, xp.zeros((), result.dtype)).sum(axis + 1)
                sums = sums + terms if first else terms
            result = sums
            if taps.divisors is not None:
                divisors = divisors * self.constant(taps.divisors).astype(result.dtype)[lined_up]
        return self.contiguous_copy(narrow(result / divisors, x))

    def max_pool(self, x: Array, axes: tuple[Slide | Taps, ...], with_indices: bool) -> Array | tuple[Array, Array]:
        """The largest element of each window, and if wanted its index: the first of equals, or the last NaN."""
        xp, others, extents = self.xp, x.shape[: -len(axes)], x.shape[-len(axes) :]
        tables = [[self.constant(part) for part in taps_of(axis, n).spelt_out()] for axis, n in zip(axes, extents)]
        values = widen(x).reshape(*others, math.prod(extents))
        lowest = xp.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
        best = xp.full((*others, *(axis.windows for axis in axes)), lowest, values.dtype)
        indices = xp.full(best.shape, -1)
        for tap in itertools.product(*(range(places.shape[1]) for places, _, _ in tables)):
            place, inside = xp.zeros((), indices.dtype), xp.ones((), bool)
            for k, extent, (places, _, exists) in zip(tap, extents, tables):
                place, inside = place[..., None] * extent + places[:, k], inside[..., None] & exists[:, k]
            value = xp.take(values, place, -1)
            better = ((value > best) | (value != value) | (indices < 0)) & inside
            best, indices = xp.where(better, value, best), xp.where(better, place, indices)
        return (narrow(best, x), indices) if with_indices else narrow(best, x)

    def unpool(self, values: Array, indices: Array, extents: Shape) -> Array:
        """Add each value at its index, in zeros whose last axes have these extents."""
        others, size = values.shape[: -len(extents)], math.prod(extents)
        result = self.xp.zeros((math.prod(others), size + 1), widen(values).dtype)  # -1 lands in the spare column
        places = self._planes(indices, len(extents))
        self.scatter_add(result, places, widen(values).reshape(places[1].shape))
        return self.contiguous_copy(narrow(result[:, :size], values)).reshape(*others, *extents)

    def pooled_at(self, x: Array, indices: Array, rank: int) -> Array:
        """The elements at these indices: the transpose of `unpool`."""
        values = x.reshape(math.prod(x.shape[:-rank]), math.prod(x.shape[-rank:]))[self._planes(indices, rank)]
        return self.xp.where(indices < 0, self.xp.zeros((), x.dtype), values.reshape(indices.shape))

    def _planes(self, indices: Array, rank: int) -> tuple[Array, Array]:
        planes = math.prod(indices.shape[:-rank])
        return self.xp.arange(planes)[:, None], indices.reshape(planes, math.prod(indices.shape[-rank:]))
