"""Threaded, vectorised elementwise kernels for float32 and float64 arrays of any strides."""

import numpy as np

cimport numpy as cnp
from cpython.float cimport PyFloat_Check
from cpython.long cimport PyLong_Check
from libc.stdlib cimport labs

from microtorch._kernels.arrays cimport (
    F32, MOST_AXES, OPERANDS, Axes, Axis, add_axis, ceil_div, clear_axes, extent_from_end, inner_extent, inner_stride,
    locate, new_array, real_type, round_up, stride_from_end,
)
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "simd/maps.h" nogil:
    ctypedef struct Map:
        const char* name
        int operands, cost
        void (*run)(Py_ssize_t, char*, const char**, const Py_ssize_t*) noexcept nogil

    const Map* map_kernels[3][2]

cdef enum:
    OUT = 3  # the inputs come first
    BUFFER_DOUBLES = 512
    WIDEST_VECTOR = 64

cdef struct Job:
    const Map* map
    Axes axes
    char* data[OPERANDS]
    Py_ssize_t itemsize, vector_bytes, share
    double numbers[OUT]


cdef inline void copy_strided(
    char* to, Py_ssize_t to_stride, const char* source, Py_ssize_t stride, Py_ssize_t count, Py_ssize_t itemsize
) noexcept nogil:
    cdef Py_ssize_t i
    if itemsize == 4:
        for i in range(count):
            (<float*>(to + i * to_stride))[0] = (<const float*>(source + i * stride))[0]
    else:
        for i in range(count):
            (<double*>(to + i * to_stride))[0] = (<const double*>(source + i * stride))[0]


cdef void map_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    """Walk a share of the elements in runs. An operand whose run is not adjacent passes through a buffer."""
    cdef const Job* job = <Job*>argument
    cdef double buffers[OPERANDS][BUFFER_DOUBLES]
    cdef Py_ssize_t offsets[OPERANDS]
    cdef Py_ssize_t strides[OPERANDS]
    cdef Py_ssize_t steps[OPERANDS]
    cdef const char* inputs[OUT]
    cdef Py_ssize_t itemsize = job.itemsize, extent = inner_extent(&job.axes), longest = extent, count
    cdef int i
    for i in range(OPERANDS):
        strides[i] = inner_stride(&job.axes, i)
        steps[i] = job.vector_bytes if strides[i] else 0
        if strides[i] != 0 and strides[i] != itemsize:
            longest = BUFFER_DOUBLES * 8 // itemsize
    cdef Py_ssize_t index = task * job.share, stop = min(index + job.share, job.axes.size), along = index % extent
    cdef Py_ssize_t lanes = min(job.vector_bytes // itemsize, extent)
    while index < stop:
        count = min(extent - along, stop - index, longest)
        locate(&job.axes, index, offsets)
        for i in range(job.map.operands):
            inputs[i] = job.data[i] + offsets[i]
            if strides[i] != itemsize:
                copy_strided(
                    <char*>buffers[i], itemsize, inputs[i], strides[i], count if strides[i] else lanes, itemsize
                )
                inputs[i] = <char*>buffers[i]
        if strides[<int>OUT] == itemsize:
            job.map.run(count, job.data[<int>OUT] + offsets[<int>OUT], inputs, steps)
        else:
            job.map.run(count, <char*>buffers[<int>OUT], inputs, steps)
            copy_strided(
                job.data[<int>OUT] + offsets[<int>OUT], strides[<int>OUT], <char*>buffers[<int>OUT], itemsize, count,
                itemsize,
            )
        index += count
        along = along + count if along + count < extent else 0


cdef cnp.ndarray new_result(tuple operands, cnp.ndarray first):
    """An array of the broadcast shape, laid out like the first operand that fills that shape."""
    cdef Py_ssize_t shape[MOST_AXES]
    cdef Py_ssize_t extent
    cdef int rank = 0, back
    for operand in operands:
        if type(operand) is cnp.ndarray:
            rank = max(rank, (<cnp.ndarray>operand).ndim)
    for back in range(1, rank + 1):
        shape[rank - back] = 1
        for operand in operands:
            extent = extent_from_end(operand, back) if type(operand) is cnp.ndarray else 1
            if extent != 1:
                shape[rank - back] = extent
    for operand in operands:
        if type(operand) is cnp.ndarray and fills(operand, rank, shape):
            if cnp.PyArray_IS_C_CONTIGUOUS(operand):
                break
            return np.empty_like(operand)
    return new_array(rank, shape, first)


cdef bint fills(cnp.ndarray array, int rank, const Py_ssize_t* shape) noexcept:
    cdef int d
    if array.ndim != rank:
        return False
    for d in range(rank):
        if array.shape[d] != shape[d] or (array.strides[d] == 0 and shape[d] > 1):
            return False
    return True


cdef bint clashes(cnp.ndarray operand, cnp.ndarray out) except -1:
    """Whether writing `out` could change elements of `operand` that are yet to be read."""
    if operand is out or (cnp.PyArray_BASE(operand) == NULL and cnp.PyArray_BASE(out) == NULL):
        return False
    return np.may_share_memory(operand, out)


cdef int describe(Job* job, tuple operands, cnp.ndarray out) except -1:
    """List the axes in the order of the result's memory."""
    cdef int order[MOST_AXES]
    cdef int i, d, back, rank = out.ndim
    cdef Axis axis
    for back in range(1, rank + 1):
        d = back - 1
        while d and labs(stride_from_end(out, order[d - 1])) > labs(stride_from_end(out, back)):
            order[d] = order[d - 1]
            d -= 1
        order[d] = back
    clear_axes(&job.axes)
    for d in range(rank - 1, -1, -1):
        back = order[d]
        axis.extent, axis.stride[<int>OUT] = extent_from_end(out, back), stride_from_end(out, back)
        for i in range(OUT):
            axis.stride[i] = 0
            if i < len(operands) and type(operands[i]) is cnp.ndarray:
                if extent_from_end(operands[i], back) not in (1, axis.extent):
                    raise ValueError(
                        f"sizes {extent_from_end(operands[i], back)} and {axis.extent} do not broadcast "
                        f"at dimension {rank - back}"
                    )
                axis.stride[i] = stride_from_end(operands[i], back)
        add_axis(&job.axes, &axis)
    return 0


cdef bint describe_flat(Axis* axis, tuple operands, cnp.ndarray first) noexcept:
    """The usual case, where each operand is one value or is C-ordered in one shape, is a single axis."""
    cdef int i
    cdef cnp.ndarray array
    axis.extent = 1
    for i in range(first.ndim):
        axis.extent *= first.shape[i]
    axis.stride[<int>OUT] = cnp.PyArray_ITEMSIZE(first)
    for i in range(OUT):
        axis.stride[i] = 0
        if i < len(operands) and type(operands[i]) is cnp.ndarray and (<cnp.ndarray>operands[i]).ndim:
            array = <cnp.ndarray>operands[i]
            if not cnp.PyArray_IS_C_CONTIGUOUS(array) or not (array is first or cnp.PyArray_SAMESHAPE(array, first)):
                return False
            axis.stride[i] = axis.stride[<int>OUT]
    return True


cdef class Elementwise:
    """The kernel of this name in simd/maps.h. What it cannot take goes to `fallback`, with the same arguments."""

    cdef int index
    cdef object fallback

    def __cinit__(self, name, fallback):
        self.index = NAMES.index(name)
        self.fallback = fallback

    def __call__(self, *operands, cnp.ndarray out=None):
        cdef cnp.ndarray first = out
        cdef Job job
        cdef int i
        for operand in operands:
            if type(operand) is cnp.ndarray:
                if first is None:
                    first = operand
                if cnp.PyArray_TYPE(operand) == cnp.PyArray_TYPE(first) and (
                    out is None or ((<cnp.ndarray>operand).ndim <= out.ndim and not clashes(operand, out))
                ):
                    continue
            elif PyFloat_Check(operand) or PyLong_Check(operand):
                continue
            return self.fallback(*operands, out=out)
        if first is None or real_type(first) < 0 or not (out is None or cnp.PyArray_ISWRITEABLE(out)):
            return self.fallback(*operands, out=out)

        job.map = &map_kernels[instruction_set()][real_type(first)][self.index]
        if len(operands) != job.map.operands:
            raise TypeError(f"{NAMES[self.index]} takes {job.map.operands} operands, not {len(operands)}")
        job.itemsize, job.vector_bytes = cnp.PyArray_ITEMSIZE(first), 16 << instruction_set()
        for i in range(job.map.operands):
            job.data[i] = <char*>&job.numbers[i]
            if type(operands[i]) is cnp.ndarray:
                job.data[i] = (<cnp.ndarray>operands[i]).data
            elif real_type(first) == F32:
                (<float*>job.data[i])[0] = <float><double>operands[i]
            else:
                job.numbers[i] = operands[i]
        cdef Axis axis
        if out is None and describe_flat(&axis, operands, first):
            out = new_array(first.ndim, <Py_ssize_t*>first.shape, first)
            clear_axes(&job.axes)
            add_axis(&job.axes, &axis)
        else:
            out = new_result(operands, first) if out is None else out
            describe(&job, operands, out)
        job.data[<int>OUT] = out.data
        cdef int threads = threads_for(job.axes.size * job.itemsize * (job.map.cost + 1) / 64.0)
        job.share = round_up(ceil_div(job.axes.size, threads), WIDEST_VECTOR)
        if job.axes.size:
            run_tasks(map_task, &job, ceil_div(job.axes.size, job.share), threads)
        return out


cdef tuple list_names():
    names = []
    while map_kernels[0][0][len(names)].name != NULL:
        names.append(map_kernels[0][0][len(names)].name.decode())
    return tuple(names)


NAMES = list_names()
