"""Pooling and resizing of floating-point arrays of any strides, along up to three axes after one or two others."""

cimport cython
cimport numpy as cnp

import numpy as np

from microtorch._kernels.arrays cimport ceil_div, round_up
from microtorch._kernels.elementwise.operands cimport empty
from microtorch._kernels.elementwise.walks cimport FLOAT32, FLOAT64, is_float, storage_of
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.micro cimport NATIVE
from microtorch._kernels.runtime cimport TASKS_A_THREAD, instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "sliding/pooling.h" nogil:
    ctypedef struct TapRun:
        int start, length, offset

    ctypedef struct TapAxis:
        Py_ssize_t extent, count, gap, length
        const TapRun* runs
        const void* weights
        const void* divisors

    ctypedef struct PooledArrays:
        TapAxis axes[3]
        const char* x
        Py_ssize_t samples, channels, itemsize
        Py_ssize_t stride[5]
        int storage, by_channels, is_of_rows
        char* out
        char* indices

    ctypedef struct PooledPart:
        Py_ssize_t first, stop, column, columns, low, span
        char* scratch

    ctypedef void (*PoolingKernel)(const PooledArrays*, const PooledPart*) noexcept nogil

    ctypedef struct PoolingKernels:
        PoolingKernel weigh, largest, locate, unpool

    const PoolingKernels* pooling_kernels[3][2]

cdef enum:
    MOST_COLUMNS = 1024  # of the input or the result in a part: long runs to read, whose vectors still stay in cache

cdef struct PoolingPass:
    PooledArrays arrays
    PoolingKernel kernel
    Py_ssize_t bundles, share, columns, worker_bytes
    char* scratch


cdef PooledPart columns_from(const TapAxis* across, Py_ssize_t column, Py_ssize_t columns) noexcept nogil:
    cdef PooledPart part = PooledPart(0, 0, column, min(columns, across.count - column), across.extent, 0, NULL)
    cdef Py_ssize_t high = 0, j
    for j in range(column, column + part.columns):
        if across.runs[j].length:
            part.low = min(part.low, <Py_ssize_t>across.runs[j].start)
            high = max(high, across.runs[j].start + (across.runs[j].length - 1) * across.gap + 1)
    part.low = min(part.low, high)
    part.span = high - part.low
    return part


@cython.final
cdef class TapTable:
    """A checked copy of a `Taps`, with its weights in both precisions."""

    cdef readonly Py_ssize_t extent, windows
    cdef TapAxis axes[2]  # for float32 and float64
    cdef Py_ssize_t columns, span  # of a part along this axis, and the most that one reads
    cdef double taps  # for a result, on average
    cdef list held

    def __cinit__(self, taps):
        runs = np.stack([taps.starts, taps.lengths, taps.offsets], 1).astype(np.int64)
        weights, divisors = np.array(taps.weights, np.float64).ravel(), taps.divisors
        starts, lengths, offsets = runs.T
        cdef Py_ssize_t extent = taps.extent, gap = taps.gap, count = len(runs), column
        if not (
            count and 0 < min(extent, gap) <= max(extent, gap, runs.max(), len(weights)) < 1 << 31 and runs.min() >= 0
            and (starts + np.maximum(lengths - 1, 0) * gap).max() < extent and (offsets + lengths).max() <= len(weights)
        ):
            raise ValueError(f"the taps do not lie within {extent} elements and {len(weights)} weights")
        cdef Py_ssize_t length = lengths[0] if lengths.min() == lengths.max() else 0
        self.extent, self.windows, self.held, self.taps = extent, count, [], lengths.mean()
        cdef const TapRun* table = <TapRun*>self.keep(runs, np.int32)
        for wide, dtype in enumerate([np.float32, np.float64]):
            self.axes[wide] = TapAxis(extent, count, gap, length, table, self.keep(weights, dtype), NULL)
            if divisors is not None:
                self.axes[wide].divisors = self.keep(np.reshape(divisors, count), dtype)
        self.columns = ceil_div(count, ceil_div(max(count, extent), MOST_COLUMNS))
        column = 0
        while column < count:
            self.span = max(self.span, columns_from(&self.axes[0], column, self.columns).span)
            column += self.columns

    cdef const void* keep(self, values, dtype) except NULL:
        cdef cnp.ndarray copy = np.array(values, dtype, order="C")
        self.held.append(copy)
        return copy.data


cdef TapRun ONE_TAP = TapRun(0, 1, 0)
cdef float NARROW_ONE = 1
cdef double WIDE_ONE = 1


cdef void pooling_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const PoolingPass* p = <PoolingPass*>state
    cdef Py_ssize_t shares = ceil_div(p.bundles, p.share)
    cdef PooledPart part
    if p.columns:
        part = columns_from(&p.arrays.axes[2], task // shares * p.columns, p.columns)
    part.first, part.scratch = task % shares * p.share, p.scratch + worker * p.worker_bytes
    part.stop = min(part.first + p.share, p.bundles)
    p.kernel(&p.arrays, &part)


cdef inline Py_ssize_t column_parts(const PoolingPass* p) noexcept nogil:
    return ceil_div(p.arrays.axes[2].count, p.columns) if p.columns else 1


cdef bint run_pooling(void* state, char* scratch, int threads) noexcept nogil:
    cdef PoolingPass p = (<PoolingPass*>state)[0]
    p.scratch = scratch
    p.share = ceil_div(p.bundles, 1 if threads == 1 else ceil_div(TASKS_A_THREAD * threads, column_parts(&p)))
    run_tasks(pooling_task, &p, column_parts(&p) * ceil_div(p.bundles, p.share), threads)
    return True


cdef Job start(cnp.ndarray x, int rank, const Py_ssize_t* counts):
    """A job whose result is like `x` but for its last extents. Its axes have no taps yet."""
    cdef int storage = storage_of(x), others = x.ndim - rank, a
    if not is_float(storage) or not 0 < rank <= 3 or not 0 < others <= 2 or not cnp.PyArray_SIZE(x):
        return None
    cdef Job job = new_job(run_pooling, sizeof(PoolingPass), None)
    cdef PooledArrays* p = &(<PoolingPass*>job.state).arrays
    cdef Py_ssize_t shape[5]
    p.x, p.indices, p.itemsize, p.is_of_rows = x.data, NULL, cnp.PyArray_ITEMSIZE(x), rank == 1
    p.storage = NATIVE if storage >= FLOAT32 else storage
    p.samples, p.stride[0] = x.shape[0] if others == 2 else 1, x.strides[0]
    p.channels, p.stride[1] = x.shape[others - 1], x.strides[others - 1]
    shape[0], shape[others - 1] = p.samples, p.channels
    cdef const void* one = <void*>&WIDE_ONE if storage == FLOAT64 else <void*>&NARROW_ONE
    for a in range(3):
        p.axes[a] = TapAxis(1, 1, 1, 1, &ONE_TAP, one, NULL)
        p.stride[2 + a] = 0
        if a >= 3 - rank:
            p.axes[a].extent, p.stride[2 + a] = x.shape[x.ndim - 3 + a], x.strides[x.ndim - 3 + a]
            p.axes[a].count = shape[x.ndim - 3 + a] = counts[a - 3 + rank]
    cdef cnp.ndarray out = empty(x.ndim, shape, x.descr)
    p.out, job.result = out.data, out
    return job


cdef inline const PoolingKernels* kernels_like(cnp.ndarray x) noexcept:
    return pooling_kernels[instruction_set()][storage_of(x) == FLOAT64]


cdef Job start_with_taps(cnp.ndarray x, tuple tables):
    cdef TapTable table = None
    cdef Py_ssize_t counts[3]
    cdef int a
    for a in range(min(len(tables), 3)):
        counts[a] = (<TapTable?>tables[a]).axes[0].count
    cdef Job job = start(x, len(tables), counts)
    if job is None:
        return None
    cdef PoolingPass* p = <PoolingPass*>job.state
    cdef PooledArrays* arrays = &p.arrays
    cdef bint wide = storage_of(x) == FLOAT64
    cdef Py_ssize_t vector_bytes = 16 << instruction_set(), lanes = vector_bytes // (8 if wide else 4)
    cdef double taps = 1
    for a in range(3 - len(tables), 3):
        table = tables[a - 3 + len(tables)]
        if table.axes[0].extent != arrays.axes[a].extent:
            return None
        arrays.axes[a], taps = table.axes[wide], taps * max(table.taps, 1)
    arrays.by_channels = arrays.stride[1] == arrays.itemsize != arrays.stride[4] and 2 * arrays.channels >= lanes
    cdef Py_ssize_t rows = arrays.samples * arrays.axes[0].count * arrays.axes[1].count
    p.bundles = ceil_div(rows * (round_up(arrays.channels, lanes) if arrays.by_channels else arrays.channels), lanes)
    p.columns, p.worker_bytes = table.columns, 2 * (table.span + table.columns + 2 * lanes) * vector_bytes
    # A bundle takes about a nanosecond for each column that it reads or writes, and for each tap.
    job.threads = threads_for(p.bundles * (30 + table.axes[0].extent + table.axes[0].count * (1 + taps)))
    job.scratch_bytes = min(job.threads, p.bundles * column_parts(p)) * p.worker_bytes
    job.held = x, tables, job.result
    return job


def weigh(cnp.ndarray x not None, tuple tables not None):
    """Prepare the weighted sums along the last axes. If any axis has divisors, the last must."""
    cdef Job job = start_with_taps(x, tables)
    if job is None:
        return None
    cdef PoolingPass* p = <PoolingPass*>job.state
    cdef TapAxis* axes = p.arrays.axes
    p.kernel = kernels_like(x).weigh
    return None if not axes[2].divisors and (axes[0].divisors or axes[1].divisors) else job


def largest(cnp.ndarray x not None, tuple tables not None, bint with_indices):
    """Prepare the largest of each box of taps along the last one or two axes, and if wanted its index in the plane."""
    cdef Job job = start_with_taps(x, tables) if len(tables) <= 2 else None
    if job is None:
        return None
    cdef PoolingPass* p = <PoolingPass*>job.state
    if p.arrays.axes[1].extent * p.arrays.axes[2].extent >> 31:
        return None
    p.kernel = kernels_like(x).locate if with_indices else kernels_like(x).largest
    if not with_indices:
        return job
    cdef cnp.ndarray out = job.result
    cdef int index_type = cnp.NPY_INT64 if p.arrays.itemsize == 8 else cnp.NPY_INT32
    cdef cnp.ndarray indices = cnp.PyArray_EMPTY(out.ndim, out.shape, index_type, False)
    p.arrays.indices, job.result, job.held = indices.data, (out, indices), (job.held, indices)
    return job


def unpool(cnp.ndarray values not None, cnp.ndarray indices not None, extents):
    """Prepare planes of zeros with each value added at its index, which is as `largest` gave it."""
    if not (
        0 < len(extents) <= 2 and cnp.PyArray_SAMESHAPE(values, indices) and cnp.PyArray_IS_C_CONTIGUOUS(indices)
        and cnp.PyArray_ISSIGNED(indices) and cnp.PyArray_ITEMSIZE(indices) == max(4, cnp.PyArray_ITEMSIZE(values))
    ):
        return None
    cdef Py_ssize_t counts[2]
    counts = [extents[0], extents[len(extents) - 1]]
    cdef Job job = start(values, len(extents), counts) if min(counts[0], counts[1]) > 0 else None
    if job is None:
        return None
    cdef PoolingPass* p = <PoolingPass*>job.state
    cdef Py_ssize_t size = p.arrays.axes[1].count * p.arrays.axes[2].count
    p.kernel, p.arrays.indices = kernels_like(values).unpool, indices.data
    p.bundles, p.columns = p.arrays.samples * p.arrays.channels, 0
    p.worker_bytes = 0 if p.arrays.storage == NATIVE else size * sizeof(float)
    job.threads = threads_for(p.bundles * size / 8.0 + cnp.PyArray_SIZE(values))
    job.scratch_bytes, job.held = min(job.threads, p.bundles) * p.worker_bytes, (values, indices, job.result)
    return job
