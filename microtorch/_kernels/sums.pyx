"""Sums of float32 and float64 arrays along neighbouring axes."""

cimport numpy as cnp

from microtorch._kernels.arrays cimport F32, MOST_AXES, ceil_div, new_array, quotient, real_type
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "simd/sums.h" nogil:
    ctypedef struct SumKernels:
        double (*along)(const char*, Py_ssize_t) noexcept nogil
        void (*down)(double*, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t) noexcept nogil

    const SumKernels* sum_kernels[3][2]

cdef enum:
    STRIP = 512  # columns summed at once
    MOST_SLICES = 16

cdef struct Job:  # sums the middle axis of x[outer][length][inner]
    const SumKernels* kernels
    const char* x
    char* out
    double* partial  # [slice][outer][inner], where the length is sliced
    Py_ssize_t itemsize, outer, length, inner, strips, slices, slice_length, share


cdef inline void store(const Job* job, Py_ssize_t index, double value) noexcept nogil:
    if job.itemsize == 4:
        (<float*>job.out)[index] = <float>value
    else:
        (<double*>job.out)[index] = value


cdef void sum_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef double totals[STRIP]
    cdef Py_ssize_t piece, part, item, column, columns, start, rows, j
    cdef const char* x
    for piece in range(task * job.share, min((task + 1) * job.share, job.outer * job.slices * job.strips)):
        item, part, column = piece, 0, 0
        if job.slices * job.strips > 1:
            item, part = piece // job.strips // job.slices, piece // job.strips % job.slices
            column = piece % job.strips * STRIP
        start, columns = part * job.slice_length, min(<Py_ssize_t>STRIP, job.inner - column)
        rows = min(job.slice_length, job.length - start)
        x = job.x + ((item * job.length + start) * job.inner + column) * job.itemsize
        if job.inner == 1:
            totals[0] = job.kernels.along(x, rows)
        else:
            job.kernels.down(totals, x, rows, job.inner * job.itemsize, columns)
        for j in range(columns):
            if job.slices == 1:
                store(job, item * job.inner + column + j, totals[j])
            else:
                job.partial[(part * job.outer + item) * job.inner + column + j] = totals[j]


cdef cnp.ndarray sum_axes(cnp.ndarray x, tuple axes, bint keepdims):
    """Sum over ascending `axes`. Return None unless they are neighbours in a C-ordered float32 or float64 array."""
    cdef int real = real_type(x)
    if real < 0 or not cnp.PyArray_IS_C_CONTIGUOUS(x) or not axes or not cnp.PyArray_SIZE(x):
        return None
    cdef int first = axes[0], last = axes[len(axes) - 1], rank = 0, d
    if last - first + 1 != len(axes):
        return None
    cdef Py_ssize_t shape[MOST_AXES]
    cdef Job job
    job.outer = job.length = job.inner = 1
    for d in range(x.ndim):
        (&job.outer if d < first else &job.length if d <= last else &job.inner)[0] *= x.shape[d]
        if keepdims or not first <= d <= last:
            shape[rank] = 1 if first <= d <= last else x.shape[d]
            rank += 1
    cdef cnp.ndarray out = new_array(rank, shape, x)
    job.kernels = sum_kernels[instruction_set()][real]
    job.x, job.out, job.itemsize = x.data, out.data, 4 if real == F32 else 8
    job.strips = ceil_div(job.inner, STRIP)

    # The slices follow from the shape alone, so the result does not depend on the thread count.
    job.slices = 1
    while (
        job.slices * job.outer * job.strips < MOST_SLICES
        and job.slices * max(128, quotient(32768, job.inner)) <= job.length
    ):
        job.slices *= 2
    job.slice_length = ceil_div(job.length, job.slices)
    cdef Py_ssize_t results = job.outer * job.inner, pieces = job.outer * job.slices * job.strips, i, part
    cdef int threads = threads_for(cnp.PyArray_NBYTES(x) / 48.0)
    job.share = ceil_div(pieces, threads)
    job.partial = <double*>allocate(job.slices * results * sizeof(double)) if job.slices > 1 else NULL
    run_tasks(sum_task, &job, ceil_div(pieces, job.share), threads)
    if job.slices > 1:
        for i in range(results):
            for part in range(1, job.slices):
                job.partial[i] += job.partial[part * results + i]
            store(&job, i, job.partial[i])
        release(job.partial)
    return out


def in_front_of(fallback):
    """A backend's `sum`, which leaves to `fallback` what the kernels cannot take."""

    def sum(x, axes, bint keepdims, /):
        result = sum_axes(x, axes, keepdims) if type(x) is cnp.ndarray and type(axes) is tuple else None
        return fallback(x, axes, keepdims) if result is None else result

    return sum
