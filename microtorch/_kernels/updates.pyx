"""Optimiser steps over many parameters at once, each in one pass.

A row is one parameter's arrays: the parameter, its gradient, then its state. Rows that the kernels cannot take
(other dtypes, gaps in memory, layouts that differ) are returned untouched.
"""

cimport numpy as cnp
from libc.math cimport pow, sqrt
from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div, real_type, round_up
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "simd/updates.h" nogil:
    ctypedef struct Settings:
        double lr, sign, weight_decay, shrink, beta1, beta2, eps, unbias
        bint nesterov

    ctypedef void (*UpdateKernel)(char**, Py_ssize_t, Py_ssize_t, const Settings*) noexcept nogil

    ctypedef struct UpdateKernels:
        UpdateKernel sgd, adam

    const UpdateKernels* update_kernels[3][2]

cdef enum:
    MOST_ARRAYS = 5

cdef struct Row:
    UpdateKernel kernel
    char* arrays[MOST_ARRAYS]
    Py_ssize_t size
    Settings settings

cdef struct Job:
    Row* rows
    Py_ssize_t count
    int threads


cdef void update_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    """Take the same share of every parameter, in order, so that one listed twice is stepped twice."""
    cdef const Job* job = <Job*>argument
    cdef Row* row
    cdef Py_ssize_t i, share
    for i in range(job.count):
        row = &job.rows[i]
        share = round_up(ceil_div(row.size, job.threads), 64)
        row.kernel(row.arrays, task * share, min((task + 1) * share, row.size), &row.settings)


cdef bint describe(Row* row, list arrays, Py_ssize_t count) except -1:
    cdef cnp.ndarray parameter = <cnp.ndarray?>arrays[0], array
    cdef Py_ssize_t i
    memset(row.arrays, 0, sizeof(row.arrays))
    for i in range(count):
        array = <cnp.ndarray?>arrays[i]
        if not (
            real_type(array) == real_type(parameter) >= 0 and cnp.PyArray_IS_C_CONTIGUOUS(array)
            and cnp.PyArray_SAMESHAPE(array, parameter) and (i == 1 or cnp.PyArray_ISWRITEABLE(array))
        ):
            return False
        row.arrays[i] = array.data
    row.size = cnp.PyArray_SIZE(parameter)
    return True


cdef float* step_counter(cnp.ndarray step) except? NULL:
    usable = cnp.PyArray_TYPE(step) == cnp.NPY_FLOAT32 and step.ndim == 0 and cnp.PyArray_ISWRITEABLE(step)
    return <float*>step.data if usable else NULL


cdef list update(list rows, const Settings* settings, bint is_adam):
    cdef list arrays, left = []
    cdef const UpdateKernels* kernels
    cdef Row* row
    cdef float* step
    cdef Py_ssize_t size = 0
    cdef Job job = Job(<Row*>allocate(len(rows) * sizeof(Row)), 0, 1)
    try:
        for arrays in rows:
            if not (5 <= len(arrays) <= 6 if is_adam else 2 <= len(arrays) <= 3):
                raise ValueError(f"a row cannot have {len(arrays)} arrays")
            row = &job.rows[job.count]
            step = step_counter(<cnp.ndarray?>arrays[len(arrays) - 1]) if is_adam else NULL
            if not describe(row, arrays, len(arrays) - is_adam) or (is_adam and step == NULL):
                left.append(arrays)
                continue
            kernels = update_kernels[instruction_set()][real_type(arrays[0])]
            row.kernel, row.settings = kernels.adam if is_adam else kernels.sgd, settings[0]
            if is_adam:
                step[0] += 1
                row.settings.lr /= 1 - pow(settings.beta1, step[0])
                row.settings.unbias = 1 / sqrt(1 - pow(settings.beta2, step[0]))
            size += row.size
            job.count += 1
        job.threads = threads_for(size / 2.0)
        run_tasks(update_task, &job, job.threads, job.threads)
    finally:
        release(job.rows)
    return left


def sgd(list rows not None, double lr, double momentum, double dampening, double weight_decay, bint nesterov,
        bint maximize):
    """Rows are (parameter, gradient), with the velocity third where there is momentum."""
    cdef Settings settings = Settings(
        lr, -1 if maximize else 1, weight_decay, 1, momentum, 1 - dampening, 0, 1, nesterov
    )
    return update(rows, &settings, False)


def adam(list rows not None, double lr, double beta1, double beta2, double eps, double weight_decay, bint decoupled,
         bint maximize):
    """Rows are (parameter, gradient, mean, mean square, [largest mean square,] step count)."""
    cdef Settings settings = Settings(
        lr, -1 if maximize else 1, 0 if decoupled else weight_decay, 1 - lr * weight_decay if decoupled else 1,
        beta1, beta2, eps, 1, False,
    )
    return update(rows, &settings, True)
