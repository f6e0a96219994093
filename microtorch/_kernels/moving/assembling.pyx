"""Putting a new array together from blocks of others: joining, padding and their like, in one threaded pass.

Each block is a walk, so it may have any layout. A task is one slab of the result, and copies that share of every
block's tiles. Blocks that lie side by side, as an image and its margins do, thus meet in one core's cache.
"""

cimport numpy as cnp

from microtorch._kernels.arrays cimport MOST_AXES, ceil_div, quotient
from microtorch._kernels.elementwise.operands cimport empty
from microtorch._kernels.elementwise.walks cimport (
    FLOAT32, FLOAT64, Dimension, Tile, TileKernels, Walk, arrange, cut_into_tiles, locate_tile, size_of,
    start_walk, tile_kernels_for,
)
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.moving.views cimport holds_objects
from microtorch._kernels.runtime cimport run_tasks, threads_for

cnp.import_array()

cdef enum:
    SOURCE, TARGET  # a block's operands

cdef enum:
    SLAB_BYTES = 1 << 16  # a slab stays in the level 2 cache while its blocks are copied
    TASKS_A_THREAD = 4  # so that a quick thread can relieve a slow one
    MOST_SHARES = 1 << 12  # of blocks in slabs: each costs a few nanoseconds, even if it has no tile
    TILES_A_SLAB = 4  # so that a block's share of a slab is close to an even one

cdef double[2] ZERO = [0, 0]  # as wide as any element

cdef struct Assembly:
    const TileKernels* kernels
    Walk* blocks
    Py_ssize_t count, slabs, itemsize
    Dimension* spare  # room for the axes of the blocks that are yet to be added


cdef void slab_task(void* state, Py_ssize_t slab, int _worker) noexcept nogil:
    cdef const Assembly* a = <Assembly*>state
    cdef Py_ssize_t i, tiles, lead, number
    cdef Tile tile
    for i in range(a.count):
        tiles, lead = a.blocks[i].tiles, quotient((a.count - 1 - i) * a.slabs, a.count)  # it spreads small blocks out
        for number in range(quotient(slab * tiles + lead, a.slabs), quotient((slab + 1) * tiles + lead, a.slabs)):
            locate_tile(&a.blocks[i], number, &tile)
            a.kernels.move(tile.planes[<int>TARGET], tile.planes[<int>SOURCE], tile.rows, tile.columns, a.itemsize)


cdef bint run_assembly(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(slab_task, state, (<Assembly*>state).slabs, threads)
    return True


cdef Job start_assembly(cnp.ndarray out, Py_ssize_t most_blocks, sources):
    cdef size_t block_bytes = sizeof(Walk) + (out.ndim + 2) * sizeof(Dimension)
    cdef Job job = new_job(run_assembly, sizeof(Assembly) + most_blocks * block_bytes, (out, sources))
    cdef Assembly* a = <Assembly*>job.state
    a.blocks, a.count, a.itemsize = <Walk*>(a + 1), 0, cnp.PyArray_ITEMSIZE(out)
    a.spare, a.kernels = <Dimension*>(a.blocks + most_blocks), tile_kernels_for(FLOAT64 if a.itemsize == 8 else FLOAT32)
    cdef Py_ssize_t size = size_of(out) * a.itemsize
    job.result, job.threads, a.slabs = out, threads_for(size / 24.0), ceil_div(max(size, 1), SLAB_BYTES)
    a.slabs = min(a.slabs, quotient(MOST_SHARES, max(1, most_blocks)))
    a.slabs = max(a.slabs, 1 if job.threads == 1 else TASKS_A_THREAD * job.threads)
    return job


cdef void add_block(
    Job job, const Py_ssize_t* shape, const Py_ssize_t* corner, char* source, const Py_ssize_t* strides
) noexcept:
    """Copy from `source` to the part of the result that has this shape, and starts at this corner."""
    cdef Assembly* a = <Assembly*>job.state
    cdef cnp.ndarray out = <cnp.ndarray>job.result
    cdef Walk* walk = &a.blocks[a.count]
    cdef int d
    start_walk(walk, a.spare, out.ndim, shape)
    if not walk.size:
        return
    walk.operands, walk.data[<int>SOURCE], walk.data[<int>TARGET] = 2, source, out.data
    walk.itemsize[<int>SOURCE] = walk.itemsize[<int>TARGET] = a.itemsize
    for d in range(out.ndim):
        walk.axes[d].stride[<int>SOURCE], walk.axes[d].stride[<int>TARGET] = strides[d], out.strides[d]
        walk.data[<int>TARGET] += corner[d] * out.strides[d]
    arrange(walk, TARGET)
    cdef Py_ssize_t capacity = walk.size if a.slabs == 1 else ceil_div(walk.size, TILES_A_SLAB * a.slabs)
    cut_into_tiles(walk, max(capacity, 1024))  # fewer elements would not repay finding the tile
    a.count, a.spare = a.count + 1, a.spare + out.ndim + 2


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
            if not (-1 <= step <= 1 and 0 <= count < 2 ** 48 and 0 <= start < x.shape[d]):
                return None
            if not 0 <= start + max(count - 1, 0) * step < x.shape[d]:
                return None
            (<list>checked[d]).append((start, count, step))
            shape[d] += count
        blocks *= len(checked[d])
        if blocks > MOST_SHARES:
            return None
    cdef Job job = start_assembly(empty(x.ndim, shape, x.descr), blocks, x)
    add_runs(job, x, checked, 0, x.data, shape, corner, strides)
    return job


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
