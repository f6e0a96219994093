cimport cython

from microtorch.core.recording cimport Gradients
from microtorch.core.seam cimport Operation
from microtorch.core.tensor cimport TensorBase


@cython.final
cdef class Primitive(Operation):
    cdef readonly object formula
    cdef readonly bint differentiable, view, creates, draws, inspects, labelled, opaque, moves
    cdef object forward, derive, writes
    cdef readonly str method
    cdef Gradients gradients
    cdef bint sparse
    cdef object last_backend, last_function  # the formula's, on that backend
    cdef Primitive writer  # see `in_place`

    cpdef Primitive in_place(self)
    cdef object call(self, tuple arguments)
    cdef object apply(self, tuple arguments, bint recording)
    cdef int record(self, tuple arguments, result) except -1
    cpdef compute(self, tuple arguments, tuple arrays, backend, tuple written)
    cpdef function_on(self, backend)
    cdef object adopt(self, result, TensorBase first, backend, bint recording)
    cpdef tuple written(self, tuple arguments)
    cpdef str label(self, tuple arguments)


cpdef int check_memory(str op, TensorBase destination) except -1
