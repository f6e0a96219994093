"""The pattern of a sparse matrix, as compressed rows."""

from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, Shape

INT32_LIMIT = 2**31
INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


def index_type(limit: int) -> np.dtype:
    """The narrower dtype that holds every number up to `limit`."""
    return INT32 if limit < INT32_LIMIT else INT64


def flat_positions(coordinates: tuple[Array, ...], shape: Shape) -> Array:
    positions = coordinates[0]
    for along, extent in zip(coordinates[1:], shape[1:]):
        positions = positions * extent + along
    return positions


class Rows:
    """Where a matrix has entries: those of row `i` are in `indices[pointers[i] : pointers[i + 1]]`, ascending.

    Kernels trust these arrays, so they never change and no user ever sees them. What follows from them is kept in
    `derived`, and lasts as long as they do.
    """

    __slots__ = ("count", "derived", "fits_int32", "indices", "pointers", "width")

    def __init__(self, pointers: Array, indices: Array, width: int) -> None:
        self.pointers = pointers.astype(INT64, copy=False)
        self.indices = indices.astype(index_type(width), copy=False)
        self.count, self.width = len(pointers) - 1, width
        self.fits_int32 = max(self.count, width) < INT32_LIMIT
        self.derived: dict[Any, Any] = {}
