"""Layer, RMS, group and batch normalisation in reference form: one computation, over different groups."""

import math

from microtorch.backends.common.arrays import Array, Shape, narrow, widen
from microtorch.backends.common.reducing import Grouping, channel_shape
from microtorch.backends.reference.reducing.statistics import Statistics


class Normalization(Statistics):
    """A weight or a bias may be None. Statistics, and their gradients, are flat and in float32 at least."""

    def normalize(self, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, ...]:
        """`(x - mean) / sqrt(variance + eps) * weight + bias` and, by channel, what `variance` gives for the groups."""
        standard, _, statistics = self._standardize(x, grouping)
        result = standard if weight is None else self.mul(standard, weight.reshape(grouping.affine_shape))
        result = result if bias is None else self.add(result, bias.reshape(grouping.affine_shape))
        return narrow(result.reshape(x.shape), x), *[each.ravel() for each in statistics if grouping.by_channel]

    def normalize_backward(
        self, grad: Array, x: Array, weight: Array, grouping: Grouping, *statistics: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients of the input, the weight and the bias. A kernel may use the statistics from `normalize`."""
        standard, scale, _ = self._standardize(x, grouping)
        grad = widen(grad).reshape(grouping.shape)
        weighted = grad if weight is None else self.mul(grad, weight.reshape(grouping.affine_shape))
        slope = self.add_product(weighted, standard, -self._mean(self.mul(weighted, standard), grouping.axes))
        if grouping.centred:
            self.sub(slope, self._mean(weighted, grouping.axes), out=slope)
        shared = (0, 3) if grouping.by_channel else (0, 1, 2)
        to_weight, to_bias = (self.sum(each, shared, False).ravel() for each in (self.mul(grad, standard), grad))
        return narrow(self.mul(slope, scale).reshape(x.shape), x), to_weight, to_bias

    def normalize_by(
        self, x: Array, mean: Array, variance: Array, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array, Array]:
        """Normalise channels by these statistics. Also a copy of the mean, and the weightless factor, to broadcast."""
        shape = channel_shape(x.shape)
        centre, scale = widen(mean).reshape(shape).copy(), 1 / self.xp.sqrt(widen(variance).reshape(shape) + eps)
        result = self.mul(self.sub(x, centre), scale if weight is None else self.mul(scale, weight.reshape(shape)))
        return narrow(result if bias is None else self.add(result, bias.reshape(shape)), x), centre, scale

    def gradient_sums(self, grad: Array, x: Array, centre: Array, axes: Shape) -> tuple[Array, Array]:
        """Of `grad`, and of `grad * (x - centre)`, with the axes kept."""
        return self.sum(widen(grad), axes, True), self.sum(self.mul(grad, self.sub(x, centre)), axes, True)

    def _standardize(self, x: Array, grouping: Grouping) -> tuple[Array, Array, tuple[Array, Array, Array]]:
        """The standardised elements, and each group's `1 / sqrt(variance + eps)` and statistics."""
        xp, axes, eps, x = self.xp, grouping.axes, grouping.eps, widen(x).reshape(grouping.shape)
        least = min(math.sqrt(abs(eps)), 1)  # keeps eps in range as it is scaled along with the squares
        factor, mean, rest, deviation, squares = self._deviations(x, axes, grouping.centred, least)
        mean, rest, variance = mean / factor, rest / factor, squares / math.prod(x.shape[axis] for axis in axes)
        factor = xp.where(variance == 0, xp.maximum(factor, 1), factor)  # eps is all that is left, and must not vanish
        scale = 1 / xp.sqrt(variance + eps * factor * factor)
        return self.mul(deviation, scale), scale * factor, (variance / factor / factor, mean, rest)
