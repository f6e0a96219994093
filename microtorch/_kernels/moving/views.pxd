cimport numpy as cnp
from cpython.object cimport PyTypeObject

from microtorch._kernels.elementwise.operands cimport PyDataType_REFCHK


cdef extern from "numpy/arrayobject.h":
    PyTypeObject PyArray_Type
    # These take over a reference to the dtype, and to the base.
    cnp.ndarray PyArray_NewFromDescr(
        PyTypeObject* kind, cnp.dtype dtype, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, char* data,
        int flags, void* owner,
    )
    int PyArray_SetBaseObject(cnp.ndarray array, object base) except -1


cdef inline bint holds_objects(cnp.ndarray array) noexcept:
    return PyDataType_REFCHK(array.descr)


cdef inline (size_t, size_t) bounds_of(cnp.ndarray array) noexcept:
    """The address of an array's lowest byte, and the one past its highest."""
    cdef size_t low = <size_t>array.data, high = low + cnp.PyArray_ITEMSIZE(array)
    cdef Py_ssize_t reach
    cdef int d
    for d in range(array.ndim):
        if not array.shape[d]:
            return 0, 0
        reach = array.strides[d] * (array.shape[d] - 1)
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


cdef inline bint may_overlap(cnp.ndarray a, cnp.ndarray b) noexcept:
    cdef (size_t, size_t) first = bounds_of(a), second = bounds_of(b)
    return first[0] < second[1] and second[0] < first[1]
