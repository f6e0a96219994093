"""Random numbers drawn on the device. The host's generator gives only a key for each draw."""

import numpy as np

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.launching import Launching, blocks_for, float_type


def draw_kernel(distribution: str, type: str) -> Kernel:
    return kernel(f"Draw<{type}, {distribution}>", "Qq2Q" + ("qQ" if distribution == "Integers" else "2d"))


class CudaSampling(Launching):
    def _draw(self, name: str, source: np.random.Generator, shape: Shape, dtype: np.dtype, *parameters: float) -> Array:
        out = self.xp.ndarray(shape, dtype)
        key = (0, source.bit_generator.random_raw()) if self.capture is None else (self.capture.next_key(source), 0)
        found = draw_kernel(name, float_type(out.dtype) or ("int" if out.itemsize == 4 else "Index"))
        self.run(found, blocks_for(-(-out.size // 2)), self.address(out), out.size, *key, *parameters)
        return out

    def uniform(self, source: np.random.Generator, shape: Shape, dtype: np.dtype) -> Array:
        return self._draw("Uniform", source, shape, dtype, 0, 0)

    def normal(self, source: np.random.Generator, shape: Shape, dtype: np.dtype) -> Array:
        return self._draw("Normal", source, shape, dtype, 0, 0)

    def integers(self, source: np.random.Generator, shape: Shape, low: int, high: int) -> Array:
        if not -(2**63) <= low < high <= 2**63:
            raise ValueError(f"cannot draw int64 numbers from {low} up to {high}")
        return self._draw("Integers", source, shape, np.dtype(np.int64), low, (high - low) % 2**64)

    def draw_integers(self, dtype: np.dtype, shape: Shape, source: np.random.Generator, low: int, high: int) -> Array:
        if dtype == np.int32 and -(2**31) <= low < high <= 2**31:  # such as the seeds of attention's dropout
            return self._draw("Integers", source, shape, dtype, low, high - low)
        return super().draw_integers(dtype, shape, source, low, high)

    def permutation(self, source: np.random.Generator, count: int) -> Array:
        return self.argsort(self.integers(source, (count,), -(2**63), 2**63), 0, False)

    def dropout_mask(self, source: np.random.Generator, shape: Shape, dtype: np.dtype, p: float) -> Array:
        return self._draw("DropoutMask", source, shape, dtype, p, 1 / (1 - p))
