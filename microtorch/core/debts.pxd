cimport cython


@cython.no_gc
cdef class Debt:
    cdef list owners
    cdef object array

    cdef int rely_on(self, array) except -1
    cdef object compute(self)
    cdef object pay(self)


cdef int pay_debts_on(array) except -1
