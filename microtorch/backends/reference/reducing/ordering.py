"""Sorting and searching in reference form. NaN counts as the largest number."""

from microtorch.backends.common.arrays import Array, along, widen
from microtorch.backends.reference.base import Arrays

LONG_ROW = 1 << 16  # is bisected sooner than it is scanned


class Ordering(Arrays):
    short_row: float = 32  # is sorted whole sooner than it is partitioned

    def argsort(self, x: Array, axis: int, descending: bool) -> Array:
        """Equal elements keep their order, in either direction."""
        xp = self.xp
        if not descending:
            return xp.argsort(widen(x), axis, kind="stable")
        return x.shape[axis] - 1 - xp.flip(xp.argsort(xp.flip(widen(x), axis), axis, kind="stable"), axis)

    def top(self, x: Array, axis: int, k: int, largest: bool) -> tuple[Array, Array]:
        """The `k` largest or smallest elements, the most extreme first, and their indices. All of them sort stably."""
        xp, extent = self.xp, x.shape[axis]
        rows = widen(x).swapaxes(axis, -1)
        if not rows.size or extent <= self.short_row or not 0 < 2 * k < extent:
            chosen = self.argsort(rows, -1, largest)[..., :k]
        else:
            parted = xp.argpartition(rows, extent - k if largest else k - 1, -1)
            chosen = xp.sort(parted[..., -k:] if largest else parted[..., :k], -1)
            chosen = xp.take_along_axis(chosen, self.argsort(xp.take_along_axis(rows, chosen, -1), -1, largest), -1)
        chosen = xp.ascontiguousarray(chosen.swapaxes(axis, -1))
        return xp.take_along_axis(x, chosen, axis), chosen

    def select(self, x: Array, axis: int, rank: int, keepdims: bool, nan_wins: bool) -> tuple[Array, Array]:
        """The element at this place of a stable sort, and its index; with `nan_wins`, the first NaN if there is one."""
        xp, chosen = self.xp, self.argsort(x, axis, False)[along(axis, slice(rank, rank + 1))].copy()
        if nan_wins:
            missing = widen(x) != widen(x)
            chosen = xp.where(missing.any(axis, keepdims=True), missing.argmax(axis, keepdims=True), chosen)
        values = xp.take_along_axis(x, chosen, axis)
        return (values, chosen) if keepdims else (values.squeeze(axis), chosen.squeeze(axis))

    def search(self, rows: Array, values: Array, right: bool) -> Array:
        """How many of each sorted row's elements lie below each of its values or, with `right`, not above."""
        xp, rows, values = self.xp, widen(rows), widen(values)
        if rows.ndim == 1:
            return xp.asarray(xp.searchsorted(rows, values, "right" if right else "left"))

        def precedes(a: Array) -> Array:
            return (a <= values) | (values != values) if right else (a < values) | ((values != values) & (a == a))

        if values.shape[-1] == 1 and rows.shape[-1] <= LONG_ROW:
            return precedes(rows).sum(-1, keepdims=True)
        extent, count = rows.shape[-1], xp.zeros(values.shape, "int64")
        for bit in reversed(range(extent.bit_length())):  # a binary search of every row at once
            trial = count + (1 << bit)
            last = xp.take_along_axis(rows, xp.minimum(trial, extent) - 1, -1)
            count = xp.where((trial <= extent) & precedes(last), trial, count)
        return count

    def isin(self, values: Array, among: Array) -> Array:
        return self.xp.asarray(self.xp.isin(widen(values), widen(among)))

    def runs(self, items: Array, order: Array, wants_inverse: bool) -> tuple[Array, Array, Array]:
        """The runs of equal neighbours in a vector: their values, and their starts followed by the last one's end.

        On request, also the number of each item's run: at the item's place in `order`, unless that is None.
        """
        xp = self.xp
        is_start = xp.ones(len(items) + 1, bool)
        is_start[1:-1] = items[1:] != items[:-1]
        starts, inverse = xp.flatnonzero(is_start), xp.cumsum(is_start[:-1]) - 1 if wants_inverse else None
        if inverse is not None and order is not None:
            inverse[order] = inverse.copy()
        return items[starts[:-1]], starts, inverse

    def tally(self, labels: Array, weights: Array, size: int) -> Array:
        """How often each number below `size` occurs or, in double precision, the sum of its weights."""
        if not labels.size:
            return self.xp.zeros(size, "int64")
        if labels.min() < 0:
            raise ValueError(f"expected nothing negative, got {labels.min()}")
        return self.xp.bincount(labels, None if weights is None else weights.astype("float64"), size)
