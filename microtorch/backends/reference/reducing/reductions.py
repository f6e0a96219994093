"""Sums, extremes, scans and softmax in reference form."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, along, deciding, narrow, widen
from microtorch.backends.reference.base import Arrays
from microtorch.formulas import Formula


def _accumulator(x: Array) -> type:
    """Floats accumulate in double precision, so that long sums and products stay accurate."""
    return np.int64 if x.dtype.kind in "biu" else np.complex128 if x.dtype.kind == "c" else np.float64


class Reductions(Arrays):
    def sum(self, x: Array, axes: Shape, keepdims: bool) -> Array:
        """Sum over ascending `axes`."""
        if x.dtype.kind == "c" and x.size:  # as pairs of real numbers, which a device has kernels for
            parts = self.sum(x[..., None].view(x.real.dtype), axes, keepdims)
            return self.xp.ascontiguousarray(parts).view(x.dtype)[..., 0]
        wide = x.dtype if x.dtype.kind in "biu" else _accumulator(x)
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

    def reduce(self, x: Array, axes: Shape, keepdims: bool, how: str) -> Array:
        """By "max", "min", "any", "all", "count", "nansum", "prod" or "sum". The last two take integers to int64."""
        xp, wide = self.xp, widen(x)
        if how == "nansum":
            return self.sum(xp.where(wide == wide, x, xp.zeros((), x.dtype)), axes, keepdims)
        if how == "count":
            return xp.asarray(xp.sum(wide != 0, axes, np.int64, keepdims=keepdims))
        if how not in ("sum", "prod"):
            return narrow(xp.asarray(getattr(xp, how)(wide, axes, keepdims=keepdims)), x)
        total = xp.asarray(getattr(xp, how)(wide, axes, _accumulator(x), keepdims=keepdims))
        return total if x.dtype.kind in "biu" else total.astype(x.dtype, copy=False)

    def extreme(self, x: Array, axes: Shape, keepdims: bool, largest: bool) -> tuple[Array, Array]:
        """The largest or smallest values along one axis or all, and where each first is."""
        find = widen(x).argmax if largest else widen(x).argmin
        places = self.xp.asarray(find(axes[0] if len(axes) == 1 else None, keepdims=keepdims))
        return self.reduce(x, axes, keepdims, "max" if largest else "min"), places

    def scan(self, x: Array, axis: int, multiplies: bool, backwards: bool) -> Array:
        """Running sums or products, from the start or from the end."""
        xp, wide = self.xp, x.astype(_accumulator(x), copy=False)
        totals = (xp.cumprod if multiplies else xp.cumsum)(xp.flip(wide, axis) if backwards else wide, axis)
        return (xp.flip(totals, axis) if backwards else totals).astype(x.dtype, "C", copy=False)

    def cumprod_backward(self, grad: Array, x: Array, axis: int) -> Array:
        """Neither this nor the next divides by an element, which may be zero."""
        factor, total, step = self._shifted(widen(x), axis, -1, 0), widen(grad), 1
        while step < x.shape[axis]:  # solves r[i] = grad[i] + x[i + 1] * r[i + 1], doubling the reach each time
            total = total + factor * self._shifted(total, axis, -step, 0)
            factor, step = factor * self._shifted(factor, axis, -step, 0), 2 * step
        return narrow(total * self.scan(self._shifted(widen(x), axis, 1, 1), axis, True, False), x)

    def prod_backward(self, grad: Array, x: Array, axis: int) -> Array:
        """`grad` has the axis, at size 1."""
        before, after = (self.scan(self._shifted(widen(x), axis, step, 1), axis, True, step < 0) for step in (1, -1))
        return narrow(before * after * widen(grad), x)

    def _shifted(self, x: Array, axis: int, step: int, fill: int) -> Array:
        """Each element moved `step` places along the axis, which is negative to move back."""
        moved = self.xp.roll(x, step, axis)
        moved[along(axis, slice(step) if step > 0 else slice(step, None))] = fill
        return moved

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

    def logsumexp(self, x: Array, axis: int, keepdims: bool) -> Array:
        xp, largest = self.xp, widen(x).max(axis, keepdims=True)
        shift = xp.where(xp.isfinite(largest), largest, 0)
        result = narrow(xp.log(self.sum(xp.exp(widen(x) - shift), (axis,), True)) + shift, x)
        return result if keepdims else result.squeeze(axis)

    def logsumexp_backward(self, grad: Array, x: Array, axis: int) -> Array:
        """`grad` has the axis, at size 1. Beside an infinite element, the finite ones get zero."""
        xp, largest = self.xp, self.xp.fmax(widen(x), -np.inf).max(axis, keepdims=True)
        powers = xp.exp(widen(x) - largest)
        return narrow(powers * (widen(grad) / xp.where(largest == np.inf, 1, self.sum(powers, (axis,), True))), x)

    def check_probabilities(self, x: Array) -> None:
        wrong = x[~((x >= 0) & (x <= 1))]
        if wrong.size:
            raise ValueError(f"expected probabilities between 0 and 1, got {wrong[0]}")
