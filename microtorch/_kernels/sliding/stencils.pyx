"""Direct convolution of float32 and float64 arrays, for groups with few output channels: depthwise ones above all.

Windows are any strided view (samples, groups, channels, rows, columns, *kernel), and planes are
(samples, groups, outputs, rows, columns).
"""

import numpy as np

cimport numpy as cnp

from microtorch._kernels.arrays cimport Axes, Axis, add_axis, ceil_div, clear_axes, list_offsets, real_type
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.runtime cimport Task, instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "sliding/stencils.h" nogil:
    enum:
        STENCIL_BLOCK

    ctypedef struct Stencil:
        Py_ssize_t rows, columns, count, x_row, x_column, row, column
        const Py_ssize_t* taps

    ctypedef struct StencilKernels:
        void (*apply)(const Stencil*, char*, const char*, const char*, const char*) noexcept nogil
        void (*correlate)(const Stencil*, double*, const char*, const char*) noexcept nogil

    const StencilKernels* stencil_kernels[3][2]

cdef struct Job:
    const StencilKernels* kernels
    Stencil stencil
    Axes taps
    Py_ssize_t samples, groups, outputs, itemsize
    Py_ssize_t pieces, share
    const char* x
    char* planes
    const cnp.npy_intp* x_strides
    const cnp.npy_intp* plane_strides
    const char* weights
    const char* bias
    double* totals  # [group][output][block of taps][STENCIL_BLOCK]


cdef inline const char* windows_of(const Job* job, Py_ssize_t sample, Py_ssize_t group) noexcept nogil:
    return job.x + sample * job.x_strides[0] + group * job.x_strides[1]


cdef inline char* plane_of(const Job* job, Py_ssize_t sample, Py_ssize_t group, Py_ssize_t output) noexcept nogil:
    return job.planes + sample * job.plane_strides[0] + group * job.plane_strides[1] + output * job.plane_strides[2]


cdef void apply_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    """A piece is one plane."""
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t piece, sample, channel, group
    for piece in range(task * job.share, min((task + 1) * job.share, job.pieces)):
        sample, channel = piece // (job.groups * job.outputs), piece % (job.groups * job.outputs)
        group = channel // job.outputs
        job.kernels.apply(
            &job.stencil, plane_of(job, sample, group, channel % job.outputs), windows_of(job, sample, group),
            job.weights + channel * job.stencil.count * job.itemsize,
            job.bias + channel * job.itemsize if job.bias != NULL else NULL,
        )


cdef void correlate_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    """A piece is one block of an output's taps, summed over the samples in order."""
    cdef const Job* job = <Job*>argument
    cdef Stencil block = job.stencil
    cdef Py_ssize_t blocks = ceil_div(job.stencil.count, STENCIL_BLOCK), piece, sample, first, group
    for sample in range(job.samples):
        for piece in range(task * job.share, min((task + 1) * job.share, job.pieces)):
            first, group = piece % blocks * STENCIL_BLOCK, piece // blocks // job.outputs
            block.taps, block.count = job.stencil.taps + first, job.stencil.count - first
            job.kernels.correlate(
                &block, job.totals + piece * STENCIL_BLOCK, windows_of(job, sample, group),
                plane_of(job, sample, group, piece // blocks % job.outputs),
            )


cdef int start_job(Job* job, cnp.ndarray windows, cnp.ndarray planes) except -1:
    if (
        real_type(windows) < 0 or real_type(planes) != real_type(windows) or planes.ndim != 5 or windows.ndim < 5
        or any([windows.shape[d] != planes.shape[d] for d in (0, 1, 3, 4)])
        or not cnp.PyArray_SIZE(windows) or not cnp.PyArray_SIZE(planes)
    ):
        raise ValueError("expected float32 or float64 windows and planes that match, and are not empty")
    cdef Axis axis
    cdef int d
    clear_axes(&job.taps)
    for d in [2, *range(5, windows.ndim)]:
        axis.extent, axis.stride = windows.shape[d], [windows.strides[d], 0, 0, 0]
        add_axis(&job.taps, &axis)
    job.kernels, job.itemsize = stencil_kernels[instruction_set()][real_type(planes)], cnp.PyArray_ITEMSIZE(planes)
    job.samples, job.groups, job.outputs = planes.shape[0], planes.shape[1], planes.shape[2]
    job.x, job.x_strides, job.planes, job.plane_strides = windows.data, windows.strides, planes.data, planes.strides
    job.stencil.rows, job.stencil.columns, job.stencil.count = planes.shape[3], planes.shape[4], job.taps.size
    job.stencil.x_row, job.stencil.x_column = windows.strides[3], windows.strides[4]
    job.stencil.row, job.stencil.column = planes.strides[3], planes.strides[4]
    return 0


cdef int run_job(Job* job, Task task, Py_ssize_t pieces) except -1:
    cdef Py_ssize_t* taps = <Py_ssize_t*>allocate(job.taps.size * sizeof(Py_ssize_t))
    list_offsets(&job.taps, 0, 0, job.taps.size, taps)
    cdef double rows = job.samples * job.groups * job.outputs * job.stencil.rows
    cdef int threads = threads_for(rows * job.taps.size * (1 + job.stencil.columns / 16.0))
    job.stencil.taps, job.pieces, job.share = taps, pieces, ceil_div(pieces, threads)
    run_tasks(task, job, ceil_div(pieces, job.share), threads)
    release(taps)
    return 0


cdef cnp.ndarray checked(cnp.ndarray array, cnp.ndarray like, Py_ssize_t size):
    if real_type(array) != real_type(like) or cnp.PyArray_SIZE(array) != size:
        raise ValueError("the weights or the bias do not match the windows")
    return cnp.PyArray_GETCONTIGUOUS(array)


def apply(cnp.ndarray windows not None, cnp.ndarray weights not None, cnp.ndarray bias, cnp.ndarray planes not None):
    """Fill `planes` from `weights` (groups, outputs, channels, *kernel), and a bias for each output or None."""
    cdef Job job
    start_job(&job, windows, planes)
    if not cnp.PyArray_ISWRITEABLE(planes):
        raise ValueError("the result must be writable")
    weights = checked(weights, planes, job.groups * job.outputs * job.taps.size)
    job.weights, job.bias = weights.data, NULL
    if bias is not None:
        bias = checked(bias, planes, job.groups * job.outputs)
        job.bias = bias.data
    run_job(&job, apply_task, job.samples * job.groups * job.outputs)


def correlate(cnp.ndarray windows not None, cnp.ndarray planes not None):
    """Return the weights' gradient (groups, outputs, taps) in float64, given the gradient of the planes."""
    cdef Job job
    planes = cnp.PyArray_GETCONTIGUOUS(planes)
    start_job(&job, windows, planes)
    cdef Py_ssize_t blocks = ceil_div(job.taps.size, STENCIL_BLOCK)
    cdef cnp.ndarray totals = np.zeros((job.groups, job.outputs, blocks * STENCIL_BLOCK))
    job.totals = <double*>totals.data
    run_job(&job, correlate_task, job.groups * job.outputs * blocks)
    return totals[:, :, :job.taps.size]
