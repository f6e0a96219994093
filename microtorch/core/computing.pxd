cdef object quietly(function, tuple arguments, dict keywords)
cdef object outside_primitives(str prefix, str name, function, tuple arguments, dict keywords)
cdef object explain(str name, error, tuple arguments)
