from libc.stdint cimport uint32_t, uint64_t

from microtorch._kernels.arrays cimport Axes
from microtorch._kernels.micro cimport GemmKernels

cdef enum:  # the operands, as indices into Product.data and Axis.stride
    A, B, C, ADDEND

cdef union Scalar:
    float f32
    double f64
    uint32_t i32
    uint64_t i64

# C[batch, m, n] = alpha * sum(A[batch, m, k] * B[batch, k, n] for k) + beta * ADDEND[batch, m, n]
cdef struct Product:
    Axes batch, m, n, k
    char* data[4]  # ADDEND may be null
    int storage
    const GemmKernels* kernels
    Scalar alpha, beta, one

cdef int multiply(Product* product) except -1
