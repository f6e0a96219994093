"""Optimiser steps and loss scaling, with many parameters to a launch."""

import struct
import threading
from collections.abc import Callable
from typing import Any

from microtorch.backends.common.arrays import FLOAT32, Array
from microtorch.backends.cuda.compiling import THREADS, Kernel, kernel
from microtorch.backends.cuda.launching import Launching, float_type

ROWS, CHUNK, ROW = 56, 8 * THREADS, struct.Struct("=2q6Q")  # as in updates.cu
COUNT_STEPS = kernel("CountSteps", f"Qq{ROWS}Q")
Rows = list[list[Array]]


def update_kernel(rule: str, type: str) -> Kernel:
    fields = {"Sgd": "6d", "Adam": "7d", "Unscale": "2Q"}[rule]
    return kernel(f"Update<{rule}<{type}>>", f"Qq{fields}{ROWS * ROW.size}s")


class _Veto(threading.local):
    flag: Array = None


class CudaUpdates(Launching):
    _veto = _Veto()

    def _update(self, rule: str, rows: Rows, *settings: Any) -> Rows:
        """Apply a rule to the rows that its kernel takes. Return the others, unless the step is vetoed."""
        counts, address, flag = rule == "Adam", self.address, self._veto.flag
        by_type: dict[str, Rows] = {}
        left = []
        for row in rows:
            dtype, arrays = row[0].dtype, row[:-1] if counts else row
            if self.capture is not None and any(self.capture.made(x) for x in row[2:]):
                raise RuntimeError("each replay would reset the optimiser's state: take one step before capturing")
            type = float_type(dtype)
            alike = all(x.dtype == dtype and x.shape == row[0].shape and x.flags.c_contiguous for x in arrays)
            if type and alike and (not counts or row[-1].dtype == FLOAT32):
                by_type.setdefault(type, []).append(row)
            else:
                left.append(row)
        skip = 0 if flag is None else address(flag)
        for type, chosen in by_type.items():
            for start in range(0, len(chosen), ROWS):
                part, blocks, table = chosen[start : start + ROWS], 0, []
                steps = [address(row[-1]) if counts else 0 for row in part]
                for row, step in zip(part, steps):
                    pointers = [address(x) for x in (row[:-1] if counts else row)]
                    table.append(ROW.pack(blocks, row[0].size, *pointers, *(0,) * (5 - len(pointers)), step))
                    blocks += -(-row[0].size // CHUNK)
                if counts:
                    self.run(COUNT_STEPS, 1, skip, len(part), *steps, *(0,) * (ROWS - len(part)))
                self.run(update_kernel(rule, type), blocks, skip, len(part), *settings, b"".join(table))
        return [] if left and flag is not None and self.to_host(flag) else left

    def sgd(self, rows: Rows, *settings: Any) -> None:
        if left := self._update("Sgd", rows, *settings):
            super().sgd(left, *settings)

    def adam(self, rows: Rows, *settings: Any) -> None:
        if left := self._update("Adam", rows, *settings):
            super().adam(left, *settings)

    def unscale(self, factor: Array, overflowed: Array, *gradients: Array) -> None:
        left = self._update("Unscale", [[x] for x in gradients], self.address(factor), self.address(overflowed))
        super().unscale(factor, overflowed, *[row[0] for row in left])

    def step_unless(self, flag: Array, step: Callable[[], Any]) -> Any:
        self._veto.flag = flag
        try:
            return step()
        finally:
            self._veto.flag = None
