# Describing compressed rows to the sparse kernels. sparse/sparse_operands.h says what each field means.

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t


cdef extern from "sparse/sparse_operands.h" nogil:
    ctypedef struct Csr:
        Py_ssize_t count, width, entries
        const int64_t* pointers
        const int32_t* indices
        const char* values

    ctypedef struct SparseOperands:
        Csr a
        const char* b
        const char* addend
        char* out
        Py_ssize_t columns, b_pitch, addend_pitch
        bint addend_repeats, b_is_far, upper, unit
        double alpha, beta

    Py_ssize_t share_start(const int64_t* totals, Py_ssize_t count, Py_ssize_t part, Py_ssize_t parts)

ctypedef fused number:
    float
    double
    float complex
    double complex


cdef inline char* vector_data(cnp.ndarray array, int type_number, Py_ssize_t length) except? NULL:
    if (
        array is None
        or not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type_number)
        or not cnp.PyArray_IS_C_CONTIGUOUS(array)
        or cnp.PyArray_SIZE(array) != length
    ):
        raise ValueError(f"expected {length} adjacent elements of {cnp.PyArray_DescrFromType(type_number)}")
    return array.data


cdef inline int read_structure(Csr* matrix, rows) except -1:
    matrix.count, matrix.width = rows.count, rows.width
    matrix.pointers = <int64_t*>vector_data(rows.pointers, cnp.NPY_INT64, matrix.count + 1)
    matrix.entries = matrix.pointers[matrix.count]
    matrix.indices = <int32_t*>vector_data(rows.indices, cnp.NPY_INT32, matrix.entries)
    return 0


cdef inline bint is_number(cnp.ndarray array) noexcept:
    """Whether the elements have one of the types of `number`."""
    cdef int found = cnp.PyArray_TYPE(array)
    return found in (cnp.NPY_FLOAT32, cnp.NPY_FLOAT64, cnp.NPY_COMPLEX64, cnp.NPY_COMPLEX128)


cdef inline int read_matrix(Csr* matrix, rows, cnp.ndarray values, int type_number) except -1:
    read_structure(matrix, rows)
    matrix.values = vector_data(values, type_number, matrix.entries)
    return 0


cdef inline cnp.ndarray new_vector(Py_ssize_t length, int type_number):
    return cnp.PyArray_EMPTY(1, <cnp.npy_intp*>&length, type_number, 0)
