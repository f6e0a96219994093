from microtorch._kernels.sliding.bands cimport Scheme

cdef bint run_scheme(Scheme* s, char* scratch, int threads) noexcept nogil
