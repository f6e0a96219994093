"""A CSR matrix with dense ones: products, sampled products and triangular solves.

A pattern never changes, so a job may be planned from it. Only the values and the dense operands are read afresh.
"""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport ceil_div, new_array, real_type, round_up
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.blocks cimport __builtin_prefetch
from microtorch._kernels.runtime cimport Task, cache_bytes, instruction_set, run_tasks, threads_for
from microtorch._kernels.sparse.csr cimport (
    Csr, SparseOperands, is_number, new_vector, number, read_matrix, read_structure, share_start, vector_data,
)

cnp.import_array()

ctypedef void (*SparseKernel)(const SparseOperands*, Py_ssize_t, Py_ssize_t) noexcept nogil


cdef extern from "sparse/sparse.h" nogil:
    ctypedef struct SparseKernels:
        SparseKernel product, vector, sample, solve

    const SparseKernels* sparse_kernels[3][2]

cdef enum:
    LINE = 64  # bytes in a cache line. Tasks write whole lines, so that two cores do not compete for one
    # A transposed product is cut into slices that each have their own sums. The cut must not depend on the threads.
    MOST_SLICES = 16
    LEAST_SLICE = 8192  # entries, which take about as long as starting a team of threads is worth
    ENTRIES_A_SUM = 3  # at least, in a slice, so that clearing and adding up its sums is the lesser part of the work
    WIDE_LEVEL = 512  # rows of a solve, which take a few times as long as starting a team of threads
    MOST_LEVELS = 128  # each is a pass through the matrix. With more, as on a grid, one pass in order is quicker
    ROWS_AHEAD = 8  # between asking for a row and using it, to hide the wait for memory

cdef struct SparseCall:
    SparseOperands on  # first, so that a kernel that is given it can find the rest
    SparseKernel kernel
    Task task
    Py_ssize_t parts  # how many tasks there are
    Py_ssize_t total, share  # for `range_task`: the length of the whole range, and of each task's part
    int type_number
    const int64_t* order  # for a solve by levels: the rows, level by level
    const int64_t* ends  # and where each of `parts` levels ends among them


cdef bint run_call(void* state, char* _scratch, int threads) noexcept nogil:
    cdef const SparseCall* call = <SparseCall*>state
    run_tasks(call.task, state, call.parts, threads)
    return True


cdef inline Py_ssize_t first_row(const SparseCall* call, Py_ssize_t part) noexcept nogil:
    return share_start(call.on.a.pointers, call.on.a.count, part, call.parts)


cdef void rows_task(void* state, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const SparseCall* call = <SparseCall*>state
    call.kernel(&call.on, first_row(call, part), first_row(call, part + 1))


cdef void range_task(void* state, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const SparseCall* call = <SparseCall*>state
    call.kernel(&call.on, part * call.share, min(call.total, (part + 1) * call.share))


cdef Job job_for(SparseCall* call, Task task, int threads, tuple operands, cnp.ndarray out):
    call.task, call.on.out = task, out.data
    cdef Job job = new_job(run_call, sizeof(SparseCall), (operands, out))
    (<SparseCall*>job.state)[0] = call[0]
    job.threads, job.result = threads, out
    return job


cdef Job job_over_range(SparseCall* call, Py_ssize_t total, Py_ssize_t multiple, double cost, tuple operands, out):
    """A job in which each thread takes an equal part of the range up to `total`, rounded up to a multiple."""
    cdef int threads = threads_for(cost) if total > multiple else 1
    call.total, call.share = total, round_up(max(1, ceil_div(total, threads)), multiple)
    call.parts = ceil_div(total, call.share)
    return job_for(call, range_task, threads, operands, out)


cdef inline const SparseKernels* kernels_for(cnp.ndarray real) noexcept:
    return sparse_kernels[instruction_set()][real_type(real)]


cdef Py_ssize_t pitch_of(cnp.ndarray x, cnp.ndarray like, Py_ssize_t rows, Py_ssize_t columns) except? -1:
    """The step, in elements, between the rows of a matrix whose columns are adjacent."""
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(x)
    if x.ndim != 2 or x.shape[0] != rows or x.shape[1] != columns or cnp.PyArray_TYPE(x) != cnp.PyArray_TYPE(like):
        raise ValueError(f"expected a ({rows}, {columns}) matrix of {like.dtype}")
    if not cnp.PyArray_IS_C_CONTIGUOUS(x) and (x.strides[0] % itemsize or (columns > 1 and x.strides[1] != itemsize)):
        raise ValueError("expected a matrix whose columns are adjacent")
    return x.strides[0] // itemsize


cdef int read_dense(SparseCall* call, cnp.ndarray b, Py_ssize_t rows) except -1:
    call.type_number, call.on.b, call.on.columns = cnp.PyArray_TYPE(b), b.data, b.shape[1] if b.ndim == 2 else 0
    call.on.b_pitch = pitch_of(b, b, rows, call.on.columns)
    call.on.b_is_far = cnp.PyArray_NBYTES(b) > cache_bytes()
    return 0


cdef cnp.ndarray new_matrix(Py_ssize_t rows, Py_ssize_t columns, cnp.ndarray like):
    cdef Py_ssize_t[2] shape = [rows, columns]
    return new_array(2, shape, like)


cdef double nanoseconds(const SparseCall* call) noexcept:
    """An estimate, in which each entry and each row costs a few cycles of its own, and a share for each column."""
    cdef double each = 0.7, columns_a_nanosecond = 32
    return (call.on.a.entries + call.on.a.count) * (each + call.on.columns / columns_a_nanosecond)


def product(rows, cnp.ndarray values not None, cnp.ndarray b not None, cnp.ndarray addend, alpha, beta):
    """Prepare `alpha * A @ b + beta * addend`, for contiguous real arrays. The addend is None, a column or a matrix."""
    if real_type(b) < 0 or not (cnp.PyArray_IS_C_CONTIGUOUS(b) and cnp.PyArray_IS_C_CONTIGUOUS(values)):
        return None
    cdef SparseCall call
    read_matrix(&call.on.a, rows, values, cnp.PyArray_TYPE(b))
    read_dense(&call, b, call.on.a.width)
    call.on.alpha, call.on.beta, call.on.addend = alpha, beta, NULL
    if addend is not None:
        call.on.addend, call.on.addend_repeats = addend.data, addend.ndim == 2 and addend.shape[1] == 1
        call.on.addend_pitch = pitch_of(addend, b, call.on.a.count, 1 if call.on.addend_repeats else call.on.columns)
    call.kernel = kernels_for(b).vector if call.on.columns == 1 else kernels_for(b).product
    call.parts = threads_for(nanoseconds(&call))
    out = new_matrix(call.on.a.count, call.on.columns, b)
    return job_for(&call, rows_task, call.parts, (rows, values, b, addend), out)


cdef void scatter(const SparseCall* call, Py_ssize_t part, number* sums) noexcept nogil:
    cdef Csr a = call.on.a
    cdef Py_ssize_t i, p
    cdef number factor
    sums += part * a.width
    memset(sums, 0, a.width * sizeof(number))
    for i in range(first_row(call, part), first_row(call, part + 1)):
        factor = (<number*>call.on.b)[i * call.on.b_pitch]
        for p in range(a.pointers[i], a.pointers[i + 1]):
            sums[a.indices[p]] += (<number*>a.values)[p] * factor


cdef void scatter_task(void* state, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const SparseCall* call = <SparseCall*>state
    if call.type_number == cnp.NPY_FLOAT32:
        scatter(call, part, <float*>call.on.out)
    else:
        scatter(call, part, <double*>call.on.out)


def transposed_vector_product(rows, cnp.ndarray values, cnp.ndarray b not None):
    """Prepare rows that add up to `A.T @ b`, for one real column: one row for each slice of A."""
    if real_type(b) < 0:
        raise ValueError("expected real numbers")
    cdef SparseCall call
    read_matrix(&call.on.a, rows, values, cnp.PyArray_TYPE(b))
    read_dense(&call, b, call.on.a.count)
    pitch_of(b, b, call.on.a.count, 1)
    cdef Py_ssize_t least = max(ENTRIES_A_SUM * call.on.a.width, <Py_ssize_t>LEAST_SLICE)
    call.parts = 1
    while call.parts < MOST_SLICES and 2 * call.parts * least <= call.on.a.entries:
        call.parts *= 2
    cdef int threads = threads_for(nanoseconds(&call)) if call.parts > 1 else 1
    return job_for(&call, scatter_task, threads, (rows, values, b), new_matrix(call.parts, call.on.a.width, b))


def sample(rows, cnp.ndarray left not None, cnp.ndarray right not None):
    """Prepare the elements of `left @ right.T` at A's entries, in real numbers."""
    if real_type(right) < 0:
        return None
    cdef SparseCall call
    call.kernel = kernels_for(right).sample
    read_structure(&call.on.a, rows)
    read_dense(&call, right, call.on.a.width)
    call.on.addend, call.on.addend_pitch = left.data, pitch_of(left, right, call.on.a.count, call.on.columns)
    out = new_vector(call.on.a.entries, call.type_number)
    return job_over_range(&call, call.on.a.entries, LINE, nanoseconds(&call), (rows, left, right), out)


cdef void substitute(const SparseCall* call, Py_ssize_t first, Py_ssize_t last, number* x) noexcept nogil:
    """The solve without vectors. The range is one of columns or, if the call has an order of rows, a part of that."""
    cdef const SparseOperands* on = &call.on
    cdef Csr a = on.a
    cdef const number* values = <number*>a.values
    cdef const int64_t* order = call.order
    cdef Py_ssize_t step = -1 if on.upper else 1, done, i, j, p, end
    cdef Py_ssize_t start = first if order else 0, stop = last if order else a.count
    cdef number total, zero = 0
    if order:
        first, last = 0, on.columns
    for done in range(start, stop):
        i = order[done] if order else a.count - 1 - done if on.upper else done
        if order and done + 2 * ROWS_AHEAD < stop:  # the rows of a level lie apart
            __builtin_prefetch(a.pointers + order[done + 2 * ROWS_AHEAD], 0, 3)
            p = a.pointers[order[done + ROWS_AHEAD] + on.upper] - on.upper
            __builtin_prefetch(a.indices + p, 0, 3)
            __builtin_prefetch(values + p, 0, 3)
        for j in range(first, last):
            # A row is read towards its diagonal: from its last entry in an upper triangle, and otherwise its first.
            p, end = a.pointers[i + on.upper] - on.upper, a.pointers[i + 1 - on.upper] - on.upper
            total = (<number*>on.b)[i * on.b_pitch + j]
            while p != end and (a.indices[p] - i) * step < 0:
                total = total - values[p] * x[a.indices[p] * on.columns + j]
                p += step
            if not on.unit:
                total = total / (values[p] if p != end and a.indices[p] == i else zero)
            x[i * on.columns + j] = total


cdef void scalar_solve(const SparseOperands* on, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const SparseCall* call = <SparseCall*>on
    if call.type_number == cnp.NPY_FLOAT32:
        substitute(call, first, last, <float*>on.out)
    elif call.type_number == cnp.NPY_FLOAT64:
        substitute(call, first, last, <double*>on.out)
    elif call.type_number == cnp.NPY_COMPLEX64:
        substitute(call, first, last, <float complex*>on.out)
    else:
        substitute(call, first, last, <double complex*>on.out)


cdef bint run_levels(void* state, char* _scratch, int threads) noexcept nogil:
    """Solve one level after another. The threads share those that are wide enough."""
    cdef SparseCall level = (<SparseCall*>state)[0]
    cdef Py_ssize_t i
    for i in range(level.parts):
        level.total = level.ends[i] - (level.ends[i - 1] if i else 0)
        level.share = ceil_div(level.total, threads if level.total >= WIDE_LEVEL else 1)
        run_tasks(range_task, &level, ceil_div(level.total, level.share), threads)
        level.order += level.total
    return True


cdef tuple levels_of(const Csr* a, bint upper):
    """The rows by level, and where each level ends, or None if there are too many levels or too few rows in them.

    A row's level is one above the highest of those that it reads, so the rows of a level do not need one another.
    """
    cdef cnp.ndarray levels = np.zeros(a.count, np.uint8)
    cdef uint8_t* level = <uint8_t*>levels.data
    cdef Py_ssize_t done, i, p
    for done in range(a.count):
        i = a.count - 1 - done if upper else done
        for p in range(a.pointers[i], a.pointers[i + 1]):
            if a.indices[p] > i if upper else a.indices[p] < i:
                level[i] = max(level[i], level[a.indices[p]] + 1)
        if level[i] == MOST_LEVELS:
            return None
    widths = np.bincount(levels)
    if 2 * widths[widths >= <int>WIDE_LEVEL].sum() <= a.count:
        return None
    return np.argsort(levels, kind="stable"), widths.cumsum()


def solve(rows, cnp.ndarray values, cnp.ndarray b not None, bint upper, bint unit):
    """Prepare the solution of `A @ x = b`, with one triangle of A.

    Threads take columns, two cache lines of them at the least, since each row has to wait for those before it. With one
    column they take rows of a level. Finding the levels costs more than a solve, so that waits for a pattern's second.
    """
    if not is_number(b):
        return None
    cdef SparseCall call
    read_matrix(&call.on.a, rows, values, cnp.PyArray_TYPE(b))
    if call.on.a.count != call.on.a.width:
        raise ValueError("expected a square matrix")
    read_dense(&call, b, call.on.a.count)
    call.on.upper, call.on.unit, call.kernel, call.order = upper, unit, scalar_solve, NULL
    out = new_matrix(call.on.a.count, call.on.columns, b)
    cdef int threads = threads_for(nanoseconds(&call))
    cdef Job job
    if call.on.columns == 1 and threads > 1:
        key = "levels", upper
        if rows.derived.get(key) == "wanted":
            rows.derived[key] = levels_of(&call.on.a, upper)
        if isinstance(levels := rows.derived.setdefault(key, "wanted"), tuple):
            call.order, call.parts = <int64_t*>vector_data(levels[0], cnp.NPY_INT64, call.on.a.count), len(levels[1])
            call.ends = <int64_t*>vector_data(levels[1], cnp.NPY_INT64, call.parts)
            job = job_for(&call, range_task, threads, (rows, values, b, levels), out)
            job.runner = run_levels
            return job
    if real_type(b) >= 0 and call.on.columns > 1:
        call.kernel = kernels_for(b).solve
    cdef Py_ssize_t fewest = 2 * LINE // cnp.PyArray_ITEMSIZE(b)
    return job_over_range(&call, call.on.columns, fewest, nanoseconds(&call), (rows, values, b), out)


cdef void gather(const SparseOperands* on, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    """The kernel of `reorder`, which keeps the order in `a.pointers`, and the size of an element in `columns`."""
    cdef const int64_t* order = on.a.pointers
    cdef const char* source = on.b
    cdef char* out = on.out
    cdef Py_ssize_t size = on.columns, p
    if size == 4:
        for p in range(first, last):
            (<uint32_t*>out)[p] = (<uint32_t*>source)[order[p]]
    elif size == 8:
        for p in range(first, last):
            (<uint64_t*>out)[p] = (<uint64_t*>source)[order[p]]
    else:
        for p in range(first, last):
            memcpy(out + p * size, source + order[p] * size, size)


def reorder(cnp.ndarray values not None, cnp.ndarray order not None):
    """Prepare `values[order]`, for a permutation that was derived from a pattern, and so is trusted as that is."""
    cdef Py_ssize_t count = cnp.PyArray_SIZE(order)
    cdef double nanoseconds_each = 0.5
    cdef SparseCall call
    call.on.a.pointers, call.kernel = <int64_t*>vector_data(order, cnp.NPY_INT64, count), gather
    call.on.b, call.on.columns = vector_data(values, cnp.PyArray_TYPE(values), count), cnp.PyArray_ITEMSIZE(values)
    return job_over_range(&call, count, LINE, nanoseconds_each * count, (values, order), new_array(1, &count, values))
