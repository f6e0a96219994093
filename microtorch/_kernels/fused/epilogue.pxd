from microtorch._kernels.products.driver cimport Product

cdef enum:
    MOST_RANK = 12

cdef tuple multiply_and_finish(Product* product, int sums, finish)
