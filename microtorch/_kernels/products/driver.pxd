# How to describe a product to the driver: call `new_product`, fill in `product_of(job)`, then call `plan_product`.

from libc.stdint cimport uint32_t, uint64_t

from microtorch._kernels.arrays cimport Axes
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.micro cimport GemmKernels

cdef enum:  # the operands, as indices into Product.data and Axis.stride
    A, B, C, ADDEND

cdef union Scalar:
    float f32
    double f64
    uint32_t i32
    uint64_t i64

# Part of an operand, in the order in which the tiles read it. A lane is a row of A or a column of B, and a step is an
# index along K. Lane j at step k is at data + (j // width) * pitch + (k * width + j % width) * itemsize.
cdef struct Panels:
    const char* data
    Py_ssize_t pitch

# An operand that is not a plain strided array. For batch item `item`, `read` returns `count` lanes from `first`, at
# `depth` steps from `step`. It either writes them to `scratch`, padded to whole vectors, or points to memory that was
# packed beforehand.
cdef struct PanelSource:
    Panels (*read)(
        void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
        Py_ssize_t depth, Py_ssize_t width,
    ) noexcept nogil
    void* context

# An epilogue of the caller's own. `write` gets a block of finished sums, `pitch` bytes a row, and may change them.
# If the product has no C, the sink must store them itself. If it has one, C is C-ordered and the block lies within it.
cdef struct Sink:
    void (*write)(
        void* context, char* sums, Py_ssize_t pitch, Py_ssize_t item, Py_ssize_t row, Py_ssize_t rows,
        Py_ssize_t column, Py_ssize_t columns,
    ) noexcept nogil
    void* context

# C[batch, m, n] = alpha * sum(A[batch, m, k] * B[batch, k, n] for k) + beta * ADDEND[batch, m, n]
cdef struct Product:
    Axes batch, m, n, k
    char* data[4]  # ADDEND may be null
    int accumulator  # the type of the sums: F32, F64, I32 or I64
    int storage  # the type of the operands: NATIVE, which is that of the sums, or a 16-bit float
    const GemmKernels* kernels
    bint in_pairs  # each packed element holds two steps of K: see pairs.h
    Scalar alpha, beta, one
    PanelSource sources[2]  # for A and B. One whose `read` is null is not used
    Sink sink  # not used if its `write` is null
    const void* context  # handed to each tile
    Py_ssize_t step_size  # the elements of B in one step of K, which is more than 1 where a step is a quantised group
    Py_ssize_t sum_size  # the vectors that a tile keeps for each vector of C. Above 1, `kernels.finish` combines them

cdef Job new_product(const GemmKernels* kernels, int accumulator, size_t context_bytes)
cdef void* context_of(Job job) noexcept
cdef Job plan_product(Job job)
cdef bint run_product(void* state, char* scratch, int threads) noexcept nogil


cdef inline Product* product_of(Job job) noexcept:
    return <Product*>job.state
