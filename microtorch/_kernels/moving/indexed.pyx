"""The one gather and the one scatter: any dtype, along any axis, in any layout.

Both pair each element of a `picked` array with the one of a `whole` array that an index names. With `slices`, the
index's axes stand in `picked` where `axis` does in `whole`. Otherwise the index has the shape of `picked`.

A scatter's tasks own separate parts of the destination, and each takes its terms in the index's order. So a sum, and
which of two writes to one place is the last, are the same at any thread count.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.stdlib cimport labs
from libc.string cimport memset

from microtorch._kernels.arrays cimport MOST_AXES, Axes, Axis, add_axis, ceil_div, clear_axes, quotient
from microtorch._kernels.elementwise.compiled cimport Plane
from microtorch._kernels.elementwise.operands cimport empty
from microtorch._kernels.elementwise.walks cimport (
    BFLOAT16, FLOAT16, FLOAT32, FLOAT64, TileKernels, size_of, storage_of, tile_kernels_for,
)
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.moving.views cimport holds_objects, may_overlap
from microtorch._kernels.runtime cimport TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()


cdef extern from "moving/indexed.h" nogil:
    enum:
        FETCH, STORE, ADD_REAL, ADD_COMPLEX, ADD_INTEGER, ADD_TRUTH, MULTIPLY, KEEP_LARGER, KEEP_SMALLER
        LOCATE, ADVANCE, CHECK

    ctypedef struct IndexedTile:
        Plane whole, picked, index
        Py_ssize_t rows, columns, jump
        uint64_t extent, wrap, low, owned
        bint wide

    ctypedef bint (*IndexedKernel)(const IndexedTile* tile) noexcept nogil
    IndexedKernel indexed_kernels[12][17]
    uint64_t index_at(const char* place, bint wide)
    void add_floats(char* sums, char* terms, Py_ssize_t count)

cdef enum:
    WHOLE, PICKED, INDEX  # the operands of an Axis

cdef enum:
    BY_POSITION = -1  # in place of an axis to cut: each task owns a range of the positions that the index names
    LINE = 64  # bytes in a cache line
    STRIP = 16  # columns that are walked together where an array lies across the rows: a cache line of floats
    BAND = 128  # rows that are walked together where slices are small planes: those stay in the nearest caches
    SMALL_PLANE = 1024  # bytes, on which starting a tile costs more than the copy
    LONG_RUN = 1024  # bytes, which are enough for the processor to prefetch them
    SUMMED_AT_ONCE = 1024  # float32 totals, which stay in the level 1 cache with their terms

cdef struct Transfer:
    IndexedKernel kernel
    IndexedTile tile  # the first one
    Py_ssize_t pieces, strip
    int cut  # the axis that is shared out among tasks
    bint is_banded, failed
    Axes axes  # the last two are the rows and columns of tiles


cdef bint visit(const Transfer* t, IndexedTile tile, int level, Py_ssize_t cut_extent) noexcept nogil:
    """Run the kernel on each tile, in the loop of this level and those within it."""
    cdef int rows = t.axes.rank - 2, d = level
    if t.is_banded and rows - 1 <= level <= rows:
        d = 2 * rows - 1 - level  # the bands of rows come first, then the axis before them
    cdef Py_ssize_t left = cut_extent if d == t.cut else t.axes.axis[d].extent
    cdef Py_ssize_t step = t.strip if d > rows else 1 if d < rows else BAND if t.is_banded else left
    while left > 0:
        if d >= rows:
            (&tile.rows if d == rows else &tile.columns)[0] = min(step, left)
        if not (t.kernel(&tile) if d > rows else visit(t, tile, level + 1, cut_extent)):
            return False
        shift(&tile, &t.axes.axis[d], step)
        left -= step
    return True


cdef inline void shift(IndexedTile* tile, const Axis* axis, Py_ssize_t steps) noexcept nogil:
    tile.whole.data += steps * axis.stride[<int>WHOLE]
    tile.picked.data += steps * axis.stride[<int>PICKED]
    tile.index.data += steps * axis.stride[<int>INDEX]


cdef void transfer_task(void* state, Py_ssize_t piece, int _worker) noexcept nogil:
    cdef Transfer* t = <Transfer*>state
    cdef IndexedTile tile = t.tile
    cdef Py_ssize_t extent = <Py_ssize_t>tile.extent if t.cut == BY_POSITION else t.axes.axis[t.cut].extent
    cdef Py_ssize_t share = ceil_div(extent, t.pieces), first = piece * share
    if t.cut == BY_POSITION:
        tile.low, tile.owned = first, share
    elif first < extent:
        shift(&tile, &t.axes.axis[t.cut], first)
    if (first < extent or not piece) and not visit(t, tile, 0, min(share, extent - first)):
        t.failed = True


cdef bint run_transfer(void* state, char* _scratch, int threads) noexcept nogil:
    cdef Transfer* t = <Transfer*>state
    t.failed = False
    run_tasks(transfer_task, t, t.pieces, threads)
    return not t.failed


cdef inline Py_ssize_t reach(const Axis* axis, Py_ssize_t jump) noexcept:
    """How far apart in `whole` the elements are that neighbours along this axis go to."""
    return labs(axis.stride[<int>WHOLE] or jump)


cdef inline bint lies_across(const Axis* rows, const Axis* columns, int operand) noexcept:
    return 0 < labs(rows.stride[operand]) < labs(columns.stride[operand])


cdef void follow_the_destination(Axis* axes, int rank, Py_ssize_t jump) noexcept:
    """Sort the axes into the order of its memory. Those along which terms may meet tie, and so keep their order."""
    cdef int d, place
    for d in range(1, rank):
        place = d
        while place and reach(&axes[place - 1], jump) < reach(&axes[place], jump):
            axes[place - 1], axes[place] = axes[place], axes[place - 1]
            place -= 1


cdef bint has_distinct_places(const Transfer* t, Py_ssize_t itemsize) noexcept:
    """Whether no two elements of a scatter's destination, whose axes are sorted, share their memory."""
    cdef Py_ssize_t covered = itemsize, stride, extent
    cdef bint jumped = False
    cdef int d = t.axes.rank - 1
    while d >= 0 or not jumped:
        if not jumped and (d < 0 or labs(t.axes.axis[d].stride[<int>WHOLE]) > labs(t.tile.jump)):
            stride, extent, jumped = labs(t.tile.jump), t.tile.extent, True
        else:
            stride = labs(t.axes.axis[d].stride[<int>WHOLE])
            extent, d = t.axes.axis[d].extent if stride else 1, d - 1
        if extent > 1 and stride < covered:
            return False
        covered += stride * (extent - 1)
    return True


cdef void share_out(Job job, bint scatters, bint may_share, Py_ssize_t itemsize) noexcept:
    """Choose what the tasks divide among them."""
    cdef Transfer* t = <Transfer*>job.state
    cdef const Axis* axes = t.axes.axis
    cdef int last = t.axes.rank - 1, best = BY_POSITION, d
    cdef Py_ssize_t row_bytes = axes[last].extent * itemsize, written
    cdef bint by_row = axes[last].stride[<int>INDEX] == 0
    # An element that has its own index takes about a nanosecond, and so do 16 bytes of a row.
    job.threads = threads_for(t.axes.size * (itemsize / 16.0 + 2.0 / axes[last].extent if by_row else 1))
    t.cut, t.pieces = BY_POSITION, 1
    if job.threads == 1 or not may_share:
        return
    for d in range(last + 1):  # the outermost axis that is long enough, or else the longest
        written = axes[d].extent * labs(axes[d].stride[<int>WHOLE if scatters else <int>PICKED])
        if axes[d].extent >= job.threads and written >= job.threads * (LONG_RUN if by_row else LINE):
            if best < 0 or axes[best].extent < min(axes[d].extent, TASKS_A_THREAD * job.threads):
                best = d
                t.pieces = max(job.threads, min(axes[d].extent, TASKS_A_THREAD * job.threads, written // LONG_RUN))
    if best >= 0:
        t.cut = best
    elif scatters and by_row and 2 * row_bytes >= LINE:  # each task reads every index, which longer rows repay
        t.pieces = job.threads


cdef Job transfer(int action, cnp.ndarray whole, int axis, cnp.ndarray index, cnp.ndarray picked, Axis* axes, int rank,
                  bint wraps):
    """The job that walks these axes, or None if there is no kernel for the arrays' types."""
    cdef Py_ssize_t itemsize = 1 if action == CHECK else cnp.PyArray_ITEMSIZE(picked)
    cdef bint scatters = FETCH < action < LOCATE
    if itemsize > 16 or indexed_kernels[action][itemsize] == NULL or not is_index(index):
        return None
    cdef Job job = new_job(run_transfer, sizeof(Transfer), (whole, index, picked))
    cdef Transfer* t = <Transfer*>job.state
    cdef Axis single = Axis(1, [0, 0, 0, 0])
    cdef int d
    job.result, t.kernel = picked, indexed_kernels[action][itemsize]
    t.tile.jump, t.tile.extent, t.tile.wrap = whole.strides[axis], whole.shape[axis], whole.shape[axis] * wraps
    t.tile.low, t.tile.owned, t.tile.wide = 0, t.tile.extent, cnp.PyArray_ITEMSIZE(index) == 8
    if scatters:
        follow_the_destination(axes, rank, t.tile.jump)
    clear_axes(&t.axes)
    for d in range(rank):
        add_axis(&t.axes, &axes[d])
    while t.axes.rank < 2:
        t.axes.axis[1] = t.axes.axis[0] if t.axes.rank else single
        t.axes.axis[0], t.axes.rank = single, t.axes.rank + 1
    cdef bint may_share = not scatters or has_distinct_places(t, itemsize)
    cdef Axis* rows = &t.axes.axis[t.axes.rank - 2]
    cdef Axis* columns = rows + 1
    t.is_banded = t.axes.rank > 2 and (rows - 1).stride[<int>INDEX] and rows.stride[<int>WHOLE] and not (
        rows.stride[<int>INDEX] or columns.stride[<int>INDEX] or rows.extent * columns.extent * itemsize > SMALL_PLANE
    )
    if t.is_banded:  # a tile then takes the same row from each of many slices
        (rows - 1)[0], rows[0] = rows[0], (rows - 1)[0]
    t.tile.whole = Plane(whole.data, rows.stride[<int>WHOLE], columns.stride[<int>WHOLE])
    t.tile.picked = Plane(picked.data, rows.stride[<int>PICKED], columns.stride[<int>PICKED])
    t.tile.index = Plane(index.data, rows.stride[<int>INDEX], columns.stride[<int>INDEX])
    t.strip = max(1, columns.extent)
    # Where terms may meet along both axes, strips would reorder them.
    if rows.extent > 1 and (not scatters or rows.stride[<int>WHOLE] or columns.stride[<int>WHOLE]):
        if lies_across(rows, columns, PICKED) or 0 < reach(rows, t.tile.jump) < reach(columns, t.tile.jump):
            t.strip = STRIP
        if lies_across(rows, columns, INDEX):
            t.strip = STRIP // 2  # a cache line of int64
    if t.axes.size:
        share_out(job, scatters, may_share, itemsize)
    else:
        t.pieces = 0
    return job


cdef inline bint is_index(cnp.ndarray index) noexcept:
    return cnp.PyTypeNum_ISSIGNED(cnp.PyArray_TYPE(index)) and cnp.PyArray_ITEMSIZE(index) >= 4


cdef int pair_up(cnp.ndarray whole, int axis, cnp.ndarray index, bint slices, Axis* axes) noexcept:
    """Fill in the axes of `picked`, but for its own strides. Return its rank, or -1 if the arrays do not suit."""
    cdef int spanned = index.ndim if slices else 1, rank = whole.ndim - 1 + spanned, d, kept
    if not 0 <= axis < whole.ndim or rank > MOST_AXES or not (slices or index.ndim == rank):
        return -1
    for d in range(rank):
        kept = d if d < axis else d - spanned + 1 if d >= axis + spanned else -1
        axes[d] = Axis(1, [0 if kept < 0 else whole.strides[kept], 0, 0, 0])
        if not slices:
            axes[d].extent, axes[d].stride[<int>INDEX] = index.shape[d], index.strides[d]
            if kept >= 0 and index.shape[d] > whole.shape[d]:
                return -1
        elif kept < 0:
            axes[d].extent, axes[d].stride[<int>INDEX] = index.shape[d - axis], index.strides[d - axis]
        else:
            axes[d].extent = whole.shape[kept]
    return rank


cdef bint broadcast_into(Axis* axes, int rank, cnp.ndarray array, int operand) noexcept:
    """Fill in an array's strides, and return whether it broadcasts to the axes."""
    cdef int d, extra = rank - array.ndim
    if extra < 0:
        return False
    for d in range(array.ndim):
        if array.shape[d] != 1 and array.shape[d] != axes[extra + d].extent:
            return False
        axes[extra + d].stride[operand] = array.strides[d] if array.shape[d] != 1 else 0
    return True


cpdef Job checking(cnp.ndarray whole, int axis, cnp.ndarray index, bint wraps):
    """The job that only declines if an index is out of range. It reads each once, in the order of memory."""
    cdef Axis axes[MOST_AXES]
    cdef int d, place
    if whole is None or index is None or not 0 <= axis < whole.ndim:
        return None
    for d in range(index.ndim):
        place = d
        while place and labs(axes[place - 1].stride[<int>INDEX]) < labs(index.strides[d]):
            axes[place] = axes[place - 1]
            place -= 1
        axes[place] = Axis(index.shape[d] if index.strides[d] else min(1, index.shape[d]), [0, 0, index.strides[d], 0])
    return transfer(CHECK, whole, axis, index, index, axes, index.ndim, wraps)


cdef Job gathering(cnp.ndarray x, int axis, cnp.ndarray index, bint wraps, bint slices):
    cdef Axis axes[MOST_AXES]
    cdef Py_ssize_t shape[MOST_AXES]
    cdef int rank = pair_up(x, axis, index, slices, axes), d
    if rank < 0 or holds_objects(x):
        return None
    for d in range(rank):
        shape[d] = axes[d].extent
    cdef cnp.ndarray out = empty(rank, shape, x.descr)
    if size_of(index) and not size_of(out):  # no kernel would read the indices, which must be checked all the same
        return None
    broadcast_into(axes, rank, out, PICKED)
    return transfer(FETCH, x, axis, index, out, axes, rank, wraps)


def take(cnp.ndarray x not None, int axis, cnp.ndarray index not None, bint wraps=False):
    """Prepare the slices along `axis` that `index` names. With `wraps`, a negative index counts from the end."""
    return gathering(x, axis, index, wraps, slices=True)


def gather(cnp.ndarray x not None, int axis, cnp.ndarray index not None, bint wraps=False):
    """Prepare, for each element of `index`, the one of `x` in the same place but for that position along `axis`."""
    return gathering(x, axis, index, wraps, slices=False)


def scatter(
    cnp.ndarray whole not None, int axis, cnp.ndarray index not None, cnp.ndarray values not None, bint wraps,
    bint slices, bint adds, bint is_new=False,
):
    """Prepare the reverse of `take` or `gather`, where `values` broadcast. The result is `whole`.

    A bad index changes nothing, unless `whole` `is_new`, which spares a pass over the index. 16-bit floats must add in
    float32, which is declined unless `add_half_rows` can do it.
    """
    cdef Axis axes[MOST_AXES]
    cdef int rank = pair_up(whole, axis, index, slices, axes), number = cnp.PyArray_TYPE(whole), action = STORE
    if rank < 0 or not broadcast_into(axes, rank, values, PICKED) or not cnp.PyArray_EquivArrTypes(whole, values):
        return None
    if not cnp.PyArray_ISWRITEABLE(whole) or may_overlap(whole, values) or may_overlap(whole, index):
        return None
    if holds_objects(whole) or not is_index(index):
        return None
    if adds:
        action = ADD_INTEGER if cnp.PyTypeNum_ISINTEGER(number) else ADD_TRUTH if number == cnp.NPY_BOOL else (
            ADD_COMPLEX if cnp.PyTypeNum_ISCOMPLEX(number) else ADD_REAL
        )
    cdef Job job
    if adds and storage_of(whole) in (FLOAT16, BFLOAT16):
        job = add_half_rows(whole, axis, index, values, axes, rank, wraps) if slices else None
    else:
        job = transfer(action, whole, axis, index, values, axes, rank, wraps)
    if job is None:
        return None
    job.result = whole
    return job if is_new and size_of(whole) else checking(whole, axis, index, wraps).then(job)


def scatter_reduce(cnp.ndarray x not None, int axis, cnp.ndarray index not None, cnp.ndarray values not None, str how):
    """Prepare a scatter of floats into a new array `x`, by NumPy's "multiply", "maximum" or "minimum"."""
    cdef Axis axes[MOST_AXES]
    cdef int action = MULTIPLY if how == "multiply" else KEEP_LARGER if how == "maximum" else KEEP_SMALLER
    cdef int rank = pair_up(x, axis, index, False, axes)
    if rank < 0 or not broadcast_into(axes, rank, values, PICKED) or not cnp.PyArray_EquivArrTypes(x, values):
        return None
    if storage_of(x) not in (FLOAT32, FLOAT64) or not cnp.PyArray_ISWRITEABLE(x) or not size_of(x):
        return None
    return transfer(action, x, axis, index, values, axes, rank, False)


def locate(cnp.ndarray x not None, dict indices not None, Py_ssize_t unit, cnp.ndarray out not None):
    """Prepare, in `out`, how many units of bytes from the start of `x` the elements lie that several indices name.

    The indices are listed by the axis that they apply to. They broadcast to `out`, and negative ones wrap.
    """
    cdef Axis axes[MOST_AXES]
    cdef cnp.ndarray index
    cdef Job job = None, step
    cdef int axis, d
    if not is_index(out) or not cnp.PyArray_ISCARRAY(out) or not size_of(out):
        return None
    for axis, index in indices.items():
        for d in range(out.ndim):
            axes[d] = Axis(out.shape[d], [0, out.strides[d], 0, 0])
        if index is None or not 0 <= axis < x.ndim or not broadcast_into(axes, out.ndim, index, INDEX):
            return None
        step = transfer(LOCATE if job is None else ADVANCE, x, axis, index, out, axes, out.ndim, True)
        if step is None or x.strides[axis] < 0 or unit < 1:
            return None
        (<Transfer*>step.state).tile.jump = x.strides[axis] // unit
        job = step if job is None else job.then(step)
    return job


cdef struct HalfRows:  # adds values[outer][count][columns] into whole[outer][extent][columns]
    const TileKernels* kernels
    char* whole
    char* values
    const char* index
    int64_t* first  # for each position, the first of the indices that names it, or -1
    int64_t* next  # for each index, the next one that names the same position, or -1
    Py_ssize_t outer, extent, count, columns, share, wrap
    int storage
    bint wide


cdef void half_rows_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    """Each row of the destination takes all its terms in float32, and is rounded once."""
    cdef const HalfRows* h = <HalfRows*>state
    cdef float sums[SUMMED_AT_ONCE]
    cdef float terms[SUMMED_AT_ONCE]
    cdef Py_ssize_t row, item, start, width, i
    cdef char* place
    cdef const char* source
    for row in range(task * h.share, min((task + 1) * h.share, h.outer * h.extent)):
        item, start = quotient(row, h.extent), 0
        while start < h.columns and h.first[row - item * h.extent] >= 0:
            place, width = h.whole + 2 * (row * h.columns + start), min(h.columns - start, <Py_ssize_t>SUMMED_AT_ONCE)
            h.kernels.widen(<char*>sums, place, width, h.storage)
            i = h.first[row - item * h.extent]
            while i >= 0:
                source = h.values + 2 * ((item * h.count + i) * h.columns + start)
                h.kernels.widen(<char*>terms, source, width, h.storage)
                add_floats(<char*>sums, <char*>terms, width)
                i = h.next[i]
            h.kernels.narrow(place, <char*>sums, width, h.storage)
            start += width


cdef bint run_half_rows(void* state, char* scratch, int threads) noexcept nogil:
    cdef HalfRows h = (<HalfRows*>state)[0]
    cdef Py_ssize_t i
    cdef uint64_t position
    h.first, h.next = <int64_t*>scratch, <int64_t*>scratch + h.extent
    memset(h.first, -1, h.extent * sizeof(int64_t))
    for i in range(h.count - 1, -1, -1):
        position = index_at(h.index + i * (8 if h.wide else 4), h.wide)
        position += h.wrap if <int64_t>position < 0 else 0
        if position >= <uint64_t>h.extent:
            return False
        h.next[i], h.first[position] = h.first[position], i
    run_tasks(half_rows_task, &h, ceil_div(h.outer * h.extent, h.share), threads)
    return True


cdef Job add_half_rows(
    cnp.ndarray whole, int axis, cnp.ndarray index, cnp.ndarray values, const Axis* axes, int rank, bint wraps
):
    """For C-ordered arrays, whose slices are rows long enough to widen as vectors."""
    cdef Py_ssize_t outer = 1, columns = 1, size = 1
    cdef int d
    for d in range(whole.ndim):
        if d != axis:
            (&outer if d < axis else &columns)[0] *= whole.shape[d]
    for d in range(rank):
        size *= axes[d].extent
    if columns < LINE // 4 or not 0 < size == size_of(values) or not size_of(whole):
        return None
    if not cnp.PyArray_FLAGS(whole) & cnp.PyArray_FLAGS(values) & cnp.PyArray_FLAGS(index) & cnp.NPY_ARRAY_C_CONTIGUOUS:
        return None
    cdef Job job = new_job(run_half_rows, sizeof(HalfRows), (whole, index, values))
    cdef HalfRows* h = <HalfRows*>job.state
    h.kernels, h.storage = tile_kernels_for(FLOAT32), storage_of(whole)
    h.whole, h.values, h.index, h.wide = whole.data, values.data, index.data, cnp.PyArray_ITEMSIZE(index) == 8
    h.outer, h.extent, h.count, h.columns = outer, whole.shape[axis], size_of(index), columns
    job.threads, job.scratch_bytes = threads_for(size / 4.0), (h.extent + h.count) * sizeof(int64_t)
    h.wrap, h.share = h.extent * wraps, ceil_div(outer * h.extent, 4 * TASKS_A_THREAD * job.threads)
    return job
