"""What a sparse tensor holds: a pattern, which never changes, and an array of values."""

from typing import Any, NoReturn

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.sparse import INT64, Rows, flat_positions, index_type
from microtorch.core.attributes import layout
from microtorch.ops.arguments import Shape

COO, CSR, CSC, BSR, BSC = layout.sparse_coo, layout.sparse_csr, layout.sparse_csc, layout.sparse_bsr, layout.sparse_bsc
TRANSPOSED = {COO: COO, CSR: CSC, CSC: CSR, BSR: BSC, BSC: BSR}
INDEX_NAMES = {
    COO: ("indices",),
    **dict.fromkeys((CSR, BSR), ("crow_indices", "col_indices")),
    **dict.fromkeys((CSC, BSC), ("ccol_indices", "row_indices")),
}


class Coordinates:
    """COO's counterpart of `Rows`: a column for each entry, sorted and distinct."""

    def __init__(self, indices: Array) -> None:
        self.indices = indices
        self.derived: dict[Any, Any] = {}


class Pattern:
    """Where a sparse tensor's values lie.

    With `by_columns`, `structure` describes the transpose, so a matrix and its transpose share one. It counts in blocks
    if there is a `block`. `index_dtype` is only what users are shown.
    """

    def __init__(
        self,
        backend: Backend,
        layout: layout,
        shape: Shape,
        structure: Any,
        index_dtype: np.dtype,
        block: Shape = (),
        by_columns: bool = False,
    ) -> None:
        self.backend, self.layout, self.shape, self.structure, self.block = backend, layout, shape, structure, block
        self.by_columns = by_columns or layout in (CSC, BSC)
        self.count = structure.indices.shape[-1]
        self.value_shape = (self.count, *block)
        narrow = layout is not COO and index_dtype != INT64
        self.index_dtype = index_type(max(self.count, *shape)) if narrow else INT64

    def transposed(self) -> "Pattern":
        return Pattern(
            self.backend, TRANSPOSED[self.layout], self.shape[::-1], self.structure, self.index_dtype,
            self.block[::-1], not self.by_columns,
        )  # fmt: skip

    def moved(self, target: Backend) -> "Pattern":
        old = self.structure
        arrays = [target.from_host(self.backend.to_host(array)) for array in self._arrays()]
        structure = Coordinates(*arrays) if self.layout is COO else Rows(arrays[0], arrays[1], old.width)
        return Pattern(target, self.layout, self.shape, structure, self.index_dtype, self.block, self.by_columns)

    def _arrays(self) -> list[Array]:
        return [self.structure.indices] if self.layout is COO else [self.structure.pointers, self.structure.indices]

    def index_arrays(self) -> list[Array]:
        """New copies of the arrays that `INDEX_NAMES` lists."""
        if self.layout is COO:
            return [self.backend.xp.stack(self.coordinates())]
        return [array.astype(self.index_dtype) for array in self._arrays()]

    def matches(self, other: "Pattern") -> bool:
        """Whether values mean the same on both."""
        if (self.layout, self.shape, self.by_columns, self.value_shape) != (
            other.layout, other.shape, other.by_columns, other.value_shape,
        ):  # fmt: skip
            return False
        return self.structure is other.structure or (
            self.backend is other.backend
            and all(bool((mine == theirs).all()) for mine, theirs in zip(self._arrays(), other._arrays()))
        )

    def coordinates(self) -> tuple[Array, ...]:
        """For each dimension, the position along it of every value, in the order of the flattened values."""
        xp, structure = self.backend.xp, self.structure
        if self.layout is COO:
            found = tuple([structure.indices[axis] for axis in range(len(self.shape))])
        else:
            found = self.backend.row_numbers(structure), structure.indices.astype(INT64)
        found = found[::-1] if self.by_columns else found
        if not self.block:
            return found
        within = xp.indices(self.block)
        return tuple((at[:, None, None] * n + offsets).ravel() for at, n, offsets in zip(found, self.block, within))

    def rows(self) -> tuple[Rows, Array]:
        """The single elements of a matrix, or with `by_columns` of its transpose, as compressed rows.

        For blocks, the second result is the order that the elements take, counted through that matrix's own blocks.
        """
        structure = self.structure
        if self.layout is not COO and not self.block:
            return structure, None
        if "rows" not in structure.derived:
            step = -1 if self.by_columns else 1
            if self.block:
                structure.derived["rows"] = _unblocked(self.backend, structure, *self.block[::step])
            else:
                structure.derived["rows"] = self.backend.compress(*structure.indices, *self.shape[::step]), None
        return structure.derived["rows"]

    def cells(self) -> tuple[Array, Array]:
        """The row and the column of each block, counted in blocks."""
        structure = self.structure
        if "cells" not in structure.derived:
            structure.derived["cells"] = self.backend.row_numbers(structure), structure.indices.astype(INT64)
        return structure.derived["cells"][:: -1 if self.by_columns else 1]


def _unblocked(backend: Backend, blocks: Rows, height: int, width: int) -> tuple[Rows, Array]:
    xp = backend.xp
    lengths = xp.repeat(xp.diff(blocks.pointers), height)
    starts = xp.concatenate([xp.zeros(1, INT64), lengths.cumsum()])
    row = xp.repeat(xp.arange(len(lengths)), lengths)  # for each row of each block, in the new order
    block = xp.arange(len(row)) - starts[row] + blocks.pointers[row // height]
    rows = Rows(starts * width, spread(backend, blocks.indices[block], width), blocks.width * width)
    return rows, spread(backend, block * height + row % height, width)


def spread(backend: Backend, runs: Array, length: int) -> Array:
    """The positions of the elements of these runs, which all have one length."""
    return runs if length == 1 else (runs.astype(INT64)[:, None] * length + backend.xp.arange(length)).ravel()


def arrange(
    backend: Backend, coordinates: tuple[Array, ...], shape: Shape, layout: layout, index_dtype: np.dtype, block: Shape
) -> tuple[Pattern, Array]:
    """The pattern that covers these coordinates, and the place of each among its flattened values.

    They may come in any order, and repeat. The places are None if each value is in its place already.
    """
    xp, step = backend.xp, -1 if layout in (CSC, BSC) else 1
    grid, cells = shape, coordinates
    if block:
        grid, cells = tuple(n // b for n, b in zip(shape, block)), tuple(at // b for at, b in zip(coordinates, block))
    grid = grid[::step]
    found, places = backend.sort_entries(cells[::step], grid)
    if block:
        count = found.shape[1]
        within = [at % b for at, b in zip(coordinates, block)]
        places = flat_positions((xp.arange(count) if places is None else places, *within), (count, *block))
    structure = Coordinates(found) if layout is COO else backend.compress(found[0], found[1], *grid)
    return Pattern(backend, layout, shape, structure, index_dtype, block), places


class SparseArray:
    """A sparse tensor's `_array`. Tensors that share it see a change of its pattern too."""

    __slots__ = ("__weakref__", "dtype", "layout", "pattern", "shape", "values")

    def __init__(self, pattern: Pattern, values: Array) -> None:
        self.pattern, self.values = pattern, values
        self.layout, self.shape, self.dtype = pattern.layout, pattern.shape, values.dtype

    @property
    def base(self) -> Array:
        """Like a view's: what holds its memory."""
        return self.values

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"not implemented for {self.layout.name} tensors; call to_dense() first")

    def __getattr__(self, name: str) -> Any:
        """Code that takes this for a strided array ends here."""
        if name.startswith("__") and name != "__array_interface__":
            raise AttributeError(name)
        self._refuse()

    __getitem__ = __setitem__ = __len__ = __array__ = __dlpack_device__ = _refuse
