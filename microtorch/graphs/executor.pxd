cimport cython


@cython.final
cdef class Executable:
    cdef readonly object graph, plan
    cdef object planner
    cdef dict moves  # by the position of an input: how often it has not been the array that was planned for
    cdef set kept
    cdef int threads, instruction_set

    cpdef list run(self, list inputs)
    cdef bint is_outdated(self, list inputs) except -1
