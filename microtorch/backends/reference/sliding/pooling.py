"""Max pooling in reference form. An index counts along the flattened pooled axes, and -1 stands for none."""

import itertools
import math

from microtorch.backends.common.arrays import Array, Shape, narrow, widen
from microtorch.backends.common.sliding import Slide
from microtorch.backends.reference.sliding.windows import Windows


class Pooling(Windows):
    def max_pool(self, x: Array, slides: tuple[Slide, ...]) -> tuple[Array, Array]:
        """The largest element of each window and its index: the first of equals, or the last NaN."""
        xp, extents = self.xp, x.shape[-len(slides) :]
        lowest = xp.iinfo(x.dtype).min if x.dtype.kind in "iu" else -math.inf
        values = self.windows(widen(x), slides, lowest)
        places = self.windows(xp.arange(math.prod(extents)).reshape(extents), slides, -1)
        best = xp.full(values.shape[: x.ndim], lowest, values.dtype)
        indices = xp.full(best.shape, -1)
        for tap in itertools.product(*(range(s.size) for s in slides)):
            value, place = values[..., *tap], places[..., *tap]
            better = (value > best) | (value != value) | (indices < 0)
            best, indices = xp.where(better, value, best), xp.where(better, place, indices)
        return narrow(best, x), indices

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
