"""Sorting and selecting along an axis, and what is found in sorted arrays."""

cimport numpy as cnp
from libc.math cimport isnan
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.string cimport memset

from microtorch._kernels.arrays cimport ceil_div
from microtorch._kernels.elementwise.walks cimport BOOL, FLOAT32, FLOAT64, INT32, INT64, storage_of
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.reducing.lines cimport (
    ALONG_ONLY, LineKernel, LineNeeds, LineWalk, data_of, has_lines, is_row_of, line_job, new_lines, new_stored,
    read_real, working_storage,
)
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "reducing/ranking.h" nogil:
    enum:
        KEY_PADDING

    ctypedef struct RankSettings:
        Py_ssize_t first, count
        int descending, is_integer, nan_wins

    const LineKernel rank_kernels[3][2]

cdef enum:
    AT_ONCE = 8  # binary searches, so that each hides the latency of the others' loads
    VALUES_IN_A_TASK = 2048  # to search for, which takes some microseconds
    ITEMS_IN_A_TASK = 1 << 15  # to compare or to count, likewise
    MOST_TALLIES = 8  # sets of bins that threads fill side by side

ctypedef fused Ordered:
    float
    double
    int32_t
    int64_t

cdef struct Search:
    const char* rows
    const char* values
    char* out
    Py_ssize_t length, count, total  # of a row, of the values for one, and of all values
    int storage
    bint right, contains

cdef struct Runs:
    const char* items
    const int64_t* order  # where each item came from, or null
    int64_t* before  # for each task, and one more: the runs that start before it
    char* values
    int64_t* starts
    int64_t* inverse
    Py_ssize_t count
    int storage

cdef struct Tally:
    const int64_t* labels
    const char* weights
    char* bins  # int64 or, with weights, double
    Py_ssize_t count, size, parts
    bint is_double, declined


cdef Job rank_job(cnp.ndarray x, int axis, RankSettings settings, Py_ssize_t length):
    cdef int working = working_storage(storage_of(x))
    # There are two arrays of keys and two of places, of which selecting one rank needs just the first place.
    cdef size_t spare = 2 * (x.shape[axis] + KEY_PADDING) * (4 if working == FLOAT32 else 8)
    spare += 4 * (1 if settings.first else 2 * (x.shape[axis] + KEY_PADDING))
    # Nanoseconds for each element: a few ranks are selected, and many are sorted.
    cdef LineNeeds needs = LineNeeds(ALONG_ONLY, 8 if settings.count > 32 else 2, sizeof(RankSettings), spare, 0)
    results = new_lines(x, axis, length, storage_of(x)), new_lines(x, axis, length, INT64)
    cdef Job job = line_job(rank_kernels[instruction_set()][working != FLOAT32], (x,), results, axis, needs)
    settings.is_integer = working == INT64
    (<RankSettings*>(<LineWalk*>job.state).settings)[0] = settings
    return job


def top(cnp.ndarray x not None, int axis, Py_ssize_t k, bint largest):
    """Prepare the reference backend's method of this name, as the functions below do."""
    if not has_lines(x, axis) or not 0 < k <= x.shape[axis] <= INT32_MAX:
        return None
    return rank_job(x, axis, RankSettings(0, k, largest, False, False), k)


def select(cnp.ndarray x not None, int axis, Py_ssize_t rank, bint keepdims, bint nan_wins):
    if not has_lines(x, axis) or not 0 <= rank < x.shape[axis] <= INT32_MAX:
        return None
    return rank_job(x, axis, RankSettings(rank, 1, False, False, nan_wins), 1 if keepdims else -1)


cdef inline bint is_ordered(cnp.ndarray array) noexcept:
    cdef int storage = storage_of(array)
    return cnp.PyArray_IS_C_CONTIGUOUS(array) and array.ndim > 0 and storage in (FLOAT32, FLOAT64, INT32, INT64)


cdef inline Py_ssize_t numbers_in(const Ordered* row, Py_ssize_t length) noexcept nogil:
    """How many elements of a sorted row come before its NaNs."""
    cdef Py_ssize_t low = 0, high = length, middle
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if isnan(<double>row[middle]) else (middle + 1, high)
    return low


cdef inline void search_some(
    const Search* p, const Ordered* row, Py_ssize_t start, Py_ssize_t count, bint right
) noexcept nogil:
    cdef Ordered values[AT_ONCE]
    cdef Py_ssize_t below[AT_ONCE]
    cdef Py_ssize_t i, half, left = p.length
    for i in range(AT_ONCE):
        values[i], below[i] = (<const Ordered*>p.values)[start + min(i, count - 1)], 0
    while left:  # the answer is from `below` to `below + left`
        half = (left + 1) >> 1
        for i in range(AT_ONCE):
            below[i] += half & -<Py_ssize_t>(
                row[below[i] + half - 1] <= values[i] if right else row[below[i] + half - 1] < values[i]
            )
        left -= half
    for i in range(count):
        if p.contains:
            p.out[start + i] = below[i] < p.length and row[below[i]] == values[i]
            continue
        if isnan(<double>values[i]):  # NaN goes beside any others, at the end
            below[i] = p.length if right else numbers_in(row, p.length)
        (<int64_t*>p.out)[start + i] = below[i]


cdef void search_share(const Search* p, const Ordered* rows, Py_ssize_t start) noexcept nogil:
    cdef Py_ssize_t stop = min(start + VALUES_IN_A_TASK, p.total), row = start // p.count, count
    while start < stop:
        count = min(<Py_ssize_t>AT_ONCE, stop - start, (row + 1) * p.count - start)
        if p.right:
            search_some(p, rows + row * p.length, start, count, True)
        else:
            search_some(p, rows + row * p.length, start, count, False)
        start += count
        row += start == (row + 1) * p.count


cdef void search_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Search* p = <Search*>state
    if p.storage == FLOAT32:
        search_share(p, <const float*>p.rows, task * VALUES_IN_A_TASK)
    elif p.storage == FLOAT64:
        search_share(p, <const double*>p.rows, task * VALUES_IN_A_TASK)
    elif p.storage == INT32:
        search_share(p, <const int32_t*>p.rows, task * VALUES_IN_A_TASK)
    else:
        search_share(p, <const int64_t*>p.rows, task * VALUES_IN_A_TASK)


cdef bint run_search(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(search_task, state, ceil_div((<Search*>state).total, VALUES_IN_A_TASK), threads)
    return True


def search(cnp.ndarray rows not None, cnp.ndarray values not None, bint right, bint contains=False):
    """Both are C-ordered, with 32 or 64 bits. With `contains`, it gives whether each value is in its row."""
    cdef Py_ssize_t total = cnp.PyArray_SIZE(values)
    if not (is_ordered(rows) and is_ordered(values) and storage_of(rows) == storage_of(values) and total):
        return None
    cdef Py_ssize_t length = rows.shape[rows.ndim - 1]
    cdef Py_ssize_t count = values.shape[values.ndim - 1] if rows.ndim > 1 else total
    if cnp.PyArray_SIZE(rows) != total // count * length:
        return None
    cdef cnp.ndarray out = new_lines(values, 0, values.shape[0], BOOL if contains else INT64)
    cdef Job job = new_job(run_search, sizeof(Search), (rows, values, out))
    (<Search*>job.state)[0] = Search(
        rows.data, values.data, out.data, length, count, total, storage_of(rows), right, contains
    )
    job.result, job.threads = out, threads_for(5.0 * total)
    return job


cdef void mark_share(const Runs* p, const Ordered* items, Py_ssize_t task) noexcept nogil:
    """Count the runs that start in a task's share or, once there are results, fill those in."""
    cdef Py_ssize_t start = task * ITEMS_IN_A_TASK, stop = min(start + ITEMS_IN_A_TASK, p.count), i
    cdef Py_ssize_t run = start == 0, first = p.before[task] if p.values else 0, last
    cdef int64_t* starts = p.starts
    cdef int64_t* inverse = p.inverse
    cdef const int64_t* order = p.order
    cdef Ordered* values = <Ordered*>p.values
    cdef Ordered item, previous = items[max(start, 1) - 1]
    if p.values == NULL:
        for i in range(max(start, 1), stop):
            run += items[i] != items[i - 1]
        p.before[task + 1] = run
        return
    run, last = run + first, p.before[task + 1]
    for i in range(first, run):
        starts[i], values[i] = 0, items[0]
    for i in range(max(start, 1), stop):  # each start is written until one proves true, which needs no branch
        if run == last:
            break
        item = items[i]
        starts[run], values[run] = i, item
        run += item != previous
        previous = item
    run = first - 1
    for i in range(start, stop if inverse else 0):
        run += i == 0 or items[i] != items[i - 1]
        if order == NULL or <size_t>order[i] < <size_t>p.count:
            inverse[order[i] if order else i] = run


cdef void runs_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Runs* p = <Runs*>state
    if p.storage == FLOAT32:
        mark_share(p, <const float*>p.items, task)
    elif p.storage == FLOAT64:
        mark_share(p, <const double*>p.items, task)
    elif p.storage == INT32:
        mark_share(p, <const int32_t*>p.items, task)
    else:
        mark_share(p, <const int64_t*>p.items, task)


cdef bint run_runs(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(runs_task, state, ceil_div((<Runs*>state).count, ITEMS_IN_A_TASK), threads)
    return True


def runs(cnp.ndarray items not None, cnp.ndarray order, bint wants_inverse):
    """The results' size depends on the values, so this runs its job: once to count, and once to fill them in."""
    cdef Py_ssize_t count = cnp.PyArray_SIZE(items), tasks = ceil_div(count, ITEMS_IN_A_TASK), i
    if items.ndim != 1 or not count or not is_ordered(items) or not (order is None or is_row_of(order, INT64, count)):
        return None
    cdef cnp.ndarray before = new_lines(items, 0, tasks + 1, INT64)
    cdef Job job = new_job(run_runs, sizeof(Runs), None)
    cdef Runs* p = <Runs*>job.state
    p[0] = Runs(items.data, NULL, <int64_t*>before.data, NULL, NULL, NULL, count, storage_of(items))
    p.order, p.before[0], job.threads = <int64_t*>data_of(order), 0, threads_for(count)
    job.run()
    for i in range(tasks):
        p.before[i + 1] += p.before[i]
    cdef cnp.ndarray values = new_lines(items, 0, p.before[tasks], p.storage)
    cdef cnp.ndarray starts = new_lines(items, 0, p.before[tasks] + 1, INT64)
    cdef cnp.ndarray inverse = new_lines(items, 0, count, INT64) if wants_inverse else None
    p.values, p.starts, p.inverse = values.data, <int64_t*>starts.data, <int64_t*>data_of(inverse)
    p.starts[p.before[tasks]] = count
    job.run()
    return values, starts, inverse


cdef void tally_task(void* state, Py_ssize_t part, int _worker) noexcept nogil:
    cdef Tally p = (<Tally*>state)[0]
    cdef char* bins = p.bins + part * p.size * 8
    cdef Py_ssize_t i, start = p.count * part // p.parts, stop = p.count * (part + 1) // p.parts
    cdef int64_t label
    memset(bins, 0, p.size * 8)
    for i in range(start, stop if p.weights == NULL else 0):
        label = p.labels[i]
        if <size_t>label >= <size_t>p.size:
            (<Tally*>state).declined = True
            return
        (<int64_t*>bins)[label] += 1
    for i in range(start, stop if p.weights else 0):
        label = p.labels[i]
        if <size_t>label >= <size_t>p.size:
            (<Tally*>state).declined = True
            return
        (<double*>bins)[label] += read_real(p.weights, i, p.is_double)


cdef bint run_tally(void* state, char* scratch, int threads) noexcept nogil:
    cdef Tally p = (<Tally*>state)[0]
    cdef char* out = p.bins
    cdef Py_ssize_t part, i
    p.bins = scratch if p.parts > 1 else out
    run_tasks(tally_task, &p, p.parts, threads)
    if p.parts > 1:
        memset(out, 0, p.size * 8)
    for part in range(p.parts if p.parts > 1 else 0):
        for i in range(p.size):
            if p.weights:
                (<double*>out)[i] += (<double*>scratch)[part * p.size + i]
            else:
                (<int64_t*>out)[i] += (<int64_t*>scratch)[part * p.size + i]
    return not p.declined


def tally(cnp.ndarray labels not None, cnp.ndarray weights, Py_ssize_t size):
    """The labels are C-ordered int64, and the weights float32 or float64."""
    cdef Py_ssize_t count = cnp.PyArray_SIZE(labels)
    cdef bint is_double = weights is not None and storage_of(weights) == FLOAT64
    if not is_row_of(labels, INT64, count) or size <= 0:
        return None
    if weights is not None and not is_row_of(weights, FLOAT64 if is_double else FLOAT32, count):
        return None
    cdef cnp.ndarray out = new_stored(1, &size, labels, INT64 if weights is None else FLOAT64)
    cdef Py_ssize_t parts = max(1, min(<Py_ssize_t>MOST_TALLIES, count // max(<Py_ssize_t>ITEMS_IN_A_TASK, 8 * size)))
    cdef Job job = new_job(run_tally, sizeof(Tally), (labels, weights, out))
    (<Tally*>job.state)[0] = Tally(
        <int64_t*>labels.data, data_of(weights), out.data, count, size, parts, is_double, False
    )
    job.result, job.threads, job.scratch_bytes = out, threads_for(count), parts * size * 8 if parts > 1 else 0
    return job
