"""Sliding windows as strided views, which `contract` reads where they lie."""

from collections.abc import Sequence

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sliding import Margins, Slide
from microtorch.backends.reference.base import Arrays


class Windows(Arrays):
    def windows(self, x: Array, slides: Sequence[Slide], fill: float = 0) -> Array:
        """Slide along the last axes, giving the shape `(*others, *windows, *sizes)`. Outside `x` lies `fill`.

        The result is a view of `x`, or of one padded copy if the windows leave it.
        """
        others = x.ndim - len(slides)
        shape = (*x.shape[:others], *(s.windows for s in slides), *(s.size for s in slides))
        if 0 in shape:
            return self.xp.empty(shape, x.dtype)
        x = x[(..., *(slice(max(-s.padding, 0), max(s.reach - s.padding, 0)) for s in slides))]
        befores = [min(max(s.padding, 0), s.reach) for s in slides]
        margins = [(before, s.reach - before - n) for s, before, n in zip(slides, befores, x.shape[others:])]
        if any(map(any, margins)):
            x = self._padded(x, margins, fill)
        steps = list(zip(slides, x.strides[others:]))
        between = [step * s.stride if s.windows > 1 else 0 for s, step in steps]
        within = [step * s.dilation if s.size > 1 else 0 for s, step in steps]
        return self.strided(x, shape, (*x.strides[:others], *between, *within))

    def _padded(self, x: Array, margins: Margins, fill: float) -> Array:
        """A copy with a margin before and after each of the last axes."""
        others = x.ndim - len(margins)
        sizes = list(zip(x.shape[others:], margins))
        result = self.xp.full((*x.shape[:others], *(n + sum(margin) for n, margin in sizes)), fill, x.dtype)
        self.assign(result[(..., *(slice(before, before + n) for n, (before, _) in sizes))], x)
        return result
