"""Fused products of float operands, and how any fused product is described to the driver."""

from importlib import import_module

import numpy as np

cimport numpy as cnp

from microtorch._kernels.arrays cimport (
    F32, F64, OPERANDS, Axes, Axis, add_axis, ceil_div, extent_from_end, locate, real_type, round_up, stride_from_end,
)
from microtorch._kernels.fused.epilogue cimport MOST_RANK, epilogue_bytes, plan_with_epilogue
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.dense cimport consider_pairs, has_pairs, kernels_for, new_product_like, take_pairs
from microtorch._kernels.products.driver cimport A, B, Panels, PanelSource, Product, context_of, product_of
from microtorch._kernels.products.micro cimport GemmKernels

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


cdef Job start_real(cnp.ndarray a, size_t context_bytes):
    """Start a product of floats like `a`. Its context has room for an epilogue after these bytes."""
    cdef Job job = new_product_like(a, context_bytes + epilogue_bytes())
    if job is None or product_of(job).accumulator not in (F32, F64):
        raise ValueError(f"expected floats of 16 bits or more, not {a.dtype}")
    return job


cdef void add(Axes* axes, Py_ssize_t extent, Py_ssize_t in_a, Py_ssize_t in_b) noexcept:
    cdef Axis axis = Axis(extent, [in_a, in_b, 0, 0])
    add_axis(axes, &axis)


cdef int describe(
    Product* p, tuple shape, cnp.ndarray a, cnp.ndarray b, int b_axes, Py_ssize_t steps, Py_ssize_t a_step
) except -1:
    """Fill in operands and axes, for a result of this shape. The axes of `b` before its last `b_axes` are batch axes.

    Batch axes that come after the last one along which the weights vary are folded into the rows. The others are not,
    even if they could be, because the epilogue finds a row's place in the result from its item and its number.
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
    """Prepare the finished product of two arrays of one float type, and its dropout mask."""
    cdef Job job = start_real(a, 0)
    cdef tuple shape = finish[0]
    cdef Py_ssize_t k = extent_from_end(a, 1)
    if a.dtype != b.dtype or (<object>b).shape[b.ndim - 2:] != (k, shape[len(shape) - 1]):
        raise ValueError("the weights do not suit the source or the result")
    describe(product_of(job), shape, a, b, 2, k, stride_from_end(a, 1))
    consider_pairs(product_of(job), finish.may_round)
    job.held = a, b
    return plan_with_epilogue(job, context_of(job), finish)


cdef cnp.ndarray paired(weights):
    """Matrices whose elements are each two steps of bfloat16, the earlier in the low half, typed as float32."""
    halves = weights.astype(import_module("ml_dtypes").bfloat16).view(np.uint16).astype(np.uint32)
    words = halves[..., ::2, :].copy()
    words[..., :halves.shape[halves.ndim - 2] // 2, :] |= halves[..., 1::2, :] << 16
    return words.view(np.float32)


cdef class FloatPanels:
    """Float32 or float64 weights, packed once for the instruction set in use.

    With `in_pairs`, they are float32, and are rounded to bfloat16 for the tiles of products/pairs.h.
    """

    cdef cnp.ndarray panels  # (*batch, panel, k, column)
    cdef const GemmKernels* kernels
    cdef Py_ssize_t k, n
    cdef bint in_pairs

    def __cinit__(self, cnp.ndarray weights not None, bint in_pairs):
        if real_type(weights) < 0 or weights.ndim < 2:
            raise ValueError("expected matrices of float32 or float64")
        self.kernels, self.in_pairs = kernels_for(real_type(weights)), in_pairs
        self.k, self.n = extent_from_end(weights, 2), extent_from_end(weights, 1)
        if in_pairs:
            weights = paired(weights)
        cdef Py_ssize_t lanes = self.kernels.lanes, panel
        cdef Py_ssize_t width = min(lanes * self.kernels.vectors, round_up(max(self.n, 1), lanes))
        *batch, k, _ = (<object>weights).shape
        self.panels = np.zeros((*batch, ceil_div(self.n, width), k, width), weights.dtype)
        for panel in range(ceil_div(self.n, width)):
            columns = weights[..., panel * width:(panel + 1) * width]
            self.panels[..., panel, :, :min(width, self.n - panel * width)] = columns

    def multiply(self, cnp.ndarray a not None, finish):
        """Prepare the finished product of `a` and these weights, and its dropout mask."""
        cdef Job job = start_real(a, sizeof(Packed))
        cdef Product* p = product_of(job)
        cdef tuple shape = finish[0]
        cdef Py_ssize_t k = extent_from_end(self.panels, 2), row = extent_from_end(self.panels, 1) * p.kernels.itemsize
        if (
            kernels_for(p.accumulator) != self.kernels or (self.in_pairs and not (has_pairs() and p.accumulator == F32))
            or extent_from_end(a, 1) != self.k or shape[len(shape) - 1] != self.n
        ):
            raise ValueError("the packed weights do not suit the source or the result")
        describe(p, shape, a, self.panels, 3, self.k, stride_from_end(a, 1))
        if self.in_pairs:
            take_pairs(p)
        cdef Packed* packed = <Packed*>context_of(job)
        packed[0] = Packed(p, k * row, row // 2 if self.in_pairs else row)
        p.sources[<int>B], job.held = PanelSource(read_packed, packed), (a, self)
        return plan_with_epilogue(job, packed + 1, finish)
