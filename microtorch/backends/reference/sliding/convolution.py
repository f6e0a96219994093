"""Convolution in any number of dimensions, and its two gradients: each is `contract` over windows.

The axes are named n (samples), g (groups), o and c (a group's output and input channels), p (positions in the
output) and k (positions in the kernel). The weight is always `(g * o, c, *k)`.
"""

import itertools
import math
from collections.abc import Iterator

from microtorch.backends.common.arrays import Array, narrow, widen
from microtorch.backends.common.sliding import Geometry, Slide
from microtorch.backends.reference.products.dense import Products
from microtorch.backends.reference.sliding.windows import Windows

# Samples go in batches of about this many window elements. That keeps padded copies small, and bounds the memory
# of a `contract` that copies its operands.
MOST_WINDOW_ELEMENTS = 1 << 25


def _batches(samples: int, channels: int, slides: tuple[Slide, ...]) -> Iterator[slice]:
    elements = samples * channels * math.prod(s.windows * s.size for s in slides)
    count = max(1, min(samples, -(-elements // MOST_WINDOW_ELEMENTS)))
    return (slice(i * samples // count, (i + 1) * samples // count) for i in range(count))


def _disjoint_parts(slides: tuple[Slide, ...]) -> Iterator[tuple[object, ...]]:
    """Indices that cut windows (..., *p, *k) into a few parts, none of which meets an element twice."""
    every = slice(None)
    cuts = [
        [(every, k) for k in range(s.size)] if s.size <= s.windows else [(p, every) for p in range(s.windows)]
        for s in slides
    ]
    for cut in itertools.product(*cuts):
        positions, taps = zip(*cut)
        yield ..., *positions, *taps


class Convolution(Products, Windows):
    def convolve(self, x: Array, weight: Array, bias: Array, geometry: Geometry) -> Array:
        _, slides, groups = geometry
        kernel = _as_kernel(_split_groups(widen(weight), 0, groups))
        out = self.xp.empty((len(x), len(weight), *(s.windows for s in slides)), kernel.dtype)
        if bias is not None:
            bias = widen(bias).reshape(groups, -1, *[1] * (2 * len(slides) + 1))
        for batch in _batches(len(x), x.shape[1], slides):
            windows = self.windows(_split_groups(widen(x[batch]), 1, groups), slides)
            self.contract(windows[:, :, None], kernel, _as_planes(_split_groups(out[batch], 1, groups)), bias)
        return narrow(out, x)

    def convolve_transposed(self, grad: Array, weight: Array, bias: Array, geometry: Geometry) -> Array:
        """The gradient of `convolve` for its input, plus a bias: each window adds its share to what it covers.

        No weight meets a padding zero, so an infinite one reaches only the elements that it should.
        """
        (extents, slides, groups), wide = geometry, widen(grad)
        channels, unpadded = groups * weight.shape[1], [s._replace(padding=0) for s in slides]
        sizes = [max(s.reach, s.padding + n) for s, n in zip(slides, extents)]
        padded = self.xp.zeros((len(grad), channels, *sizes), wide.dtype)
        kernel = _as_kernel(_split_groups(widen(weight), 0, groups))
        for batch in _batches(len(grad), channels, slides):
            windows = self.windows(_split_groups(padded[batch], 1, groups), unpadded)
            shares = self.xp.empty(windows.shape, wide.dtype)
            self.contract(_as_planes(_split_groups(wide[batch], 1, groups)), kernel, shares[:, :, None])
            for part in _disjoint_parts(slides):
                covered = windows[part]
                self.add(covered, shares[part], out=covered)
        inside = padded[:, :, *(slice(s.padding, s.padding + n) for s, n in zip(slides, extents))]
        if bias is None:
            return narrow(self.contiguous_copy(inside), grad)
        return narrow(self.add(inside, widen(bias).reshape(-1, *[1] * len(slides))), grad)

    def convolve_weight(self, x: Array, grad: Array, geometry: Geometry) -> Array:
        """The gradient of `convolve` for its weight."""
        (_, slides, groups), wide = geometry, widen(grad)
        out = self.xp.empty((grad.shape[1], x.shape[1] // groups, *(s.size for s in slides)), wide.dtype)
        total = _as_kernel(_split_groups(out, 0, groups))
        for batch in _batches(len(x), x.shape[1], slides):
            windows = self.windows(_split_groups(widen(x[batch]), 1, groups), slides)
            planes = _as_planes(_split_groups(wide[batch], 1, groups))
            self.contract(windows[:, :, None], planes, total, total if batch.start else None)
        return narrow(out, grad)


def _as_kernel(array: Array) -> Array:
    """(g, o, c, *k), lined up with (n, g, o, c, *p, *k)."""
    return array[:, :, :, *[None] * (array.ndim - 3)]


def _as_planes(array: Array) -> Array:
    """(n, g, o, *p), lined up with (n, g, o, c, *p, *k)."""
    return array[:, :, :, None, ..., *[None] * (array.ndim - 3)]


def _split_groups(array: Array, axis: int, groups: int) -> Array:
    """A view with the channels of one axis in groups."""
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
