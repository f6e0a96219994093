"""Normalisation on the CPU's fused kernels, and statistics that are rescaled only where they must be."""

from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch import _kernels
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array, Shape
from microtorch.backends.reference.normalization import Grouping
from microtorch.backends.reference.statistics import Deviations

SHORTEST_RUN = 4  # the kernels' vectors lie along a run, and below this most of their lanes are idle


def _is_in_range(found: Deviations, axes: Shape) -> bool:
    """Whether no square overflowed, and none that underflowed would have counted."""
    limits, squares = np.finfo(found.squares.dtype), found.squares
    least = limits.tiny / limits.eps * (found.values.size // squares.size)
    if not squares.max() < np.inf:
        return False
    if squares.min() >= least:
        return True
    small_groups = np.moveaxis(found.values, axes, range(-len(axes), 0))[(squares < least).squeeze(axes)]
    return not small_groups.any()  # groups of zeros are common, and exact


class FusedNormalization(Backend):
    def deviations(self, x: Array, axes: Shape, centred: Shape | None, least: float = 0) -> Deviations:
        # Rescaling takes three more passes. A GPU would have to stop to learn that it can do without them.
        plain = self._deviations_of_scaled(x, np.ones((), x.dtype), axes, centred)
        return plain if not x.size or _is_in_range(plain, axes) else super().deviations(x, axes, centred, least)

    def normalize(self, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, Array, Array]:
        found = self._run_kernel(_kernels.normalization.forward, [x], [weight, bias], grouping)
        return super().normalize(x, weight, bias, grouping) if found is None else found

    def normalize_backward(
        self, grad: Array, x: Array, weight: Array, grouping: Grouping
    ) -> tuple[Array, Array, Array]:
        found = self._run_kernel(_kernels.normalization.backward, [grad, x], [weight], grouping)
        if found is None:
            return super().normalize_backward(grad, x, weight, grouping)
        slope, parts = found
        return slope, self.sum(parts[0], (0,), False), self.sum(parts[1], (0,), False)

    def _run_kernel(
        self, kernel: Callable[..., Any], data: list[Array], affine: list[Array], grouping: Grouping
    ) -> Any:
        """The kernel's results, or None if it does not apply. Where a batch's runs are short, its samples serve."""
        samples, _, _, run = grouping.shape
        turned = grouping.across and run < SHORTEST_RUN
        if not data[0].size or (samples if turned else run) < SHORTEST_RUN:
            return None
        data = [self.contiguous_copy(array.swapaxes(0, 3)) for array in data] if turned else data
        found = kernel(*data, *affine, grouping.across, grouping.centred, grouping.eps)
        return (self.contiguous_copy(found[0].swapaxes(0, 3)), *found[1:]) if found and turned else found
