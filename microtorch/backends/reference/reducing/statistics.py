"""Sums of squared deviations in reference form, which norms, variances and normalisation all start from."""

import math

import numpy as np

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.common.reducing import Deviations
from microtorch.backends.reference.reducing.reductions import Reductions


class Statistics(Reductions):
    """The operands are float32 or float64."""

    def deviations(self, x: Array, axes: Shape, centred: Shape | None, least: float = 0) -> Deviations:
        """Measure the groups along `axes`, once the mean along the axes in `centred`, if any, is taken away.

        The factor brings a group's largest element, or `least` if that is larger, close to 1. Its squares then
        neither overflow nor vanish.
        """
        xp, limit = self.xp, -np.finfo(x.dtype).minexp
        one = xp.ones((), x.dtype)
        largest = xp.maximum(abs(x).max(axes, keepdims=True), least) if x.size else one
        factor = xp.asarray(xp.ldexp(one, -xp.clip(xp.frexp(largest)[1], -limit, limit)))
        return self._deviations_of_scaled(self.mul(x, factor), factor, axes, centred)

    def _deviations_of_scaled(self, x: Array, factor: Array, axes: Shape, centred: Shape | None) -> Deviations:
        mean = self.xp.zeros((), x.dtype)
        if centred is not None:
            # A rounded mean can be further from the true one than the elements are. What is left of them corrects it.
            rough = self._mean(x, centred)
            x = self.sub(x, rough)
            error = self._mean(x, centred)
            self.sub(x, error, out=x)
            mean = self.xp.where(error == error, rough + error, rough)  # an infinite mean has a NaN for its error
        return Deviations(factor, mean, x, self.sum(self.mul(x, x), axes, True))

    def _mean(self, x: Array, axes: Shape) -> Array:
        return self.div(self.sum(x, axes, True), math.prod(x.shape[axis] for axis in axes))
