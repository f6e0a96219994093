"""How a window slides over planes."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends.common.arrays import Shape

Margins = Sequence[tuple[int, int]]
MOST_CACHED = 256  # entries: more than a model has layers that differ
MOST_CACHED_PLACES = 1 << 20  # elements and windows, which take some tens of bytes each


class Slide(NamedTuple):
    """Windows along one axis: element `k` of window `i` is at `i * stride + k * dilation - padding`."""

    windows: int
    size: int
    stride: int = 1
    dilation: int = 1
    padding: int = 0  # before the first element; below zero, that many are skipped

    @property
    def reach(self) -> int:
        """How far the windows go, padding included."""
        return (self.windows - 1) * self.stride + (self.size - 1) * self.dilation + 1


class Geometry(NamedTuple):
    extents: Shape  # of the input
    slides: tuple[Slide, ...]
    groups: int = 1


class Taps:
    """Windows of any lengths along one axis, which lie inside it, and a weight for each of their elements.

    Element `k` of window `i` is at `starts[i] + k * gap`, and has the weight `weights[offsets[i] + k]`. In a mean the
    weights are ones, and the sums are divided, which keeps the mean of equal whole numbers exact.
    """

    never_changes = True  # so a remembered op may keep it

    def __init__(
        self,
        extent: int,
        starts: np.ndarray,
        lengths: np.ndarray,
        offsets: np.ndarray,
        weights: np.ndarray,
        divisors: np.ndarray | None = None,
        gap: int = 1,
    ) -> None:
        self.extent, self.starts, self.lengths, self.offsets = extent, starts, lengths, offsets
        self.weights, self.divisors, self.gap = weights, divisors, gap

    def replaced(self, **changes: Any) -> "Taps":
        return Taps(**{name: value for name, value in vars(self).items() if name != "transposed"} | changes)

    @classmethod
    def of_ones(
        cls, extent: int, starts: np.ndarray, lengths: np.ndarray, divisors: np.ndarray | None = None, gap: int = 1
    ) -> "Taps":
        return cls(extent, starts, lengths, np.zeros_like(starts), np.ones(lengths.max(initial=1)), divisors, gap)

    @property
    def windows(self) -> int:
        return len(self.starts)

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=1))

    def spelt_out(self, first: int = 0, stop: int | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For some elements of each window: their places, their weights and whether they exist, each as a matrix.

        A window that is too short repeats its last element.
        """
        wanted, lengths = np.arange(first, self.longest if stop is None else stop), self.lengths[:, None]
        taken = np.minimum(wanted, np.maximum(lengths - 1, 0))
        weights = self.weights.take(self.offsets[:, None] + taken, mode="clip")
        return self.starts[:, None] + taken * self.gap, weights, wanted < lengths

    @cached_property
    def transposed(self) -> "Taps":
        """The windows that each element is in, with its weights there. The gap is 1, and no window starts or ends
        before the one before it.
        """
        places = np.arange(self.extent)
        starts = np.searchsorted(self.starts + self.lengths, places, "right")
        lengths = np.searchsorted(self.starts, places, "right") - starts
        if self.divisors is not None:
            offsets, weights = starts, 1 / self.divisors
        else:
            offsets = np.cumsum(lengths) - lengths
            windows = np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths)
            weights = self.weights[self.offsets[windows] + np.repeat(places, lengths) - self.starts[windows]]
        other = Taps(self.windows, np.where(lengths, starts, 0), lengths, offsets, weights)
        vars(other)["transposed"] = self
        return other


def taps_of(axis: Slide | Taps, extent: int) -> Taps:
    """The windows of a slide, less their padding."""
    if isinstance(axis, Taps):
        return axis
    starts = np.arange(axis.windows) * axis.stride - axis.padding
    skipped = np.maximum(-(starts // axis.dilation), 0)
    lengths = np.maximum(np.minimum(-((starts - extent) // axis.dilation), axis.size) - skipped, 0)
    starts = np.where(lengths, starts + skipped * axis.dilation, 0)
    return Taps.of_ones(extent, starts, lengths, gap=min(axis.dilation, extent))


class TapsCache(dict[tuple[Any, ...], tuple[Any, ...]]):
    """`cache[arguments]` is `make(*arguments)`: an item for each axis, which has an `extent` and `windows`.

    Their size goes with the length of the axes, so that is bounded as well as their number.
    """

    def __init__(self, make: Callable[..., tuple[Any, ...]]) -> None:
        self.make, self.places = make, 0

    def __missing__(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        if len(self) >= MOST_CACHED or self.places > MOST_CACHED_PLACES:
            self.clear()
            self.places = 0
        self[arguments] = axes = self.make(*arguments)
        self.places += sum(axis.extent + axis.windows for axis in axes)
        return axes
