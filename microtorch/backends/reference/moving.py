"""Joining, gathering and scattering in reference form."""

from collections.abc import Sequence

from microtorch.backends.common.arrays import Array, along, narrow, widen
from microtorch.backends.reference.base import Arrays


class Moving(Arrays):
    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        """Join arrays of one dtype into a contiguous one."""
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.xp.concatenate(parts, axis, out=self.xp.empty(shape, parts[0].dtype))

    def check_indices(self, index: Array, size: int, wraps: bool = False) -> None:
        """With `wraps`, a negative index counts from the end. CuPy checks nothing by itself."""
        if index.size:
            for extreme in (int(index.min()), int(index.max())):
                if not (-size if wraps else 0) <= extreme < size:
                    raise IndexError(f"index {extreme} is out of bounds for a dimension of size {size}")

    def check_rows(self, indices: Array, rows: int) -> None:
        """Refuse an index outside the table. Negative ones do not count from the end."""
        if indices.size and indices.view(f"u{indices.itemsize}").max() >= min(rows, 1 << 8 * indices.itemsize - 1):
            raise IndexError(f"index {indices[(indices < 0) | (indices >= rows)][0]} is out of range for {rows} rows")

    def checked(self, x: Array, indices: tuple[object, ...]) -> tuple[object, ...]:
        """An advanced index into `x`, once its bounds are checked. NumPy checks as it indexes, where CuPy wraps."""
        return indices

    def take(self, x: Array, axis: int, index: Array, wraps: bool = False) -> Array:
        """The slices of `x` that `index` names. Its axes take the place of `axis`."""
        self.check_indices(index, x.shape[axis], wraps)
        return self.xp.ascontiguousarray(x[along(axis, index)])

    def add_slices(self, destination: Array, axis: int, index: Array, values: Array, wraps: bool = False) -> None:
        """Add `values`, shaped as `take` gives them, to the slices that `index` names."""
        self.check_indices(index, destination.shape[axis], wraps)
        self.scatter_add(destination, along(axis, index), values)

    def sum_by_row(self, values: Array, indices: Array, rows: int, skipped: int) -> Array:
        """A table whose every row is the sum of the values with that index. Row `skipped`, unless -1, is zero."""
        wide = widen(values)
        table = self.xp.zeros((rows, values.shape[-1]), wide.dtype)
        self.add_slices(table, 0, indices, wide)
        if skipped >= 0:
            table[skipped] = 0
        return narrow(table, values)

    def gather(self, x: Array, axis: int, index: Array) -> Array:
        """For each element of `index`, the one of `x` in the same place but for that position along `axis`."""
        return self.xp.ascontiguousarray(x[self.places(index, axis, x.shape[axis])])

    def add_elements(self, destination: Array, axis: int, index: Array, values: Array) -> None:
        """Add `values` to the elements that `gather` would read."""
        self.scatter_add(destination, self.places(index, axis, destination.shape[axis]), values)

    def places(self, index: Array, axis: int, size: int) -> tuple[Array, ...]:
        """The advanced index of each element's own position, but for `index` along `axis`."""
        try:
            self.check_indices(index, size)
        except IndexError as error:
            raise ValueError(error) from None  # where PyTorch raises a RuntimeError
        grid = self.grid(index.shape)
        return (*grid[:axis], index, *grid[axis + 1 :])
