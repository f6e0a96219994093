from microtorch._kernels.products.micro cimport GemmKernels

cdef const GemmKernels* kernels_for(int accumulator) noexcept nogil
