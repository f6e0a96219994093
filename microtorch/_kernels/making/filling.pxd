cimport numpy as cnp


cdef extern from "numpy/arrayobject.h":
    # Stores a number as an assignment would, which refuses an integer that does not fit.
    int PyArray_Pack(cnp.dtype dtype, void* element, object number) except -1

cdef cnp.ndarray empty(shape, cnp.dtype dtype)
