cdef bint active  # whether the program has any subclass or mode. Until then, no call looks for one

cdef bint has_overrider(values) except -1
cdef bint is_overridden(tuple arguments, dict keywords) except -1
cdef object dispatch(function, tuple arguments, dict keywords)
