"""Putting a new array together from blocks of others: joining, padding and their like, in one threaded pass.

Each block is a walk, so it may have any layout. A task is one slab of the result, and copies the tiles of every
block that lie there. Blocks that lie side by side, as an image and its margins do, thus meet in one core's cache.
"""

cimport numpy as cnp

from microtorch._kernels.arrays cimport MOST_AXES, ceil_div, quotient, round_up
from microtorch._kernels.elementwise.operands cimport empty
from microtorch._kernels.elementwise.walks cimport (
    FLOAT32, FLOAT64, Dimension, WalkTile, TileKernels, Walk, arrange, cut_into_tiles, locate_tile, size_of,
    span_of, start_walk, tile_kernels_for,
)
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.moving.views cimport holds_objects
from microtorch._kernels.runtime cimport TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()

cdef enum:
    SOURCE, TARGET  # a block's operands

cdef enum:
    SLAB_BYTES = 1 << 15  # a slab stays in a core's nearest caches while its blocks are copied
    MOST_SHARES = 1 << 12  # blocks times slabs: each pair costs a nanosecond or two, even if they do not meet
    MOST_BLOCKS = 1 << 12  # in a splice, whose descriptions then take a few megabytes
    LEAST_TILE = 1 << 11  # elements: fewer would not repay finding the tile
    TILES_A_SLAB = 4  # so that a block's share of a slab is close to an even one

cdef double[2] ZERO = [0, 0]  # as wide as any element

cdef struct PlacedBlock:
    Walk walk
    size_t low, high  # the addresses in the result between which it lies
    double tiles_a_byte

cdef struct Assembly:
    const TileKernels* kernels
    PlacedBlock* blocks
    size_t start, slab_bytes
    Py_ssize_t count, slabs, itemsize
    Dimension* spare  # room for the axes of the blocks that are yet to be added


cdef void copy_tiles(const Assembly* a, const Walk* walk, Py_ssize_t number, Py_ssize_t stop) noexcept nogil:
    """Where a tile is a whole plane, the next few lie at even steps, and so need not be located one by one."""
    cdef int outer = walk.rank - 3
    cdef bint are_planes = outer >= 0 and walk.row_axis == outer + 1 and walk.column_axis == outer + 2
    are_planes = are_planes and walk.axes[outer + 1].blocks == walk.axes[outer + 2].blocks == 1
    cdef Py_ssize_t end
    cdef WalkTile tile
    while number < stop:
        locate_tile(walk, number, &tile)
        end = min(stop, round_up(number + 1, walk.axes[outer].extent)) if are_planes else number + 1
        while True:
            a.kernels.move(tile.planes[<int>TARGET], tile.planes[<int>SOURCE], tile.rows, tile.columns, a.itemsize)
            number += 1
            if number == end:
                break
            tile.planes[<int>TARGET].data += walk.axes[outer].stride[<int>TARGET]
            tile.planes[<int>SOURCE].data += walk.axes[outer].stride[<int>SOURCE]


cdef inline Py_ssize_t tiles_before(const PlacedBlock* block, size_t address) noexcept nogil:
    """How many of its tiles start below this address, supposing that they are evenly spread."""
    if address <= block.low or address >= block.high:
        return block.walk.tiles if address >= block.high else 0
    return min(block.walk.tiles, 1 + <Py_ssize_t>((address - block.low - 1) * block.tiles_a_byte))


cdef void slab_task(void* state, Py_ssize_t slab, int _worker) noexcept nogil:
    cdef const Assembly* a = <Assembly*>state
    cdef size_t low = a.start + slab * a.slab_bytes, high = low + a.slab_bytes
    cdef const PlacedBlock* block
    cdef Py_ssize_t i
    for i in range(a.count):
        block = &a.blocks[i]
        if block.low < high and low < block.high:
            copy_tiles(a, &block.walk, tiles_before(block, low), tiles_before(block, high))


cdef bint run_assembly(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(slab_task, state, (<Assembly*>state).slabs, threads)
    return True


cdef Job start_assembly(cnp.ndarray out, Py_ssize_t most_blocks, sources):
    cdef size_t block_bytes = sizeof(PlacedBlock) + (out.ndim + 2) * sizeof(Dimension)
    cdef Job job = new_job(run_assembly, sizeof(Assembly) + most_blocks * block_bytes, (out, sources))
    cdef Assembly* a = <Assembly*>job.state
    a.blocks, a.count, a.itemsize = <PlacedBlock*>(a + 1), 0, cnp.PyArray_ITEMSIZE(out)
    a.spare, a.kernels = <Dimension*>(a.blocks + most_blocks), tile_kernels_for(FLOAT64 if a.itemsize == 8 else FLOAT32)
    cdef Py_ssize_t size = size_of(out) * a.itemsize
    job.result, job.threads, a.slabs = out, threads_for(size / 24.0), ceil_div(max(size, 1), SLAB_BYTES)
    a.slabs = min(a.slabs, quotient(MOST_SHARES, max(1, most_blocks)))
    a.slabs = max(a.slabs, 1 if job.threads == 1 else TASKS_A_THREAD * job.threads)
    a.start, a.slab_bytes = <size_t>out.data, ceil_div(size, a.slabs)
    return job


cdef void add_block(
    Job job, const Py_ssize_t* shape, const Py_ssize_t* corner, char* source, const Py_ssize_t* strides
) noexcept:
    """Copy from `source` to the part of the result that has this shape, and starts at this corner."""
    cdef Assembly* a = <Assembly*>job.state
    cdef cnp.ndarray out = <cnp.ndarray>job.result
    cdef PlacedBlock* block = &a.blocks[a.count]
    cdef Walk* walk = &block.walk
    cdef int d
    start_walk(walk, a.spare, out.ndim, shape)
    if not walk.size or not a.itemsize:
        return
    walk.operands, walk.data[<int>SOURCE], walk.data[<int>TARGET] = 2, source, out.data
    walk.itemsize[<int>SOURCE] = walk.itemsize[<int>TARGET] = a.itemsize
    for d in range(out.ndim):
        walk.axes[d].stride[<int>SOURCE], walk.axes[d].stride[<int>TARGET] = strides[d], out.strides[d]
        walk.data[<int>TARGET] += corner[d] * out.strides[d]
    arrange(walk, TARGET)
    cdef Py_ssize_t tiles = 1 if a.slabs == 1 else TILES_A_SLAB * a.slabs
    cut_into_tiles(walk, max(<Py_ssize_t>LEAST_TILE, ceil_div(walk.size, tiles)))
    block.low, block.high = span_of(walk, TARGET)
    block.tiles_a_byte = walk.tiles / <double>(block.high - block.low)
    a.count, a.spare = a.count + 1, a.spare + out.ndim + 2


cdef Job largest_first(Job job):
    """It then draws the result's memory into the cache in order, which the narrow blocks beside it would not."""
    cdef Assembly* a = <Assembly*>job.state
    cdef Py_ssize_t i
    for i in range(1, a.count):
        if a.blocks[i].walk.size > a.blocks[0].walk.size:
            a.blocks[0], a.blocks[i] = a.blocks[i], a.blocks[0]
    return job


cdef Job join(tuple parts, int axis, bint stacks):
    if not parts or type(parts[0]) is not cnp.ndarray:
        return None
    cdef cnp.ndarray first = parts[0], part
    cdef Py_ssize_t shape[MOST_AXES]
    cdef Py_ssize_t corner[MOST_AXES]
    cdef Py_ssize_t strides[MOST_AXES]
    cdef Py_ssize_t total = 0
    cdef int rank = first.ndim + stacks, d
    if not 0 <= axis < rank <= MOST_AXES or holds_objects(first):
        return None
    for part in parts:
        if part is None or part.ndim != first.ndim or not cnp.PyArray_EquivArrTypes(part, first):
            return None
        for d in range(first.ndim):
            if part.shape[d] != first.shape[d] and (stacks or d != axis):
                return None
        total += 1 if stacks else part.shape[axis]
        if total < 0:
            return None
    for d in range(rank):
        shape[d], corner[d] = total if d == axis else first.shape[d - (stacks and d > axis)], 0
    cdef Job job = start_assembly(empty(rank, shape, first.descr), len(parts), parts)
    for part in parts:
        for d in range(rank):
            strides[d] = 0 if stacks and d == axis else part.strides[d - (stacks and d > axis)]
        shape[axis] = 1 if stacks else part.shape[axis]
        add_block(job, shape, corner, part.data, strides)
        corner[axis] += shape[axis]
    return job


def concatenate(parts, int axis):
    return join(tuple(parts), axis, stacks=False)


def stack(int axis, *parts):
    return join(parts, axis, stacks=True)


def pad(cnp.ndarray x not None, tuple shape not None, tuple corner not None, cnp.ndarray value=None):
    """Prepare an array of this shape, with `x` from that corner on, and around it `value`, or else zeros."""
    cdef Py_ssize_t whole[MOST_AXES]
    cdef Py_ssize_t start[MOST_AXES]
    cdef Py_ssize_t repeats[MOST_AXES]
    cdef Py_ssize_t befores[MOST_AXES]
    cdef Py_ssize_t after
    cdef int rank = x.ndim, d
    if not len(shape) == len(corner) == rank or holds_objects(x) or cnp.PyArray_ITEMSIZE(x) > <int>sizeof(ZERO):
        return None
    if value is not None and (value.ndim or not cnp.PyArray_EquivArrTypes(x, value)):
        return None
    for d in range(rank):
        whole[d], start[d], repeats[d] = shape[d], 0, 0
        befores[d] = corner[d]
        if whole[d] < 0 or not 0 <= befores[d] <= whole[d] - x.shape[d]:
            return None
    cdef Job job = start_assembly(empty(rank, whole, x.descr), 2 * rank + 1, (x, value))
    cdef char* filling = <char*>ZERO if value is None else value.data
    for d in range(rank):  # the margins along an axis span all the later ones, and only the inside of the earlier ones
        after, whole[d] = whole[d] - befores[d] - x.shape[d], befores[d]
        add_block(job, whole, start, filling, repeats)
        whole[d], start[d] = after, befores[d] + x.shape[d]
        add_block(job, whole, start, filling, repeats)
        whole[d], start[d] = x.shape[d], befores[d]
    add_block(job, whole, start, x.data, <Py_ssize_t*>x.strides)
    return largest_first(job)


def flip(cnp.ndarray x not None, tuple axes not None):
    """Prepare a copy in which these axes are reversed."""
    cdef Py_ssize_t corner[MOST_AXES]
    cdef Py_ssize_t strides[MOST_AXES]
    cdef char* source = x.data
    cdef int d
    if holds_objects(x):
        return None
    for d in range(x.ndim):
        corner[d], strides[d] = 0, x.strides[d]
        if d in axes and x.shape[d]:
            source, strides[d] = source + (x.shape[d] - 1) * strides[d], -strides[d]
    cdef Job job = start_assembly(empty(x.ndim, <Py_ssize_t*>x.shape, x.descr), 1, x)
    add_block(job, <Py_ssize_t*>x.shape, corner, source, strides)
    return job


def splice(cnp.ndarray x not None, tuple runs not None):
    """Prepare the array that has, along each axis, the listed runs of `x`: each a start, a count and a step."""
    cdef Py_ssize_t shape[MOST_AXES]
    cdef Py_ssize_t corner[MOST_AXES]
    cdef Py_ssize_t strides[MOST_AXES]
    cdef Py_ssize_t start, count, step, blocks = 1
    cdef int d
    if len(runs) != x.ndim or holds_objects(x):
        return None
    cdef list checked = [[] for _ in runs]
    for d in range(x.ndim):
        shape[d] = 0
        for start, count, step in runs[d]:
            if not (-1 <= step <= 1 and 0 <= count and not count >> 48 and 0 <= start < x.shape[d]):
                return None
            if not 0 <= start + max(count - 1, 0) * step < x.shape[d]:
                return None
            (<list>checked[d]).append((start, count, step))
            shape[d] += count
        blocks *= len(checked[d])
        if blocks > MOST_BLOCKS:
            return None
    cdef Job job = start_assembly(empty(x.ndim, shape, x.descr), blocks, x)
    add_runs(job, x, checked, 0, x.data, shape, corner, strides)
    return largest_first(job)


cdef int add_runs(
    Job job, cnp.ndarray x, list runs, int d, char* source, Py_ssize_t* shape, Py_ssize_t* corner, Py_ssize_t* strides
) except -1:
    """Add a block for each choice of runs along axis `d` and those after it."""
    cdef Py_ssize_t start, count, step
    if d == x.ndim:
        add_block(job, shape, corner, source, strides)
        return 0
    corner[d] = 0
    for start, count, step in runs[d]:
        shape[d], strides[d] = count, step * x.strides[d]
        add_runs(job, x, runs, d + 1, source + start * x.strides[d], shape, corner, strides)
        corner[d] += count
    return 0
