from microtorch.core.tensor cimport ThreadState


cdef class Operation:
    cdef readonly str key, name
    cdef readonly bint is_composite

    cdef int enrol(self, str key, str name) except -1


cdef class Composite(Operation):
    cdef object function

    cdef object call(self, tuple arguments, dict keywords)


cdef object NOT_SEEN
cdef object show(Operation operation, ThreadState* state, tuple arguments, dict keywords)
cdef object sparse_rule(Operation operation)
