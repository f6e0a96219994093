"""Which elements are normalised together, and the shapes of reductions."""

from typing import NamedTuple

from microtorch.backends.common.arrays import Shape


class Grouping(NamedTuple):
    """Which elements are standardised together. The input is seen as `shape`: (samples, groups, planes, run)."""

    shape: Shape
    eps: float
    by_channel: bool  # there is a weight for each plane of each group; otherwise for each element of a run
    across: bool = False  # a group takes in every sample
    centred: bool = True

    @property
    def axes(self) -> Shape:
        return (0, 2, 3) if self.across else (2, 3)

    @property
    def affine_shape(self) -> Shape:
        """Of the weight and the bias."""
        return (1, *self.shape[1:3], 1) if self.by_channel else (1, 1, 1, self.shape[3])


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    """That of a reduction which keeps its axes."""
    return tuple([1 if axis in axes else n for axis, n in enumerate(shape)])


def channel_shape(shape: Shape) -> Shape:
    """That of one value for each channel of `(batch, channels, *)`."""
    return (1, shape[1]) + (1,) * (len(shape) - 2)
