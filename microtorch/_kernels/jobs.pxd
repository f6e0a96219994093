cimport cython
cimport numpy as cnp

# Does a job's work, with `scratch_bytes` of working space. It returns false to decline.
ctypedef bint (*Runner)(void* state, char* scratch, int threads) noexcept nogil


@cython.final
@cython.no_gc  # a job holds arrays, which never refer back to it
cdef class Job:
    cdef Runner runner
    cdef void* state  # the runner's own struct, with the addresses of the arrays
    cdef int threads  # from `threads_for`
    cdef size_t scratch_bytes
    cdef object held  # whatever owns the memory that `state` points to
    cdef list following  # jobs that run after this one, or None
    cdef public object result

    cdef bint run_alone(self) except -1
    cpdef object run(self)
    cpdef Job then(self, Job other)


cdef class Preparer:
    cdef Job prepare(self, tuple operands, cnp.ndarray out)


@cython.final
cdef class Accelerated:
    cdef readonly object prepare, reference

    cdef object call(self, tuple arguments, dict keywords)


cdef Job new_job(Runner runner, size_t state_bytes, held)
