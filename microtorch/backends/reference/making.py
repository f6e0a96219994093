"""Random numbers in reference form: drawn on the host, from a NumPy generator."""

from __future__ import annotations  # naming numpy.random would import it

import numpy as np

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.reference.base import Arrays


class Sampling(Arrays):
    def uniform(self, source: np.random.Generator, shape: Shape, dtype: np.dtype) -> Array:
        """Float32 or float64 numbers in [0, 1)."""
        return self.from_host(source.random(shape, dtype))

    def normal(self, source: np.random.Generator, shape: Shape, dtype: np.dtype) -> Array:
        """Float32 or float64 numbers from the standard normal distribution."""
        return self.from_host(source.standard_normal(shape, dtype))

    def integers(self, source: np.random.Generator, shape: Shape, low: int, high: int) -> Array:
        return self.from_host(source.integers(low, high, shape, np.int64))

    def permutation(self, source: np.random.Generator, count: int) -> Array:
        return self.from_host(source.permutation(count))

    def dropout_mask(self, source: np.random.Generator, shape: Shape, dtype: np.dtype, p: float) -> Array:
        """Zero with probability `p`, which is below 1, and otherwise `1 / (1 - p)`."""
        kept = self.uniform(source, shape, np.dtype(np.float32)) >= p
        return self.xp.asarray(kept * np.asarray(1 / (1 - p), dtype)[()], dtype)
