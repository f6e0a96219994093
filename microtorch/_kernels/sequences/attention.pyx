"""Scaled dot-product attention, a block of scores at a time.

A block of queries is packed once, as the columns of a panel. Keys and values are read where they lie, and the scores
never leave the cache: the backward pass computes them again from two numbers that are kept for each query.

Items of the batch that share their keys and values, as grouped heads do, are the members of a group. Going backward,
one task takes them in turn, so that those gradients are summed as they are made.
"""

cimport numpy as cnp
from libc.stdint cimport uint32_t
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport F32, F64, ceil_div, extent_from_end, quotient, round_up, stride_from_end
from microtorch._kernels.elementwise.walks cimport BOOL, FLOAT32, FLOAT64, is_float, storage_of
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.blocks cimport (
    PANEL_COLUMNS, Matrix, from_element, multiply_panel, panel_width, prefetch, turned,
)
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.products.micro cimport NATIVE, GemmKernels
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "sequences/attention.h" nogil:
    enum:
        FLAGS, KEY_BLOCK, FEW_QUERIES

    ctypedef struct StoredMatrix:
        char* data
        Py_ssize_t down, across
        int storage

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

    ctypedef struct FewQueries:
        StoredMatrix query, key, value, mask, result
        Py_ssize_t queries, keys, depth, value_depth
        double scale
        char* scratch

    ctypedef struct AttentionKernels:
        void (*begin)(const Scores*) noexcept nogil
        void (*weigh)(const Scores*, char*, Py_ssize_t) noexcept nogil
        void (*end)(const Scores*, char*, Py_ssize_t) noexcept nogil
        void (*dot)(const Scores*, const char*, const char*, Py_ssize_t) noexcept nogil
        void (*differentiate)(const Scores*) noexcept nogil
        void (*attend_few)(const FewQueries*) noexcept nogil
        void (*read_rows)(char*, Py_ssize_t, StoredMatrix, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*read_turned)(char*, Py_ssize_t, StoredMatrix, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*write_turned)(StoredMatrix, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*write_sums)(
            StoredMatrix, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t, Py_ssize_t, Py_ssize_t
        ) noexcept nogil

    const AttentionKernels* attention_kernels[3][2]

cdef enum:
    MOST_BATCH_AXES = 8  # more are left to the reference
    # A block of queries is one panel or, where there are many, this wide: they then share the work of bringing each key
    # into the cache, and make longer sums for its gradient. Short causal sequences would lose more on the diagonal.
    WIDE_BLOCK = PANEL_COLUMNS
    LONG_CAUSAL = 512  # queries
    FEWEST_WIDE_BLOCKS = 16  # so that there are still enough to share out
    LINE = 64  # bytes in a cache line
    DIAGONAL_BLOCK = 16  # keys at once where a causal mask hides some: the least multiple of every vector's length
    # Where groups are few, each is cut into parts with sums of their own. The cut must not depend on the threads.
    FEWEST_TASKS = 4  # each further part costs as much memory as the keys and values
    LEAST_PART = 128  # queries, so that clearing and adding up a part's sums is little beside computing them
    # These are the estimates by which the time is foreseen.
    SOFTMAX_STEPS = 32  # what the softmax costs for each score, in multiplications
    VECTORS_A_NANOSECOND = 3  # how fast one core multiplies and adds

cdef enum:  # the arrays, each a batch of matrices: with a row for each key, then with a row for each query
    KEY, VALUE, KEY_GRAD, VALUE_GRAD, QUERY, MASK, SEEDS, RESULT, STATISTICS, GRAD, QUERY_GRAD, MASK_GRAD, ARRAYS

cdef struct AttentionCall:
    const GemmKernels* gemm
    const AttentionKernels* maths
    int rank  # of the batch
    Py_ssize_t batch[MOST_BATCH_AXES]
    bint shared[MOST_BATCH_AXES]  # whether the axis counts members, and not groups
    Py_ssize_t strides[<int>ARRAYS][MOST_BATCH_AXES]
    StoredMatrix first[<int>ARRAYS]  # the batch's first item. An absent array has no data
    Py_ssize_t groups, members, queries, keys
    Py_ssize_t depth, value_depth  # the length of a query or a key, and of a value
    Py_ssize_t pitch, value_pitch  # the bytes of each in scratch space
    Py_ssize_t panel_pitch  # of a matrix with a column for each query in a block
    Py_ssize_t width, blocks  # the queries in a block, and the blocks in an item
    Py_ssize_t parts  # backward: the tasks for each group
    bint causal, narrow  # `narrow` says that the operands are 16-bit floats
    bint few  # whether the queries would leave so many lanes empty that `attend_few` takes them
    bint copies  # whether keys and values are copied to scratch space, a block at a time
    double scale, dropout
    Py_ssize_t worker_bytes

cdef struct AttentionRun:
    const AttentionCall* call
    char* scratch  # for each worker
    char* sums  # for the gradients of keys and values, where those cannot be summed in place

cdef struct QueryBlock:  # one block of queries
    StoredMatrix arrays[<int>ARRAYS]
    Py_ssize_t query, seen  # the first query, and how many keys the block sees
    Scores s
    char* free  # the worker's unclaimed scratch space
    Matrix queries, scores
    Matrix keys, values  # the current ones: where they lie, or else copied
    uint32_t seeds[PANEL_COLUMNS]


cdef inline StoredMatrix moved(StoredMatrix matrix, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    matrix.data += rows * matrix.down + columns * matrix.across
    return matrix


cdef inline Matrix plain(StoredMatrix matrix) noexcept nogil:
    return Matrix(matrix.data, matrix.down, matrix.across)


cdef void find_item(
    const AttentionCall* call, StoredMatrix* arrays, Py_ssize_t group, Py_ssize_t member, Py_ssize_t query
) noexcept nogil:
    """Find an item of the batch in each array, from one of its queries on."""
    cdef int array, axis
    cdef Py_ssize_t rest, i
    cdef Py_ssize_t* number
    memcpy(arrays, call.first, sizeof(call.first))
    for axis in range(call.rank - 1, -1, -1):
        number = &member if call.shared[axis] else &group
        rest = quotient(number[0], call.batch[axis])
        i, number[0] = number[0] - rest * call.batch[axis], rest
        for array in range(ARRAYS):
            arrays[array].data += i * call.strides[array][axis]
    for array in range(QUERY, ARRAYS):
        arrays[array] = moved(arrays[array], query, 0)


cdef void few_task(void* state, Py_ssize_t item, int worker) noexcept nogil:
    cdef const AttentionCall* call = (<AttentionRun*>state).call
    cdef StoredMatrix arrays[<int>ARRAYS]
    cdef FewQueries few
    find_item(call, arrays, item // call.members, item % call.members, 0)
    few.query, few.key, few.value = arrays[<int>QUERY], arrays[<int>KEY], arrays[<int>VALUE]
    few.mask, few.result, few.scale = arrays[<int>MASK], arrays[<int>RESULT], call.scale
    few.queries, few.keys, few.depth, few.value_depth = call.queries, call.keys, call.depth, call.value_depth
    few.scratch = (<AttentionRun*>state).scratch + worker * call.worker_bytes
    call.maths.attend_few(&few)


cdef inline Matrix claim(const AttentionCall* call, QueryBlock* w, Py_ssize_t rows, Py_ssize_t pitch) noexcept nogil:
    """Take a matrix from the scratch space."""
    cdef Matrix claimed = Matrix(w.free, pitch, call.gemm.itemsize)
    w.free += rows * pitch
    return claimed


cdef inline Matrix read_panel(const AttentionCall* call, QueryBlock* w, int array, Py_ssize_t depth) noexcept nogil:
    """Copy the block's rows of an array to the columns of a new panel."""
    cdef Matrix panel = claim(call, w, depth, w.s.pitch)
    call.maths.read_turned(panel.data, panel.down, w.arrays[array], w.s.last, depth)
    return panel


cdef inline void write_panel(
    const AttentionCall* call, const QueryBlock* w, int array, const char* panel, Py_ssize_t depth
) noexcept nogil:
    call.maths.write_turned(w.arrays[array], panel, w.s.pitch, w.s.last, depth)


cdef void open_block(
    const AttentionRun* run, QueryBlock* w, Py_ssize_t group, Py_ssize_t turn, int worker
) noexcept nogil:
    """Find one of a group's blocks of queries in each array, lay out the worker's scratch space, and pack them."""
    cdef const AttentionCall* call = run.call
    cdef Py_ssize_t member = quotient(turn, call.blocks), i
    # Under a causal mask later blocks have more to do, so blocks take turns from both ends.
    turn -= member * call.blocks
    w.query = call.width * (call.blocks - 1 - turn // 2 if turn % 2 else turn // 2)
    find_item(call, w.arrays, group, member, w.query)
    w.s.first, w.s.last = 0, min(call.width, call.queries - w.query)
    w.seen = min(call.keys, w.query + w.s.last) if call.causal else call.keys

    w.free, w.s.pitch = run.scratch + worker * call.worker_bytes, call.panel_pitch
    w.queries, w.scores = read_panel(call, w, QUERY, call.depth), claim(call, w, KEY_BLOCK, w.s.pitch)
    if call.copies:
        w.keys, w.values = claim(call, w, KEY_BLOCK, call.pitch), claim(call, w, KEY_BLOCK, call.value_pitch)
    w.s.scores, w.s.key, w.s.keys, w.s.seeds = w.scores.data, 0, 0, NULL
    w.s.shift = claim(call, w, 3, w.s.pitch).data
    w.s.total, w.s.delta = w.s.shift + w.s.pitch, w.s.shift + 2 * w.s.pitch
    if w.arrays[<int>SEEDS].data != NULL:
        for i in range(call.width):
            w.seeds[i] = (<uint32_t*>moved(w.arrays[<int>SEEDS], min(i, w.s.last - 1), 0).data)[0]
        w.s.seeds, w.s.threshold = w.seeds, <uint32_t>min(call.dropout * 4294967296.0, 4294967295.0)
        w.s.boost = 1 / (1 - call.dropout) if call.dropout < 1 else 0


cdef inline Matrix visible(const QueryBlock* w, Matrix panel) noexcept nogil:
    """The columns of the queries that see any of the current keys."""
    return from_element(panel, 0, w.s.first)


cdef inline void bring(
    const AttentionCall* call, const QueryBlock* w, Matrix* rows, int array, Py_ssize_t depth
) noexcept nogil:
    """Make `rows` the current keys or values."""
    cdef StoredMatrix stored = moved(w.arrays[array], w.s.key, 0)
    if call.copies:
        call.maths.read_rows(rows.data, rows.down, stored, w.s.keys, depth)
    else:
        rows[0] = plain(stored)
        prefetch(rows[0], w.s.keys if stored.down > 2 * depth * stored.across else 0, depth)


cdef bint next_scores(const AttentionCall* call, QueryBlock* w) noexcept nogil:
    """Compute the scores of the next block of keys. Return False if there are no more."""
    cdef Scores* s = &w.s
    s.key += s.keys
    if s.key >= w.seen:
        s.first = 0
        return False
    s.keys, s.diagonal = min(<Py_ssize_t>KEY_BLOCK, w.seen - s.key), -KEY_BLOCK
    # Keys before the block's first query are seen by all of it. Later ones go in short runs, and each run is scored
    # only against the queries that see some of it.
    if call.causal and call.width <= DIAGONAL_BLOCK:  # there is only one run, which may as well join the others
        s.diagonal = s.key - w.query
    elif call.causal and s.key < w.query:
        s.keys = min(s.keys, w.query - s.key)
    elif call.causal:
        s.keys = min(s.keys, <Py_ssize_t>DIAGONAL_BLOCK)
        s.first = s.diagonal = s.key - w.query

    bring(call, w, &w.keys, KEY, call.depth)
    bring(call, w, &w.values, VALUE, call.value_depth)
    cdef Matrix scores = visible(w, w.scores)
    cdef Py_ssize_t columns = s.last - s.first
    cdef bint masked = w.arrays[<int>MASK].data != NULL
    if masked:  # it is written where the scores will be, and the product adds to it
        call.maths.read_turned(scores.data, scores.down, moved(w.arrays[<int>MASK], s.first, s.key), columns, s.keys)
    multiply_panel(call.gemm, scores, w.keys, visible(w, w.queries), s.keys, call.depth, columns, masked, call.scale)
    return True


cdef inline void gather(
    const AttentionCall* call, const QueryBlock* w, Matrix sums, Matrix rows, Py_ssize_t depth, Matrix weights,
    double alpha,
) noexcept nogil:
    """Add to each query's column of sums the current keys or values, weighted."""
    multiply_panel(
        call.gemm, visible(w, sums), turned(rows), visible(w, weights), depth, w.s.keys, w.s.last - w.s.first,
        w.s.key > 0, alpha,
    )


cdef void forward_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const AttentionCall* call = (<AttentionRun*>state).call
    cdef Py_ssize_t turns = call.members * call.blocks, group = quotient(task, turns)
    cdef QueryBlock w
    open_block(<AttentionRun*>state, &w, group, task - group * turns, worker)
    cdef Matrix sums = claim(call, &w, call.value_depth, w.s.pitch)
    call.maths.begin(&w.s)
    while next_scores(call, &w):
        call.maths.weigh(&w.s, sums.data, call.value_depth if w.s.key else 0)
        gather(call, &w, sums, w.values, call.value_depth, w.scores, 1)
    call.maths.end(&w.s, sums.data, call.value_depth)
    write_panel(call, &w, RESULT, sums.data, call.value_depth)
    if w.arrays[<int>STATISTICS].data != NULL:
        write_panel(call, &w, STATISTICS, w.s.shift, 2)


cdef void scatter(
    const AttentionCall* call, const QueryBlock* w, Matrix sums, Matrix weights, Matrix rows, Py_ssize_t depth,
    double alpha,
) noexcept nogil:
    """Add to each current key's row of sums the queries' rows, weighted."""
    multiply_panel(
        call.gemm, from_element(sums, w.s.key, 0), visible(w, weights), from_element(rows, w.s.first, 0), w.s.keys,
        w.s.last - w.s.first, depth, True, alpha,
    )


cdef Matrix zeroed(Matrix matrix, Py_ssize_t rows, Py_ssize_t columns) noexcept nogil:
    cdef Py_ssize_t i, length = columns * matrix.across
    if matrix.down == length:
        rows, length = 1, rows * length
    for i in range(rows):
        memset(matrix.data + i * matrix.down, 0, length)
    return matrix


cdef void backward_block(const AttentionCall* call, QueryBlock* w, Matrix key_grad, Matrix value_grad) noexcept nogil:
    """Write the gradient of a block of queries, and add their shares to those of the keys and values."""
    cdef Matrix slopes = claim(call, w, KEY_BLOCK, w.s.pitch), sums = claim(call, w, call.depth, w.s.pitch)
    cdef Matrix query_rows = claim(call, w, call.width, call.pitch)
    cdef Matrix grad_rows = claim(call, w, call.width, call.value_pitch)
    cdef Matrix grads = read_panel(call, w, GRAD, call.value_depth)
    cdef StoredMatrix mask_grad = w.arrays[<int>MASK_GRAD]
    call.maths.read_rows(query_rows.data, query_rows.down, w.arrays[<int>QUERY], w.s.last, call.depth)
    call.maths.read_rows(grad_rows.data, grad_rows.down, w.arrays[<int>GRAD], w.s.last, call.value_depth)
    call.maths.read_turned(w.s.shift, w.s.pitch, w.arrays[<int>STATISTICS], w.s.last, 2)
    call.maths.dot(&w.s, read_panel(call, w, RESULT, call.value_depth).data, grads.data, call.value_depth)
    w.s.slopes = slopes.data
    if mask_grad.data != NULL and call.causal:
        zeroed(plain(mask_grad), w.s.last, call.keys)
    while next_scores(call, w):
        multiply_panel(
            call.gemm, visible(w, slopes), w.values, visible(w, grads), w.s.keys, call.value_depth,
            w.s.last - w.s.first, False,
        )
        call.maths.differentiate(&w.s)
        scatter(call, w, value_grad, w.scores, grad_rows, call.value_depth, 1)
        scatter(call, w, key_grad, slopes, query_rows, call.depth, call.scale)
        gather(call, w, sums, w.keys, call.depth, slopes, call.scale)
        if mask_grad.data != NULL:
            call.maths.write_turned(
                moved(mask_grad, w.s.first, w.s.key), visible(w, slopes).data, slopes.down, w.s.last - w.s.first,
                w.s.keys,
            )
    write_panel(call, w, QUERY_GRAD, sums.data, call.depth)


cdef inline Py_ssize_t sums_bytes(const AttentionCall* call) noexcept nogil:
    return call.keys * (call.pitch + call.value_pitch)


cdef inline Py_ssize_t spare_parts(const AttentionCall* call) noexcept nogil:
    """How many of a group's parts sum in scratch space. The first sums in place, unless that would round."""
    return call.parts - (not call.narrow)


cdef void collect(const AttentionCall* call, Py_ssize_t group, const char* sums) noexcept nogil:
    """Finish the gradients of a group's keys and values from the sums in scratch space."""
    cdef StoredMatrix arrays[<int>ARRAYS]
    cdef Py_ssize_t count = spare_parts(call), apart = sums_bytes(call)
    find_item(call, arrays, group, 0, 0)
    call.maths.write_sums(arrays[<int>KEY_GRAD], sums, call.pitch, call.keys, call.depth, count, apart)
    sums += call.keys * call.pitch
    call.maths.write_sums(arrays[<int>VALUE_GRAD], sums, call.value_pitch, call.keys, call.value_depth, count, apart)


cdef void collect_task(void* state, Py_ssize_t group, int _worker) noexcept nogil:
    cdef const AttentionRun* run = <AttentionRun*>state
    collect(run.call, group, run.sums + group * spare_parts(run.call) * sums_bytes(run.call))


cdef void backward_task(void* state, Py_ssize_t task, int worker) noexcept nogil:
    cdef const AttentionRun* run = <AttentionRun*>state
    cdef const AttentionCall* call = run.call
    cdef Py_ssize_t group = task // call.parts, part = task % call.parts, turns = call.members * call.blocks, turn
    cdef Py_ssize_t slot = worker if call.parts == 1 else group * spare_parts(call) + part - (not call.narrow)
    cdef Py_ssize_t size = call.gemm.itemsize
    cdef char* sums = run.sums + slot * sums_bytes(call)
    cdef QueryBlock w
    cdef Matrix key_grad, value_grad
    if call.narrow or part:
        memset(sums, 0, sums_bytes(call))
        key_grad = Matrix(sums, call.pitch, size)
        value_grad = Matrix(sums + call.keys * call.pitch, call.value_pitch, size)
    else:
        find_item(call, w.arrays, group, 0, 0)
        key_grad = zeroed(plain(w.arrays[<int>KEY_GRAD]), call.keys, call.depth)
        value_grad = zeroed(plain(w.arrays[<int>VALUE_GRAD]), call.keys, call.value_depth)
    for turn in range(turns * part // call.parts, turns * (part + 1) // call.parts):
        open_block(run, &w, group, turn, worker)
        backward_block(call, &w, key_grad, value_grad)
    if call.narrow and call.parts == 1:
        collect(call, group, sums)


cdef bint run_attention(void* state, char* scratch, int threads) noexcept nogil:
    cdef const AttentionCall* call = <AttentionCall*>state
    cdef AttentionRun run = AttentionRun(call, scratch, scratch + threads * call.worker_bytes)
    if call.parts:
        run_tasks(backward_task, &run, call.groups * call.parts, threads)
        run_tasks(collect_task, &run, call.groups if call.parts > 1 else 0, threads)
    elif call.few:
        run_tasks(few_task, &run, call.groups * call.members, threads)
    else:
        run_tasks(forward_task, &run, call.groups * call.members * call.blocks, threads)
    return True


cdef int describe(AttentionCall* call, int role, cnp.ndarray array, Py_ssize_t rows, Py_ssize_t columns) except -1:
    """Note where an array lies, which broadcasts to a batch of matrices of this size."""
    cdef int axis, storage = storage_of(array), wide = FLOAT32 if call.gemm.itemsize == 4 else FLOAT64
    cdef bint fits = array.ndim <= call.rank + 2
    fits &= extent_from_end(array, 2) in (1, rows) and extent_from_end(array, 1) in (1, columns)
    for axis in range(call.rank):
        fits &= extent_from_end(array, call.rank + 2 - axis) in (1, call.batch[axis])
        call.strides[role][axis] = stride_from_end(array, call.rank + 2 - axis)
    if role == SEEDS:
        fits &= cnp.PyArray_TYPE(array) == cnp.NPY_INT32
    elif role == MASK and storage == BOOL:
        storage = FLAGS
    elif storage == wide:
        storage = NATIVE
        fits &= role in (MASK, MASK_GRAD, STATISTICS) or not call.narrow
    else:
        fits &= call.narrow and role != STATISTICS and (role == QUERY or storage == call.first[<int>QUERY].storage)
    if not fits:
        raise ValueError("the arrays' shapes or dtypes do not suit each other")
    cdef Py_ssize_t across = stride_from_end(array, 1) if columns > 1 else cnp.PyArray_ITEMSIZE(array)
    call.first[role] = StoredMatrix(array.data, stride_from_end(array, 2), across, storage)
    return 0


cdef cnp.ndarray new_batch(
    AttentionCall* call, int role, Py_ssize_t rows, Py_ssize_t columns, int type_number, cnp.ndarray like
):
    """Make and note an array. Where the heads of `like` lie within its rows, so do these: merging them is then free."""
    cdef cnp.npy_intp shape[MOST_BATCH_AXES + 2]
    cdef cnp.npy_intp strides[MOST_BATCH_AXES + 2]
    cdef int rank = call.rank, outer = call.rank, axis
    for axis in range(rank):
        shape[axis] = 1 if call.shared[axis] and role < QUERY else call.batch[axis]
    while like is not None and rank - outer < like.ndim - 2 and (
        0 < like.strides[like.ndim - 3 - rank + outer] < like.strides[like.ndim - 2]
    ):
        outer -= 1
    shape[rank], shape[rank + 1] = rows, columns
    cdef Py_ssize_t step = call.gemm.itemsize if type_number == wide_type(call) else 2
    strides[rank + 1], step = step, step * columns
    for axis in range(rank - 1, outer - 1, -1):
        strides[axis], step = step, step * shape[axis]
    strides[rank], step = step, step * rows
    for axis in range(outer - 1, -1, -1):
        strides[axis], step = step, step * shape[axis]
    cdef cnp.ndarray array = cnp.PyArray_New(cnp.ndarray, rank + 2, shape, type_number, strides, NULL, 0, 0, None)
    describe(call, role, array, rows, columns)
    return array


cdef inline int wide_type(const AttentionCall* call) noexcept:
    return cnp.NPY_FLOAT32 if call.gemm.itemsize == 4 else cnp.NPY_FLOAT64


cdef Py_ssize_t pitch_for(const AttentionCall* call, Py_ssize_t columns) noexcept:
    """The bytes for a row of scratch space. An odd number of lines spreads a column over all the cache's sets."""
    cdef Py_ssize_t pitch = round_up(columns, call.gemm.lanes) * call.gemm.itemsize
    return pitch + LINE if pitch % (4 * LINE) == 0 else pitch


cdef Job prepare(cnp.ndarray query, cnp.ndarray key, cnp.ndarray value, cnp.ndarray mask, cnp.ndarray seeds, options):
    """All that the two passes share. They take batches of real floating-point matrices that are not empty."""
    cdef int rank = max(query.ndim, key.ndim, value.ndim) - 2, storage = storage_of(query), axis, back
    if min(query.ndim, key.ndim, value.ndim) < 2 or rank > MOST_BATCH_AXES or not is_float(storage):
        return None
    if not (cnp.PyArray_SIZE(query) and cnp.PyArray_SIZE(key) and cnp.PyArray_SIZE(value)):
        return None
    cdef Job job = new_job(run_attention, sizeof(AttentionCall), None)
    cdef AttentionCall* call = <AttentionCall*>job.state
    memset(call, 0, sizeof(AttentionCall))
    call.causal, call.scale, call.dropout = options.causal, options.scale, options.dropout
    if not 0 <= call.dropout <= 1:
        raise ValueError(f"dropout must be between 0 and 1, got {call.dropout}")
    cdef int type = F64 if storage == FLOAT64 else F32
    call.gemm, call.maths = kernels_for(type), attention_kernels[instruction_set()][type]
    call.rank, call.groups, call.members, call.narrow = rank, 1, 1, storage < FLOAT32
    for axis in range(rank):
        back = rank + 2 - axis
        call.batch[axis] = max(extent_from_end(key, back), extent_from_end(value, back))
        call.groups *= call.batch[axis]
        if call.batch[axis] == 1:
            call.batch[axis], call.shared[axis] = extent_from_end(query, back), True
            call.members *= call.batch[axis]
    call.queries, call.keys = extent_from_end(query, 2), extent_from_end(key, 2)
    call.depth, call.value_depth = extent_from_end(key, 1), extent_from_end(value, 1)
    call.pitch, call.value_pitch = pitch_for(call, call.depth), pitch_for(call, call.value_depth)
    cdef bint wide = call.queries >= (LONG_CAUSAL if call.causal else WIDE_BLOCK // 2) and (
        call.groups * call.members * call.queries >= FEWEST_WIDE_BLOCKS * WIDE_BLOCK
    )
    call.width = WIDE_BLOCK if wide else panel_width(call.gemm)
    call.blocks, call.panel_pitch = ceil_div(call.queries, call.width), pitch_for(call, call.width)
    describe(call, QUERY, query, call.queries, call.depth)
    describe(call, KEY, key, call.keys, call.depth)
    describe(call, VALUE, value, call.keys, call.value_depth)
    # Rows that lie a large power of two apart compete for a few of the cache's sets. A copy pays if it is used often.
    call.copies = call.narrow or (wide and call.first[<int>VALUE].down % (8 * LINE) == 0)
    if mask is not None:
        describe(call, MASK, mask, call.queries, call.keys)
    if seeds is not None:
        describe(call, SEEDS, seeds, call.queries, 1)

    cdef double scores = <double>call.groups * call.members * ceil_div(call.queries, call.gemm.lanes) * call.keys
    job.threads = threads_for(scores * (call.depth + call.value_depth + SOFTMAX_STEPS) / VECTORS_A_NANOSECOND)
    # The backward pass claims the most: scores, slopes and three statistics; two panels each for the queries and their
    # results; the rows of those; and copied keys and values.
    call.worker_bytes = (2 * KEY_BLOCK + 3 + 2 * (call.depth + call.value_depth)) * call.panel_pitch
    call.worker_bytes += (call.width + call.copies * KEY_BLOCK) * (call.pitch + call.value_pitch)
    call.worker_bytes = round_up(call.worker_bytes, LINE)
    job.scratch_bytes = job.threads * call.worker_bytes
    return job


def attend(
    cnp.ndarray query not None, cnp.ndarray key not None, cnp.ndarray value not None, cnp.ndarray mask,
    cnp.ndarray seeds, options,
):
    """Prepare the reference's method of this name."""
    cdef Job job = prepare(query, key, value, mask, seeds, options)
    if job is None:
        return None
    cdef AttentionCall* call = <AttentionCall*>job.state
    cdef Py_ssize_t size = cnp.PyArray_ITEMSIZE(query)
    result, statistics = new_batch(call, RESULT, call.queries, call.value_depth, cnp.PyArray_TYPE(query), query), None
    if options.differentiable:
        statistics = new_batch(call, STATISTICS, call.queries, 2, wide_type(call), None)
    elif call.queries <= min(call.gemm.lanes * 3 // 4, <int>FEW_QUERIES) and seeds is None and not call.causal:
        call.few = call.first[<int>KEY].across == size == call.first[<int>VALUE].across
    job.result = result, statistics
    job.held = query, key, value, mask, seeds, job.result
    return job


def attend_backward(
    cnp.ndarray query not None, cnp.ndarray key not None, cnp.ndarray value not None, cnp.ndarray mask,
    cnp.ndarray seeds, options, cnp.ndarray result not None, cnp.ndarray statistics not None, cnp.ndarray grad not None,
    bint for_mask,
):
    """Prepare the reference's method of this name.

    The mask's gradient has an element for every score, so it is declined for a mask that is smaller than a matrix.
    """
    cdef Job job = prepare(query, key, value, mask, seeds, options)
    if job is None:
        return None
    cdef AttentionCall* call = <AttentionCall*>job.state
    if for_mask and (mask is None or extent_from_end(mask, 2) * extent_from_end(mask, 1) < call.queries * call.keys):
        return None
    describe(call, RESULT, result, call.queries, call.value_depth)
    describe(call, STATISTICS, statistics, call.queries, 2)
    describe(call, GRAD, grad, call.queries, call.value_depth)
    cdef int type_number = cnp.PyArray_TYPE(query)
    job.result = (
        new_batch(call, QUERY_GRAD, call.queries, call.depth, type_number, query),
        new_batch(call, KEY_GRAD, call.keys, call.depth, type_number, key),
        new_batch(call, VALUE_GRAD, call.keys, call.value_depth, type_number, value),
        new_batch(call, MASK_GRAD, call.queries, call.keys, wide_type(call), None) if for_mask else None,
    )
    job.held = query, key, value, mask, seeds, result, statistics, grad, job.result
    # Where keys outnumber queries, their sums are most of the memory, and so there are at most two parts.
    cdef Py_ssize_t rows = call.members * call.queries, most = FEWEST_TASKS if rows >= call.keys else 2
    call.parts = max(1, min(FEWEST_TASKS // call.groups, rows // LEAST_PART, most))
    job.scratch_bytes += spare_parts(call) * (job.threads if call.parts == 1 else call.groups) * sums_bytes(call)
    return job
