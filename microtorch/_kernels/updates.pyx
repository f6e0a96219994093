"""Optimiser steps over many parameters at once, each in one pass.

A row is one parameter's arrays: the parameter, its gradient, then its state. Rows that the kernels cannot take
(other dtypes, gaps in memory, layouts that differ) are returned untouched.
"""

cimport numpy as cnp
from libc.math cimport NAN, pow, sqrt
from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div, real_type, round_up
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "simd/updates.h" nogil:
    ctypedef struct Settings:
        double lr, sign, weight_decay, shrink, beta1, beta2, eps, unbias
        bint nesterov, centered

    ctypedef void (*UpdateKernel)(char**, Py_ssize_t, Py_ssize_t, const Settings*) noexcept nogil

    enum:
        SGD, ADAM, RMSPROP, ADAGRAD, ADADELTA

    const UpdateKernel* update_kernels[3][2]

    ctypedef double (*SquaresKernel)(const char*, Py_ssize_t) noexcept nogil
    const SquaresKernel squares_kernels[3][2]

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


cdef list update(list rows, const Settings* settings, int rule, int fewest, int most):
    """Each row has `fewest` to `most` arrays. But for SGD, the last is the step count."""
    cdef list arrays, left = []
    cdef bint counts = rule != SGD
    cdef Row* row
    cdef float* step
    cdef Py_ssize_t size = 0
    cdef double last_step = NAN, rate = 0, unbias = 0  # parameters are nearly always at the same step
    cdef Job job = Job(<Row*>allocate(len(rows) * sizeof(Row)), 0, 1)
    try:
        for arrays in rows:
            if not fewest <= len(arrays) <= most:
                raise ValueError(f"a row cannot have {len(arrays)} arrays")
            row = &job.rows[job.count]
            step = step_counter(<cnp.ndarray?>arrays[len(arrays) - 1]) if counts else NULL
            if not describe(row, arrays, len(arrays) - counts) or (counts and step == NULL):
                left.append(arrays)
                continue
            row.kernel, row.settings = update_kernels[instruction_set()][real_type(arrays[0])][rule], settings[0]
            if rule == ADAGRAD:
                row.settings.lr /= 1 + step[0] * settings.beta1
            if counts:
                step[0] += 1
            if rule == ADAM:
                if step[0] != last_step:
                    last_step, rate = step[0], settings.lr / (1 - pow(settings.beta1, step[0]))
                    unbias = 1 / sqrt(1 - pow(settings.beta2, step[0]))
                row.settings.lr, row.settings.unbias = rate, unbias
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
        lr, -1 if maximize else 1, weight_decay, 1, momentum, 1 - dampening, 0, 1, nesterov, False
    )
    return update(rows, &settings, SGD, 2, 3)


def adam(list rows not None, double lr, double beta1, double beta2, double eps, double weight_decay, bint decoupled,
         bint maximize):
    """Rows are (parameter, gradient, mean, mean square, [largest mean square,] step count)."""
    cdef Settings settings = Settings(
        lr, -1 if maximize else 1, 0 if decoupled else weight_decay, 1 - lr * weight_decay if decoupled else 1,
        beta1, beta2, eps, 1, False, False,
    )
    return update(rows, &settings, ADAM, 5, 6)


def rmsprop(list rows not None, double lr, double alpha, double eps, double weight_decay, double momentum,
            bint centered, bint maximize):
    """Rows are (parameter, gradient, mean square, [velocity,] [mean,] step count)."""
    cdef Settings settings = Settings(
        lr, -1 if maximize else 1, weight_decay, 1, momentum, alpha, eps, 1, False, centered
    )
    cdef int length = 4 + (momentum != 0) + centered
    return update(rows, &settings, RMSPROP, length, length)


def adagrad(list rows not None, double lr, double lr_decay, double eps, double weight_decay, bint maximize):
    """Rows are (parameter, gradient, sum of squares, step count)."""
    cdef Settings settings = Settings(lr, -1 if maximize else 1, weight_decay, 1, lr_decay, 0, eps, 1, False, False)
    return update(rows, &settings, ADAGRAD, 4, 4)


def adadelta(list rows not None, double lr, double rho, double eps, double weight_decay, bint maximize):
    """Rows are (parameter, gradient, mean square, mean square change, step count)."""
    cdef Settings settings = Settings(lr, -1 if maximize else 1, weight_decay, 1, 0, rho, eps, 1, False, False)
    return update(rows, &settings, ADADELTA, 5, 5)


def sum_of_squares(list arrays not None):
    """Over all the arrays, or None unless each is contiguous float32 or float64."""
    cdef cnp.ndarray array
    cdef double total = 0
    for array in arrays:
        if array is None or real_type(array) < 0 or not cnp.PyArray_IS_C_CONTIGUOUS(array):
            return None
        total += squares_kernels[instruction_set()][real_type(array)](array.data, cnp.PyArray_SIZE(array))
    return total
