"""Fused products of float operands, and how any fused product is described to the driver."""

import numpy as np

cimport numpy as cnp

from microtorch._kernels.arrays cimport (
    F32, OPERANDS, Axes, Axis, add_axis, ceil_div, extent_from_end, locate, real_type, round_up, stride_from_end,
)
from microtorch._kernels.products.driver cimport A, B, Panels, Product, Source, clear_product
from microtorch._kernels.fused.epilogue cimport MOST_RANK, multiply_and_finish
from microtorch._kernels.products.micro cimport BFLOAT16, FLOAT16, NATIVE, GemmKernels
from microtorch._kernels.products.dense cimport kernels_for

cnp.import_array()


cdef const char* weights_of(const Product* p, Py_ssize_t item) noexcept nogil:
    cdef Py_ssize_t offsets[OPERANDS]
    locate(&p.batch, item, offsets)
    return p.data[<int>B] + offsets[<int>B]


cdef Panels read_packed(
    void* context, char* _scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t _count, Py_ssize_t step,
    Py_ssize_t _depth, Py_ssize_t width,
) noexcept nogil:
    cdef const Packed* packed = <Packed*>context
    cdef const char* panel = weights_of(packed.product, item) + first // width * packed.panel_bytes
    return Panels(panel + step * packed.step_bytes, packed.panel_bytes)


cdef int start_real(Product* p, cnp.ndarray a) except -1:
    """Clear the product, for a source of floats. Return the type of its sums."""
    cdef int sums = real_type(a), storage = NATIVE
    if sums < 0:
        sums, storage = F32, {"float16": FLOAT16, "bfloat16": BFLOAT16}[a.dtype.type.__name__]
    clear_product(p, kernels_for(sums))
    p.storage = storage
    if sums == F32:
        p.one.f32 = 1
    else:
        p.one.f64 = 1
    return sums


cdef void add(Axes* axes, Py_ssize_t extent, Py_ssize_t in_a, Py_ssize_t in_b) noexcept:
    cdef Axis axis = Axis(extent, [in_a, in_b, 0, 0])
    add_axis(axes, &axis)


cdef int describe(
    Product* p, tuple shape, cnp.ndarray a, cnp.ndarray b, int b_axes, Py_ssize_t steps, Py_ssize_t a_step
) except -1:
    """Fill in operands and axes, for a result of this shape. The axes of `b` before its last `b_axes` are batch axes.

    Batch axes that follow all of the weights' own become rows, so that a row's number is its number in the result.
    """
    cdef int rank = len(shape), more = b_axes - 2, back
    if not 2 <= a.ndim <= rank <= MOST_RANK or not 2 <= b.ndim - more <= rank:
        raise ValueError("the operands' ranks do not suit the result's")
    cdef int last_batch = 3
    while last_batch <= rank and stride_from_end(b, last_batch + more) == 0:
        last_batch += 1
    cdef Py_ssize_t extent, in_b
    for back in range(rank, 1, -1):
        extent = shape[rank - back]
        in_b = extent_from_end(b, back + more) if back > 2 else 1
        if extent_from_end(a, back) not in (1, extent) or in_b not in (1, extent):
            raise ValueError(f"the operands do not broadcast to {shape}")
        if back >= last_batch:
            add(&p.batch, extent, stride_from_end(a, back), stride_from_end(b, back + more))
        else:
            add(&p.m, extent, stride_from_end(a, back), 0)
    add(&p.n, shape[rank - 1], 0, 0 if more else stride_from_end(b, 1))
    add(&p.k, steps, a_step, 0 if more else stride_from_end(b, 2))
    p.data[<int>A], p.data[<int>B] = a.data, b.data
    return 0


def multiply(cnp.ndarray a not None, cnp.ndarray b not None, finish):
    """Return the finished product of two arrays of one float type, and its dropout mask."""
    cdef Product p
    cdef int sums = start_real(&p, a)
    cdef tuple shape = finish[0]
    cdef Py_ssize_t k = extent_from_end(a, 1)
    if a.dtype != b.dtype or (<object>b).shape[b.ndim - 2:] != (k, shape[len(shape) - 1]):
        raise ValueError("the weights do not suit the source or the result")
    describe(&p, shape, a, b, 2, k, stride_from_end(a, 1))
    return multiply_and_finish(&p, sums, finish)


cdef class FloatPanels:
    """Float32 or float64 weights, packed once for the instruction set in use."""

    cdef cnp.ndarray panels  # (*batch, panel, k, column)
    cdef const GemmKernels* kernels
    cdef Py_ssize_t n

    def __cinit__(self, cnp.ndarray weights not None):
        if real_type(weights) < 0 or weights.ndim < 2:
            raise ValueError("expected matrices of float32 or float64")
        self.kernels, self.n = kernels_for(real_type(weights)), extent_from_end(weights, 1)
        cdef Py_ssize_t lanes = self.kernels.lanes, panel
        cdef Py_ssize_t width = min(lanes * self.kernels.vectors, round_up(max(self.n, 1), lanes))
        *batch, k, _ = (<object>weights).shape
        self.panels = np.zeros((*batch, ceil_div(self.n, width), k, width), weights.dtype)
        for panel in range(ceil_div(self.n, width)):
            columns = weights[..., panel * width:(panel + 1) * width]
            self.panels[..., panel, :, :min(width, self.n - panel * width)] = columns

    def multiply(self, cnp.ndarray a not None, finish):
        """Return the finished product of `a` and these weights, and its dropout mask."""
        cdef Product p
        cdef int sums = start_real(&p, a)
        cdef tuple shape = finish[0]
        cdef Py_ssize_t k = extent_from_end(self.panels, 2), row = extent_from_end(self.panels, 1) * p.kernels.itemsize
        if p.kernels != self.kernels or extent_from_end(a, 1) != k or shape[len(shape) - 1] != self.n:
            raise ValueError("the packed weights do not suit the source or the result")
        describe(&p, shape, a, self.panels, 3, k, stride_from_end(a, 1))
        cdef Packed packed = Packed(&p, k * row, row)
        cdef Source source = Source(read_packed, &packed)
        p.sources[<int>B] = &source
        return multiply_and_finish(&p, sums, finish)
