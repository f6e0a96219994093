"""Padding and max pooling of float32 and float64 arrays shaped (planes, rows, columns)."""

import numpy as np

cimport numpy as cnp

from microtorch._kernels.arrays cimport ceil_div, real_type
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "sliding/planes.h" nogil:
    ctypedef struct Slide:
        Py_ssize_t extent, windows, size, stride, dilation, padding

    ctypedef struct Planes:
        Slide down, across
        const char* begin
        const char* end
        Py_ssize_t pitch
        double fill

    ctypedef void (*PlaneKernel)(const Planes*, char*, const char*, char*) noexcept nogil

    ctypedef struct PlaneKernels:
        PlaneKernel pad, max_pool, unpool

    const PlaneKernels* plane_kernels[3][2]

cdef struct Job:
    Planes planes
    PlaneKernel kernel
    char* data[3]  # the result, the input and the indices
    Py_ssize_t pitch[3]  # bytes from one plane to the next
    Py_ssize_t count, share


cdef void planes_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t i
    for i in range(task * job.share, min((task + 1) * job.share, job.count)):
        job.kernel(
            &job.planes, job.data[0] + i * job.pitch[0], job.data[1] + i * job.pitch[1], job.data[2] + i * job.pitch[2]
        )


cdef void run_planes(Job* job, cnp.ndarray out, cnp.ndarray x, cnp.ndarray indices):
    job.data[0], job.data[1], job.data[2] = out.data, x.data, indices.data
    job.pitch[0], job.pitch[1], job.pitch[2] = out.strides[0], x.strides[0], indices.strides[0]
    cdef int threads = threads_for((cnp.PyArray_SIZE(x) + cnp.PyArray_SIZE(out)) / 6.0)
    job.count, job.share = x.shape[0], ceil_div(x.shape[0], threads)
    run_tasks(planes_task, job, ceil_div(job.count, job.share), threads)


cdef const PlaneKernels* kernels_for(cnp.ndarray x) except NULL:
    if x.ndim != 3 or real_type(x) < 0 or not cnp.PyArray_SIZE(x):
        raise ValueError("expected a float32 or float64 array of planes that is not empty")
    return plane_kernels[instruction_set()][real_type(x)]


def pad(cnp.ndarray x not None, int top, int bottom, int left, int right, double fill):
    """Return a copy of `x` with these margins. Its planes need not be adjacent."""
    cdef Job job
    job.kernel = kernels_for(x).pad
    if min(top, bottom, left, right) < 0:
        raise ValueError("a margin is negative")
    cdef Py_ssize_t itemsize = cnp.PyArray_ITEMSIZE(x)
    if x.strides[2] != itemsize or x.strides[1] % itemsize:
        x = cnp.PyArray_GETCONTIGUOUS(x)
    rows, columns = x.shape[1] + top + bottom, x.shape[2] + left + right
    job.planes.down = Slide(x.shape[1], rows, 1, 1, 1, top)
    job.planes.across = Slide(x.shape[2], columns, 1, 1, 1, left)
    job.planes.pitch, job.planes.fill = x.strides[1] // itemsize, fill
    # A window takes a few lines of every plane, and at a large power of two apart they compete for a few cache sets.
    size = <object>rows * columns
    spare = 64 // itemsize if size * itemsize % 256 == 0 else 0
    out = np.empty((x.shape[0], size + spare), (<object>x).dtype)[:, :size].reshape(-1, rows, columns)
    run_planes(&job, out, x, x)
    return out


cdef Slide slide_of(Py_ssize_t extent, slide) except *:
    windows, size, stride, dilation, padding = slide
    if min(windows, size, stride, dilation) < 1 or not 0 <= padding + windows * stride + size * dilation < 1 << 31:
        raise ValueError(f"cannot pool with {slide}")
    return Slide(extent, windows, size, stride, dilation, padding)


def max_pool(cnp.ndarray x not None, down, across):
    """Return the largest element of each window and its index in the plane, which is -1 for an empty window."""
    cdef Job job
    job.kernel = kernels_for(x).max_pool
    if x.shape[1] * x.shape[2] >> 31:
        raise ValueError("a plane has too many elements")
    x = cnp.PyArray_GETCONTIGUOUS(x)
    job.planes.down, job.planes.across = slide_of(x.shape[1], down), slide_of(x.shape[2], across)
    job.planes.begin, job.planes.end = x.data, x.data + cnp.PyArray_NBYTES(x)
    shape = x.shape[0], job.planes.down.windows, job.planes.across.windows
    out, indices = np.empty(shape, (<object>x).dtype), np.empty(shape, f"i{cnp.PyArray_ITEMSIZE(x)}")
    run_planes(&job, out, x, indices)
    return out, indices


def unpool(cnp.ndarray values not None, cnp.ndarray indices not None, Py_ssize_t size):
    """Return planes of `size` zeros, with each value added at its index. An index out of range adds nothing."""
    cdef Job job
    job.kernel = kernels_for(values).unpool
    if not cnp.PyArray_SAMESHAPE(values, indices):
        raise ValueError("expected an index for each value")
    values, indices = cnp.PyArray_GETCONTIGUOUS(values), np.ascontiguousarray(indices, f"i{values.itemsize}")
    job.planes.down.extent, job.planes.across.extent = 1, size
    job.planes.down.windows, job.planes.across.windows = values.shape[1], values.shape[2]
    out = np.empty((values.shape[0], size), (<object>values).dtype)
    run_planes(&job, out, values, indices)
    return out
