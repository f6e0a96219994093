cimport numpy as cnp


cpdef cnp.ndarray blank(array)
cpdef bint is_dense(cnp.ndarray form) noexcept
cpdef bint has_form(array, cnp.ndarray form) except -1
cpdef empty_as(cnp.ndarray form, backend)
cdef laid_out(array, cnp.ndarray form, backend)
