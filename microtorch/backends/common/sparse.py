"""The pattern of a sparse matrix, as compressed rows."""

from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array

INT32_LIMIT = 2**31


def index_type(limit: int) -> np.dtype:
    """The narrower dtype that holds every number up to `limit`."""
    return np.dtype(np.int32 if limit < INT32_LIMIT else np.int64)


class Rows:
    """Where a matrix has entries: those of row `i` are in `indices[pointers[i] : pointers[i + 1]]`, ascending.

    Kernels trust these arrays, so they never change and no user ever sees them. What follows from them is kept in
    `derived`, and lasts as long as they do.
    """

    __slots__ = ("count", "derived", "fits_int32", "indices", "pointers", "width")

    def __init__(self, pointers: Array, indices: Array, width: int) -> None:
        self.pointers = pointers.astype(np.int64, copy=False)
        self.indices = indices.astype(index_type(width), copy=False)
        self.count, self.width = len(pointers) - 1, width
        self.fits_int32 = max(self.count, width) < INT32_LIMIT
        self.derived: dict[Any, Any] = {}
