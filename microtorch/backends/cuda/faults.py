"""Checking values without waiting for them. A kernel notes the first bad one; the next wait for the GPU raises."""

import math
import struct
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.launching import Launching, blocks_for, float_type

LABEL, INDEX, PLACE, PROBABILITY = 1, 2, 3, 4
REPORTS = {
    LABEL: (IndexError, "target {value:.0f} is out of bounds for {size:.0f} classes"),
    INDEX: (IndexError, "index {value:.0f} is out of bounds for a dimension of size {size:.0f}"),
    PLACE: (RuntimeError, "index {value:.0f} is out of bounds for a dimension of size {size:.0f}"),
    PROBABILITY: (RuntimeError, "expected probabilities between 0 and 1, got {value}"),
}


def check_kernel(type: str) -> Kernel:
    return kernel(f"CheckRange<{type}>", "Q2q3d2Q")


class Faults(Launching):
    def watch(self, note: np.ndarray) -> None:
        """Have kernels note faults in these three words of the host's memory, which the device can write."""
        note.fill(0)
        self._fault, self._fault_at = note, note.ctypes.data

    def check_range(
        self, kind: int, values: Array, low: float, high: float, ignored: float = math.nan, counted: Array = None
    ) -> None:
        type = float_type(values.dtype)
        values = self.dense(values if type else values.astype(np.int64, copy=False))
        blocks, count_at = (blocks_for(values.size), 0) if counted is None else (1, self.address(counted))
        arguments = self.address(values), values.size, kind, low, high, ignored, self._fault_at, count_at
        self.run(check_kernel(type or "Index"), blocks, *arguments)

    def check_labels(self, labels: Array, classes: int, ignore_index: int) -> None:
        self.check_range(LABEL, labels, 0, classes - 1, ignore_index)

    def check_probabilities(self, x: Array) -> None:
        self.check_range(PROBABILITY, x, 0, 1)

    def check_indices(self, index: Array, size: int, wraps: bool = False) -> None:
        if size:
            self.check_range(INDEX, index, -size if wraps else 0, size - 1)
        else:  # raise now: CuPy wraps a bad index into its axis, and with an empty one would write out of bounds
            super().check_indices(index, size, wraps)

    def places(self, index: Array, axis: int, size: int) -> tuple[Array, ...]:
        if size:  # the first note stands, and this one has PyTorch's error type
            self.check_range(PLACE, index, 0, size - 1)
        return super().places(index, axis, size)

    def checked(self, x: Array, indices: tuple[Any, ...]) -> tuple[Any, ...]:
        masks = [isinstance(item, self.xp.ndarray) and item.dtype.kind == "b" for item in indices]
        widths = [item.ndim if mask else int(item is not ...) for item, mask in zip(indices, masks)]
        axis = 0
        for item, mask, width in zip(indices, masks, widths):
            if mask and item.shape != x.shape[axis : axis + width]:
                raise IndexError(f"a mask of shape {item.shape} does not match dimension {axis} of {x.shape}")
            if isinstance(item, self.xp.ndarray) and not mask and 0 <= axis < x.ndim:
                self.check_indices(item, x.shape[axis], wraps=True)
            axis += x.ndim - sum(widths) if item is ... else width
        return indices

    def fetch(self, array: Array) -> np.ndarray:
        """Wait for the work that is queued, and copy an array to the host."""
        raise NotImplementedError

    def to_host(self, array: Array) -> np.ndarray:
        self.refuse_in_capture()
        copy = self.fetch(array)
        self.raise_fault()
        return copy

    def refuse_in_capture(self) -> None:
        if self.capture is not None:
            raise RuntimeError("a value cannot be read from the GPU, or waited for, while a graph is being captured")

    def raise_fault(self) -> None:
        """Call it after waiting."""
        if self._fault[0]:
            kind, value, high = struct.unpack("=Q2d", self._fault.tobytes())
            self._fault.fill(0)
            error, text = REPORTS[kind]
            raise error(text.format(value=value, size=high + 1) + ", in an earlier op on the GPU")
