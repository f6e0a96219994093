"""CSR matrices with one another: transposition, the union of two patterns, and products.

Where a result's size is unknown, one job counts or bounds each row's entries and a second fills them in. The first
reads only patterns, which never change, so it runs while the second is being prepared.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memmove, memset

from microtorch._kernels.arrays cimport round_up
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for
from microtorch._kernels.sparse.csr cimport Csr, is_number, new_vector, number, read_matrix, read_structure, share_start

cnp.import_array()


cdef extern from * nogil:
    int lowest_bit "__builtin_ctzll"(uint64_t word)
    void prefetch "__builtin_prefetch"(const void* address)


cdef extern from "reducing/ranks.h" nogil:
    const Py_ssize_t MOST_RANKED
    void sort_by_rank(int32_t* items, Py_ssize_t count)


cdef extern from "sparse/crowded.h" nogil:
    ctypedef Py_ssize_t (*CrowdedKernel)(const Csr*, Py_ssize_t, const Csr*, char*, int32_t*, char*) noexcept nogil
    const CrowdedKernel* crowded_kernels[3][2]

cdef enum:
    CROWDED = 64  # columns for each term of a row, at most, for scanning every column to beat sorting the terms
    MOST_GUESSED = 1 << 24  # entries that a product may be given room for without counting: 128 MiB in float32
    SPILL = 8  # `list_bits` may write up to this many items past the last
    TERM_NANOSECONDS = 2  # an estimate for one entry or multiplication, each of which is a load and store at random

cdef struct Workspace:  # belongs to one thread, and has an element for each column
    char* sums
    int32_t* seen  # one more than the last row that met this column, or zero
    int32_t* items  # the columns of the current row, followed by room for sorting them
    uint64_t* bits  # a bit for each column, followed by room for sorting; all clear between rows

cdef struct SparsePair
ctypedef void (*RowLoop)(const SparsePair*, Py_ssize_t, Py_ssize_t, Workspace*) noexcept nogil

cdef struct SparsePair:
    Csr a, b, mask
    RowLoop loop
    int type_number, parts
    Py_ssize_t count, width, itemsize  # the rows; and the columns of a workspace, and the size of each of its sums
    const int64_t* work  # running totals over the rows, by which threads share them out
    const int64_t* room  # running totals of the most entries that a row of a product can have
    char* workspaces
    int64_t* pointers  # this and the rest are the results
    int32_t* indices
    char* values
    int64_t* a_places
    int64_t* b_places


cdef void accumulate(int64_t* counts, Py_ssize_t length) noexcept nogil:
    """Turn the counts that follow the first element into running totals from zero."""
    cdef Py_ssize_t i
    counts[0] = 0
    for i in range(length):
        counts[i + 1] += counts[i]


cdef bint run_transpose(void* state, char* _scratch, int _threads) noexcept nogil:
    """A counting sort of the entries by column."""
    cdef SparsePair pair = (<SparsePair*>state)[0]
    cdef Csr a = pair.a
    cdef int64_t* cursors = pair.pointers + 1  # each moves from its row's start to its end, which is the next's start
    cdef Py_ssize_t i, p, place
    memset(pair.pointers, 0, (a.width + 2) * sizeof(int64_t))
    for p in range(a.entries):
        cursors[a.indices[p] + 1] += 1
    accumulate(cursors, a.width)
    for i in range(a.count):
        for p in range(a.pointers[i], a.pointers[i + 1]):
            place = cursors[a.indices[p]]
            cursors[a.indices[p]] = place + 1
            pair.indices[place], pair.a_places[place] = i, p
    return True


def transpose(rows):
    """Prepare the pointers and indices of the transpose, and for each of its entries the one that it was."""
    cdef Csr a
    read_structure(&a, rows)
    cdef cnp.ndarray pointers = new_vector(a.width + 2, cnp.NPY_INT64)
    cdef cnp.ndarray indices = new_vector(a.entries, cnp.NPY_INT32), order = new_vector(a.entries, cnp.NPY_INT64)
    cdef Job job = new_job(run_transpose, sizeof(SparsePair), (rows, pointers, indices, order))
    cdef SparsePair* pair = <SparsePair*>job.state
    pair.a, pair.pointers = a, <int64_t*>pointers.data
    pair.indices, pair.a_places = <int32_t*>indices.data, <int64_t*>order.data
    job.threads = threads_for(TERM_NANOSECONDS * <double>a.entries)  # only one is used, but a long job frees the GIL
    job.result = pointers[:a.width + 1], indices, order
    return job


cdef inline Py_ssize_t first_row(const SparsePair* pair, Py_ssize_t part) noexcept nogil:
    return share_start(pair.work, pair.count, part, pair.parts)


cdef inline Py_ssize_t workspace_bytes(const SparsePair* pair) noexcept nogil:
    """For each column: four bits, one `seen`, two `items` and a sum."""
    return pair.width // 2 + pair.width * (3 * sizeof(int32_t) + pair.itemsize)


cdef void rows_task(void* state, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const SparsePair* pair = <SparsePair*>state
    cdef Workspace space
    space.bits = <uint64_t*>(pair.workspaces + part * workspace_bytes(pair))
    space.seen = <int32_t*>space.bits + pair.width // 8
    space.items = space.seen + pair.width
    space.sums = <char*>(space.items + 2 * pair.width)
    memset(space.bits, 0, <char*>space.items - <char*>space.bits)
    pair.loop(pair, first_row(pair, part), first_row(pair, part + 1), &space)


cdef bint run_rows(void* state, char* scratch, int threads) noexcept nogil:
    cdef SparsePair pair = (<SparsePair*>state)[0]
    pair.workspaces = scratch
    run_tasks(rows_task, &pair, pair.parts, threads)
    return True


cdef Job job_over_rows(SparsePair* pair, RowLoop loop, Py_ssize_t width, Py_ssize_t itemsize, tuple held):
    """A job that shares out the rows by their work, and gives each thread a workspace for `width` columns."""
    # With a multiple of 128 columns, each of a workspace's arrays starts on a cache line.
    pair.loop, pair.width, pair.itemsize = loop, round_up(width + 8 * SPILL, 128), itemsize
    # Each further thread has a workspace to clear, which counts against having it.
    pair.parts = threads_for(TERM_NANOSECONDS * <double>(pair.work[pair.count] + pair.count) - width)
    cdef Job job = new_job(run_rows, sizeof(SparsePair), held)
    (<SparsePair*>job.state)[0] = pair[0]
    job.threads, job.scratch_bytes = pair.parts, pair.parts * workspace_bytes(pair)
    return job


cdef cnp.ndarray count_entries(SparsePair* pair, RowLoop count, Py_ssize_t width):
    """Run a loop that counts each row's entries, and return the pointers that follow from the counts."""
    cdef cnp.ndarray pointers = new_vector(pair.count + 1, cnp.NPY_INT64)
    pair.pointers = <int64_t*>pointers.data
    job_over_rows(pair, count, width, 0, ()).run()
    accumulate(pair.pointers, pair.count)
    return pointers


cdef inline void merge(const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, bint fills) noexcept nogil:
    """Merge each row of A with that of B, to count its entries or, once they are counted, to fill them in."""
    cdef Csr a = pair.a, b = pair.b
    cdef Py_ssize_t i, p, q, place
    cdef int32_t left, right
    for i in range(first, last):
        p, q, place = a.pointers[i], b.pointers[i], pair.pointers[i] if fills else 0
        while p < a.pointers[i + 1] and q < b.pointers[i + 1]:
            left, right = a.indices[p], b.indices[q]
            if fills:  # to spare a branch, the larger gets this place too; its own turn will put that right
                pair.indices[place], pair.a_places[p], pair.b_places[q] = min(left, right), place, place
            p, q, place = p + (left <= right), q + (right <= left), place + 1
        if not fills:
            pair.pointers[i + 1] = place + a.pointers[i + 1] - p + b.pointers[i + 1] - q
            continue
        for p in range(p, a.pointers[i + 1]):
            pair.indices[place], pair.a_places[p], place = a.indices[p], place, place + 1
        for q in range(q, b.pointers[i + 1]):
            pair.indices[place], pair.b_places[q], place = b.indices[q], place, place + 1


cdef void count_union(const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, Workspace* _space) noexcept nogil:
    merge(pair, first, last, False)


cdef void fill_union(const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, Workspace* _space) noexcept nogil:
    merge(pair, first, last, True)


def union(a, b):
    """Prepare the pointers and indices of the entries that are in either matrix, and the places of each one's."""
    cdef SparsePair pair
    read_structure(&pair.a, a)
    read_structure(&pair.b, b)
    if pair.a.count != pair.b.count:
        raise ValueError("the matrices differ in shape")
    cdef cnp.ndarray work = a.pointers + b.pointers
    pair.count, pair.work = pair.a.count, <int64_t*>work.data
    pointers = count_entries(&pair, count_union, 0)
    cdef cnp.ndarray indices = new_vector(pair.pointers[pair.count], cnp.NPY_INT32)
    cdef cnp.ndarray a_places = new_vector(pair.a.entries, cnp.NPY_INT64)
    cdef cnp.ndarray b_places = new_vector(pair.b.entries, cnp.NPY_INT64)
    pair.indices = <int32_t*>indices.data
    pair.a_places, pair.b_places = <int64_t*>a_places.data, <int64_t*>b_places.data
    result = pointers, indices, a_places, b_places
    cdef Job job = job_over_rows(&pair, fill_union, 0, 0, (a, b, work, result))
    job.result = result
    return job


cdef inline bint pop_bit(uint64_t* word, int32_t base, int32_t* out) noexcept nogil:
    """Clear the lowest set bit and write its position. If there is none, write anything, and return false."""
    cdef uint64_t before = word[0]
    out[0], word[0] = base + lowest_bit(before | (<uint64_t>1 << 63)), before & (before - 1)
    return before != 0


cdef inline void set_bit(uint64_t* bits, Py_ssize_t position) noexcept nogil:
    bits[position >> 6] |= <uint64_t>1 << (position & 63)


cdef int32_t* list_bits(uint64_t* bits, Py_ssize_t words, int32_t* out) noexcept nogil:
    """List the positions of the set bits, and clear them. Taking six at a time leaves few branches to mispredict."""
    cdef uint64_t word
    cdef Py_ssize_t i, found
    for i in range(words):
        word, bits[i] = bits[i], 0
        while word:
            found = pop_bit(&word, 64 * i, out)
            found += pop_bit(&word, 64 * i, out + 1)
            found += pop_bit(&word, 64 * i, out + 2)
            found += pop_bit(&word, 64 * i, out + 3)
            found += pop_bit(&word, 64 * i, out + 4)
            found += pop_bit(&word, 64 * i, out + 5)
            out += found
    return out


cdef void sort_distinct(int32_t* items, Py_ssize_t count, Py_ssize_t limit, uint64_t* bits) noexcept nogil:
    """Sort distinct numbers below `limit` in linear time: set their bits, and read the words back in order.

    Where most words stay empty, those that do not are listed after the items, and sorted in the same way.
    """
    cdef Py_ssize_t words = limit // 64 + 1, used = 0, i
    cdef int32_t* listed = items + count + SPILL
    cdef uint64_t word
    if count <= MOST_RANKED:
        sort_by_rank(items, count)
    elif words <= 2 * count:
        for i in range(count):
            set_bit(bits, items[i])
        list_bits(bits, words, items)
    else:
        for i in range(count):
            listed[used] = items[i] >> 6
            used += bits[items[i] >> 6] == 0
            set_bit(bits, items[i])
        sort_distinct(listed, used, words, bits + words)
        for i in range(used):
            word, bits[listed[i]] = bits[listed[i]], 0
            while word:
                items += pop_bit(&word, listed[i] * 64, items)


# The loops below take a row's columns four at a time, and read all four before they write any, so that no load waits
# on a store. Past the row's end they take its last column again, which then gets the same value twice.
cdef struct Four:
    Py_ssize_t at[4]
    Py_ssize_t column[4]


cdef inline Four four_from(const int32_t* indices, Py_ssize_t q, Py_ssize_t end) noexcept nogil:
    cdef Four f
    f.at[0], f.at[1], f.at[2], f.at[3] = q, min(q + 1, end - 1), min(q + 2, end - 1), min(q + 3, end - 1)
    f.column[0], f.column[1] = indices[f.at[0]], indices[f.at[1]]
    f.column[2], f.column[3] = indices[f.at[2]], indices[f.at[3]]
    return f


cdef inline void fetch_ahead(const Csr* a, Py_ssize_t p, const Csr* b, Py_ssize_t itemsize) noexcept nogil:
    """Start loading the row of B that A will name four entries on, and the pointer to the one twelve entries on."""
    cdef Py_ssize_t q = b.pointers[a.indices[min(p + 4, a.entries - 1)]]
    prefetch(b.pointers + a.indices[min(p + 12, a.entries - 1)])
    prefetch(b.indices + q)
    prefetch(b.indices + q + 15)
    if itemsize:
        prefetch(b.values + q * itemsize)
        prefetch(b.values + q * itemsize + 63)


cdef inline Py_ssize_t list_new(const Four* f, int32_t* seen, Py_ssize_t row, int32_t* out) noexcept nogil:
    """List and count the columns that this row meets for the first time. A repeat of the last column adds none."""
    cdef Py_ssize_t one = seen[f.column[0]] <= row
    cdef Py_ssize_t two = one + ((seen[f.column[1]] <= row) & (f.at[1] - f.at[0]))
    cdef Py_ssize_t three = two + ((seen[f.column[2]] <= row) & (f.at[2] - f.at[1]))
    cdef Py_ssize_t four = three + ((seen[f.column[3]] <= row) & (f.at[3] - f.at[2]))
    seen[f.column[0]] = seen[f.column[1]] = seen[f.column[2]] = seen[f.column[3]] = row + 1
    if out != NULL:
        out[0], out[one], out[two], out[three] = f.column[0], f.column[1], f.column[2], f.column[3]
    return four


cdef void count_product(const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, Workspace* space) noexcept nogil:
    cdef Csr a = pair.a, b = pair.b
    cdef int32_t* seen = space.seen
    cdef Py_ssize_t i, p, q, end, count
    cdef Four f
    for i in range(first, last):
        count = 0
        for p in range(a.pointers[i], a.pointers[i + 1]):
            fetch_ahead(&a, p, &b, 0)
            end = b.pointers[a.indices[p] + 1]
            for q in range(b.pointers[a.indices[p]], end, 4):
                f = four_from(b.indices, q, end)
                count += list_new(&f, seen, i, NULL)
        pair.pointers[i + 1] = count


cdef inline void add_four(const Four* f, number factor, const number* values, number* sums) noexcept nogil:
    sums[f.column[0]], sums[f.column[1]], sums[f.column[2]], sums[f.column[3]] = (
        sums[f.column[0]] + factor * values[f.at[0]],
        sums[f.column[1]] + factor * values[f.at[1]],
        sums[f.column[2]] + factor * values[f.at[2]],
        sums[f.column[3]] + factor * values[f.at[3]],
    )


cdef inline void move_out(number* sums, const int32_t* columns, Py_ssize_t count, number* out) noexcept nogil:
    """Copy the sums of these columns, and reset them to minus zero, which crowded.h takes for untouched."""
    cdef Py_ssize_t p
    cdef Four f
    for p in range(count):
        out[p] = sums[columns[p]]
    for p in range(0, count, 4):
        f = four_from(columns, p, count)
        sums[f.column[0]] = sums[f.column[1]] = sums[f.column[2]] = sums[f.column[3]] = -0.0


cdef void sum_rows(
    const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, Workspace* space, number* out
) noexcept nogil:
    """Gustavson's algorithm: each row is a sum of rows of B, collected in a dense one.

    The rows follow one another from where the first has room, and their lengths are left in `pointers`.
    """
    cdef Csr a = pair.a, b = pair.b
    cdef number* sums = <number*>space.sums
    cdef int32_t* seen = space.seen
    cdef int32_t* items = space.items
    cdef uint64_t* bits = space.bits
    cdef Py_ssize_t words = b.width // 64 + 1, i, p, q, end, count, start = pair.room[first]
    cdef bint is_full
    cdef number factor
    cdef Four f
    cdef CrowdedKernel crowded = NULL
    if number is float or number is double:
        crowded = crowded_kernels[instruction_set()][sizeof(number) // 8][0]
    for i in range(pair.width):
        sums[i] = -0.0
    for i in range(first, last):
        if crowded != NULL and b.width <= CROWDED * (pair.room[i + 1] - pair.room[i]):
            pair.pointers[i + 1] = crowded(&a, i, &b, space.sums, pair.indices + start, <char*>(out + start))
            start += pair.pointers[i + 1]
            continue
        count = 0
        is_full = words <= 2 * (pair.room[i + 1] - pair.room[i])  # so scanning all the bits beats keeping a list
        for p in range(a.pointers[i], a.pointers[i + 1]):
            fetch_ahead(&a, p, &b, sizeof(number))
            factor, end = (<number*>a.values)[p], b.pointers[a.indices[p] + 1]
            for q in range(b.pointers[a.indices[p]], end, 4):
                f = four_from(b.indices, q, end)
                add_four(&f, factor, <number*>b.values, sums)
                if is_full:
                    set_bit(bits, f.column[0])
                    set_bit(bits, f.column[1])
                    set_bit(bits, f.column[2])
                    set_bit(bits, f.column[3])
                else:
                    count += list_new(&f, seen, i, items + count)
        if is_full:
            count = list_bits(bits, words, items) - items
        else:
            sort_distinct(items, count, b.width, bits)
        memcpy(pair.indices + start, items, count * sizeof(int32_t))
        move_out(sums, items, count, out + start)
        pair.pointers[i + 1], start = count, start + count


cdef void mask_rows(
    const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, Workspace* space, number* out
) noexcept nogil:
    """Spread a row of A into a dense one, and take its dot product with each row of B that the mask names."""
    cdef Csr a = pair.a, b = pair.b, mask = pair.mask
    cdef number* row = <number*>space.sums
    cdef Py_ssize_t i, p, q
    cdef number total
    for i in range(first, last):
        for p in range(a.pointers[i], a.pointers[i + 1]):
            row[a.indices[p]], space.seen[a.indices[p]] = (<number*>a.values)[p], i + 1
        for p in range(mask.pointers[i], mask.pointers[i + 1]):
            fetch_ahead(&mask, p, &b, sizeof(number))
            total = 0
            for q in range(b.pointers[mask.indices[p]], b.pointers[mask.indices[p] + 1]):
                if space.seen[b.indices[q]] > i:
                    total = total + row[b.indices[q]] * (<number*>b.values)[q]
            out[p] = total


cdef void fill_values(
    const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, Workspace* space, number* out
) noexcept nogil:
    if pair.mask.pointers == NULL:
        sum_rows(pair, first, last, space, out)
    else:
        mask_rows(pair, first, last, space, out)


cdef void fill_product(const SparsePair* pair, Py_ssize_t first, Py_ssize_t last, Workspace* space) noexcept nogil:
    if pair.type_number == cnp.NPY_FLOAT32:
        fill_values(pair, first, last, space, <float*>pair.values)
    elif pair.type_number == cnp.NPY_FLOAT64:
        fill_values(pair, first, last, space, <double*>pair.values)
    elif pair.type_number == cnp.NPY_COMPLEX64:
        fill_values(pair, first, last, space, <float complex*>pair.values)
    else:
        fill_values(pair, first, last, space, <double complex*>pair.values)


cdef cnp.ndarray count_work(SparsePair* pair, const Csr* choices):
    """Running totals of the entries and multiplications in each row of `choices`, whose indices name rows of B."""
    cdef cnp.ndarray work = new_vector(choices.count + 1, cnp.NPY_INT64)
    cdef int64_t* totals = <int64_t*>work.data
    cdef Py_ssize_t i, p, total = 0
    totals[0] = 0
    for i in range(choices.count):
        for p in range(choices.pointers[i], choices.pointers[i + 1]):
            total += 1 + pair.b.pointers[choices.indices[p] + 1] - pair.b.pointers[choices.indices[p]]
        totals[i + 1] = total
    pair.count, pair.work = choices.count, totals
    return work


cdef int read_factors(SparsePair* pair, a, cnp.ndarray a_values, b, cnp.ndarray b_values) except -1:
    pair.type_number, pair.mask.pointers = cnp.PyArray_TYPE(a_values), NULL
    read_matrix(&pair.a, a, a_values, pair.type_number)
    return read_matrix(&pair.b, b, b_values, pair.type_number)


cdef cnp.ndarray find_room(SparsePair* pair):
    """Running totals that bound a product's rows: by their multiplications, or exactly if that would take too much."""
    cdef cnp.ndarray room = new_vector(pair.count + 1, cnp.NPY_INT64)
    cdef int64_t* totals = <int64_t*>room.data
    cdef Py_ssize_t i, products
    totals[0] = 0
    for i in range(pair.count):
        products = pair.work[i + 1] - pair.work[i] - (pair.a.pointers[i + 1] - pair.a.pointers[i])
        totals[i + 1] = totals[i] + min(products, pair.b.width)
    return room if totals[pair.count] <= MOST_GUESSED else count_entries(pair, count_product, pair.b.width)


cdef bint run_product(void* state, char* scratch, int threads) noexcept nogil:
    """Compute the rows, and then close the gaps that unused room has left between the threads' shares."""
    cdef const SparsePair* pair = <SparsePair*>state
    cdef Py_ssize_t size = pair.itemsize, part, first, start, count
    run_rows(state, scratch, threads)
    accumulate(pair.pointers, pair.count)
    for part in range(1, pair.parts):
        first = first_row(pair, part)
        start = pair.pointers[first]
        count = pair.pointers[first_row(pair, part + 1)] - start
        memmove(pair.indices + start, pair.indices + pair.room[first], count * sizeof(int32_t))
        memmove(pair.values + start * size, pair.values + pair.room[first] * size, count * size)
    return True


def multiply(a, cnp.ndarray a_values not None, b, cnp.ndarray b_values):
    """Prepare the pointers, indices and values of `A @ B`. The last two have unused room past the last pointer."""
    if not is_number(a_values):
        return None
    cdef SparsePair pair
    read_factors(&pair, a, a_values, b, b_values)
    if pair.a.width != pair.b.count:
        raise ValueError("the inner dimensions differ")
    work = count_work(&pair, &pair.a)
    cdef cnp.ndarray room = find_room(&pair), pointers = new_vector(pair.count + 1, cnp.NPY_INT64)
    pair.room, pair.pointers = <int64_t*>room.data, <int64_t*>pointers.data
    cdef cnp.ndarray indices = new_vector(pair.room[pair.count], cnp.NPY_INT32)
    cdef cnp.ndarray values = new_vector(pair.room[pair.count], pair.type_number)
    pair.indices, pair.values = <int32_t*>indices.data, values.data
    result = pointers, indices, values
    held = a, a_values, b, b_values, work, room, result
    cdef Job job = job_over_rows(&pair, fill_product, pair.b.width, cnp.PyArray_ITEMSIZE(values), held)
    job.runner, job.result = run_product, result
    return job


def masked_product(a, cnp.ndarray a_values not None, b, cnp.ndarray b_values, mask):
    """Prepare the elements of `A @ B.T` at the mask's entries."""
    if not is_number(a_values):
        return None
    cdef SparsePair pair
    read_factors(&pair, a, a_values, b, b_values)
    read_structure(&pair.mask, mask)
    if pair.a.width != pair.b.width or pair.mask.count != pair.a.count or pair.mask.width != pair.b.count:
        raise ValueError("the shapes do not match")
    work = count_work(&pair, &pair.mask)
    cdef cnp.ndarray values = new_vector(pair.mask.entries, pair.type_number)
    pair.values = values.data
    held = a, a_values, b, b_values, mask, work, values
    cdef Job job = job_over_rows(&pair, fill_product, pair.a.width, cnp.PyArray_ITEMSIZE(values), held)
    job.result = values
    return job
