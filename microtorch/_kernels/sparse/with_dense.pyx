"""A CSR matrix with dense ones: products, sampled products and triangular solves."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport ceil_div, new_array, real_type, round_up
from microtorch._kernels.sparse.csr cimport (
    Csr,
    SparseJob,
    new_vector,
    number,
    read_matrix,
    read_structure,
    share_start,
    vector_data,
)
from microtorch._kernels.runtime cimport cache_bytes, instruction_set, run_tasks, threads_for

cnp.import_array()

ctypedef void (*Kernel)(const SparseJob*, Py_ssize_t, Py_ssize_t) noexcept nogil


cdef extern from "sparse/sparse.h" nogil:
    ctypedef struct SparseKernels:
        Kernel product, vector, sample, solve

    const SparseKernels* sparse_kernels[3][2]

cdef enum:
    MOST_SLICES = 16
    LINE = 64  # bytes

cdef struct Job:
    SparseJob on
    Kernel kernel
    Py_ssize_t parts, total, share
    int type_number


cdef inline Py_ssize_t first_row(const Job* job, Py_ssize_t part) noexcept nogil:
    return share_start(job.on.a.pointers, job.on.a.count, part, job.parts)


cdef void rows_task(void* argument, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    job.kernel(&job.on, first_row(job, part), first_row(job, part + 1))


cdef void range_task(void* argument, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    job.kernel(&job.on, part * job.share, min(job.total, (part + 1) * job.share))


cdef void run_ranges(Job* job, Py_ssize_t total, Py_ssize_t multiple, double nanoseconds) noexcept:
    cdef int threads = threads_for(nanoseconds) if total > multiple else 1
    if total:
        job.total, job.share = total, round_up(ceil_div(total, threads), multiple)
        run_tasks(range_task, job, ceil_div(total, job.share), threads)


cdef const SparseKernels* kernels_for(cnp.ndarray array) except NULL:
    if real_type(array) < 0:
        raise NotImplementedError(f"not implemented for {array.dtype}")
    return sparse_kernels[instruction_set()][real_type(array)]


cdef Py_ssize_t pitch_of(cnp.ndarray x, cnp.ndarray like, Py_ssize_t rows, Py_ssize_t columns) except? -1:
    """The step between the rows of a matrix whose columns are adjacent."""
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(x)
    if x.ndim != 2 or x.shape[0] != rows or x.shape[1] != columns or cnp.PyArray_TYPE(x) != cnp.PyArray_TYPE(like):
        raise ValueError(f"expected a ({rows}, {columns}) matrix of {like.dtype}")
    if not cnp.PyArray_IS_C_CONTIGUOUS(x) and (x.strides[0] % itemsize or (columns > 1 and x.strides[1] != itemsize)):
        raise ValueError("expected a matrix whose columns are adjacent")
    return x.strides[0] // itemsize


cdef int read_dense(Job* job, cnp.ndarray b, Py_ssize_t rows) except -1:
    job.type_number, job.on.b, job.on.columns = cnp.PyArray_TYPE(b), b.data, b.shape[1] if b.ndim == 2 else 0
    job.on.b_pitch = pitch_of(b, b, rows, job.on.columns)
    job.on.b_is_far = cnp.PyArray_NBYTES(b) > cache_bytes()
    return 0


cdef cnp.ndarray new_result(Job* job, Py_ssize_t rows, Py_ssize_t columns, cnp.ndarray like):
    cdef Py_ssize_t[2] shape = [rows, columns]
    cdef cnp.ndarray out = new_array(2, shape, like)
    job.on.out = out.data
    return out


cdef double cost(const Job* job) noexcept:
    return (job.on.a.entries + job.on.a.count) * (0.7 + job.on.columns / 32.0)


def product(rows, cnp.ndarray values, cnp.ndarray b not None, cnp.ndarray addend, double alpha, double beta):
    """`alpha * A @ b + beta * addend`, in real numbers. The addend is None, a column or a full matrix."""
    cdef const SparseKernels* kernels = kernels_for(b)
    cdef Job job
    read_matrix(&job.on.a, rows, values, cnp.PyArray_TYPE(b))
    read_dense(&job, b, job.on.a.width)
    job.on.alpha, job.on.beta, job.on.addend = alpha, beta, NULL
    if addend is not None:
        job.on.addend, job.on.addend_repeats = addend.data, addend.ndim == 2 and addend.shape[1] == 1
        job.on.addend_pitch = pitch_of(addend, b, job.on.a.count, 1 if job.on.addend_repeats else job.on.columns)
    out = new_result(&job, job.on.a.count, job.on.columns, b)
    cdef bint is_vector = job.on.columns == job.on.b_pitch == 1 and addend is None and alpha == 1
    job.kernel = kernels.vector if is_vector else kernels.product
    job.parts = threads_for(cost(&job))
    run_tasks(rows_task, &job, job.parts, job.parts)
    return out


cdef void scatter(const Job* job, Py_ssize_t part, number* sums) noexcept nogil:
    cdef Csr a = job.on.a
    cdef Py_ssize_t i, p
    cdef number factor
    sums += part * a.width
    memset(sums, 0, a.width * sizeof(number))
    for i in range(first_row(job, part), first_row(job, part + 1)):
        factor = (<number*>job.on.b)[i * job.on.b_pitch]
        for p in range(a.pointers[i], a.pointers[i + 1]):
            sums[a.indices[p]] += (<number*>a.values)[p] * factor


cdef void scatter_task(void* argument, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    if job.type_number == cnp.NPY_FLOAT32:
        scatter(job, part, <float*>job.on.out)
    else:
        scatter(job, part, <double*>job.on.out)


def transposed_vector_product(rows, cnp.ndarray values, cnp.ndarray b not None):
    """Rows that add up to `A.T @ b`, for one real column. Their number follows from A alone."""
    cdef Job job
    kernels_for(b)
    read_matrix(&job.on.a, rows, values, cnp.PyArray_TYPE(b))
    read_dense(&job, b, job.on.a.count)
    pitch_of(b, b, job.on.a.count, 1)
    job.parts = 1
    while job.parts < MOST_SLICES and job.parts * max(6 * job.on.a.width, 16384) <= job.on.a.entries:
        job.parts *= 2
    out = new_result(&job, job.parts, job.on.a.width, b)
    run_tasks(scatter_task, &job, job.parts, threads_for(cost(&job) if job.parts > 1 else 0))
    return out


def sample(rows, cnp.ndarray left not None, cnp.ndarray right not None):
    """The elements of `left @ right.T` at A's entries, in real numbers."""
    cdef Job job
    job.kernel = kernels_for(right).sample
    read_structure(&job.on.a, rows)
    read_dense(&job, right, job.on.a.width)
    job.on.addend, job.on.addend_pitch = left.data, pitch_of(left, right, job.on.a.count, job.on.columns)
    cdef cnp.ndarray out = new_vector(job.on.a.entries, job.type_number)
    job.on.out = out.data
    run_ranges(&job, job.on.a.entries, LINE, cost(&job))
    return out


cdef void substitute(const SparseJob* job, Py_ssize_t first, Py_ssize_t last, number* x) noexcept nogil:
    """The solve without vectors, for one column or for complex numbers."""
    cdef Csr a = job.a
    cdef const number* values = <number*>a.values
    cdef Py_ssize_t step = -1 if job.upper else 1, done, i, j, p, end
    cdef number total, zero = 0
    for done in range(a.count):
        i = a.count - 1 - done if job.upper else done
        for j in range(first, last):
            p, end = a.pointers[i + job.upper] - job.upper, a.pointers[i + 1 - job.upper] - job.upper
            total = (<number*>job.b)[i * job.b_pitch + j]
            while p != end and (a.indices[p] - i) * step < 0:
                total = total - values[p] * x[a.indices[p] * job.columns + j]
                p += step
            if not job.unit:
                total = total / (values[p] if p != end and a.indices[p] == i else zero)
            x[i * job.columns + j] = total


cdef void scalar_solve(const SparseJob* on, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef int type_number = (<Job*>on).type_number
    if type_number == cnp.NPY_FLOAT32:
        substitute(on, first, last, <float*>on.out)
    elif type_number == cnp.NPY_FLOAT64:
        substitute(on, first, last, <double*>on.out)
    elif type_number == cnp.NPY_COMPLEX64:
        substitute(on, first, last, <float complex*>on.out)
    else:
        substitute(on, first, last, <double complex*>on.out)


def solve(rows, cnp.ndarray values, cnp.ndarray b not None, bint upper, bint unit):
    """Solve `A @ x = b` with one triangle of A. Threads take columns, since each row waits for those before it."""
    cdef Job job
    read_matrix(&job.on.a, rows, values, cnp.PyArray_TYPE(b))
    if job.on.a.count != job.on.a.width:
        raise ValueError("expected a square matrix")
    read_dense(&job, b, job.on.a.count)
    job.on.upper, job.on.unit = upper, unit
    job.kernel = scalar_solve
    if real_type(b) >= 0 and job.on.columns > 1:
        job.kernel = kernels_for(b).solve
    out = new_result(&job, job.on.a.count, job.on.columns, b)
    run_ranges(&job, job.on.columns, 2 * LINE // cnp.PyArray_ITEMSIZE(b), cost(&job))
    return out


cdef void gather(const SparseJob* job, Py_ssize_t first, Py_ssize_t last) noexcept nogil:
    cdef const int64_t* order = job.a.pointers
    cdef const char* source = job.b
    cdef char* out = job.out
    cdef Py_ssize_t size = job.columns, p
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
    """`values[order]`, for a permutation."""
    cdef Py_ssize_t count = cnp.PyArray_SIZE(order)
    cdef Job job
    job.on.a.pointers = <int64_t*>vector_data(order, cnp.NPY_INT64, count)
    job.on.b, job.on.columns = vector_data(values, cnp.PyArray_TYPE(values), count), cnp.PyArray_ITEMSIZE(values)
    cdef cnp.ndarray out = new_array(1, &count, values)
    job.on.out, job.kernel = out.data, gather
    run_ranges(&job, count, LINE, 0.5 * count)
    return out
