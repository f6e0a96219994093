"""Normalisation on the CPU's fused kernels."""

from microtorch import _kernels
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array
from microtorch.backends.reference.normalization import Grouping

SHORTEST_RUN = 4  # the kernels' vectors lie along a run, and below this most of their lanes are idle


class FusedNormalization(Backend):
    def normalize(self, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, Array, Array]:
        if not x.size or x.shape[3] < SHORTEST_RUN:
            return super().normalize(x, weight, bias, grouping)
        return _kernels.normalization.forward(x, weight, bias, grouping.across, grouping.centred, grouping.eps)

    def normalize_backward(
        self, grad: Array, x: Array, weight: Array, grouping: Grouping
    ) -> tuple[Array, Array, Array]:
        if not x.size or x.shape[3] < SHORTEST_RUN:
            return super().normalize_backward(grad, x, weight, grouping)
        slope, parts = _kernels.normalization.backward(grad, x, weight, grouping.across, grouping.centred, grouping.eps)
        return slope, self.sum(parts[0], (0,), False), self.sum(parts[1], (0,), False)
