"""Copying, joining and gathering arrays of any dtype, and adding into float32 and float64 ones by index."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from microtorch._kernels.arrays cimport (
    F32, F64, OPERANDS, Axes, Axis, add_axis, ceil_div, clear_axes, inner_extent, inner_stride, locate, new_array,
    real_type,
)
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "moving/moving.h" nogil:
    ctypedef struct MovingKernels:
        void (*transpose)(char*, Py_ssize_t, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*add)(char*, const char*, Py_ssize_t) noexcept nogil

    const MovingKernels* moving_kernels[3][2]

cdef enum:
    TO, FROM, INDEX  # the operands of an Axis

cdef enum:
    TILE = 64  # the side of a block that is transposed
    LONG_RUN = 4096


cdef inline void move(char* to, const char* source, Py_ssize_t size) noexcept nogil:
    """A copy of constant size compiles to one load and one store."""
    if size == 4:
        memcpy(to, source, 4)
    elif size == 8:
        memcpy(to, source, 8)
    elif size == 2:
        memcpy(to, source, 2)
    elif size == 1:
        to[0] = source[0]
    else:
        memcpy(to, source, size)


cdef struct Copy:  # a matrix for each index of `rest`, cut into blocks
    const MovingKernels* kernels  # set where the blocks are transposed
    char* to
    const char* source
    Axes rest
    Axis rows, columns
    Py_ssize_t itemsize, width, across, down, blocks, share


cdef void copy_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Copy* job = <Copy*>argument
    cdef Py_ssize_t offsets[OPERANDS]
    cdef Py_ssize_t block, row, column, rows, columns, i, j, size = job.itemsize
    cdef Py_ssize_t to_pitch = job.rows.stride[<int>TO], pitch = job.rows.stride[<int>FROM]
    cdef Py_ssize_t to_step = job.columns.stride[<int>TO], step = job.columns.stride[<int>FROM]
    cdef char* to
    cdef const char* source
    for block in range(task * job.share, min((task + 1) * job.share, job.blocks)):
        locate(&job.rest, block // (job.across * job.down), offsets)
        row, column = block // job.across % job.down * TILE, block % job.across * job.width
        rows, columns = min(<Py_ssize_t>TILE, job.rows.extent - row), min(job.width, job.columns.extent - column)
        to = job.to + offsets[<int>TO] + row * to_pitch + column * to_step
        source = job.source + offsets[<int>FROM] + row * pitch + column * step
        if job.kernels != NULL:
            job.kernels.transpose(to, to_pitch, source, step, rows, columns)
        elif to_step == size and step == size:
            for i in range(rows):
                memcpy(to + i * to_pitch, source + i * pitch, columns * size)
        else:
            for i in range(rows):
                for j in range(columns):
                    move(to + i * to_pitch + j * to_step, source + i * pitch + j * step, size)


cdef Axis remove_axis(Axes* axes, int place) noexcept:
    """Take one axis out. Where there is none, the result has a single index."""
    cdef Axis axis = Axis(1, [0, 0, 0, 0])
    cdef int d
    if place >= 0:
        axis = axes.axis[place]
        axes.rank -= 1
        axes.size //= axis.extent
        for d in range(place, axes.rank):
            axes.axis[d] = axes.axis[d + 1]
    return axis


cdef void copy_into(cnp.ndarray out, char* start, cnp.ndarray x) noexcept:
    """Copy `x` to the part of the C-ordered `out` that begins at `start`."""
    cdef Copy job
    cdef int d, partner
    cdef Axis axis = Axis(1, [0, 0, 0, 0])
    if not cnp.PyArray_SIZE(x):
        return
    clear_axes(&job.rest)
    for d in range(x.ndim):
        axis.extent, axis.stride[<int>TO], axis.stride[<int>FROM] = x.shape[d], out.strides[d], x.strides[d]
        add_axis(&job.rest, &axis)
    job.to, job.source, job.itemsize, job.kernels, job.width = start, x.data, cnp.PyArray_ITEMSIZE(x), NULL, LONG_RUN
    job.columns = remove_axis(&job.rest, job.rest.rank - 1)
    partner = job.rest.rank - 1
    for d in range(job.rest.rank):
        if job.rest.axis[d].stride[<int>FROM] == job.itemsize != job.columns.stride[<int>FROM]:
            partner, job.width = d, TILE  # read along one axis and written along another, so both stay in cache
            if job.itemsize in (4, 8) and job.columns.stride[<int>TO] == job.itemsize:
                job.kernels = moving_kernels[instruction_set()][<int>F32 if job.itemsize == 4 else <int>F64]
    job.rows = remove_axis(&job.rest, partner)
    job.across, job.down = ceil_div(job.columns.extent, job.width), ceil_div(job.rows.extent, TILE)
    job.blocks = job.rest.size * job.across * job.down
    cdef int threads = threads_for(cnp.PyArray_NBYTES(x) / 24.0)
    job.share = ceil_div(job.blocks, threads)
    run_tasks(copy_task, &job, ceil_div(job.blocks, job.share), threads)


def contiguous_copy(cnp.ndarray x not None):
    cdef cnp.ndarray out = new_array(x.ndim, <Py_ssize_t*>x.shape, x)
    copy_into(out, out.data, x)
    return out


def concatenate(parts, int axis):
    """Join arrays of one dtype into a C-ordered one."""
    cdef tuple arrays = tuple(parts)
    cdef cnp.ndarray first = arrays[0], part, out
    cdef int d
    if first is None or not 0 <= axis < first.ndim:
        raise ValueError(f"cannot join along axis {axis}")
    shape = [0 if d == axis else first.shape[d] for d in range(first.ndim)]
    for part in arrays:
        if part is None or part.ndim != first.ndim or cnp.PyArray_TYPE(part) != cnp.PyArray_TYPE(first):
            raise ValueError("expected one rank and one dtype")
        for d in range(first.ndim):
            if d != axis and part.shape[d] != first.shape[d]:
                raise ValueError(f"sizes {first.shape[d]} and {part.shape[d]} differ at dimension {d}")
        shape[axis] += part.shape[axis]
    out = np.empty(shape, first.dtype)
    cdef char* start = out.data
    for part in arrays:
        copy_into(out, start, part)
        start += part.shape[axis] * out.strides[axis]
    return out


cdef struct Slices:  # moves between whole[outer][extent][bytes] and picked[outer][count][bytes]
    const MovingKernels* kernels
    char* whole
    char* picked
    const int64_t* index
    Py_ssize_t outer, extent, count, bytes, itemsize, share


cdef cnp.ndarray describe_slices(Slices* job, cnp.ndarray whole, int axis, cnp.ndarray index, bint wraps):
    """Return the positions that the job reads: a checked copy, which no other thread can change."""
    if not 0 <= axis < whole.ndim:
        raise IndexError(f"there is no dimension {axis}")
    cdef cnp.ndarray positions = index.astype(np.int64, "C")
    cdef int64_t* values = <int64_t*>positions.data
    cdef Py_ssize_t i
    job.whole, job.index, job.extent, job.count = whole.data, values, whole.shape[axis], cnp.PyArray_SIZE(positions)
    job.outer, job.itemsize, job.bytes = 1, cnp.PyArray_ITEMSIZE(whole), cnp.PyArray_ITEMSIZE(whole)
    for i in range(whole.ndim):
        if i != axis:
            (&job.outer if i < axis else &job.bytes)[0] *= whole.shape[i]
    for i in range(job.count):
        if not (-job.extent if wraps else 0) <= values[i] < job.extent:
            raise IndexError(f"index {values[i]} is out of bounds for a dimension of size {job.extent}")
        if values[i] < 0:
            values[i] += job.extent
    return positions


cdef tuple picked_shape(whole, int axis, index):
    return (*whole.shape[:axis], *index.shape, *whole.shape[axis + 1:])


cdef void take_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Slices* job = <Slices*>argument
    cdef Py_ssize_t first = task * job.share, item = first // job.count, i = first % job.count, row
    for row in range(first, min(first + job.share, job.outer * job.count)):
        move(job.picked + row * job.bytes, job.whole + (item * job.extent + job.index[i]) * job.bytes, job.bytes)
        i += 1
        if i == job.count:
            item, i = item + 1, 0


def take(cnp.ndarray x not None, int axis, cnp.ndarray index not None, bint wraps):
    """The slices along `axis` that `index` names. Return None unless `x` is C-ordered."""
    if not cnp.PyArray_IS_C_CONTIGUOUS(x):
        return None
    cdef Slices job
    positions = describe_slices(&job, x, axis, index, wraps)
    cdef cnp.ndarray out = np.empty(picked_shape(x, axis, positions), x.dtype)
    cdef int threads = threads_for(cnp.PyArray_NBYTES(out) / 16.0 + job.outer * job.count)
    if cnp.PyArray_SIZE(out):
        job.picked, job.share = out.data, ceil_div(job.outer * job.count, threads)
        run_tasks(take_task, &job, ceil_div(job.outer * job.count, job.share), threads)
    return out


cdef void add_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    """A task owns a range of the destination's slices, so each gets its terms in order at any thread count."""
    cdef const Slices* job = <Slices*>argument
    cdef Py_ssize_t first = task * job.share, stop = min(first + job.share, job.outer * job.extent), item, i, row
    cdef Py_ssize_t length = job.bytes // job.itemsize
    for item in range(first // job.extent, ceil_div(stop, job.extent)):
        for i in range(job.count):
            row = item * job.extent + job.index[i]
            if first <= row < stop:
                job.kernels.add(job.whole + row * job.bytes, job.picked + (item * job.count + i) * job.bytes, length)


cdef bint takes_sums(cnp.ndarray destination, cnp.ndarray values) noexcept:
    return real_type(destination) == real_type(values) >= 0 and cnp.PyArray_ISCARRAY(destination)


def add_slices(
    cnp.ndarray destination not None, int axis, cnp.ndarray index not None, cnp.ndarray values not None, bint wraps
):
    """The reverse of `take`. Return False, and do nothing, unless the destination is C-ordered float32 or float64."""
    if not takes_sums(destination, values):
        return False
    cdef Slices job
    positions = describe_slices(&job, destination, axis, index, wraps)
    if (<object>values).shape != picked_shape(destination, axis, positions):
        raise ValueError("the values do not match the index")
    if not cnp.PyArray_IS_C_CONTIGUOUS(values):
        values = contiguous_copy(values)
    cdef int threads = threads_for(cnp.PyArray_NBYTES(values) / 16.0) if job.bytes >= 64 or job.outer > 1 else 1
    if cnp.PyArray_SIZE(values):
        job.kernels = moving_kernels[instruction_set()][real_type(values)]
        job.picked, job.share = values.data, ceil_div(job.outer * job.extent, threads)
        run_tasks(add_task, &job, ceil_div(job.outer * job.extent, job.share), threads)
    return True


cdef int walk(cnp.ndarray whole, int axis, cnp.ndarray index, cnp.ndarray picked, bint adds) except -1:
    """Visit each element of `picked` with the one of `whole` that `index` names, to fetch it or to add to it."""
    cdef Axes axes
    cdef Axis each = Axis(1, [0, 0, 0, 0])
    cdef Py_ssize_t offsets[OPERANDS]
    cdef Py_ssize_t d, run, i, size = cnp.PyArray_ITEMSIZE(whole)
    if not 0 <= axis < whole.ndim == index.ndim or not cnp.PyArray_SAMESHAPE(index, picked):
        raise ValueError("the index does not match the operands")
    index = index.astype(np.int64, copy=False)
    clear_axes(&axes)
    for d in range(index.ndim):
        if d != axis and index.shape[d] > whole.shape[d] and cnp.PyArray_SIZE(index):
            raise ValueError("the index is larger than the tensor")
        each.extent, each.stride[<int>INDEX] = index.shape[d], index.strides[d]
        each.stride[<int>TO], each.stride[<int>FROM] = picked.strides[d], 0 if d == axis else whole.strides[d]
        add_axis(&axes, &each)
    cdef Py_ssize_t length = inner_extent(&axes), extent = whole.shape[axis], jump = whole.strides[axis]
    cdef Py_ssize_t to_step = inner_stride(&axes, TO), step = inner_stride(&axes, FROM)
    cdef Py_ssize_t index_step = inner_stride(&axes, INDEX)
    cdef int64_t position
    cdef char* there
    cdef char* here
    for run in range(axes.size // length if axes.size else 0):
        locate(&axes, run * length, offsets)
        for i in range(length):
            position = (<int64_t*>(index.data + offsets[<int>INDEX] + i * index_step))[0]
            if not 0 <= position < extent:
                raise ValueError(f"index {position} is out of bounds for a dimension of size {extent}")
            here = picked.data + offsets[<int>TO] + i * to_step
            there = whole.data + offsets[<int>FROM] + i * step + position * jump
            if not adds:
                move(here, there, size)
            elif size == 4:
                (<float*>there)[0] += (<float*>here)[0]
            else:
                (<double*>there)[0] += (<double*>here)[0]
    return 0


def gather(cnp.ndarray x not None, int axis, cnp.ndarray index not None):
    """For each element of `index`, the one of `x` in the same place but for that position along `axis`."""
    out = new_array(index.ndim, <Py_ssize_t*>index.shape, x)
    walk(x, axis, index, out, False)
    return out


def add_elements(cnp.ndarray destination not None, int axis, cnp.ndarray index not None, cnp.ndarray values not None):
    """The reverse of `gather`, for the destinations that `add_slices` takes. A bad index stops it part of the way."""
    if not takes_sums(destination, values):
        return False
    walk(destination, axis, index, values, True)
    return True
