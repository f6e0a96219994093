cdef object quietly(function, tuple arguments, dict keywords)
cdef object explain(str name, error, tuple arguments)
