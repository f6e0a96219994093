"""Sorting and searching in reference form. NaN counts as the largest number."""

from microtorch.backends.common.arrays import Array, widen
from microtorch.backends.reference.base import Arrays

SHORT_ROW = 32  # is sorted whole sooner than it is partitioned
LONG_ROW = 1 << 16  # is bisected sooner than it is scanned


class Ordering(Arrays):
    def argsort(self, x: Array, axis: int, descending: bool) -> Array:
        """Equal elements keep their order, in either direction."""
        xp = self.xp
        if not descending:
            return xp.argsort(widen(x), axis, kind="stable")
        return x.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(widen(x), axis), axis, kind="stable"), axis)

    def top(self, x: Array, axis: int, k: int, largest: bool) -> Array:
        """The indices of the `k` largest or smallest elements, the most extreme first."""
        xp, extent = self.xp, x.shape[axis]
        rows = widen(x).swapaxes(axis, -1)
        if not rows.size or extent <= SHORT_ROW or not 0 < 2 * k < extent:
            chosen = self.argsort(rows, -1, largest)[..., :k]
        else:
            parted = xp.argpartition(rows, extent - k if largest else k - 1, -1)
            chosen = xp.sort(parted[..., -k:] if largest else parted[..., :k], -1)
            chosen = xp.take_along_axis(chosen, self.argsort(xp.take_along_axis(rows, chosen, -1), -1, largest), -1)
        return xp.ascontiguousarray(chosen.swapaxes(axis, -1))

    def search(self, rows: Array, values: Array, right: bool) -> Array:
        """How many of each sorted row's elements lie below each of its values or, with `right`, not above."""
        xp, rows, values = self.xp, widen(rows), widen(values)
        if rows.ndim == 1:
            return xp.asarray(xp.searchsorted(rows, values, "right" if right else "left"))
        if values.shape[-1] == 1 and rows.shape[-1] <= LONG_ROW:
            return (~(rows > values if right else rows >= values)).sum(-1, keepdims=True)
        extent, count = rows.shape[-1], xp.zeros(values.shape, "int64")
        for bit in reversed(range(extent.bit_length())):  # a binary search of every row at once
            trial = count + (1 << bit)
            last = xp.take_along_axis(rows, xp.minimum(trial, extent) - 1, -1)
            count = xp.where((trial <= extent) & ~(last > values if right else last >= values), trial, count)
        return count
