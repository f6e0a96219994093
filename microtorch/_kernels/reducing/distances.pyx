"""Distances of order 1, 2 or infinity between the rows of batches of matrices, which are C-ordered float32 or float64.

A batch of one matrix serves every matrix of the other.
"""

cimport numpy as cnp
from libc.math cimport INFINITY
from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div
from microtorch._kernels.elementwise.compiled cimport Plane
from microtorch._kernels.elementwise.walks cimport FLOAT32, FLOAT64, Conversion, storage_of, tile_kernels_for
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.reducing.lines cimport conversion_of, new_stored
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "reducing/distances.h" nogil:
    ctypedef struct Meeting:
        const char* panel
        const char* others
        Py_ssize_t features, count, lanes
        double order
        char* out
        Py_ssize_t pitch
        char* grads
        const char* distances

    ctypedef struct DistanceKernels:
        int (*forward)(const Meeting*) noexcept nogil
        void (*backward)(const Meeting*) noexcept nogil
        int width

    const DistanceKernels* distance_kernels[3][2]

cdef enum:
    OTHERS_FORWARD = 256  # rows that a panel meets in one task: enough to repay packing it
    OTHERS_BACKWARD = 128  # rows whose gradients and distances stay in the level 1 cache

cdef struct Stack:  # element (batch, i, j) is at data + batch * apart + i * pitch + j * step
    char* data
    Py_ssize_t apart, pitch, step

cdef struct Distances:
    const DistanceKernels* kernels
    Conversion conversion
    Stack own, others, out, grads, distances
    Py_ssize_t batches, rows, count, features, width, panels, chunks, worker_bytes  # `rows` own, and `count` others
    double order

cdef struct RunningDistances:
    const Distances* plan
    char* scratch
    bint declined  # tasks only ever set this, so they need no lock


cdef void pack(
    const Distances* p, char* panel, Stack source, Py_ssize_t batch, Py_ssize_t row, Py_ssize_t start, Py_ssize_t count
) noexcept nogil:
    """Transpose `count` columns of the rows from this one. Lanes past the last row repeat it."""
    cdef Py_ssize_t size = p.conversion.itemsize, lanes = min(p.width, p.rows - row), pitch = p.width * size
    cdef char* corner = source.data + batch * source.apart + row * source.pitch + start * source.step
    move = tile_kernels_for(p.conversion.storage).move
    move(Plane(panel, pitch, size), Plane(corner, source.step, source.pitch), count, lanes, size)
    if lanes < p.width:
        corner += (lanes - 1) * source.pitch
        move(Plane(panel + lanes * size, pitch, size), Plane(corner, source.step, 0), count, p.width - lanes, size)


cdef void forward_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef RunningDistances* running = <RunningDistances*>state
    cdef const Distances* p = running.plan
    cdef Py_ssize_t batch = task // (p.panels * p.chunks), row = task % p.panels * p.width
    cdef Py_ssize_t start = task // p.panels % p.chunks * OTHERS_FORWARD
    cdef char* panel = running.scratch + worker * p.worker_bytes
    cdef Meeting m
    pack(p, panel, p.own, batch, row, 0, p.features)
    m.panel, m.others = panel, p.others.data + batch * p.others.apart + start * p.others.pitch
    m.features, m.order, m.lanes = p.features, p.order, min(p.width, p.rows - row)
    m.count, m.pitch = min(<Py_ssize_t>OTHERS_FORWARD, p.count - start), p.out.pitch
    m.out = p.out.data + batch * p.out.apart + start * p.out.pitch + row * p.out.step
    if not p.kernels.forward(&m):
        running.declined = True


cdef void backward_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Distances* p = (<RunningDistances*>state).plan
    cdef Py_ssize_t batch = task // p.panels, row = task % p.panels * p.width, chunk, start
    cdef Py_ssize_t pitch = p.width * p.conversion.itemsize, size = p.conversion.itemsize
    cdef char* panel = (<RunningDistances*>state).scratch + worker * p.worker_bytes
    cdef Meeting m
    m.panel, m.out, m.features, m.order = panel, panel + p.features * pitch, p.features, p.order
    m.grads = m.out + p.features * pitch
    m.distances = m.grads + OTHERS_BACKWARD * pitch
    pack(p, panel, p.own, batch, row, 0, p.features)
    memset(m.out, 0, p.features * pitch)
    for chunk in range(ceil_div(p.count, OTHERS_BACKWARD)):
        start = chunk * OTHERS_BACKWARD
        m.count = min(<Py_ssize_t>OTHERS_BACKWARD, p.count - start)
        m.others = p.others.data + batch * p.others.apart + start * p.others.pitch
        pack(p, m.grads, p.grads, batch, row, start, m.count)
        pack(p, <char*>m.distances, p.distances, batch, row, start, m.count)
        p.kernels.backward(&m)
    tile_kernels_for(p.conversion.storage).move(
        Plane(p.out.data + batch * p.out.apart + row * p.out.pitch, p.out.pitch, size), Plane(m.out, size, pitch),
        min(p.width, p.rows - row), p.features, size,
    )


cdef bint run_distances(void* state, char* scratch, int threads) noexcept nogil:
    cdef const Distances* p = <Distances*>state
    cdef RunningDistances running = RunningDistances(p, scratch, False)
    run_tasks(backward_task if p.grads.data else forward_task, &running, p.batches * p.panels * p.chunks, threads)
    return not running.declined


cdef inline Stack stack_of(cnp.ndarray array) noexcept:
    cdef Py_ssize_t step = array.strides[2] if array.shape[2] > 1 else cnp.PyArray_ITEMSIZE(array)
    return Stack(array.data, array.strides[0] if array.shape[0] > 1 else 0, array.strides[1], step)


cdef Job distance_job(cnp.ndarray own, cnp.ndarray others, double order, bint backward):
    cdef int storage = storage_of(own)
    if storage not in (FLOAT32, FLOAT64) or storage_of(others) != storage or order not in (1, 2, INFINITY):
        return None
    if own.ndim != 3 or others.ndim != 3 or not (cnp.PyArray_SIZE(own) and cnp.PyArray_SIZE(others)):
        return None
    if own.shape[2] != others.shape[2] or not cnp.PyArray_IS_C_CONTIGUOUS(others):
        return None
    if own.shape[0] != others.shape[0] and own.shape[0] != 1 and others.shape[0] != 1:
        return None
    cdef Job job = new_job(run_distances, sizeof(Distances), None)
    cdef Distances* p = <Distances*>job.state
    p.kernels, p.conversion = distance_kernels[instruction_set()][storage == FLOAT64], conversion_of(own, storage)
    p.own, p.others, p.grads.data, p.order = stack_of(own), stack_of(others), NULL, order
    p.batches, p.rows, p.count = max(own.shape[0], others.shape[0]), own.shape[1], others.shape[1]
    p.features, p.width = own.shape[2], p.kernels.width * (1 if backward else 2)
    p.panels, p.chunks = ceil_div(p.rows, p.width), 1 if backward else ceil_div(p.count, OTHERS_FORWARD)
    p.worker_bytes = p.width * p.conversion.itemsize * (2 * (p.features + OTHERS_BACKWARD) if backward else p.features)
    cdef Py_ssize_t[3] shape = [p.batches, p.rows if backward else p.count, p.features if backward else p.rows]
    job.result = new_stored(3, shape, own, storage)
    job.held, p.out = (own, others, job.result), stack_of(job.result)
    # A vector's feature takes about a cycle, and its root several.
    job.threads = threads_for(p.batches * p.panels * <double>p.count * (p.features + 8) / 3)
    job.scratch_bytes = min(job.threads, p.batches * p.panels * p.chunks) * p.worker_bytes
    return job


def distances(cnp.ndarray a not None, cnp.ndarray b not None, double order):
    """Prepare the reference backend's method of this name."""
    return distance_job(b, a, order, False)


def distances_backward(
    cnp.ndarray grad not None, cnp.ndarray a not None, cnp.ndarray b not None, cnp.ndarray result not None, double order
):
    """Prepare the gradient of `a`, for each matrix of the batch."""
    cdef Job job = distance_job(a, b, order, True)
    if job is None:
        return None
    cdef Distances* p = <Distances*>job.state
    for array in (grad, result):
        if storage_of(array) != storage_of(a) or (<object>array).shape != (p.batches, p.rows, p.count):
            return None
    p.grads, p.distances, job.held = stack_of(grad), stack_of(result), (job.held, grad, result)
    return job
