"""Sparse matrices on the CPU's kernels. Those with a dimension of 2**31 or more are left to the reference."""

import numpy as np

from microtorch._kernels.sparse import with_dense, with_sparse
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sparse import Rows
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend

LONG_ROW = 16384  # entries


def reorder(values: Array, order: Array) -> Array:
    return with_dense.reorder(np.ascontiguousarray(values), order)


def _transpose(rows: Rows) -> tuple[Rows, Array]:
    if not rows.fits_int32:
        return Backend._transpose(CPU, rows)
    pointers, indices, order = with_sparse.transpose(rows)
    return Rows(pointers, indices, rows.count), order


def sparse_union(a: Rows, b: Rows) -> tuple[Rows, Array, Array]:
    if not a.fits_int32:
        return Backend.sparse_union(CPU, a, b)
    pointers, indices, a_places, b_places = with_sparse.union(a, b)
    return Rows(pointers, indices, a.width), a_places, b_places


def sparse_product(
    rows: Rows, values: Array, transposed: bool, dense: Array, addend: Array, alpha: complex, beta: complex
) -> Array:
    if not rows.fits_int32:
        return Backend.sparse_product(CPU, rows, values, transposed, dense, addend, alpha, beta)
    is_vector, is_complex = dense.shape[1] == 1, dense.dtype.kind == "c"
    if not dense.flags.c_contiguous:
        dense = CPU.contiguous_copy(dense)
    if transposed and (is_complex or not is_vector):
        rows, order = CPU.transposed(rows)
        values, transposed = CPU.reorder(values, order), False
    values = np.ascontiguousarray(values)
    if transposed:
        parts = with_dense.transposed_vector_product(rows, values, dense)
        product = CPU.sum(parts, (0,), False)[:, None]
    elif is_complex:  # a real matrix multiplies both parts of the other at once
        pairs = dense.view(values.real.dtype)
        product, turned = (
            CPU.sparse_product(rows, part, False, pairs, None, 1, 1).view(dense.dtype)
            for part in (values.real, values.imag)
        )
        product.real -= turned.imag
        product.imag += turned.real
    elif len(values) > LONG_ROW and (split := _split_long_rows(rows)):
        pieces, joins = split
        partial = with_dense.product(pieces, values, dense, None, 1, 1)
        product = with_dense.product(joins, np.ones(joins.width, dense.dtype), partial, None, 1, 1)
    elif is_vector:
        product = with_dense.product(rows, values, dense, None, 1, 1)
    else:
        if addend is not None:
            addend = np.broadcast_to(addend, (rows.count, dense.shape[1]))
            addend = _adjacent(addend if addend.strides[1] else addend[:, :1]) if beta != 0 else None
        return with_dense.product(rows, values, dense, addend, alpha, beta)
    return CPU._scale_and_add(product, addend, alpha, beta)


def sampled_product(rows: Rows, left: Array, right: Array) -> Array:
    if not rows.fits_int32:
        return Backend.sampled_product(CPU, rows, left, right)
    if left.dtype.kind != "c":
        return with_dense.sample(rows, _adjacent(left), _adjacent(right))
    result, real = np.empty(len(rows.indices), left.dtype), left.real.dtype
    turned = np.empty(left.shape, left.dtype)
    turned.real, turned.imag = left.imag, left.real
    pairs = np.ascontiguousarray(right).view(real)
    result.real, result.imag = (
        with_dense.sample(rows, np.ascontiguousarray(part).view(real), pairs) for part in (left.conj(), turned)
    )
    return result


def sparse_multiply(a: Rows, a_values: Array, b: Rows, b_values: Array) -> tuple[Rows, Array]:
    if not (a.fits_int32 and b.fits_int32):
        return Backend.sparse_multiply(CPU, a, a_values, b, b_values)
    a_values, b_values = np.ascontiguousarray(a_values), np.ascontiguousarray(b_values)
    pointers, indices, values = with_sparse.multiply(a, a_values, b, b_values)
    return Rows(pointers, indices, b.width), values


def masked_product(a: Rows, a_values: Array, b: Rows, b_values: Array, mask: Rows) -> Array:
    if not (a.fits_int32 and b.fits_int32):
        return Backend.masked_product(CPU, a, a_values, b, b_values, mask)
    a_values, b_values = np.ascontiguousarray(a_values), np.ascontiguousarray(b_values)
    return with_sparse.masked_product(a, a_values, b, b_values, mask)


def sparse_solve(rows: Rows, values: Array, dense: Array, upper: bool, unit: bool) -> Array:
    if not rows.fits_int32:
        return Backend.sparse_solve(CPU, rows, values, dense, upper, unit)
    return with_dense.solve(rows, np.ascontiguousarray(values), _adjacent(dense), upper, unit)


def _adjacent(matrix: Array) -> Array:
    """The matrix with each row's elements next to one another."""
    size = matrix.itemsize
    usable = matrix.strides[0] % size == 0 and (matrix.shape[1] == 1 or matrix.strides[1] == size)
    return matrix if usable else CPU.contiguous_copy(matrix)


def _split_long_rows(rows: Rows) -> tuple[Rows, Rows] | None:
    """If one row holds much of the matrix: the rows cut into pieces that threads can share, and how to rejoin them."""
    if "split" not in rows.derived:
        split = None
        if np.diff(rows.pointers).max() > max(LONG_ROW, len(rows.indices) // 64):
            cuts = np.union1d(rows.pointers, np.arange(0, len(rows.indices), LONG_ROW // 4))
            joins = Rows(np.searchsorted(cuts, rows.pointers), np.arange(len(cuts) - 1), len(cuts) - 1)
            split = Rows(cuts, rows.indices, rows.width), joins
        rows.derived["split"] = split
    return rows.derived["split"]
