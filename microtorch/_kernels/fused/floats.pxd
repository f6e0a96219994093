cimport numpy as cnp

from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.driver cimport Panels, Product

cdef struct Packed:  # weights that lie in panels already: the context of `read_packed`
    const Product* product
    Py_ssize_t panel_bytes, step_bytes

cdef const char* weights_of(const Product* product, Py_ssize_t item) noexcept nogil
cdef Panels read_packed(
    void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil
cdef Job start_real(cnp.ndarray a, size_t context_bytes)
cdef int describe(
    Product* product, tuple shape, cnp.ndarray a, cnp.ndarray b, int b_axes, Py_ssize_t steps, Py_ssize_t a_step
) except -1
