cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t

from microtorch.core.debts cimport Debt
from microtorch.core.primitive cimport Primitive
from microtorch.graphs.executor cimport Executable


@cython.final
cdef class Known:
    cdef object seen  # a `Sighting`
    cdef Primitive primitive
    cdef tuple constants  # the operands, with None in `places`
    cdef tuple places  # of the arrays, and of a formula's floats
    cdef list outcomes, written
    cdef bint is_tuple
    cdef int32_t number
    cdef bytes signature
    cdef Known follower  # what came after it the last time, which is nearly always what comes next

    cdef tuple filled(self, list values)


@cython.final
cdef class Stretch:
    cdef dict numbers  # the floats that have been the same each time, by their number among the values
    cdef Executable program
    cdef list inputs, written, outputs  # numbers of values
    cdef list owed  # for each value that is left as a debt: its number, its primitive and the numbers of its operands
    cdef set asked_for  # values that were left as debts, and had to be paid
    cdef bint is_outdated
    cdef Py_ssize_t runs

    cdef bint fits(self, list values) except -1
    cdef int build(self, list calls, list values, list wanted) except -1
    cdef int run(self, list values) except -1


@cython.final
@cython.no_gc
cdef class FormulaDebt(Debt):
    cdef Primitive primitive
    cdef tuple operands
    cdef cnp.ndarray form
    cdef Stretch stretch
    cdef Py_ssize_t number


cdef int run_call_by_call(list calls, list values, list wanted) except -1
