"""New arrays of one number, or of evenly spaced ones."""

import numpy as np

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.math cimport fabs
from libc.string cimport memcpy

from microtorch._kernels.arrays cimport F32, F64, I32, I64, MOST_AXES, ceil_div
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.runtime cimport Task, instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    bint PyDataType_REFCHK(cnp.dtype dtype)  # whether it holds Python objects
    cnp.ndarray PyArray_Empty(int rank, const Py_ssize_t* shape, cnp.dtype dtype, int in_fortran_order)  # takes `dtype`

cdef extern from "making/filling.h" nogil:
    enum:
        PATTERN

    ctypedef void (*RampKernel)(char*, Py_ssize_t, Py_ssize_t, double, double) noexcept nogil

    ctypedef struct FillingKernels:
        void (*repeat)(char*, Py_ssize_t, const char*) noexcept nogil
        RampKernel ramp[4]

    const FillingKernels* filling_kernels[3][2]

cdef enum:
    WIDEST = 16  # bytes in an element
    SHARE = 1 << 15  # elements for a task, which take a few microseconds
    BYTES_A_NANOSECOND = 48  # an estimate of how fast one core stores

cdef struct Filling:
    Task task
    const FillingKernels* kernels
    char* out
    Py_ssize_t count, itemsize
    char pattern[PATTERN]  # aligned, as `mark` is, by the fields before it
    int type
    double start, step
    # Afterwards, `marks` elements are set to `mark`: the first is at `marked`, and they are `apart` bytes apart.
    char* marked
    Py_ssize_t marks, apart
    char mark[WIDEST]


cdef cnp.ndarray empty(shape, cnp.dtype dtype):
    cdef Py_ssize_t extents[MOST_AXES]
    cdef Py_ssize_t axis
    if type(shape) is not tuple or len(<tuple>shape) > MOST_AXES:
        return np.empty(shape, dtype)
    for axis in range(len(<tuple>shape)):
        extents[axis] = (<tuple>shape)[axis]
    Py_INCREF(dtype)
    return PyArray_Empty(len(<tuple>shape), extents, dtype, False)


cdef void repeat_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Filling* f = <Filling*>state
    cdef char* out = f.out + task * SHARE * f.itemsize
    cdef Py_ssize_t length = min(<Py_ssize_t>SHARE, f.count - task * SHARE) * f.itemsize
    f.kernels.repeat(out, length, f.pattern)


cdef void ramp_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Filling* f = <Filling*>state
    f.kernels.ramp[f.type](f.out, task * SHARE, min((task + 1) * SHARE, f.count), f.start, f.step)


cdef bint run_filling(void* state, char* _scratch, int threads) noexcept nogil:
    cdef const Filling* f = <Filling*>state
    cdef Py_ssize_t i
    run_tasks(f.task, state, ceil_div(f.count, SHARE), threads)
    for i in range(f.marks):
        memcpy(f.marked + i * f.apart, f.mark, f.itemsize)
    return True


cdef Job prepare(Task task, shape, cnp.dtype dtype):
    if PyDataType_REFCHK(dtype) or not 0 < dtype.itemsize <= WIDEST or PATTERN % dtype.itemsize:
        return None
    cdef cnp.ndarray out = empty(shape, dtype)
    cdef Job job = new_job(run_filling, sizeof(Filling), out)
    cdef Filling* f = <Filling*>job.state
    f.task, f.out, f.count, f.itemsize, f.marks = task, out.data, cnp.PyArray_SIZE(out), dtype.itemsize, 0
    f.kernels = filling_kernels[instruction_set()][<int>F64]
    job.threads, job.result = threads_for(<double>f.count * f.itemsize / BYTES_A_NANOSECOND), out
    return job


def full(cnp.dtype dtype not None, shape, number):
    """Prepare the reference's method of this name."""
    cdef Job job = None if isinstance(number, complex) and dtype.kind != b"c" else prepare(repeat_task, shape, dtype)
    if job is None:
        return None
    cdef Filling* f = <Filling*>job.state
    cdef Py_ssize_t size = f.itemsize
    PyArray_Pack(dtype, f.pattern, number)
    while size < PATTERN:
        memcpy(f.pattern + size, f.pattern, size)
        size *= 2
    return job


def eye(cnp.dtype dtype not None, Py_ssize_t rows, Py_ssize_t columns):
    """Prepare the reference's method of this name."""
    cdef Job job = full(dtype, (rows, columns), 0)
    if job is None:
        return None
    cdef Filling* f = <Filling*>job.state
    f.marked, f.marks, f.apart = f.out, min(rows, columns), (columns + 1) * f.itemsize
    PyArray_Pack(dtype, f.mark, 1)
    return job


def ramp(cnp.dtype dtype not None, start, step, Py_ssize_t count, last):
    """Prepare the reference's method of this name, where doubles compute it exactly as the reference would."""
    cdef int number = dtype.type_num
    cdef int kind = (
        F32 if number == cnp.NPY_FLOAT32 else F64 if number == cnp.NPY_FLOAT64 else I32 if number == cnp.NPY_INT32
        else I64 if number == cnp.NPY_INT64 else -1
    )
    if kind < 0 or not (type(start) in (int, float) and type(step) in (int, float)):
        return None
    if kind >= I32 and not (type(start) is int and type(step) is int):
        return None
    if not fabs(start) + fabs(step) * (count + 1.0) < 2.0 ** (31 if kind == I32 else 51):
        return None
    cdef Job job = prepare(ramp_task, (count,), dtype)
    cdef Filling* f = <Filling*>job.state
    f.type, f.start, f.step = kind, start, step
    if last is not None and count:
        f.marked, f.marks, f.apart = f.out + (count - 1) * f.itemsize, 1, 0
        PyArray_Pack(dtype, f.mark, last)
    return job
