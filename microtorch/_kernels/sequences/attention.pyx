"""Scaled dot-product attention, a block of scores at a time.

A block of queries is packed once, as the columns of a panel. Keys and values are read where they lie, and the scores
never leave the cache: the backward pass computes them again from two numbers that are kept for each query.
"""

cimport numpy as cnp
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport MOST_AXES, ceil_div, real_type, round_up
from microtorch._kernels.products.blocks cimport (
    PANEL_COLUMNS, Matrix, from_element, multiply_panel, pack_panel, panel_width, prefetch, turned,
)
from microtorch._kernels.memory cimport allocate, release
from microtorch._kernels.products.micro cimport GemmKernels
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "sequences/attention.h" nogil:
    ctypedef struct Scores:
        Py_ssize_t pitch, first, last, key, keys, diagonal
        char* scores
        char* slopes
        char* shift
        char* total
        char* delta
        const uint32_t* seeds
        uint32_t threshold
        double boost

    ctypedef struct AttentionKernels:
        void (*begin)(const Scores*) noexcept nogil
        void (*weigh)(const Scores*, char*, Py_ssize_t) noexcept nogil
        void (*end)(const Scores*, char*, Py_ssize_t) noexcept nogil
        void (*dot)(const Scores*, const char*, const char*, Py_ssize_t) noexcept nogil
        void (*differentiate)(const Scores*) noexcept nogil
        void (*unpack)(const Scores*, char*, Py_ssize_t, const char*, Py_ssize_t) noexcept nogil
        void (*read_flags)(char*, const char*, Py_ssize_t, Py_ssize_t) noexcept nogil

    const AttentionKernels* attention_kernels[3][2]

cdef enum:
    KEY_BLOCK = 96
    DIAGONAL_BLOCK = 16  # keys at once where a causal mask hides some: a multiple of every vector length

cdef enum:  # the arrays, each a batch of matrices: with a row for each key, then with a row for each query
    KEY, VALUE, KEY_GRAD, VALUE_GRAD, QUERY, MASK, SEEDS, RESULT, STATISTICS, GRAD, QUERY_GRAD, ARRAYS

cdef struct Job:
    const GemmKernels* gemm
    const AttentionKernels* maths
    int rank  # of the batch
    Py_ssize_t batch[MOST_AXES]
    Py_ssize_t strides[<int>ARRAYS][MOST_AXES]
    Matrix first[<int>ARRAYS]  # the batch's first item. An absent array has no data
    Py_ssize_t items, queries, keys, depth, value_depth, width, blocks
    Py_ssize_t parts, key_part, value_part  # backward: tasks for each item, and the bytes between their sums
    bint causal, boolean
    double scale, dropout
    char* scratch
    Py_ssize_t scratch_bytes

cdef struct Work:  # one block of queries
    Matrix arrays[<int>ARRAYS]
    Py_ssize_t query, seen  # the first query, and how many keys the block sees
    Scores s
    char* free  # the worker's unclaimed scratch space
    Matrix queries, scores, bias
    uint32_t seeds[PANEL_COLUMNS]


cdef inline Matrix claim(const Job* job, Work* w, Py_ssize_t rows) noexcept nogil:
    """Take a panel from the scratch space."""
    cdef Matrix panel = Matrix(w.free, job.width * job.gemm.itemsize, job.gemm.itemsize)
    w.free += rows * panel.down
    return panel


cdef void open_block(const Job* job, Work* w, Py_ssize_t item, Py_ssize_t turn, int worker) noexcept nogil:
    cdef int array, axis
    cdef Py_ssize_t i
    memcpy(w.arrays, job.first, sizeof(w.arrays))
    for axis in range(job.rank - 1, -1, -1):
        item, i = item // job.batch[axis], item % job.batch[axis]
        for array in range(ARRAYS):
            w.arrays[array].data += i * job.strides[array][axis]
    # Under a causal mask later blocks have more to do, so blocks take turns from both ends.
    w.query = job.width * (job.blocks - 1 - turn // 2 if turn % 2 else turn // 2)
    w.s.first, w.s.last = 0, min(job.width, job.queries - w.query)
    w.seen = min(job.keys, w.query + w.s.last) if job.causal else job.keys
    for array in range(QUERY, ARRAYS):
        w.arrays[array] = from_element(w.arrays[array], w.query, 0)

    w.free = job.scratch + worker * job.scratch_bytes
    w.queries, w.scores, w.bias = claim(job, w, job.depth), claim(job, w, KEY_BLOCK), claim(job, w, KEY_BLOCK)
    w.bias.down = KEY_BLOCK * job.gemm.itemsize  # a row for each query
    w.s.pitch, w.s.scores, w.s.key, w.s.keys, w.s.seeds = w.scores.down, w.scores.data, 0, 0, NULL
    w.s.shift = claim(job, w, 3).data
    w.s.total, w.s.delta = w.s.shift + w.s.pitch, w.s.shift + 2 * w.s.pitch
    pack_panel(job.gemm, w.queries, turned(w.arrays[<int>QUERY]), job.depth, w.s.last)
    if w.arrays[<int>SEEDS].data != NULL:
        for i in range(job.width):
            w.seeds[i] = (<uint32_t*>from_element(w.arrays[<int>SEEDS], min(i, w.s.last - 1), 0).data)[0]
        w.s.seeds, w.s.threshold = w.seeds, <uint32_t>min(job.dropout * 4294967296.0, 4294967295.0)
        w.s.boost = 1 / (1 - job.dropout) if job.dropout < 1 else 0


cdef inline Matrix visible(const Work* w, Matrix panel) noexcept nogil:
    """The columns of the queries that see any of the current keys."""
    return from_element(panel, 0, w.s.first)


cdef bint next_scores(const Job* job, Work* w) noexcept nogil:
    """Compute the scores of the next block of keys. Return False if there are no more."""
    cdef Scores* s = &w.s
    s.key += s.keys
    if s.key >= w.seen:
        s.first = 0
        return False
    s.keys, s.diagonal = min(<Py_ssize_t>KEY_BLOCK, w.seen - s.key), -KEY_BLOCK
    if job.causal and s.key < w.query:
        s.keys = min(s.keys, w.query - s.key)
    elif job.causal:
        s.keys = min(s.keys, <Py_ssize_t>DIAGONAL_BLOCK)
        s.first = s.diagonal = s.key - w.query

    prefetch(from_element(w.arrays[<int>KEY], s.key, 0), s.keys, job.depth)
    prefetch(from_element(w.arrays[<int>VALUE], s.key, 0), s.keys, job.value_depth)
    cdef Py_ssize_t i, columns = s.last - s.first
    cdef Matrix mask = w.arrays[<int>MASK], bias = w.bias
    cdef bint masked = mask.data != NULL
    if masked:
        mask = from_element(mask, s.first, s.key)
        if job.boolean:
            bias.down = bias.down if mask.down else 0
            for i in range(columns if mask.down else 1):
                job.maths.read_flags(bias.data + i * bias.down, mask.data + i * mask.down, mask.across, s.keys)
            mask = bias
        pack_panel(job.gemm, visible(w, w.scores), turned(mask), s.keys, columns)
    multiply_panel(
        job.gemm, visible(w, w.scores), from_element(w.arrays[<int>KEY], s.key, 0), visible(w, w.queries), s.keys,
        job.depth, columns, masked, job.scale,
    )
    return True


cdef inline void gather(
    const Job* job, const Work* w, Matrix sums, int array, Py_ssize_t depth, Matrix weights, double alpha
) noexcept nogil:
    """Add to each query's column of sums the current rows of an array, weighted."""
    multiply_panel(
        job.gemm, visible(w, sums), turned(from_element(w.arrays[array], w.s.key, 0)), visible(w, weights), depth,
        w.s.keys, w.s.last - w.s.first, w.s.key > 0, alpha,
    )


cdef inline void unpack(const Job* job, const Work* w, int array, const char* sums, Py_ssize_t depth) noexcept nogil:
    job.maths.unpack(&w.s, w.arrays[array].data, w.arrays[array].down, sums, depth)


cdef void forward_task(void* argument, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Work w
    open_block(job, &w, task // job.blocks, task % job.blocks, worker)
    cdef Matrix sums = claim(job, &w, job.value_depth)
    job.maths.begin(&w.s)
    while next_scores(job, &w):
        job.maths.weigh(&w.s, sums.data, job.value_depth if w.s.key else 0)
        gather(job, &w, sums, VALUE, job.value_depth, w.scores, 1)
    job.maths.end(&w.s, sums.data, job.value_depth)
    unpack(job, &w, RESULT, sums.data, job.value_depth)
    unpack(job, &w, STATISTICS, w.s.shift, 2)


cdef Matrix pack_rows(const Job* job, Work* w, int array, Py_ssize_t depth) noexcept nogil:
    """Copy the block's rows of an array to scratch space, where they end in whole vectors."""
    cdef Matrix rows = claim(job, w, round_up(depth, job.gemm.lanes))
    rows.down = round_up(depth, job.gemm.lanes) * job.gemm.itemsize
    cdef Py_ssize_t column = 0
    while column < depth:
        pack_panel(
            job.gemm, from_element(rows, 0, column), from_element(w.arrays[array], 0, column), w.s.last,
            min(job.width, depth - column),
        )
        column += job.width
    return rows


cdef void scatter(
    const Job* job, const Work* w, Matrix sums, Matrix weights, Matrix rows, Py_ssize_t depth, double alpha
) noexcept nogil:
    """Add to each current key's row of sums the queries' rows, weighted."""
    cdef Py_ssize_t column = 0
    while column < depth:
        multiply_panel(
            job.gemm, from_element(sums, w.s.key, column), visible(w, weights), from_element(rows, w.s.first, column),
            w.s.keys, w.s.last - w.s.first, min(job.width, depth - column), True, alpha,
        )
        column += job.width


cdef void backward_block(const Job* job, Work* w, Matrix key_grad, Matrix value_grad) noexcept nogil:
    cdef Matrix slopes = claim(job, w, KEY_BLOCK), grads = claim(job, w, job.value_depth)
    cdef Matrix sums = claim(job, w, max(job.depth, job.value_depth))
    cdef Matrix query_rows = pack_rows(job, w, QUERY, job.depth), grad_rows = pack_rows(job, w, GRAD, job.value_depth)
    w.s.slopes = slopes.data
    pack_panel(job.gemm, Matrix(w.s.shift, sums.down, sums.across), turned(w.arrays[<int>STATISTICS]), 2, w.s.last)
    pack_panel(job.gemm, grads, turned(grad_rows), job.value_depth, w.s.last)
    pack_panel(job.gemm, sums, turned(w.arrays[<int>RESULT]), job.value_depth, w.s.last)
    job.maths.dot(&w.s, sums.data, grads.data, job.value_depth)
    while next_scores(job, w):
        multiply_panel(
            job.gemm, visible(w, slopes), from_element(w.arrays[<int>VALUE], w.s.key, 0), visible(w, grads), w.s.keys,
            job.value_depth, w.s.last - w.s.first, False,
        )
        job.maths.differentiate(&w.s)
        scatter(job, w, value_grad, w.scores, grad_rows, job.value_depth, 1)
        scatter(job, w, key_grad, slopes, query_rows, job.depth, job.scale)
        gather(job, w, sums, KEY, job.depth, slopes, job.scale)
    unpack(job, w, QUERY_GRAD, sums.data, job.depth)


cdef Matrix zeroed(Matrix sums, Py_ssize_t offset, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t i
    sums.data += offset
    for i in range(rows):
        memset(sums.data + i * sums.down, 0, columns * sums.across)
    return sums


cdef void backward_task(void* argument, Py_ssize_t task, int worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Py_ssize_t part = task % job.parts, start = job.blocks * part // job.parts, turn
    cdef Work w
    cdef Matrix key_grad, value_grad
    for turn in range(start, job.blocks * (part + 1) // job.parts):
        open_block(job, &w, task // job.parts, turn, worker)
        if turn == start:
            key_grad = zeroed(w.arrays[<int>KEY_GRAD], part * job.key_part, job.keys, job.depth)
            value_grad = zeroed(w.arrays[<int>VALUE_GRAD], part * job.value_part, job.keys, job.value_depth)
        backward_block(job, &w, key_grad, value_grad)


cdef int describe(Job* job, int role, cnp.ndarray array, Py_ssize_t rows, Py_ssize_t columns, int type) except -1:
    """Note where an array lies. One that is only read may broadcast."""
    cdef bint written = role in (QUERY_GRAD, KEY_GRAD, VALUE_GRAD) if job.parts else role in (RESULT, STATISTICS)
    cdef bint fits = array is not None and array.ndim <= job.rank + 2 and cnp.PyArray_TYPE(array) == type
    cdef int axis, own
    cdef Py_ssize_t extent, found
    for axis in range(job.rank + 2 if fits else 0):
        extent = job.batch[axis] if axis < job.rank else rows if axis == job.rank else columns
        own = axis + array.ndim - job.rank - 2
        found = array.shape[own] if own >= 0 else 1
        fits = fits and (found == extent or (found == 1 and not written))
        job.strides[role][axis] = array.strides[own] if found != 1 else 0
    if fits and written:
        fits = cnp.PyArray_ISWRITEABLE(array) and (
            columns == 1 or job.strides[role][job.rank + 1] == job.gemm.itemsize
        )
        job.strides[role][job.rank + 1] = job.gemm.itemsize
    if not fits:
        raise ValueError("the arrays' shapes, dtypes or layouts do not suit each other")
    job.first[role] = Matrix(array.data, job.strides[role][job.rank], job.strides[role][job.rank + 1])
    return 0


cdef int open_job(Job* job, tuple arrays, Py_ssize_t parts, bint causal, double scale, double dropout) except -1:
    cdef cnp.ndarray query, key, value, mask, seeds, result, statistics
    query, key, value, mask, seeds, result, statistics = arrays
    if not supports(query, key, value, result) or not 0 <= dropout <= 1:
        raise ValueError("expected batches of float32 or float64 matrices that are not empty")
    memset(job, 0, sizeof(Job))
    job.gemm, job.maths = kernels_for(real_type(result)), attention_kernels[instruction_set()][real_type(result)]
    job.rank, job.items, job.parts = result.ndim - 2, 1, parts
    cdef int axis, type = cnp.PyArray_TYPE(result)
    for axis in range(job.rank):
        job.batch[axis] = result.shape[axis]
        job.items *= result.shape[axis]
    job.queries, job.value_depth = result.shape[job.rank], result.shape[job.rank + 1]
    job.keys, job.depth = key.shape[key.ndim - 2], key.shape[key.ndim - 1]
    job.width, job.causal, job.scale, job.dropout = panel_width(job.gemm), causal, scale, dropout
    job.blocks = ceil_div(job.queries, job.width)
    describe(job, QUERY, query, job.queries, job.depth, type)
    describe(job, KEY, key, job.keys, job.depth, type)
    describe(job, VALUE, value, job.keys, job.value_depth, type)
    describe(job, RESULT, result, job.queries, job.value_depth, type)
    describe(job, STATISTICS, statistics, job.queries, 2, type)
    if mask is not None:
        job.boolean = cnp.PyArray_ISBOOL(mask)
        describe(job, MASK, mask, job.queries, job.keys, cnp.NPY_BOOL if job.boolean else type)
    if seeds is not None:
        describe(job, SEEDS, seeds, job.queries, 1, cnp.NPY_INT32)
    return 0


cdef int run(Job* job) except -1:
    cdef double steps = <double>job.items * job.queries * job.keys * (job.depth + job.value_depth + 32)
    cdef int threads = threads_for(steps / job.gemm.lanes / 3)
    cdef Py_ssize_t rows = 3 * KEY_BLOCK + 3 + 5 * round_up(max(job.depth, job.value_depth), job.gemm.lanes)
    job.scratch_bytes = round_up(rows * job.width * job.gemm.itemsize, 64)
    job.scratch = allocate(threads * job.scratch_bytes)
    if job.parts:
        run_tasks(backward_task, job, job.items * job.parts, threads)
    else:
        run_tasks(forward_task, job, job.items * job.blocks, threads)
    release(job.scratch)
    return 0


def supports(*arrays):
    """Whether these are all batches of float32 or float64 matrices, and not empty."""
    cdef cnp.ndarray array
    for array in arrays:
        if array is None or array.ndim < 2 or real_type(array) < 0 or not cnp.PyArray_SIZE(array):
            return False
    return True


def attend(tuple arrays not None, bint causal, double scale, double dropout):
    """Fill in the last two of `(query, key, value, mask, seeds, result, statistics)`, as the reference defines them."""
    cdef Job job
    open_job(&job, arrays, 0, causal, scale, dropout)
    run(&job)


def differentiate(
    tuple arrays not None, bint causal, double scale, double dropout, cnp.ndarray grad not None,
    cnp.ndarray query_grad not None, cnp.ndarray key_grads not None, cnp.ndarray value_grads not None,
):
    """Fill in the three gradients. The last two have a leading axis of parts, which the caller is to sum."""
    cdef Job job
    open_job(&job, arrays, len(key_grads), causal, scale, dropout)
    if not 1 <= len(value_grads) == job.parts <= job.blocks:
        raise ValueError(f"expected from 1 to {job.blocks} parts")
    cdef int type = cnp.NPY_FLOAT32 if job.gemm.itemsize == 4 else cnp.NPY_FLOAT64
    describe(&job, GRAD, grad, job.queries, job.value_depth, type)
    describe(&job, QUERY_GRAD, query_grad, job.queries, job.depth, type)
    describe(&job, KEY_GRAD, key_grads[0], job.keys, job.depth, type)
    describe(&job, VALUE_GRAD, value_grads[0], job.keys, job.value_depth, type)
    job.key_part, job.value_part = key_grads.strides[0], value_grads.strides[0]
    run(&job)
