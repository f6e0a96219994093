"""The few largest or smallest elements of each row, in one pass."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t

from microtorch._kernels.arrays cimport F32, ceil_div, real_type
from microtorch._kernels.runtime cimport run_tasks, threads_for

cnp.import_array()

cdef enum:
    KEPT = 64  # an insertion moves up to this many, so a partition wins for more

MOST_KEPT = KEPT

cdef struct Job:
    const char* x
    int64_t* out
    Py_ssize_t rows, length, k, share
    bint narrow, largest


cdef inline bint outranks(double a, double b, bint largest) noexcept nogil:
    """NaN is the largest number."""
    return (not a <= b and b == b) if largest else (not b <= a and a == a)


cdef void top_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef double kept[KEPT]
    cdef double value
    cdef Py_ssize_t row, i, place, k = job.k, length = job.length
    cdef bint narrow = job.narrow, largest = job.largest
    cdef int64_t* indices
    for row in range(task * job.share, min((task + 1) * job.share, job.rows)):
        indices = job.out + row * k
        for i in range(length):
            value = (<const float*>job.x)[row * length + i] if narrow else (<const double*>job.x)[row * length + i]
            if i >= k and not outranks(value, kept[k - 1], largest):
                continue
            place = min(i, k - 1)
            while place and outranks(value, kept[place - 1], largest):
                kept[place], indices[place] = kept[place - 1], indices[place - 1]
                place -= 1
            kept[place], indices[place] = value, i


def top(cnp.ndarray x not None, Py_ssize_t k, bint largest):
    """The first `k` indices of a stable sort of each row of a C-ordered float32 or float64 matrix."""
    if x.ndim != 2 or real_type(x) < 0 or not cnp.PyArray_IS_C_CONTIGUOUS(x) or not 0 < k <= min(x.shape[1], KEPT):
        raise ValueError(f"cannot keep {k} from each row of this array")
    cdef cnp.ndarray out = np.empty((x.shape[0], k), np.int64)
    cdef int threads = threads_for(cnp.PyArray_SIZE(x))
    cdef Py_ssize_t share = max(ceil_div(x.shape[0], threads), 1)
    cdef Job job = Job(x.data, <int64_t*>out.data, x.shape[0], x.shape[1], k, share, real_type(x) == F32, largest)
    run_tasks(top_task, &job, ceil_div(job.rows, share), threads)
    return out
