"""Running a kernel on every line along one axis, whatever the arrays' strides and types.

A kernel gets a block of lines at a time, where they lie if it can, and otherwise gathered and widened in a buffer. Its
vectors run along a line, or across neighbouring lines where those are adjacent in memory or are short. That choice
follows from shapes and strides alone, so no result depends on the thread count.
"""

cimport numpy as cnp
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport labs

from microtorch._kernels.arrays cimport MOST_AXES, ceil_div, quotient
from microtorch._kernels.elementwise.walks cimport (
    BOOL, Dimension, WalkTile, arrange, load_plane, locate_tile, start_walk, store_plane, turned,
)
from microtorch._kernels.jobs cimport new_job
from microtorch._kernels.runtime cimport SHORT_TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()


cdef extern from "numpy/arrayobject.h":
    cnp.ndarray PyArray_Empty(int rank, const Py_ssize_t* shape, cnp.dtype dtype, int in_fortran_order)

cdef enum:
    FEW_LINES = 8  # fill no vector
    SHORT_LINE = 32  # positions, which take less time than joining a vector's lanes does
    BLOCK_ELEMENTS = 4096  # so that a block's buffers stay in the level 1 cache
    BUNDLED_LINES = 32  # four vectors of float32 under AVX2
    TURNED_LINES = 16  # a cache line of float32, which a transposing copy should use whole
    LONGEST_BUFFERED = 8192  # positions: beyond it, a buffer of many lines is too large for the level 2 cache

cdef struct RunningLines:
    const LineWalk* plan
    char* scratch
    bint declined  # tasks only ever set this, so they need no lock


cdef void lines_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef RunningLines* running = <RunningLines*>state
    cdef const LineWalk* p = running.plan
    cdef char* scratch = running.scratch + worker * p.worker_bytes
    cdef const LineOperand* operand
    cdef LineBlock block
    cdef WalkTile tile
    cdef Plane place
    cdef Py_ssize_t number, rows, columns, wide
    cdef int i
    block.length, block.across, block.settings = p.operands[0].length, p.across, p.settings
    block.spare, block.task = scratch + p.spare_at, task
    for number in range(task * p.share, min((task + 1) * p.share, p.walk.tiles)):
        locate_tile(&p.walk, number, &tile)
        block.lines, block.starts_task = tile.columns, number == task * p.share
        for i in range(p.walk.operands):
            operand = &p.operands[i]
            place = block.planes[i] = Plane(tile.planes[i].data, tile.planes[i].step, operand.step)
            if operand.buffer_at < 0:
                continue
            rows, columns = operand.length if p.across else block.lines, block.lines if p.across else operand.length
            tile.planes[i], wide = turned(place) if p.across else place, operand.conversion.working_size
            place = Plane(scratch + operand.buffer_at, columns * wide, wide)
            block.planes[i] = turned(place) if p.across else place
            if i < p.inputs:
                load_plane(tile.planes[i], rows, columns, operand.conversion, place.data, scratch + p.staging_at)
        if not p.kernel(&block):
            running.declined = True
            return
        for i in range(p.inputs, p.walk.operands):
            operand = &p.operands[i]
            if operand.buffer_at >= 0:
                rows, columns = operand.length if p.across else block.lines, block.lines if p.across else operand.length
                store_plane(
                    tile.planes[i], rows, columns, operand.conversion, block.planes[i].data, scratch + p.staging_at
                )


cdef bint run_lines(void* state, char* scratch, int threads) noexcept nogil:
    cdef RunningLines running = RunningLines(<LineWalk*>state, scratch, False)
    run_tasks(lines_task, &running, running.plan.tasks, threads)
    return not running.declined


cdef int add_lines(LineWalk* p, cnp.ndarray array, cnp.ndarray first, int axis) except -1:
    """Add an operand. It has the first one's shape but for the axis, which it may lack if its lines are single."""
    cdef int i = p.walk.operands, d, own, storage = storage_of(array)
    cdef bint lacks = array.ndim < first.ndim
    if storage == OTHER or array.ndim + lacks != first.ndim:
        raise ValueError("the operands' dimensions or dtypes do not match")
    cdef int working = working_storage(storage_of(first) if is_float(storage) else storage)
    cdef LineOperand* operand = &p.operands[i]
    operand.conversion = conversion_of(array, working)
    operand.length, operand.buffer_at = 1 if lacks else array.shape[axis], -1
    operand.step = array.strides[axis] if operand.length > 1 else operand.conversion.itemsize
    for d in range(first.ndim):
        own = d - (lacks and d > axis)
        if d != axis and array.shape[own] != first.shape[d]:
            raise ValueError(f"sizes {array.shape[own]} and {first.shape[d]} differ at dimension {d}")
        p.walk.axes[d].stride[i] = 0 if d == axis else array.strides[own]
    p.walk.data[i], p.walk.itemsize[i], p.walk.operands = array.data, cnp.PyArray_ITEMSIZE(array), i + 1
    return 0


cdef inline bint needs_buffer(const LineWalk* p, int i, bint across) noexcept:
    cdef const LineOperand* operand = &p.operands[i]
    cdef Py_ssize_t step = p.walk.axes[p.walk.column_axis].stride[i] if across else operand.step
    return operand.conversion.storage != operand.conversion.working or step != operand.conversion.itemsize


cdef bint lies_across(const LineWalk* p, int i) noexcept:
    cdef Py_ssize_t apart = labs(p.walk.axes[p.walk.column_axis].stride[i]), size = p.walk.itemsize[i]
    return p.operands[i].step != size and (apart == size or 0 < apart < labs(p.operands[i].step))


cdef bint goes_across(const LineWalk* p, Lanes lanes) noexcept:
    cdef Py_ssize_t length = p.operands[0].length
    cdef int i
    if lanes == ALONG_ONLY or p.walk.axes[p.walk.column_axis].extent < FEW_LINES:
        return False
    for i in range(p.walk.operands if length > LONGEST_BUFFERED else 0):
        if p.operands[i].length > 1 and needs_buffer(p, i, True):
            return False
    for i in range(p.walk.operands):
        if lies_across(p, i):
            return True
    return lanes == BEST_ACROSS or length < SHORT_LINE


cdef void cut_into_blocks(LineWalk* p, LineNeeds needs) noexcept:
    cdef Dimension* axes = p.walk.axes
    cdef Py_ssize_t length = p.operands[0].length, block = max(1, quotient(BLOCK_ELEMENTS, length))
    cdef int d, i, chosen = p.walk.rank - 1
    for d in range(p.walk.rank - 1, -1, -1):
        if axes[chosen].extent < min(<Py_ssize_t>FEW_LINES, axes[d].extent):
            chosen = d
    p.walk.column_axis, p.walk.row_axis = chosen, chosen == 0
    p.across = goes_across(p, needs.lanes)
    if p.across:
        block = max(<Py_ssize_t>BUNDLED_LINES, block & -2 * BUNDLED_LINES)
    for i in range(p.walk.operands if not p.across and length <= LONGEST_BUFFERED else 0):
        if lies_across(p, i):
            block = max(block, <Py_ssize_t>TURNED_LINES)
    if needs.most_in_a_task:
        block = min(block, needs.most_in_a_task)
    p.walk.tiles = 1
    for d in range(p.walk.rank):
        axes[d].summed, axes[d].block = False, min(block, axes[d].extent) if d == chosen else 1
        axes[d].blocks = ceil_div(axes[d].extent, axes[d].block)
        p.walk.tiles *= axes[d].blocks


cdef inline Py_ssize_t in_cache_lines(Py_ssize_t size) noexcept:
    return (size + 63) & -64


cdef Job line_job(LineKernel kernel, tuple inputs, tuple results, int axis, LineNeeds needs):
    """A job whose result is the one in `results`, or all. The caller has asked `has_lines` of the first input.

    The caller also answers for each operand's length along the axis, and fills in the state's `settings`.
    """
    cdef cnp.ndarray first = inputs[0]
    cdef Py_ssize_t shape[MOST_AXES]
    cdef size_t axes_bytes = (first.ndim + 2) * sizeof(Dimension)
    cdef Job job = new_job(run_lines, sizeof(LineWalk) + axes_bytes + needs.settings_bytes, (inputs, results))
    cdef LineWalk* p = <LineWalk*>job.state
    cdef int d, i
    p.kernel, p.settings, p.inputs = kernel, <char*>(p + 1) + axes_bytes, len(inputs)
    for d in range(first.ndim):
        shape[d] = 1 if d == axis else first.shape[d]
    start_walk(&p.walk, <Dimension*>(p + 1), first.ndim, shape)
    for array in inputs:
        add_lines(p, array, first, axis)
    for array in results:
        add_lines(p, array, first, axis)
    arrange(&p.walk, 0)
    cut_into_blocks(p, needs)

    cdef Py_ssize_t block = p.walk.axes[p.walk.column_axis].block, length = p.operands[0].length, staged = 0
    cdef Conversion conversion
    if block * <double>length > 2.0 ** 56:  # only an expanded array is so large, and its buffers' sizes would overflow
        raise MemoryError()
    p.staging_at = 0
    for i in range(p.walk.operands):
        if needs_buffer(p, i, p.across):
            conversion = p.operands[i].conversion
            p.operands[i].buffer_at = p.staging_at
            p.staging_at += in_cache_lines(block * p.operands[i].length * conversion.working_size)
            if conversion.storage != conversion.working:
                staged = max(staged, block * p.operands[i].length * max(conversion.itemsize, conversion.working_size))
    p.spare_at = p.staging_at + in_cache_lines(staged)
    p.worker_bytes = p.spare_at + in_cache_lines(needs.spare_bytes)
    # A line that has vectors to itself costs about as much as 32 more elements would.
    job.threads = threads_for(needs.nanoseconds * p.walk.size * (length + (0 if p.across else SHORT_LINE)))
    if needs.most_in_a_task:
        p.share = quotient(needs.most_in_a_task, block)
    else:
        p.share = ceil_div(p.walk.tiles, 1 if job.threads == 1 else SHORT_TASKS_A_THREAD * job.threads)
    p.tasks = ceil_div(p.walk.tiles, p.share)
    job.scratch_bytes = min(job.threads, p.tasks) * p.worker_bytes
    job.result = results[0] if len(results) == 1 else results
    return job


cdef cnp.ndarray new_stored(int rank, const Py_ssize_t* shape, cnp.ndarray like, int storage):
    """An empty array that is stored as `like` is, or else in a working type or as booleans."""
    if storage == storage_of(like):
        Py_INCREF(like.descr)  # the new array takes over this reference
        return PyArray_Empty(rank, shape, like.descr, False)
    cdef int number = (
        cnp.NPY_FLOAT32 if storage == FLOAT32 else cnp.NPY_FLOAT64 if storage == FLOAT64
        else cnp.NPY_BOOL if storage == BOOL else cnp.NPY_INT64
    )
    return cnp.PyArray_EMPTY(rank, <cnp.npy_intp*>shape, number, 0)


cdef cnp.ndarray new_lines(cnp.ndarray like, int axis, Py_ssize_t length, int storage):
    """An empty array in the shape of `like`, but for its length along the axis. A length of -1 drops the axis."""
    cdef Py_ssize_t shape[MOST_AXES]
    cdef int d, rank = 0
    for d in range(like.ndim):
        if d != axis or length >= 0:
            shape[rank] = length if d == axis else like.shape[d]
            rank += 1
    return new_stored(rank, shape, like, storage)
