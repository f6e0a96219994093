"""CSR matrices with one another: transposition, the union of two patterns, and products.

Where a result's size is unknown, one pass counts or bounds each row's entries and a second fills them in.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy, memmove

from microtorch._kernels.arrays cimport round_up
from microtorch._kernels.sparse.csr cimport Csr, new_vector, number, read_matrix, read_structure, share_start
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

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
    CROWDED = 64  # a row with a term for every so many columns, or more
    MOST_GUESSED = 1 << 24  # entries of a product for which we make room without counting them first
    SPILL = 8  # sorting may write this far past the last item

cdef struct Workspace:  # one thread's, with an element for each column; all zeros at first
    char* sums
    int32_t* seen  # one more than the last row that met this column
    int32_t* items
    uint64_t* bits

cdef struct Job
ctypedef void (*Pass)(const Job*, Py_ssize_t, Py_ssize_t, Workspace*) noexcept nogil

cdef struct Job:
    Csr a, b, mask
    Pass run
    int type_number, parts
    Py_ssize_t count, width, workspace_bytes
    const int64_t* work  # running totals over the rows
    const int64_t* room  # running totals of the most entries that a row of a product can have
    char* workspaces
    int64_t* pointers
    int32_t* indices
    char* values
    int64_t* a_places
    int64_t* b_places


cdef cnp.ndarray zeros(Py_ssize_t length, int type_number):
    return cnp.PyArray_ZEROS(1, <cnp.npy_intp*>&length, type_number, 0)


cdef void accumulate(int64_t* counts, Py_ssize_t length) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(length):
        counts[i + 1] += counts[i]


def transpose(rows):
    """The pointers and indices of the transpose, and for each of its entries the one that it was."""
    cdef Csr a
    read_structure(&a, rows)
    cdef cnp.ndarray pointers = zeros(a.width + 2, cnp.NPY_INT64)
    cdef cnp.ndarray indices = new_vector(a.entries, cnp.NPY_INT32), order = new_vector(a.entries, cnp.NPY_INT64)
    cdef int64_t* cursors = <int64_t*>pointers.data + 1  # each runs from its row's start to its end
    cdef Py_ssize_t i, p, place
    with nogil:
        for p in range(a.entries):
            cursors[a.indices[p] + 1] += 1
        accumulate(cursors, a.width)
        for i in range(a.count):
            for p in range(a.pointers[i], a.pointers[i + 1]):
                place = cursors[a.indices[p]]
                cursors[a.indices[p]] = place + 1
                (<int32_t*>indices.data)[place], (<int64_t*>order.data)[place] = i, p
    return pointers[:a.width + 1], indices, order


cdef void pass_task(void* argument, Py_ssize_t part, int _worker) noexcept nogil:
    cdef const Job* job = <Job*>argument
    cdef Workspace space
    space.bits = <uint64_t*>(job.workspaces + part * job.workspace_bytes)
    space.seen = <int32_t*>space.bits + job.width // 8
    space.items = space.seen + job.width
    space.sums = <char*>(space.items + 2 * job.width)
    job.run(
        job,
        share_start(job.work, job.count, part, job.parts),
        share_start(job.work, job.count, part + 1, job.parts),
        &space,
    )


cdef int run_pass(Job* job, Pass run, Py_ssize_t width, Py_ssize_t itemsize) except -1:
    """Share the rows by their work, giving each thread a workspace for `width` columns."""
    job.run, job.width = run, round_up(width + 8 * SPILL, 128)
    job.workspace_bytes = job.width // 2 + job.width * (3 * sizeof(int32_t) + itemsize)
    job.parts = threads_for(2.0 * (job.work[job.count] + job.count) - width)
    cdef cnp.ndarray workspaces = zeros(job.parts * job.workspace_bytes, cnp.NPY_UINT8)
    job.workspaces = workspaces.data
    run_tasks(pass_task, job, job.parts, job.parts)
    return 0


cdef cnp.ndarray count_entries(Job* job, Pass count, Py_ssize_t width):
    cdef cnp.ndarray pointers = zeros(job.count + 1, cnp.NPY_INT64)
    job.pointers = <int64_t*>pointers.data
    run_pass(job, count, width, 0)
    accumulate(job.pointers, job.count)
    return pointers


cdef inline void merge(const Job* job, Py_ssize_t first, Py_ssize_t last, bint fills) noexcept nogil:
    cdef Csr a = job.a, b = job.b
    cdef Py_ssize_t i, p, q, place
    cdef int32_t left, right
    for i in range(first, last):
        p, q, place = a.pointers[i], b.pointers[i], job.pointers[i] if fills else 0
        while p < a.pointers[i + 1] and q < b.pointers[i + 1]:
            left, right = a.indices[p], b.indices[q]
            if fills:  # the place of the larger is written again later
                job.indices[place], job.a_places[p], job.b_places[q] = min(left, right), place, place
            p, q, place = p + (left <= right), q + (right <= left), place + 1
        if not fills:
            job.pointers[i + 1] = place + a.pointers[i + 1] - p + b.pointers[i + 1] - q
            continue
        for p in range(p, a.pointers[i + 1]):
            job.indices[place], job.a_places[p], place = a.indices[p], place, place + 1
        for q in range(q, b.pointers[i + 1]):
            job.indices[place], job.b_places[q], place = b.indices[q], place, place + 1


cdef void count_union(const Job* job, Py_ssize_t first, Py_ssize_t last, Workspace* _space) noexcept nogil:
    merge(job, first, last, False)


cdef void fill_union(const Job* job, Py_ssize_t first, Py_ssize_t last, Workspace* _space) noexcept nogil:
    merge(job, first, last, True)


def union(a, b):
    """The pointers and indices of the entries that are in either matrix, and where each one's entries are in them."""
    cdef Job job
    read_structure(&job.a, a)
    read_structure(&job.b, b)
    if job.a.count != job.b.count:
        raise ValueError("the matrices differ in shape")
    cdef cnp.ndarray work = a.pointers + b.pointers
    job.count, job.work = job.a.count, <int64_t*>work.data
    pointers = count_entries(&job, count_union, 0)
    cdef cnp.ndarray indices = new_vector(job.pointers[job.count], cnp.NPY_INT32)
    cdef cnp.ndarray a_places = new_vector(job.a.entries, cnp.NPY_INT64)
    cdef cnp.ndarray b_places = new_vector(job.b.entries, cnp.NPY_INT64)
    job.indices, job.a_places, job.b_places = <int32_t*>indices.data, <int64_t*>a_places.data, <int64_t*>b_places.data
    run_pass(&job, fill_union, 0, 0)
    return pointers, indices, a_places, b_places


cdef inline bint pop_bit(uint64_t* word, int32_t base, int32_t* out) noexcept nogil:
    cdef uint64_t before = word[0]
    out[0], word[0] = base + lowest_bit(before | (<uint64_t>1 << 63)), before & (before - 1)
    return before != 0


cdef inline void set_bit(uint64_t* bits, Py_ssize_t position) noexcept nogil:
    bits[position >> 6] |= <uint64_t>1 << (position & 63)


cdef int32_t* list_bits(uint64_t* bits, Py_ssize_t words, int32_t* out) noexcept nogil:
    """List the positions of the set bits, and clear them. Six at a time, to branch less."""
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
    """Start loading the row of B that A will name a few entries from now."""
    cdef Py_ssize_t q = b.pointers[a.indices[min(p + 4, a.entries - 1)]]
    prefetch(b.pointers + a.indices[min(p + 12, a.entries - 1)])
    prefetch(b.indices + q)
    prefetch(b.indices + q + 15)
    if itemsize:
        prefetch(b.values + q * itemsize)
        prefetch(b.values + q * itemsize + 63)


cdef inline Py_ssize_t list_new(const Four* f, int32_t* seen, Py_ssize_t row, int32_t* out) noexcept nogil:
    """List and count the columns that this row meets for the first time."""
    cdef Py_ssize_t one = seen[f.column[0]] <= row
    cdef Py_ssize_t two = one + ((seen[f.column[1]] <= row) & (f.at[1] - f.at[0]))
    cdef Py_ssize_t three = two + ((seen[f.column[2]] <= row) & (f.at[2] - f.at[1]))
    cdef Py_ssize_t four = three + ((seen[f.column[3]] <= row) & (f.at[3] - f.at[2]))
    seen[f.column[0]] = seen[f.column[1]] = seen[f.column[2]] = seen[f.column[3]] = row + 1
    if out != NULL:
        out[0], out[one], out[two], out[three] = f.column[0], f.column[1], f.column[2], f.column[3]
    return four


cdef void count_product(const Job* job, Py_ssize_t first, Py_ssize_t last, Workspace* space) noexcept nogil:
    cdef Csr a = job.a, b = job.b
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
        job.pointers[i + 1] = count


cdef inline void add_four(const Four* f, number factor, const number* values, number* sums) noexcept nogil:
    sums[f.column[0]], sums[f.column[1]], sums[f.column[2]], sums[f.column[3]] = (
        sums[f.column[0]] + factor * values[f.at[0]],
        sums[f.column[1]] + factor * values[f.at[1]],
        sums[f.column[2]] + factor * values[f.at[2]],
        sums[f.column[3]] + factor * values[f.at[3]],
    )


cdef inline void move_out(number* sums, const int32_t* columns, Py_ssize_t count, number* out) noexcept nogil:
    cdef Py_ssize_t p
    cdef Four f
    for p in range(count):
        out[p] = sums[columns[p]]
    for p in range(0, count, 4):
        f = four_from(columns, p, count)
        sums[f.column[0]] = sums[f.column[1]] = sums[f.column[2]] = sums[f.column[3]] = -0.0


cdef void sum_rows(const Job* job, Py_ssize_t first, Py_ssize_t last, Workspace* space, number* out) noexcept nogil:
    """Gustavson's algorithm: each row is a sum of rows of B, collected in a dense one.

    The rows follow one another from where the first has room, and their lengths are left in `pointers`.
    """
    cdef Csr a = job.a, b = job.b
    cdef number* sums = <number*>space.sums
    cdef int32_t* seen = space.seen
    cdef int32_t* items = space.items
    cdef uint64_t* bits = space.bits
    cdef Py_ssize_t words = b.width // 64 + 1, i, p, q, end, count, start = job.room[first]
    cdef bint is_full
    cdef number factor
    cdef Four f
    cdef CrowdedKernel crowded = NULL
    if number is float or number is double:
        crowded = crowded_kernels[instruction_set()][sizeof(number) // 8][0]
    for i in range(job.width):
        sums[i] = -0.0
    for i in range(first, last):
        if crowded != NULL and b.width <= CROWDED * (job.room[i + 1] - job.room[i]):
            job.pointers[i + 1] = crowded(&a, i, &b, space.sums, job.indices + start, <char*>(out + start))
            start += job.pointers[i + 1]
            continue
        count = 0
        is_full = words <= 2 * (job.room[i + 1] - job.room[i])  # enough for its columns to go straight into bits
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
        memcpy(job.indices + start, items, count * sizeof(int32_t))
        move_out(sums, items, count, out + start)
        job.pointers[i + 1], start = count, start + count


cdef void mask_rows(const Job* job, Py_ssize_t first, Py_ssize_t last, Workspace* space, number* out) noexcept nogil:
    """Spread a row of A into a dense one, and take its dot product with each row of B that the mask names."""
    cdef Csr a = job.a, b = job.b, mask = job.mask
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


cdef void fill_values(const Job* job, Py_ssize_t first, Py_ssize_t last, Workspace* space, number* out) noexcept nogil:
    if job.mask.pointers == NULL:
        sum_rows(job, first, last, space, out)
    else:
        mask_rows(job, first, last, space, out)


cdef void fill_product(const Job* job, Py_ssize_t first, Py_ssize_t last, Workspace* space) noexcept nogil:
    if job.type_number == cnp.NPY_FLOAT32:
        fill_values(job, first, last, space, <float*>job.values)
    elif job.type_number == cnp.NPY_FLOAT64:
        fill_values(job, first, last, space, <double*>job.values)
    elif job.type_number == cnp.NPY_COMPLEX64:
        fill_values(job, first, last, space, <float complex*>job.values)
    else:
        fill_values(job, first, last, space, <double complex*>job.values)


cdef cnp.ndarray count_work(Job* job, const Csr* choices):
    """Count the multiplications for each row of `choices`, whose indices name rows of B."""
    cdef cnp.ndarray work = new_vector(choices.count + 1, cnp.NPY_INT64)
    cdef int64_t* totals = <int64_t*>work.data
    cdef Py_ssize_t i, p, total = 0
    totals[0] = 0
    for i in range(choices.count):
        for p in range(choices.pointers[i], choices.pointers[i + 1]):
            total += 1 + job.b.pointers[choices.indices[p] + 1] - job.b.pointers[choices.indices[p]]
        totals[i + 1] = total
    job.count, job.work = choices.count, totals
    return work


cdef int read_factors(Job* job, a, cnp.ndarray a_values, b, cnp.ndarray b_values) except -1:
    job.type_number, job.mask.pointers = cnp.PyArray_TYPE(a_values), NULL
    read_matrix(&job.a, a, a_values, job.type_number)
    return read_matrix(&job.b, b, b_values, job.type_number)


cdef cnp.ndarray find_room(Job* job):
    """Running totals that bound a product's rows: by their multiplications, or exactly if that would take too much."""
    cdef cnp.ndarray room = zeros(job.count + 1, cnp.NPY_INT64)
    cdef int64_t* totals = <int64_t*>room.data
    cdef Py_ssize_t i, products
    for i in range(job.count):
        products = job.work[i + 1] - job.work[i] - (job.a.pointers[i + 1] - job.a.pointers[i])
        totals[i + 1] = totals[i] + min(products, job.b.width)
    return room if totals[job.count] <= MOST_GUESSED else count_entries(job, count_product, job.b.width)


def multiply(a, cnp.ndarray a_values not None, b, cnp.ndarray b_values):
    """The pointers, indices and values of `A @ B`."""
    cdef Job job
    read_factors(&job, a, a_values, b, b_values)
    if job.a.width != job.b.count:
        raise ValueError("the inner dimensions differ")
    _work = count_work(&job, &job.a)
    cdef cnp.ndarray room = find_room(&job), pointers = zeros(job.count + 1, cnp.NPY_INT64)
    job.room, job.pointers = <int64_t*>room.data, <int64_t*>pointers.data
    cdef Py_ssize_t capacity = job.room[job.count], size = cnp.PyArray_ITEMSIZE(a_values), part, first, start, count
    cdef cnp.ndarray indices = new_vector(capacity, cnp.NPY_INT32), values = new_vector(capacity, job.type_number)
    job.indices, job.values = <int32_t*>indices.data, values.data
    run_pass(&job, fill_product, job.b.width, size)
    accumulate(job.pointers, job.count)
    for part in range(1, job.parts):  # close the gaps between the threads' shares
        first = share_start(job.work, job.count, part, job.parts)
        start = job.pointers[first]
        count = job.pointers[share_start(job.work, job.count, part + 1, job.parts)] - start
        memmove(job.indices + start, job.indices + job.room[first], count * sizeof(int32_t))
        memmove(job.values + start * size, job.values + job.room[first] * size, count * size)
    count = job.pointers[job.count]
    if count < 0.75 * capacity:
        return pointers, indices[:count].copy(), values[:count].copy()
    return pointers, indices[:count], values[:count]


def masked_product(a, cnp.ndarray a_values not None, b, cnp.ndarray b_values, mask):
    """The elements of `A @ B.T` at the mask's entries."""
    cdef Job job
    read_factors(&job, a, a_values, b, b_values)
    read_structure(&job.mask, mask)
    if job.a.width != job.b.width or job.mask.count != job.a.count or job.mask.width != job.b.count:
        raise ValueError("the shapes do not match")
    _work = count_work(&job, &job.mask)
    cdef cnp.ndarray values = new_vector(job.mask.entries, job.type_number)
    job.values = values.data
    run_pass(&job, fill_product, job.a.width, cnp.PyArray_ITEMSIZE(values))
    return values
