"""How a window slides over planes."""

from collections.abc import Sequence
from typing import NamedTuple

from microtorch.backends.common.arrays import Shape

Margins = Sequence[tuple[int, int]]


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
