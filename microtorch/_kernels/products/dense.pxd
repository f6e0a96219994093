cimport numpy as cnp

from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.driver cimport Product
from microtorch._kernels.products.micro cimport GemmKernels

cdef const GemmKernels* kernels_for(int accumulator) noexcept nogil
cdef Job new_product_like(cnp.ndarray like, size_t context_bytes)
cpdef bint has_pairs() noexcept
cdef void take_pairs(Product* p) noexcept
cdef void consider_pairs(Product* p, bint may_round) noexcept
