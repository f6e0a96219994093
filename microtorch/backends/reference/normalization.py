"""Layer, RMS, group and batch normalisation in reference form: one computation, over different groups."""

import math
from typing import NamedTuple

from microtorch.backends.reference.arrays import Array, Shape
from microtorch.backends.reference.reductions import Reductions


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


class Normalization(Reductions):
    """The operands are float32 or float64, in the grouping's shapes."""

    def normalize(self, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, Array, Array]:
        """`(x - mean) / sqrt(variance + eps) * weight + bias`, and each group's mean and variance."""
        standard, _, mean, variance = self._standardize(x, grouping)
        return standard * weight + bias, mean.ravel(), variance.ravel()

    def normalize_backward(
        self, grad: Array, x: Array, weight: Array, grouping: Grouping
    ) -> tuple[Array, Array, Array]:
        """The gradients of the input, the weight and the bias."""
        standard, scale, _, _ = self._standardize(x, grouping)
        weighted = grad * weight
        slope = weighted - standard * self._mean(weighted * standard, grouping.axes)
        if grouping.centred:
            slope -= self._mean(weighted, grouping.axes)
        shared = tuple(axis for axis, n in enumerate(grouping.affine_shape) if n == 1)
        return slope * scale, self.sum(grad * standard, shared, True), self.sum(grad, shared, True)

    def _mean(self, x: Array, axes: Shape) -> Array:
        return self.sum(x, axes, True) / math.prod(x.shape[axis] for axis in axes)

    def _standardize(self, x: Array, grouping: Grouping) -> tuple[Array, Array, Array, Array]:
        mean = self._mean(x, grouping.axes) if grouping.centred else self.xp.zeros((), x.dtype)
        deviation = x - mean
        variance = self._mean(deviation * deviation, grouping.axes)
        scale = 1 / self.xp.sqrt(variance + grouping.eps)
        return deviation * scale, scale, mean, variance
