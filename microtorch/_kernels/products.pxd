from microtorch._kernels.micro cimport GemmKernels

cdef const GemmKernels* kernels_for(int accumulator) noexcept nogil
