"""The gradient of a table lookup."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from microtorch._kernels.arrays cimport new_array, real_type
from microtorch._kernels.micro cimport GemmKernels
from microtorch._kernels.products cimport kernels_for
from microtorch._kernels.runtime cimport run_tasks, threads_for

cnp.import_array()

cdef struct Job:
    const GemmKernels* kernels
    const char* values
    const int64_t* indices
    char* table
    Py_ssize_t count, rows, columns, skipped, shares


cdef void add_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    """A task owns a range of the table's rows, so each row's sum runs in order whatever the thread count."""
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t start = job.rows * task // job.shares, stop = job.rows * (task + 1) // job.shares, i
    cdef Py_ssize_t pitch = job.columns * job.kernels.itemsize
    cdef int64_t row
    memset(job.table + start * pitch, 0, (stop - start) * pitch)
    for i in range(job.count):
        row = job.indices[i]
        if start <= row < stop and row != job.skipped:
            job.kernels.accumulate(job.table + row * pitch, job.values + i * pitch, job.columns)


def sum_by_row(cnp.ndarray values not None, cnp.ndarray indices not None, Py_ssize_t rows, Py_ssize_t skipped):
    """The reference's `sum_by_row`, for a matrix of values; None if the dtype has no kernels."""
    if real_type(values) < 0:
        return None
    indices = cnp.PyArray_FROMANY(indices, cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)
    if values.ndim != 2 or values.shape[0] != indices.shape[0]:
        raise ValueError("expected a row of values for each index")
    values = cnp.PyArray_GETCONTIGUOUS(values)
    cdef Py_ssize_t[2] shape = [rows, values.shape[1]]
    cdef cnp.ndarray table = new_array(2, shape, values)
    cdef int threads = threads_for((rows + 2.0 * indices.shape[0]) * shape[1] / 16)
    cdef Job job = Job(
        kernels_for(real_type(values)), values.data, <int64_t*>indices.data, table.data, indices.shape[0], rows,
        shape[1], skipped, threads,
    )
    run_tasks(add_task, &job, threads, threads)
    return table
