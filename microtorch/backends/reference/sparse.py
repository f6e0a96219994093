"""Sparse matrices in reference form. Every layout reaches these functions as compressed rows and a vector of values."""

import math

import numpy as np

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.common.sparse import Rows, flat_positions
from microtorch.backends.reference.products.dense import Products


class Sparse(Products):
    def compress(self, row_numbers: Array, indices: Array, count: int, width: int) -> Rows:
        """The rows that hold these entries, which are sorted and distinct."""
        return Rows(self.row_pointers(row_numbers, count), indices, width)

    def row_pointers(self, row_numbers: Array, count: int) -> Array:
        pointers = self.xp.zeros(count + 1, np.int64)
        if len(row_numbers):
            pointers[1:] = self.xp.bincount(row_numbers, minlength=count).cumsum()
        return pointers

    def sort_entries(self, coordinates: tuple[Array, ...], shape: Shape) -> tuple[Array, Array]:
        """The distinct coordinates in order, a column for each, and the place of each given one among them.

        The places are None if each is in its place already.
        """
        keys = flat_positions(coordinates, shape)
        if (keys[1:] > keys[:-1]).all():
            return self.xp.stack(coordinates), None
        keys, places = self.xp.unique(keys, return_inverse=True)
        return self.xp.stack([keys // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape)]), places

    def row_numbers(self, rows: Rows) -> Array:
        """The row of each entry."""
        return self.xp.repeat(self.xp.arange(rows.count), self.xp.diff(rows.pointers))

    def reorder(self, values: Array, order: Array) -> Array:
        """`values[order]`, for a permutation."""
        return values[order]

    def transposed(self, rows: Rows) -> tuple[Rows, Array]:
        """The rows of the transpose, and the order that its values take. They are found once."""
        if "transposed" not in rows.derived:
            rows.derived["transposed"] = self._transpose(rows)
        return rows.derived["transposed"]

    def _transpose(self, rows: Rows) -> tuple[Rows, Array]:
        order = self.xp.argsort(rows.indices, kind="stable")
        return self.compress(rows.indices[order], self.row_numbers(rows)[order], rows.width, rows.count), order

    def sparse_union(self, a: Rows, b: Rows) -> tuple[Rows, Array, Array]:
        """The entries that are in either, and where those of each are among them."""
        keys = [self.row_numbers(rows) * a.width + rows.indices for rows in (a, b)]
        union, places = self._distinct(self.xp.concatenate(keys), a.count, a.width)
        return union, places[: len(a.indices)], places[len(a.indices) :]

    def sparse_product(
        self, rows: Rows, values: Array, transposed: bool, dense: Array, addend: Array, alpha: complex, beta: complex
    ) -> Array:
        """`alpha * A' @ dense + beta * addend`."""
        return self._scale_and_add(self._times_dense(rows, values, transposed, dense), addend, alpha, beta)

    def _times_dense(self, rows: Rows, values: Array, transposed: bool, dense: Array) -> Array:
        targets, sources = (self.row_numbers(rows), rows.indices)[:: -1 if transposed else 1]
        product = self.xp.zeros((rows.width if transposed else rows.count, dense.shape[1]), dense.dtype)
        self.scatter_add(product, targets, values[:, None] * dense[sources])
        return product

    def sampled_product(self, rows: Rows, left: Array, right: Array) -> Array:
        """The elements of `left @ right.T` at these entries."""
        return (left[self.row_numbers(rows)] * right[rows.indices]).sum(1)

    def sparse_multiply(self, a: Rows, a_values: Array, b: Rows, b_values: Array) -> tuple[Rows, Array]:
        """`A @ B`, with an entry wherever two entries meet, even if they cancel."""
        from_a, from_b = self._pairs(a, b)
        rows, places = self._distinct(self.row_numbers(a)[from_a] * b.width + b.indices[from_b], a.count, b.width)
        values = self.xp.zeros(len(rows.indices), a_values.dtype)
        self.scatter_add(values, places, a_values[from_a] * b_values[from_b])
        return rows, values

    def masked_product(self, a: Rows, a_values: Array, b: Rows, b_values: Array, mask: Rows) -> Array:
        """The elements of `A @ B.T` at the mask's entries."""
        values = self.xp.zeros(len(mask.indices), a_values.dtype)
        if len(a_values):
            from_mask, from_b = self._pairs(mask, b)
            keys = self.row_numbers(a) * a.width + a.indices
            wanted = self.row_numbers(mask)[from_mask] * a.width + b.indices[from_b]
            from_a = self.xp.minimum(self.xp.searchsorted(keys, wanted), len(keys) - 1)
            self.scatter_add(
                values, from_mask, self.xp.where(keys[from_a] == wanted, a_values[from_a] * b_values[from_b], 0)
            )
        return values

    def sparse_solve(self, rows: Rows, values: Array, dense: Array, upper: bool, unit: bool) -> Array:
        """Solve `A @ x = dense` with one triangle of A. An absent diagonal entry divides as a zero does."""
        x, pointers = dense.copy(), rows.pointers.tolist()
        for i in range(rows.count)[:: -1 if upper else 1]:
            columns, row = (part[pointers[i] : pointers[i + 1]] for part in (rows.indices, values))
            known = columns > i if upper else columns < i
            x[i] -= (row[known][:, None] * x[columns[known]]).sum(0)
            if not unit:
                x[i] /= row[columns == i].sum()
        return x

    def _pairs(self, a: Rows, b: Rows) -> tuple[Array, Array]:
        """Each entry of `a`, paired with every entry in the row of `b` that it names."""
        lengths = self.xp.diff(b.pointers)[a.indices]
        from_a = self.xp.repeat(self.xp.arange(len(lengths)), lengths)
        return from_a, self.xp.arange(len(from_a)) + (b.pointers[a.indices] - lengths.cumsum() + lengths)[from_a]

    def _distinct(self, keys: Array, count: int, width: int) -> tuple[Rows, Array]:
        keys, places = self.xp.unique(keys, return_inverse=True)
        return self.compress(keys // max(width, 1), keys % max(width, 1), count, width), places
