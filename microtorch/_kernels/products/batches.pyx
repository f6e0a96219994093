"""Long batches of tiny matrices, such as 3 by 3 transforms, with vectors along the batch.

One such matrix would leave most of a vector empty, and takes longer to find than to multiply. So the driver's kernels
pack a run of items as if they were columns, and later store their results, which serves every dtype and layout.
"""

from libc.string cimport memset

from microtorch._kernels.arrays cimport F64, Axes, ceil_div, list_offsets
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.driver cimport ADDEND, A, B, C, Product, product_of
from microtorch._kernels.products.micro cimport NATIVE, Staged
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for


cdef extern from "products/batches.h" nogil:
    enum:
        BATCH_LANES
    ctypedef void (*BatchKernel)(char*, const char*, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t) noexcept nogil
    const BatchKernel batch_kernels[3][4]

cdef enum:
    MOST_ELEMENTS = 192  # of an item's three matrices together. Packed, they then about fill the level 1 cache
    RATHER_THIN = 48  # elements, from which packing a float32 or float64 item costs more than thin.pyx's overhead
    RUNS_A_TASK = 8  # several microseconds of work, which repay listing an item's offsets


cdef void list_elements(const Axes* rows, const Axes* columns, int operand, Py_ssize_t* table) noexcept nogil:
    """The offsets of one item's elements, row by row."""
    cdef Py_ssize_t i, j, start
    for i in range(rows.size):
        list_offsets(rows, operand, i, 1, &start)
        list_offsets(columns, operand, 0, columns.size, table)
        for j in range(columns.size):
            table[j] += start
        table += columns.size


cdef void multiply_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Product* p = <Product*>state
    cdef Py_ssize_t m = p.m.size, k = p.k.size, n = p.n.size, pitch = BATCH_LANES * p.kernels.itemsize, count
    cdef Py_ssize_t elements[4][MOST_ELEMENTS]
    cdef Py_ssize_t items[4][BATCH_LANES]
    cdef double space[(MOST_ELEMENTS + 1) * BATCH_LANES]
    cdef char* a = <char*>((<size_t>&space[0] + 63) & ~<size_t>63)
    cdef char* b = a + m * k * pitch
    cdef char* sums = b + k * n * pitch
    cdef int operand
    list_elements(&p.m, &p.k, A, elements[<int>A])
    list_elements(&p.k, &p.n, B, elements[<int>B])
    list_elements(&p.m, &p.n, C, elements[<int>C])
    list_elements(&p.m, &p.n, ADDEND, elements[<int>ADDEND])
    cdef Staged staged = Staged(
        rows=m * n, columns=0, pitch=pitch, sums=sums, storage=p.storage,
        c=p.data[<int>C], c_rows=&elements[<int>C][0], c_columns=&items[<int>C][0],
        addend=p.data[<int>ADDEND], addend_rows=&elements[<int>ADDEND][0], addend_columns=&items[<int>ADDEND][0],
        alpha=&p.alpha, beta=&p.beta, context=NULL,
    )
    cdef Py_ssize_t first = task * RUNS_A_TASK * BATCH_LANES
    cdef Py_ssize_t stop = min(first + RUNS_A_TASK * BATCH_LANES, p.batch.size)
    while first < stop:
        count = staged.columns = min(<Py_ssize_t>BATCH_LANES, stop - first)
        if count < BATCH_LANES:  # the spare lanes might otherwise hold denormals, which are slow
            memset(a, 0, sums - a)
        for operand in range(3 if staged.addend == NULL else 4):
            list_offsets(&p.batch, operand, first, count, items[operand])
        p.kernels.pack[p.storage](a, p.data[<int>A], items[<int>A], count, elements[<int>A], m * k, BATCH_LANES)
        p.kernels.pack[p.storage](b, p.data[<int>B], items[<int>B], count, elements[<int>B], k * n, BATCH_LANES)
        batch_kernels[instruction_set()][p.accumulator](sums, a, b, m, k, n)
        p.kernels.finish(&staged)
        first += count


cdef bint run_batch(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(multiply_task, state, ceil_div((<Product*>state).batch.size, RUNS_A_TASK * BATCH_LANES), threads)
    return True


cdef bint plan_if_many(Job job) noexcept:
    """If the job's product is a long batch of tiny ones, make the job ready to run."""
    cdef const Product* p = product_of(job)
    cdef double m = p.m.size, k = p.k.size, n = p.n.size, elements = m * k + k * n + m * n
    cdef int most = RATHER_THIN if p.accumulator <= F64 and p.storage == NATIVE else MOST_ELEMENTS
    if p.batch.size < BATCH_LANES or m * k * n == 0 or elements > most:
        return False
    job.runner, job.threads = run_batch, threads_for(p.batch.size * elements / 2)  # an element takes half a nanosecond
    return True
