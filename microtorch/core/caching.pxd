cimport numpy as cnp


cpdef owner_of(array)
cdef int note_write(array) except -1
cpdef bint is_on_loan(array) except -1
cdef cnp.ndarray view_under(base, cnp.ndarray array)
