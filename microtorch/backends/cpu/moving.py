"""Copying, joining, gathering and choosing on the CPU's kernels."""

import numpy as np

from microtorch._kernels import moving
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array


class Moves(Backend):
    contiguous_copy = staticmethod(moving.contiguous_copy)  # type: ignore[assignment]
    concatenate = staticmethod(moving.concatenate)
    gather = staticmethod(moving.gather)

    def where(self, condition: Array, a: Array, b: Array, dtype: np.dtype) -> Array:
        if dtype.char in "fd":  # NumPy branches on each element, where a vector blend does not
            return self.choose(a, b, condition.astype(dtype))
        return super().where(condition, a, b, dtype)

    def take(self, x: Array, axis: int, index: Array, wraps: bool = False) -> Array:
        result = moving.take(x, axis, index, wraps)
        return super().take(x, axis, index, wraps) if result is None else result

    def add_slices(self, destination: Array, axis: int, index: Array, values: Array, wraps: bool = False) -> None:
        if not moving.add_slices(destination, axis, index, values, wraps):
            super().add_slices(destination, axis, index, values, wraps)

    def add_elements(self, destination: Array, axis: int, index: Array, values: Array) -> None:
        if not moving.add_elements(destination, axis, index, values):
            super().add_elements(destination, axis, index, values)
