cimport cython
from libc.stdint cimport uint64_t

ctypedef uint64_t Places  # a set of a primitive's parameters, a bit each


@cython.final
cdef class Gradients:
    cdef str name
    cdef dict places
    cdef list rules
    cdef int outputs
    cdef Py_ssize_t last_place

    cdef int add(self, tuple names, function, tuple wants) except -1
    cdef Places place_of(self, Py_ssize_t argument) noexcept
    cdef int record(self, tuple arguments, result) except -1
