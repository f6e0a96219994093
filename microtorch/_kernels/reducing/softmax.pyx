"""Softmax, log-softmax and cross-entropy along the last axis of float32 and float64 arrays."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div, new_array, quotient, real_type
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "reducing/softmax.h" nogil:
    ctypedef void (*RowKernel)(char*, const char*, const char*, Py_ssize_t) noexcept nogil

    ctypedef struct SoftmaxKernels:
        RowKernel rows[4]
        double (*cross_entropy)(char*, const char*, Py_ssize_t, double, Py_ssize_t) noexcept nogil
        void (*few_classes)(char*, char*, const char*, const int*, double, Py_ssize_t, Py_ssize_t) noexcept nogil
        int lanes

    const SoftmaxKernels* softmax_kernels[3][2]

cdef enum:
    MOST_LANES = 16

cdef struct Job:
    const SoftmaxKernels* kernels
    RowKernel row
    Py_ssize_t rows, columns, itemsize, share
    const char* x
    const char* grad
    char* out
    const int64_t* labels
    int64_t ignored
    double weight
    char* losses


cdef void rows_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t i, at, pitch = job.columns * job.itemsize
    cdef int64_t label
    cdef double loss
    for i in range(task * job.share, min((task + 1) * job.share, job.rows)):
        at = i * pitch
        if job.labels == NULL:
            job.row(job.out + at, job.x + at, job.grad + at, job.columns)
            continue
        label = job.labels[i]
        if label == job.ignored or not 0 <= label < job.columns:  # another thread may have changed it since the check
            loss = 0 * job.weight  # a mean of no rows is NaN
            memset(job.out + at, 0, pitch)
        else:
            loss = job.kernels.cross_entropy(job.out + at, job.x + at, label, job.weight, job.columns)
        if job.itemsize == 4:
            (<float*>job.losses)[i] = <float>loss
        else:
            (<double*>job.losses)[i] = loss


cdef void few_classes_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef int labels[MOST_LANES]
    cdef int64_t label
    cdef Py_ssize_t row = task * job.share, stop = min(row + job.share, job.rows), rows, i, at
    while row < stop:
        rows, at = min(<Py_ssize_t>job.kernels.lanes, stop - row), row * job.columns * job.itemsize
        for i in range(rows):
            label = job.labels[row + i]
            labels[i] = -1 if label == job.ignored else <int>label
        job.kernels.few_classes(
            job.losses + row * job.itemsize, job.out + at, job.x + at, labels, job.weight, rows, job.columns
        )
        row += rows


cdef cnp.ndarray run_rows(Job* job, cnp.ndarray x, int kernel):
    cdef cnp.ndarray out = new_array(x.ndim, <Py_ssize_t*>x.shape, x)
    job.kernels = softmax_kernels[instruction_set()][real_type(x)]
    job.row = job.kernels.rows[kernel]
    job.x, job.out, job.itemsize, job.columns = x.data, out.data, cnp.PyArray_ITEMSIZE(x), x.shape[x.ndim - 1]
    job.rows = quotient(cnp.PyArray_SIZE(x), job.columns)
    cdef bint has_few_classes = job.labels != NULL and job.columns <= job.kernels.lanes
    cdef int threads = threads_for(job.rows * ((5 if has_few_classes else 30) + job.columns / 2.0))
    job.share = ceil_div(job.rows, threads)
    run_tasks(few_classes_task if has_few_classes else rows_task, job, ceil_div(job.rows, job.share), threads)
    return out


cpdef bint supports(cnp.ndarray x, int axis):
    return x is not None and real_type(x) >= 0 and 0 <= axis == x.ndim - 1 and cnp.PyArray_SIZE(x) > 0


def softmax(cnp.ndarray x not None, bint log, cnp.ndarray grad=None):
    """Return the softmax of `x` or its logarithm. Given `grad`, `x` is that result: return the input's gradient."""
    if grad is None:
        grad, kernel = x, log
    else:
        kernel = 2 + log
    if not supports(x, x.ndim - 1) or real_type(grad) != real_type(x) or not cnp.PyArray_SAMESHAPE(x, grad):
        raise ValueError("expected float32 or float64 arrays of one shape")
    x, grad = cnp.PyArray_GETCONTIGUOUS(x), cnp.PyArray_GETCONTIGUOUS(grad)
    cdef Job job
    job.grad, job.labels = grad.data, NULL
    return run_rows(&job, x, kernel)


def cross_entropy(cnp.ndarray logits not None, cnp.ndarray labels not None, int64_t ignore_index, bint mean):
    """Return each row's loss and its gradient. With `mean`, both are divided by the number of rows not ignored."""
    if (
        not supports(logits, 1) or labels.ndim != 1 or labels.shape[0] != logits.shape[0]
        or not cnp.PyArray_ISSIGNED(labels) or cnp.PyArray_ITEMSIZE(labels) != 8
    ):
        raise ValueError("expected a float32 or float64 matrix, and one int64 label a row")
    logits, labels = cnp.PyArray_GETCONTIGUOUS(logits), cnp.PyArray_GETCONTIGUOUS(labels)
    cdef Job job
    cdef Py_ssize_t i, counted = 0
    job.labels, job.ignored = <int64_t*>labels.data, ignore_index
    for i in range(labels.shape[0]):
        if job.labels[i] != ignore_index:
            counted += 1
            if not 0 <= job.labels[i] < logits.shape[1]:
                raise IndexError(f"target {job.labels[i]} is out of bounds for {logits.shape[1]} classes")
    cdef cnp.ndarray losses = new_array(1, <Py_ssize_t*>logits.shape, logits)
    job.losses, job.weight = losses.data, 1.0 / counted if mean else 1
    return losses, run_rows(&job, logits, 0)
