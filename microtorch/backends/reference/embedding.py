"""Table lookups in reference form."""

from microtorch.backends.reference.arrays import Array, Arrays, narrow, widen


class Lookups(Arrays):
    def check_rows(self, indices: Array, rows: int) -> None:
        """Refuse an index outside the table. Negative ones do not count from the end."""
        if indices.size and indices.view(f"u{indices.itemsize}").max() >= min(rows, 1 << 8 * indices.itemsize - 1):
            raise IndexError(f"index {indices[(indices < 0) | (indices >= rows)][0]} is out of range for {rows} rows")

    def sum_by_row(self, values: Array, indices: Array, rows: int, skipped: int) -> Array:
        """A table whose every row is the sum of the values with that index. Row `skipped`, unless -1, is zero."""
        wide = widen(values)
        table = self.xp.zeros((rows, values.shape[-1]), wide.dtype)
        self.scatter_add(table, indices, wide)
        if skipped >= 0:
            table[skipped] = 0
        return narrow(table, values)
