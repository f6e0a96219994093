# The operands of an elementwise function, which are arrays and Python numbers, and the array for its result.

cimport numpy as cnp
from cpython.ref cimport Py_INCREF

from microtorch._kernels.arrays cimport MOST_AXES, extent_from_end
from microtorch._kernels.elementwise.walks cimport Walk, overlaps_itself, runs_with, span_of


cdef extern from "numpy/arrayobject.h":
    bint PyDataType_REFCHK(cnp.dtype dtype)  # whether it holds Python objects
    # Both take over a reference to the dtype.
    cnp.ndarray PyArray_Empty(int rank, const Py_ssize_t* shape, cnp.dtype dtype, int in_fortran_order)
    cnp.ndarray PyArray_NewLikeArray(cnp.ndarray like, cnp.NPY_ORDER order, cnp.dtype dtype, int keeps_subclass)


cdef inline int broadcast(tuple operands, Py_ssize_t* shape) noexcept:
    """Fill in the shape that the arrays broadcast to, if they do, and return its rank."""
    cdef int rank = 0, back
    for operand in operands:
        if type(operand) is cnp.ndarray:
            rank = max(rank, (<cnp.ndarray>operand).ndim)
    for back in range(1, rank + 1):
        shape[rank - back] = 1
        for operand in operands:
            if type(operand) is cnp.ndarray and extent_from_end(<cnp.ndarray>operand, back) != 1:
                shape[rank - back] = extent_from_end(<cnp.ndarray>operand, back)
    return rank


cdef inline int first_full(tuple operands, int rank, const Py_ssize_t* shape) noexcept:
    """The place of the first operand that has an element for each index of the shape, or -1."""
    cdef int i, d
    for i in range(len(operands)):
        if type(operands[i]) is cnp.ndarray and (<cnp.ndarray>operands[i]).ndim == rank:
            for d in range(rank):
                if shape[d] != 1 and (
                    (<cnp.ndarray>operands[i]).shape[d] == 1 or (<cnp.ndarray>operands[i]).strides[d] == 0
                ):
                    break
            else:
                return i
    return -1


cdef inline bint is_flat(tuple operands, cnp.ndarray like) noexcept:
    for operand in operands:
        if type(operand) is cnp.ndarray and (<cnp.ndarray>operand).ndim and not runs_with(<cnp.ndarray>operand, like):
            return False
    return cnp.PyArray_IS_C_CONTIGUOUS(like)


cdef inline cnp.ndarray empty(int rank, const Py_ssize_t* shape, cnp.dtype dtype):
    Py_INCREF(dtype)
    return PyArray_Empty(rank, shape, dtype, False)


cdef inline bint clashes(const Walk* walk) noexcept:
    """Whether writing the result could change its own elements, or an operand's that are yet to be read."""
    cdef int out = walk.operands - 1, i, d
    cdef bint same
    if overlaps_itself(walk, out):
        return True
    low, high = span_of(walk, out)
    for i in range(out):
        same = walk.data[i] == walk.data[out] and walk.itemsize[i] == walk.itemsize[out]
        for d in range(walk.rank):
            same &= walk.axes[d].stride[i] == walk.axes[d].stride[out]
        if not same:
            start, stop = span_of(walk, i)
            if start < high and low < stop:
                return True
    return False


cdef inline cnp.ndarray laid_out_by_numpy(tuple operands, cnp.dtype dtype):
    from numpy import nditer
    cdef list arrays = [x for x in operands if type(x) is cnp.ndarray]
    dtypes = [None] * len(arrays) + [dtype]
    return nditer(arrays + [None], ["zerosize_ok"], op_dtypes=dtypes).operands[len(arrays)]


cdef inline cnp.ndarray result_for(tuple operands, cnp.dtype dtype, bint follows_first):
    """An array of the shape that the operands broadcast to, laid out like the first of them that fills it.

    Unless it `follows_first`, operands whose layouts disagree give a row-major one, as in NumPy.
    """
    cdef Py_ssize_t shape[MOST_AXES]
    cdef int rank = broadcast(operands, shape), full = first_full(operands, rank, shape)
    if full < 0 or cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>operands[full]):
        return empty(rank, shape, dtype)
    if not follows_first and len([x for x in operands if type(x) is cnp.ndarray and (<cnp.ndarray>x).ndim > 1]) > 1:
        return laid_out_by_numpy(operands, dtype)
    Py_INCREF(dtype)
    return PyArray_NewLikeArray(<cnp.ndarray>operands[full], cnp.NPY_KEEPORDER, dtype, False)
