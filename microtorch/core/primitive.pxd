cdef object quietly(function, tuple arguments, dict keywords)
