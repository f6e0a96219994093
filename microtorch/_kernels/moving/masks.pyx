"""Where a mask holds, where repeated slices come from, and the triangles of matrices."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport MOST_AXES, ceil_div, quotient
from microtorch._kernels.elementwise.walks cimport size_of
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.moving.views cimport holds_objects
from microtorch._kernels.runtime cimport TASKS_A_THREAD, run_tasks, threads_for

cnp.import_array()

cdef enum:
    STRETCH = 1 << 14  # elements of a mask in a task: a few microseconds of work
    LISTED = 512  # positions that are found before they are written out: they stay in the level 1 cache

cdef int64_t MOST_REPEATS = 1 << 60  # more than any memory holds, and too few to overflow
cdef uint64_t LOW_BITS = 0x7f7f7f7f7f7f7f7f, ONES = 0x0101010101010101

cdef struct MaskSearch:
    const uint8_t* mask
    int64_t* starts  # for each stretch, how many elements hold before it, and then how many do in all
    char* found
    Py_ssize_t size, row_bytes
    int rank
    Py_ssize_t shape[MOST_AXES]


cdef void count_task(void* state, Py_ssize_t stretch, int _worker) noexcept nogil:
    cdef const MaskSearch* s = <MaskSearch*>state
    cdef Py_ssize_t i = stretch * STRETCH, stop = min(i + STRETCH, s.size), count = 0
    cdef uint64_t word = 0
    while i + 8 <= stop:
        memcpy(&word, s.mask + i, 8)
        word = (((word & LOW_BITS) + LOW_BITS) | word) >> 7 & ONES  # each byte becomes 1, unless it is 0
        count, i = count + (word * ONES >> 56), i + 8  # the product's top byte is the sum of all eight
    while i < stop:
        count, i = count + (s.mask[i] != 0), i + 1
    s.starts[stretch + 1] = count


cdef bint run_count(void* state, char* _scratch, int threads) noexcept nogil:
    cdef const MaskSearch* s = <MaskSearch*>state
    cdef Py_ssize_t stretch, stretches = ceil_div(s.size, STRETCH)
    run_tasks(count_task, state, stretches, threads)
    s.starts[0] = 0
    for stretch in range(stretches):
        s.starts[stretch + 1] += s.starts[stretch]
    return True


cdef Py_ssize_t list_true(const uint8_t* mask, Py_ssize_t i, Py_ssize_t stop, int64_t* positions) noexcept nogil:
    """List and count the positions that hold. Whether one does cannot be predicted, so it decides no branch."""
    cdef Py_ssize_t count = 0, j
    cdef uint64_t words[4]
    while i < stop:
        if i + 32 <= stop:
            memcpy(words, mask + i, 32)
            if not (words[0] | words[1] | words[2] | words[3]):
                i += 32
                continue
        for j in range(i, min(i + 32, stop)):
            positions[count] = j
            count += mask[j] != 0
        i += 32
    return count


cdef void find_task(void* state, Py_ssize_t stretch, int _worker) noexcept nogil:
    cdef const MaskSearch* s = <MaskSearch*>state
    cdef int64_t positions[LISTED]
    cdef int64_t row[MOST_AXES]  # the coordinates of the row that starts at `row_start`
    cdef int rank = s.rank, d
    cdef Py_ssize_t start = stretch * STRETCH, stop = min(start + STRETCH, s.size), width = s.shape[rank - 1]
    cdef Py_ssize_t left = s.starts[stretch + 1] - s.starts[stretch], row_start = -width, count, rest, i
    cdef char* out = s.found + s.starts[stretch] * s.row_bytes
    while start < stop and left:
        count = min(left, list_true(s.mask, start, min(start + LISTED, stop), positions))
        start, left = start + LISTED, left - count
        for i in range(count if s.row_bytes == 4 else 0):
            (<int32_t*>out)[i] = positions[i]
        for i in range(count if s.row_bytes > 4 else 0):
            if positions[i] >= row_start + width:
                rest = quotient(positions[i], width)
                row_start = rest * width
                for d in range(rank - 2, 0, -1):
                    row[d], rest = rest - quotient(rest, s.shape[d]) * s.shape[d], quotient(rest, s.shape[d])
                row[0] = rest
            # The two ends are apart because compilers make the loop a call of memcpy, which matrices then skip.
            (<int64_t*>out)[i * rank] = row[0]
            for d in range(1, rank - 1):
                (<int64_t*>out)[i * rank + d] = row[d]
            (<int64_t*>out)[(i + 1) * rank - 1] = positions[i] - row_start
        out += count * s.row_bytes
    memset(out, 0, left * s.row_bytes)  # none are left, unless another thread has changed the mask


cdef bint run_find(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(find_task, state, ceil_div((<MaskSearch*>state).size, STRETCH), threads)
    return True


def argwhere(cnp.ndarray mask not None, bint compact=False):
    """Return a row of coordinates for each element of a C-ordered mask that holds. It counts them, then lists them.

    With `compact`, a vector's are int32 if they fit.
    """
    if cnp.PyArray_TYPE(mask) != cnp.NPY_BOOL or not cnp.PyArray_IS_C_CONTIGUOUS(mask) or not mask.ndim:
        return None
    cdef Py_ssize_t shape[2]
    shape[0], shape[1] = ceil_div(size_of(mask), STRETCH) + 1, mask.ndim
    cdef cnp.ndarray starts = cnp.PyArray_EMPTY(1, <cnp.npy_intp*>shape, cnp.NPY_INT64, False)
    cdef Job job = new_job(run_count, sizeof(MaskSearch), (mask, starts))
    cdef MaskSearch* s = <MaskSearch*>job.state
    s.mask, s.starts, s.size, s.rank = <uint8_t*>mask.data, <int64_t*>starts.data, size_of(mask), mask.ndim
    memcpy(s.shape, mask.shape, mask.ndim * sizeof(Py_ssize_t))
    job.threads = threads_for(s.size / 8.0)
    job.run()
    shape[0] = s.starts[shape[0] - 1]
    compact = compact and s.rank == 1 and not s.size >> 31
    cdef cnp.ndarray found = cnp.PyArray_EMPTY(2, <cnp.npy_intp*>shape, cnp.NPY_INT32 if compact else cnp.NPY_INT64, 0)
    s.found, s.row_bytes, job.runner, job.result = found.data, 4 if compact else 8 * s.rank, run_find, found
    job.threads = threads_for(s.size / 8.0 + shape[0] * s.rank)
    return job.run()


def repeated_indices(cnp.ndarray counts not None):
    """Return each index of a vector as often as its count says."""
    if counts.ndim != 1:
        return None
    cdef cnp.ndarray private = np.array(counts, np.int64)  # no other thread can change it between the two passes
    cdef const int64_t* each = <int64_t*>private.data
    cdef Py_ssize_t i, j, total = 0
    for i in range(private.shape[0]):
        if not 0 <= each[i] < MOST_REPEATS - total:
            return None
        total += each[i]
    cdef cnp.ndarray out = np.empty(total + 4, np.int64)
    cdef int64_t* place = <int64_t*>out.data
    for i in range(private.shape[0]):
        place[0] = place[1] = place[2] = place[3] = i  # so that small counts, which vary, decide no branch
        for j in range(4, each[i]):
            place[j] = i
        place += each[i]
    return out[:total]


cdef struct Triangles:
    char* out
    const char* source
    Py_ssize_t all_rows, rows, columns, itemsize, diagonal, share
    bint lower


cdef void triangle_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Triangles* t = <Triangles*>state
    cdef Py_ssize_t first = task * t.share, row = first % t.rows, pitch = t.columns * t.itemsize, i, edge, kept, size
    for i in range(first, min(first + t.share, t.all_rows)):
        edge = min(max(row + t.diagonal + t.lower, 0), t.columns) * t.itemsize
        kept, size = 0 if t.lower else edge, edge if t.lower else pitch - edge
        if size and t.source != t.out:
            memcpy(t.out + i * pitch + kept, t.source + i * pitch + kept, size)
        if size < pitch:
            memset(t.out + i * pitch + (edge if t.lower else 0), 0, pitch - size)
        row = row + 1 if row + 1 < t.rows else 0


cdef bint run_triangles(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(triangle_task, state, ceil_div((<Triangles*>state).all_rows, (<Triangles*>state).share), threads)
    return True


def triangle(cnp.ndarray x not None, diagonal, bint lower, cnp.ndarray out not None):
    """Prepare, in `out`, each matrix's lower or upper triangle. Both arrays are C-ordered, and they may be one."""
    if x.ndim < 2 or not size_of(x) or not cnp.PyArray_IS_C_CONTIGUOUS(x) or not cnp.PyArray_ISCARRAY(out):
        return None
    if not cnp.PyArray_SAMESHAPE(x, out) or not cnp.PyArray_EquivArrTypes(x, out) or holds_objects(x):
        return None
    cdef Job job = new_job(run_triangles, sizeof(Triangles), (x, out))
    cdef Triangles* t = <Triangles*>job.state
    t.out, t.source, t.itemsize, t.lower = out.data, x.data, cnp.PyArray_ITEMSIZE(x), lower
    t.rows, t.columns = x.shape[x.ndim - 2], x.shape[x.ndim - 1]
    t.diagonal, t.all_rows = min(max(diagonal, -t.rows), t.columns), size_of(x) // t.columns
    job.result, job.threads = out, threads_for(t.all_rows * (8 + t.columns * t.itemsize / 24.0))
    t.share = ceil_div(t.all_rows, TASKS_A_THREAD * job.threads)
    return job
