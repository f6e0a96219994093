"""Sparse matrices on the CPU's kernels. Those with a dimension of 2**31 or more are left to the reference."""

import numpy as np

from microtorch._kernels.jobs import Job
from microtorch._kernels.sparse import patterns, with_dense, with_sparse
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sparse import Rows
from microtorch.backends.cpu import CPU
from microtorch.backends.cpu.elementwise import COPY, chain_of
from microtorch.backends.cpu.staging import Staging
from microtorch.formulas import Formula, arithmetic

LONG_ROW = 16384  # entries: a row of fewer is over too soon to leave the other threads waiting
LEAST_USED = 0.75  # of the room that a product was given. With less, it is copied so that the rest can be freed

row_numbers, row_pointers, sort_entries = patterns.row_numbers, patterns.row_pointers, patterns.sort_entries


def reorder(values: Array, order: Array) -> Job | None:
    staging = Staging()
    return staging.then(with_dense.reorder(staging.contiguous(values), order))


def _transpose(rows: Rows) -> Job | None:
    if not rows.fits_int32:
        return None
    job = with_sparse.transpose(rows)
    pointers, indices, order = job.result
    job.result = Rows(pointers, indices, rows.count), order
    return job


def sparse_union(a: Rows, b: Rows) -> Job | None:
    if not a.fits_int32:
        return None
    job = with_sparse.union(a, b)
    pointers, indices, *places = job.result
    job.result = Rows(pointers, indices, a.width), *places
    return job


def sparse_product(
    rows: Rows, values: Array, transposed: bool, dense: Array, addend: Array, alpha: complex, beta: complex
) -> Job | None:
    """Where the kernel cannot scale and add as it goes, the reference does so after `_times_dense`."""
    if not rows.fits_int32:
        return None
    if not transposed and addend is None and len(values) <= LONG_ROW:  # the usual small case, with the least delay
        job = with_dense.product(rows, values, dense, None, alpha, beta)
        if job is not None:
            return job
    if dense.dtype.kind == "c" or (transposed and dense.shape[1] == 1):
        return None
    staging = Staging()
    if addend is not None:
        addend = np.broadcast_to(addend, (rows.width if transposed else rows.count, dense.shape[1]))
        addend = _adjacent(staging, addend if addend.strides[1] else addend[:, :1]) if beta != 0 else None
    rows, values = _oriented(staging, rows, values, transposed)
    return staging.then(_real_product(staging, rows, values, staging.contiguous(dense), addend, alpha, beta))


def _times_dense(rows: Rows, values: Array, transposed: bool, dense: Array) -> Job | None:
    if not rows.fits_int32:
        return None
    staging = Staging()
    dense = staging.contiguous(dense)
    if dense.dtype.kind == "c":  # a real matrix multiplies both parts of the other at once
        (rows, values), pairs = _oriented(staging, rows, values, transposed), dense.view(dense.real.dtype)
        product, turned = (
            staging.add(_real_product(staging, rows, staging.contiguous(part), pairs)).view(dense.dtype)
            for part in (values.real, values.imag)
        )
        staging.add(_mapped(arithmetic.sub, product.real, product.real, turned.imag))
        job = _mapped(arithmetic.add, product.imag, product.imag, turned.real)
    elif transposed and dense.shape[1] == 1:
        job = with_dense.transposed_vector_product(rows, staging.contiguous(values), dense)
        job = job.then(COPY.sum_of_one(job.result, (0,), True)) or job  # a single row needs no sum, and gets none
        product = job.result.reshape(-1, 1)
    else:
        return sparse_product(rows, values, transposed, dense, None, 1, 1)
    job.result = product
    return staging.then(job)


def sampled_product(rows: Rows, left: Array, right: Array) -> Job | None:
    if not rows.fits_int32:
        return None
    staging = Staging()
    if left.dtype.kind != "c":
        return staging.then(with_dense.sample(rows, _adjacent(staging, left), _adjacent(staging, right)))
    # Each part of the result is a real product of the pairs of `right`: with the conjugate, or with the parts swapped.
    result, real = np.empty(len(rows.indices), left.dtype), left.real.dtype
    conjugate, swapped = np.empty((2, *left.shape), left.dtype)
    pairs = staging.contiguous(right).view(real)
    staging.add(_mapped(arithmetic.neg, conjugate.imag, left.imag))
    for out, part in ((conjugate.real, left.real), (swapped.real, left.imag), (swapped.imag, left.real)):
        staging.add(COPY(part, out=out))
    staging.add(COPY(staging.add(with_dense.sample(rows, conjugate.view(real), pairs)), out=result.real))
    job = _mapped(arithmetic.copy, result.imag, staging.add(with_dense.sample(rows, swapped.view(real), pairs)))
    job.result = result
    return staging.then(job)


def sparse_multiply(a: Rows, a_values: Array, b: Rows, b_values: Array) -> tuple[Rows, Array] | None:
    """The number of entries is known only once they are computed, so this runs its job."""
    if not (a.fits_int32 and b.fits_int32):
        return None
    staging = Staging()
    job = staging.then(with_sparse.multiply(a, staging.contiguous(a_values), b, staging.contiguous(b_values)))
    if job is None:
        return None
    pointers, *parts = job.run()
    count = pointers[-1]
    indices, values = (part[:count].copy() if count < LEAST_USED * len(part) else part[:count] for part in parts)
    return Rows(pointers, indices, b.width), values


def masked_product(a: Rows, a_values: Array, b: Rows, b_values: Array, mask: Rows) -> Job | None:
    if not (a.fits_int32 and b.fits_int32):
        return None
    staging = Staging()
    a_values, b_values = staging.contiguous(a_values), staging.contiguous(b_values)
    return staging.then(with_sparse.masked_product(a, a_values, b, b_values, mask))


def sparse_solve(rows: Rows, values: Array, dense: Array, upper: bool, unit: bool) -> Job | None:
    if not rows.fits_int32:
        return None
    staging = Staging()
    return staging.then(with_dense.solve(rows, staging.contiguous(values), _adjacent(staging, dense), upper, unit))


def _mapped(formula: Formula, out: Array, *operands: Array) -> Job:
    chain = chain_of(formula)
    job = None if chain is None else chain(*operands, out=out)
    assert job is not None
    return job


def _adjacent(staging: Staging, matrix: Array) -> Array:
    """The matrix with each row's elements next to one another."""
    size = matrix.itemsize
    usable = matrix.strides[0] % size == 0 and (matrix.shape[1] == 1 or matrix.strides[1] == size)
    return matrix if usable else staging.contiguous(matrix)


def _oriented(staging: Staging, rows: Rows, values: Array, transposed: bool) -> tuple[Rows, Array]:
    """The rows and contiguous values of a matrix, or of its transpose."""
    values = staging.contiguous(values)
    if not transposed:
        return rows, values
    rows, order = CPU.transposed(rows)
    return rows, staging.add(with_dense.reorder(values, order))


def _real_product(
    staging: Staging,
    rows: Rows,
    values: Array,
    dense: Array,
    addend: Array = None,
    alpha: complex = 1,
    beta: complex = 1,
) -> Job | None:
    if len(values) > LONG_ROW and (split := _split_long_rows(rows)):
        dense = staging.add(with_dense.product(split[0], values, dense, None, 1, 1))
        rows, values = split[1], np.ones(len(dense), dense.dtype)
    return with_dense.product(rows, values, dense, addend, alpha, beta)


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
