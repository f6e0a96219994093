"""Sums, softmax and cross-entropy in reference form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, deciding, narrow, widen
from microtorch.backends.reference.base import Arrays
from microtorch.formulas import Formula


class Reductions(Arrays):
    def sum(self, x: Array, axes: Shape, keepdims: bool) -> Array:
        """Sum over ascending `axes`. Floats add up in double precision, so that long sums stay accurate."""
        wide = x.dtype if x.dtype.kind in "biu" else np.complex128 if x.dtype.kind == "c" else np.float64
        return self.xp.asarray(widen(x).sum(axes, dtype=wide, keepdims=keepdims)).astype(x.dtype, copy=False)

    def sum_of(
        self, formula: Formula, operands: Sequence[Any], axes: Shape, keepdims: bool, divisor: int, dtype: Any = None
    ) -> Array:
        """The sums of a formula's values, which are real floats, divided by a number and rounded once."""
        dtype = dtype or deciding(operands)
        values = self.elementwise(formula)(*map(widen, operands))
        wide = np.float64 if 8 in (values.itemsize, dtype.itemsize) else np.float32
        total = self.sum(values.astype(wide, copy=False), axes, keepdims)
        return (total if divisor == 1 else self.div(total, divisor)).astype(dtype, copy=False)

    def softmax(self, x: Array, axis: int, log: bool) -> Array:
        if not x.size:
            return x.copy()
        shifted = widen(x) - widen(x).max(axis, keepdims=True)
        powers = self.xp.exp(shifted)
        total = self.sum(powers, (axis,), True)
        return narrow(shifted - self.xp.log(total) if log else powers / total, x)

    def softmax_backward(self, grad: Array, result: Array, axis: int, log: bool) -> Array:
        g, y = widen(grad), widen(result)
        if log:
            return narrow(g - self.xp.exp(y) * self.sum(g, (axis,), True), grad)
        return narrow(y * (g - self.sum(g * y, (axis,), True)), grad)

    def check_labels(self, labels: Array, classes: int, ignore_index: int) -> None:
        wrong = labels[(labels != ignore_index) & ((labels < 0) | (labels >= classes))]
        if wrong.size:
            raise IndexError(f"target {wrong[0]} is out of bounds for {classes} classes")

    def check_probabilities(self, x: Array) -> None:
        wrong = x[~((x >= 0) & (x <= 1))]
        if wrong.size:
            raise ValueError(f"expected probabilities between 0 and 1, got {wrong[0]}")

    def cross_entropy(self, logits: Array, labels: Array, ignore_index: int, mean: bool) -> tuple[Array, Array]:
        """Each row's loss and its gradient, in float32 at least. `mean` divides both by the rows not ignored."""
        xp = self.xp
        self.check_labels(labels, logits.shape[1], ignore_index)
        counts = (labels != ignore_index)[:, None]
        chosen = counts & (labels[:, None] == xp.arange(logits.shape[1]))
        logs = self.softmax(widen(logits), 1, True)
        rows = counts.sum().astype(logs.dtype) if mean else 1
        return xp.where(chosen, -logs, 0).sum(1) / rows, xp.where(counts, (xp.exp(logs) - chosen) / rows, 0)
