"""Convolution in any number of dimensions, and its two gradients: each is `contract` over windows.

The axes are named n (samples), g (groups), o and c (a group's output and input channels), p (positions in the
output) and k (positions in the kernel). The weight is always `(g * o, c, *k)`.
"""

import itertools
import math
from collections.abc import Iterator

from microtorch.backends.common.arrays import Array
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
        out = self.xp.empty((len(x), len(weight), *(s.windows for s in geometry.slides)), x.dtype)
        self.slide_kernel(x, split_groups(weight, 0, geometry.groups), bias, geometry.slides, out)
        return out

    def convolve_transposed(self, grad: Array, weight: Array, bias: Array, geometry: Geometry) -> Array:
        """The gradient of `convolve` for its input, plus a bias: each window adds its share to what it covers.

        No weight meets a padding zero, so an infinite one reaches only the elements that it should.
        """
        extents, slides, groups = geometry
        channels, unpadded = groups * weight.shape[1], [s._replace(padding=0) for s in slides]
        sizes = [max(s.reach, s.padding + n) for s, n in zip(slides, extents)]
        padded = self.xp.zeros((len(grad), channels, *sizes), grad.dtype)
        kernel = _as_kernel(split_groups(weight, 0, groups))
        for batch in _batches(len(grad), channels, slides):
            windows = self.windows(split_groups(padded[batch], 1, groups), unpadded)
            shares = self.xp.empty(windows.shape, grad.dtype)
            self.contract(_as_planes(split_groups(grad[batch], 1, groups)), kernel, shares[:, :, None])
            for part in _disjoint_parts(slides):
                covered = windows[part]
                self.add(covered, shares[part], out=covered)
        inside = padded[:, :, *(slice(s.padding, s.padding + n) for s, n in zip(slides, extents))]
        return self.contiguous_copy(inside) if bias is None else self.add(inside, bias.reshape(-1, *[1] * len(slides)))

    def convolve_weight(self, x: Array, grad: Array, geometry: Geometry) -> Array:
        """The gradient of `convolve` for its weight."""
        groups, slides = geometry.groups, geometry.slides
        out = self.xp.empty((grad.shape[1], x.shape[1] // groups, *(s.size for s in slides)), x.dtype)
        for batch in _batches(len(x), x.shape[1], slides):
            windows = self.windows(split_groups(x[batch], 1, groups), slides)
            self.sum_windows(
                windows, split_groups(grad[batch], 1, groups), split_groups(out, 0, groups), batch.start > 0
            )
        return out

    def slide_kernel(self, x: Array, kernel: Array, bias: Array, slides: tuple[Slide, ...], out: Array) -> None:
        """Fill the view `out` with the convolution of `x` and `kernel` (g, o, c, *k)."""
        groups = len(kernel)
        for batch in _batches(len(x), x.shape[1], slides):
            windows = self.windows(split_groups(x[batch], 1, groups), slides)
            self.weigh_windows(windows, kernel, bias, split_groups(out[batch], 1, groups))

    def weigh_windows(self, windows: Array, kernel: Array, bias: Array, out: Array) -> None:
        """Fill the view `out` (n, g, o, *p) from `windows` (n, g, c, *p, *k) and `kernel` (g, o, c, *k)."""
        if bias is not None:
            bias = bias.reshape(*kernel.shape[:2], *[1] * (windows.ndim - 2))
        self.contract(windows[:, :, None], _as_kernel(kernel), _as_planes(out), bias)

    def sum_windows(self, windows: Array, grad: Array, out: Array, accumulate: bool) -> None:
        """Set or add to `out` (g, o, c, *k) the sum of the windows, each weighted by `grad` (n, g, o, *p)."""
        total = _as_kernel(out)
        self.contract(windows[:, :, None], _as_planes(grad), total, total if accumulate else None)


def _as_kernel(array: Array) -> Array:
    """(g, o, c, *k), lined up with (n, g, o, c, *p, *k)."""
    return array[:, :, :, *[None] * (array.ndim - 3)]


def _as_planes(array: Array) -> Array:
    """(n, g, o, *p), lined up with (n, g, o, c, *p, *k)."""
    return array[:, :, :, None, ..., *[None] * (array.ndim - 3)]


def split_groups(array: Array, axis: int, groups: int) -> Array:
    """A view with the channels of one axis in groups."""
    shape = array.shape
    return array.reshape(*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :])
