"""Copying, joining, gathering, choosing and ranking on the CPU's kernels."""

import numpy as np

from microtorch import _kernels
from microtorch._kernels import moving
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array


def _whole_slices(x: Array, axis: int, index: Array) -> Array | None:
    """If a valid index is one vector, expanded across all the other axes of `x`: that vector."""
    if index.strides.count(0) != x.ndim - 1 or not index.strides[axis] or not index.size or x.ndim == 1:
        return None
    if (*x.shape[:axis], index.shape[axis], *x.shape[axis + 1 :]) != index.shape or not x.flags.c_contiguous:
        return None
    vector = index[(0,) * axis + (slice(None),) + (0,) * (x.ndim - axis - 1)]
    return vector if vector.min() >= 0 and vector.max() < x.shape[axis] else None


class Moves(Backend):
    contiguous_copy = staticmethod(moving.contiguous_copy)  # type: ignore[assignment]
    concatenate = staticmethod(moving.concatenate)

    def take(self, x: Array, axis: int, index: Array, wraps: bool = False) -> Array:
        result = moving.take(x, axis, index, wraps)
        return super().take(x, axis, index, wraps) if result is None else result

    def add_slices(self, destination: Array, axis: int, index: Array, values: Array, wraps: bool = False) -> None:
        if not moving.add_slices(destination, axis, index, values, wraps):
            super().add_slices(destination, axis, index, values, wraps)

    def gather(self, x: Array, axis: int, index: Array) -> Array:
        vector = _whole_slices(x, axis, index)
        return moving.gather(x, axis, index) if vector is None else self.take(x, axis, vector)

    def add_elements(self, destination: Array, axis: int, index: Array, values: Array) -> None:
        if (vector := _whole_slices(destination, axis, index)) is not None:
            self.add_slices(destination, axis, vector, values)
        elif not moving.add_elements(destination, axis, index, values):
            super().add_elements(destination, axis, index, values)

    def top(self, x: Array, axis: int, k: int, largest: bool) -> Array:
        if x.dtype.char not in "fd" or not 0 < k <= _kernels.ranking.MOST_KEPT or not x.size:
            return super().top(x, axis, k, largest)
        rows = np.ascontiguousarray(x.swapaxes(axis, -1))
        chosen = _kernels.ranking.top(rows.reshape(-1, rows.shape[-1]), k, largest)
        return np.ascontiguousarray(chosen.reshape(*rows.shape[:-1], k).swapaxes(axis, -1))
