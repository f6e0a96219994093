cimport numpy as cnp

from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.micro cimport GemmKernels

cdef const GemmKernels* kernels_for(int accumulator) noexcept nogil
cdef Job new_product_like(cnp.ndarray like, size_t context_bytes)
