"""Between coordinates and compressed rows: sorting entries, and finding the row of each or the entries of each row."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

from microtorch._kernels.arrays cimport MOST_AXES
from microtorch._kernels.jobs cimport Job, Runner, new_job
from microtorch._kernels.runtime cimport threads_for
from microtorch._kernels.sparse.csr cimport Csr, new_vector, read_structure

cnp.import_array()

cdef enum:
    DIGIT_BITS = 10  # for each pass of the radix sort. A cache line for each digit then fits the level 2 cache easily
    FEWEST_BY_RADIX = 64  # entries. Fewer are inserted one by one sooner than the digits' counts are cleared
    ENTRY_NANOSECONDS = 2  # an estimate. These jobs use one thread, but a long one frees the GIL

cdef struct Numbers:  # a vector of int64
    const char* data
    Py_ssize_t step

cdef struct KeyedEntry:
    uint64_t key  # its position in the flattened tensor
    Py_ssize_t source

cdef struct PatternCall:
    Csr rows
    Py_ssize_t entries, rank
    int64_t* out
    int64_t* places
    int64_t* distinct  # how many are, and whether any has moved
    Numbers coordinates[MOST_AXES]
    uint64_t extents[MOST_AXES]


cdef inline int64_t number_at(Numbers numbers, Py_ssize_t i) noexcept nogil:
    return (<const int64_t*>(numbers.data + i * numbers.step))[0]


cdef bint read_numbers(Numbers* numbers, cnp.ndarray array, Py_ssize_t length) noexcept:
    if array is None or array.ndim != 1 or array.shape[0] != length or cnp.PyArray_TYPE(array) != cnp.NPY_INT64:
        return False
    numbers[0] = Numbers(array.data, array.strides[0])
    return cnp.PyArray_ISALIGNED(array) and cnp.PyArray_ISNOTSWAPPED(array)


cdef Job job_for(Runner runner, Py_ssize_t entries, cnp.ndarray out, operands):
    cdef Job job = new_job(runner, sizeof(PatternCall), (operands, out))
    (<PatternCall*>job.state).entries, (<PatternCall*>job.state).out = entries, <int64_t*>out.data
    job.threads, job.result = threads_for(ENTRY_NANOSECONDS * <double>entries), out
    return job


cdef bint run_row_numbers(void* state, char* _scratch, int _threads) noexcept nogil:
    """Mark where each row starts, and carry the marks forward: a loop over each row would mispredict its end."""
    cdef Csr rows = (<PatternCall*>state).rows
    cdef int64_t* out = (<PatternCall*>state).out
    cdef Py_ssize_t i
    cdef int64_t row = 0
    memset(out, 0, rows.entries * sizeof(int64_t))
    for i in range(rows.count):
        if rows.pointers[i] < rows.entries:
            out[rows.pointers[i]] = i
    for i in range(rows.entries):
        out[i] = row = max(row, out[i])
    return True


def row_numbers(rows):
    """Prepare the reference's method of this name."""
    cdef Csr matrix
    if not rows.fits_int32:
        return None
    read_structure(&matrix, rows)
    cdef Job job = job_for(run_row_numbers, matrix.entries, new_vector(matrix.entries, cnp.NPY_INT64), rows)
    (<PatternCall*>job.state).rows = matrix
    return job


cdef bint run_pointers(void* state, char* _scratch, int _threads) noexcept nogil:
    cdef const PatternCall* call = <PatternCall*>state
    cdef Numbers rows = call.coordinates[0]
    cdef int64_t* pointers = call.out
    cdef uint64_t count = call.extents[0], row
    cdef Py_ssize_t i
    cdef int64_t end = 0
    memset(pointers, 0, (count + 1) * sizeof(int64_t))
    for i in range(call.entries):
        row = number_at(rows, i)
        if row >= count:
            return False
        pointers[row + 1] = i + 1
    for i in range(<Py_ssize_t>count + 1):
        pointers[i] = end = max(end, pointers[i])
    return True


def row_pointers(cnp.ndarray rows not None, Py_ssize_t count):
    """Prepare the reference's method of this name."""
    cdef Numbers numbers
    if not (0 <= count < 0x7FFFFFFF and read_numbers(&numbers, rows, cnp.PyArray_SIZE(rows))):
        return None
    cdef Job job = job_for(run_pointers, rows.shape[0], new_vector(count + 1, cnp.NPY_INT64), rows)
    (<PatternCall*>job.state).coordinates[0], (<PatternCall*>job.state).extents[0] = numbers, count
    return job


cdef KeyedEntry* sort_keys(KeyedEntry* entries, KeyedEntry* spare, Py_ssize_t count, uint64_t bits) noexcept nogil:
    """Sort entries whose keys have at most these bits set, and return whichever of the two buffers holds them."""
    cdef Py_ssize_t starts[1 << DIGIT_BITS]
    cdef Py_ssize_t i, j, total
    cdef uint64_t mask = (1 << DIGIT_BITS) - 1
    cdef int shift = 0
    cdef KeyedEntry entry
    if count < FEWEST_BY_RADIX:
        for i in range(1, count):
            entry, j = entries[i], i
            while j and entries[j - 1].key > entry.key:
                entries[j] = entries[j - 1]
                j -= 1
            entries[j] = entry
        return entries
    while shift < 64 and bits >> shift:
        memset(starts, 0, sizeof(starts))
        for i in range(count):
            starts[entries[i].key >> shift & mask] += 1
        total = 0
        for j in range(1 << DIGIT_BITS):
            starts[j], total = total, total + starts[j]
        for i in range(count):
            j = entries[i].key >> shift & mask
            spare[starts[j]] = entries[i]
            starts[j] += 1
        entries, spare, shift = spare, entries, shift + DIGIT_BITS
    return entries


cdef bint run_sorting(void* state, char* scratch, int _threads) noexcept nogil:
    cdef const PatternCall* call = <PatternCall*>state
    cdef KeyedEntry* entries = <KeyedEntry*>scratch
    cdef Py_ssize_t count = call.entries, i, axis, distinct = 0
    cdef uint64_t key, bits = 0, previous = 0
    cdef bint in_order = True
    for i in range(count):
        key = 0
        for axis in range(call.rank):
            key = key * call.extents[axis] + number_at(call.coordinates[axis], i)
        in_order &= i == 0 or key > previous
        entries[i], bits, previous = KeyedEntry(key, i), bits | key, key
    if not in_order:
        entries = sort_keys(entries, entries + count, count, bits)
    for i in range(count):
        distinct += i == 0 or entries[i].key != entries[i - 1].key
        call.places[entries[i].source] = distinct - 1
        for axis in range(call.rank):
            call.out[axis * count + distinct - 1] = number_at(call.coordinates[axis], entries[i].source)
    call.distinct[0], call.distinct[1] = distinct, not in_order
    return True


def sort_entries(tuple coordinates not None, tuple shape not None):
    """Do the reference's method of this name. Its result's size depends on the values, so this runs its job."""
    cdef Py_ssize_t rank = len(shape), axis
    if not 0 < rank == len(coordinates) <= MOST_AXES:
        return None
    cdef Py_ssize_t count = len(coordinates[0])
    cdef int64_t distinct[2]
    cdef cnp.ndarray places = new_vector(count, cnp.NPY_INT64)
    cdef Job job = job_for(run_sorting, count, new_vector(rank * count, cnp.NPY_INT64), coordinates)
    cdef PatternCall* call = <PatternCall*>job.state
    call.rank, call.places, call.distinct = rank, <int64_t*>places.data, distinct
    for axis in range(rank):
        call.extents[axis] = shape[axis]
        if not read_numbers(&call.coordinates[axis], coordinates[axis], count):
            return None
    job.scratch_bytes = 2 * count * sizeof(KeyedEntry)
    found = job.run().reshape(rank, count)
    return found if distinct[0] == count else found[:, :distinct[0]].copy(), places if distinct[1] else None
