"""Optimiser steps, clipping and loss scaling, with many parameters to a launch."""

import struct
import threading
from collections.abc import Iterator, Sequence
from functools import partialmethod
from itertools import pairwise
from operator import attrgetter
from typing import Any

from microtorch.backends.common.arrays import FLOAT32, Array
from microtorch.backends.cuda.capturing import SETTINGS, packed
from microtorch.backends.cuda.compiling import THREADS, Kernel, kernel
from microtorch.backends.cuda.launching import float_type, stored_as
from microtorch.backends.cuda.reducing import FLOAT64, CudaReductions
from microtorch.formulas import Formula, arithmetic, elementary

ROWS, CHUNK, ROW = 56, 8 * THREADS, struct.Struct("=2q6Q")  # as in updates.cu
COUNT_STEPS = kernel("CountSteps", f"Qq{ROWS}Q")
RULES = ("sgd", "adam", "rmsprop", "adagrad", "adadelta")
Rows = list[list[Array]]
_form = attrgetter("dtype", "shape", "flags.c_contiguous")

_shrinking = Formula(
    "shrinking",
    ("squares", "limit"),
    lambda squares, limit: arithmetic.minimum(limit / (elementary.sqrt(squares) + 1e-6), 1),
)


def update_kernel(work: str, type: str) -> Kernel:
    if work in RULES:
        name, fields = f"Step<{type}, {work.title()}>", f"Q{SETTINGS.size}s"
    else:
        name, fields = f"{work}<{type}>", {"Scale": "QqQ", "Squares": "Q"}[work]
    return kernel(f"Update<{name}>", f"Qq{fields}{ROWS * ROW.size}s")


class _Veto(threading.local):
    flag: Array = None


class CudaUpdates(CudaReductions):
    _veto = _Veto()

    def _share_memory(self, arrays: list[Array]) -> bool:
        """Whether any two of these contiguous arrays overlap."""
        spans = sorted([(self.address(x), x.nbytes) for x in arrays if x.size])
        return any(start + length > following for (start, length), (following, _) in pairwise(spans))

    def _tables(self, rows: Rows, counts: bool, left: Rows) -> Iterator[tuple[str, int, list[int], bytes]]:
        """For each launch: its type, its blocks, where each row's steps are counted, and its table of rows.

        The rows that no kernel takes are added to `left`.
        """
        by_type: dict[str, Rows] = {}
        for row in rows:
            type, forms = float_type(row[0].dtype), list(map(_form, row[:-1] if counts else row))
            if type and forms.count((*forms[0][:2], True)) == len(forms) and (not counts or row[-1].dtype == FLOAT32):
                by_type.setdefault(type, []).append(row)
            else:
                left.append(row)
        for type, chosen in by_type.items():
            # The rows of a launch run at once, so a parameter that is listed twice would race with itself.
            together = 1 if self._share_memory([row[0] for row in chosen]) else ROWS
            for start in range(0, len(chosen), together):
                blocks, table, steps = 0, [], []
                for row in chosen[start : start + together]:
                    pointers = list(map(self.address, row))
                    steps.append(pointers.pop() if counts else 0)
                    table.append(ROW.pack(blocks, row[0].size, *pointers, *(0,) * (5 - len(pointers)), steps[-1]))
                    blocks += -(-row[0].size // CHUNK)
                yield type, blocks, steps, b"".join(table)

    def _step(self, rule: str, rows: Rows, *settings: Any) -> None:
        capture, flag, counts, left = self.capture, self._veto.flag, rule != "sgd", Rows()
        if capture is not None and any(capture.made(x) for row in rows for x in row[2:]):
            raise RuntimeError("each replay would reset the optimiser's state: take one step before capturing")
        rows = [[parameter, self.dense(gradient), *state] for parameter, gradient, *state in rows]
        (skip,), stored = self.pointers(flag), 0 if capture is None else capture.next_settings(settings)
        for type, blocks, steps, table in self._tables(rows, counts, left):
            if counts:
                self.run(COUNT_STEPS, 1, skip, len(steps), *steps, *(0,) * (ROWS - len(steps)))
            self.run(update_kernel(rule, type), blocks, skip, len(steps), stored, packed(settings), table)
        if left and (flag is None or not self.to_host(flag)):
            getattr(super(), rule)(left, *settings)
            if capture is not None:
                capture.has_fixed_settings = True

    sgd, adam, rmsprop, adagrad, adadelta = map(partialmethod, [_step] * len(RULES), RULES)

    def _scaled(self, arrays: Any, factor: Array, overflowed: Array) -> list[Array]:
        """Multiply those arrays that the kernel takes, and return the others."""
        fields, left = (self.address(factor), stored_as(factor.dtype), *self.pointers(overflowed)), Rows()
        for type, blocks, steps, table in self._tables([[x] for x in arrays], False, left):
            self.run(update_kernel("Scale", type), blocks, 0, len(steps), *fields, table)
        return [x for (x,) in left]

    def unscale(self, factor: Array, overflowed: Array, *gradients: Array) -> None:
        super().unscale(factor, overflowed, *self._scaled(gradients, factor, overflowed))

    def clip(self, limit: float, *arrays: Array) -> Array:
        if not float_type(arrays[0].dtype):
            return super().clip(limit, *arrays)
        rows = [[self.dense(x)] for x in arrays]
        parts = self.xp.ndarray(sum(-(-x.size // CHUNK) for x in arrays), FLOAT64)
        next_part = self.address(parts)
        for type, blocks, steps, table in self._tables(rows, False, []):
            self.run(update_kernel("Squares", type), blocks, 0, len(steps), next_part, table)
            next_part += blocks * parts.itemsize
        squares = self.sum(parts, (0,), False)
        factor = self.elementwise(_shrinking)(squares, limit)
        self._scale(self._scaled(arrays, factor, None), factor)
        return self.sqrt(squares).astype(arrays[0].dtype, copy=False)

    def veto(self, flag: Array) -> None:
        """Have this thread's next `update` do nothing unless `flag` is zero, without waiting for it. None undoes it."""
        self._veto.flag = flag

    def update(self, rule: str, groups: Sequence[tuple[Sequence[Any], int, int]], *arrays: Array) -> tuple[()]:
        try:
            return super().update(rule, groups, *arrays)
        finally:
            self._veto.flag = None
