"""Sparse products and solves on cuSPARSE, through CuPy, which loads on first use."""

from importlib import import_module
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sparse import INT32_LIMIT, Rows
from microtorch.backends.reference import Backend


class CudaSparse(Backend):
    """Empty operands keep their reference form, since CuPy's wrappers do not all allow for them."""

    capture: Any

    def _cusparse(self, routine: str, *matrices: Rows) -> Any:
        if self.capture is not None:
            raise NotImplementedError(f"cuSPARSE's {routine} cannot run while a graph is being captured")
        if not all(rows.fits_int32 and len(rows.indices) < INT32_LIMIT for rows in matrices):
            raise NotImplementedError(f"cuSPARSE's {routine} is used only below 2**31 rows, columns and entries")
        return getattr(import_module("cupyx.cusparse"), routine)

    def _matrix(self, rows: Rows, values: Array) -> Any:
        parts = self.xp.ascontiguousarray(values), rows.indices, rows.pointers.astype(np.int32)
        matrix = import_module("cupyx.scipy.sparse").csr_matrix(parts, shape=(rows.count, rows.width))
        matrix.has_canonical_format = True
        return matrix

    def _times_dense(self, rows: Rows, values: Array, transposed: bool, dense: Array) -> Array:
        if not (values.size and dense.size) or self.capture is not None:
            return super()._times_dense(rows, values, transposed, dense)
        routine = self._cusparse("spmv" if dense.shape[1] == 1 else "spmm", rows)
        matrix, dense = self._matrix(rows, values), self.xp.ascontiguousarray(dense)
        if dense.shape[1] == 1:
            return routine(matrix, dense[:, 0], transa=transposed)[:, None]
        # It takes and gives Fortran order.
        return self.xp.ascontiguousarray(routine(matrix, dense.T, transa=transposed, transb=True))

    def sparse_multiply(self, a: Rows, a_values: Array, b: Rows, b_values: Array) -> tuple[Rows, Array]:
        if not (a_values.size and b_values.size):
            return super().sparse_multiply(a, a_values, b, b_values)
        product = self._cusparse("spgemm", a, b)(self._matrix(a, a_values), self._matrix(b, b_values))
        return Rows(product.indptr, product.indices, b.width), product.data

    def sparse_solve(self, rows: Rows, values: Array, dense: Array, upper: bool, unit: bool) -> Array:
        routine, numbers = self._cusparse("spsm", rows), self.row_numbers(rows)
        if not unit and values.size and int((rows.indices == numbers).sum()) < rows.count:
            raise NotImplementedError("cuSPARSE's spsm needs every diagonal entry stored, unless unitriangular is set")
        used = rows.indices >= numbers if upper else rows.indices <= numbers
        triangle = self.compress(numbers[used], rows.indices[used], rows.count, rows.width)
        if not (triangle.indices.size and dense.size):
            return self.contiguous_copy(dense)
        matrix, dense = self._matrix(triangle, values[used]), self.xp.asfortranarray(dense)
        return self.xp.ascontiguousarray(routine(matrix, dense, lower=not upper, unit_diag=unit))
