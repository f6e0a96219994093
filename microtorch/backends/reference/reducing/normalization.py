"""Layer, RMS, group and batch normalisation in reference form: one computation, over different groups."""

import math

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.reducing import Grouping
from microtorch.backends.reference.reducing.statistics import Statistics


class Normalization(Statistics):
    """The operands are float32 or float64, in the grouping's shapes."""

    def normalize(self, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, Array, Array]:
        """`(x - mean) / sqrt(variance + eps) * weight + bias`, and each group's mean and variance."""
        standard, _, mean, variance = self._standardize(x, grouping)
        return self.add_product(bias, standard, weight), mean.ravel(), variance.ravel()

    def normalize_backward(
        self, grad: Array, x: Array, weight: Array, grouping: Grouping
    ) -> tuple[Array, Array, Array]:
        """The gradients of the input, the weight and the bias."""
        standard, scale, _, _ = self._standardize(x, grouping)
        weighted = self.mul(grad, weight)
        slope = self.add_product(weighted, standard, -self._mean(self.mul(weighted, standard), grouping.axes))
        if grouping.centred:
            self.sub(slope, self._mean(weighted, grouping.axes), out=slope)
        shared = tuple(axis for axis, n in enumerate(grouping.affine_shape) if n == 1)
        return self.mul(slope, scale), self.sum(self.mul(grad, standard), shared, True), self.sum(grad, shared, True)

    def _standardize(self, x: Array, grouping: Grouping) -> tuple[Array, Array, Array, Array]:
        """The standardised elements, and each group's `1 / sqrt(variance + eps)`, mean and variance."""
        xp, axes, eps = self.xp, grouping.axes, grouping.eps
        least = min(math.sqrt(abs(eps)), 1)  # keeps eps in range as it is scaled along with the squares
        factor, mean, deviation, squares = self.deviations(x, axes, axes if grouping.centred else None, least)
        mean, variance = mean / factor, squares / math.prod(x.shape[axis] for axis in axes)
        factor = xp.where(variance == 0, xp.maximum(factor, 1), factor)  # eps is all that is left, and must not vanish
        scale = 1 / xp.sqrt(variance + eps * factor * factor)
        return self.mul(deviation, scale), scale * factor, mean, variance / factor / factor
