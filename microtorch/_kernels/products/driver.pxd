from libc.stdint cimport uint32_t, uint64_t

from microtorch._kernels.arrays cimport Axes
from microtorch._kernels.products.micro cimport GemmKernels

cdef enum:  # the operands, as indices into Product.data and Axis.stride
    A, B, C, ADDEND

cdef union Scalar:
    float f32
    double f64
    uint32_t i32
    uint64_t i64

cdef struct Panels:  # element (lane j, step k) is at data + (j // width) * pitch + (k * width + j % width) * itemsize
    const char* data
    Py_ssize_t pitch

# An operand that is not a plain strided array. `read` gives `count` rows of A or columns of B from `first`, at
# `depth` steps of K from `step`: in `scratch`, padded to whole vectors, or in memory that it packed beforehand.
cdef struct Source:
    Panels (*read)(
        void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
        Py_ssize_t depth, Py_ssize_t width,
    ) noexcept nogil
    void* context

# An epilogue of the caller's own. `write` gets a block of finished sums, `pitch` bytes a row, and may change them.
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
    int storage
    const GemmKernels* kernels
    Scalar alpha, beta, one
    const Source* sources[2]  # for A and B. With a source or a sink, the axes are used as they are given
    const Sink* sink  # takes the place of C, ADDEND, alpha and beta; or given a C-ordered C, gets its blocks in place
    const void* context  # handed to each tile
    Py_ssize_t step_size  # elements of B, and so of work, in a step of K: more than 1 where a step is a whole group
    Py_ssize_t sum_size  # vectors that a tile keeps for each vector of C: more than 1 needs a `finish` that knows

cdef void clear_product(Product* product, const GemmKernels* kernels) noexcept nogil
cdef int multiply(Product* product) except -1
