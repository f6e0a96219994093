"""Which elements are normalised together, and what is measured of them."""

from typing import NamedTuple

from microtorch.backends.common.arrays import Array, Shape


class Grouping(NamedTuple):
    """Which elements are standardised together. The input is seen as `shape`: (samples, groups, planes, run)."""

    shape: Shape
    affine_shape: Shape  # of weight and bias: (1, groups, planes, 1) or (1, 1, 1, run)
    eps: float
    across: bool = False  # a group takes in every sample
    centred: bool = True

    @property
    def axes(self) -> Shape:
        return (0, 2, 3) if self.across else (2, 3)


class Deviations(NamedTuple):
    """How the groups of `x * factor` lie about their means, or about zero. The reduced axes are kept, at size 1."""

    factor: Array  # a power of two for each group, so that multiplying by it rounds nothing
    mean: Array
    values: Array
    squares: Array  # the sum of the squared deviations
