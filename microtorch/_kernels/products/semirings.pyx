"""Contractions on the blocked driver in any semiring, of arrays or of operands that are resolved while packing."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cython cimport floating
from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memset

from microtorch._kernels.arrays cimport F32, Axes, Axis, add_axis, clear_axes, list_offsets, real_type
from microtorch._kernels.products.driver cimport ADDEND, A, B, C, Panels, Product, Source, clear_product, multiply
from microtorch._kernels.products.micro cimport NATIVE, GemmKernels
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "products/semirings.h":
    enum:
        MIN_PLUS, MAX_PLUS, MAX_PRODUCT, LOG
    enum:
        NO_NAN, ANY_VALUES, WINNERS

    ctypedef struct Algebra:
        int semiring, care
        Py_ssize_t steps

    const GemmKernels* semiring_kernels[3][2]

cdef enum:
    BATCH, ROWS, COLUMNS, STEPS  # the groups of axes

cdef enum:
    MOST_DIMENSIONS = 16  # of a factor
    PATCH = 64  # lanes and steps resolved at once: no panel is wider

cdef Py_ssize_t OUTSIDE = -(<Py_ssize_t>1 << 58)  # an offset that stays negative whatever others are added to it
cdef dict CODES = {"min_plus": MIN_PLUS, "max_plus": MAX_PLUS, "max_product": MAX_PRODUCT, "log": LOG}

MOST_RANK = MOST_DIMENSIONS

cdef struct Dimension:  # its index is floor((item's part + lane's part + step's part + offset) / divisor)
    Axes items, lanes, steps  # the first stride of each axis is a step of this sum
    bint with_lanes, with_steps, clamps
    Py_ssize_t offset, divisor, extent, stride

cdef struct Factor:
    const char* data
    const char* table  # the value of each bit pattern of a narrow element, or null
    int itemsize, rank
    Dimension* dimensions

cdef struct Factors:
    int count, accumulator
    Factor* each


cdef inline Py_ssize_t offset_along(const Dimension* d, Py_ssize_t index) noexcept nogil:
    if d.divisor > 1 and index > 0:  # any negative index is outside, however it is rounded
        index //= d.divisor
    if 0 <= index < d.extent:
        return index * d.stride
    return OUTSIDE if not d.clamps else 0 if index < 0 else (d.extent - 1) * d.stride


cdef inline void load(floating* row, const Factor* f, const Py_ssize_t* offsets, Py_ssize_t count) noexcept nogil:
    cdef const floating* table = <const floating*>f.table
    cdef Py_ssize_t j, lowest = OUTSIDE // 2
    if table == NULL:
        for j in range(count):
            row[j] = (<const floating*>(f.data + offsets[j]))[0] if offsets[j] > lowest else 0
    elif f.itemsize == 1:
        for j in range(count):
            row[j] = table[(<const uint8_t*>(f.data + offsets[j]))[0]] if offsets[j] > lowest else 0
    else:
        for j in range(count):
            row[j] = table[(<const uint16_t*>(f.data + offsets[j]))[0]] if offsets[j] > lowest else 0


cdef void apply_factor(
    floating* panel, Py_ssize_t width, const Factor* factor, bint is_first, Py_ssize_t item, Py_ssize_t first,
    Py_ssize_t count, Py_ssize_t step, Py_ssize_t depth,
) noexcept nogil:
    """Store a patch of a factor in a panel, or multiply the panel by it."""
    cdef Py_ssize_t lane_parts[MOST_DIMENSIONS][PATCH]
    cdef Py_ssize_t step_parts[MOST_DIMENSIONS][PATCH]
    cdef Py_ssize_t lane_offsets[PATCH]
    cdef Py_ssize_t step_offsets[PATCH]
    cdef Py_ssize_t offsets[PATCH]
    cdef const Dimension* mixed[MOST_DIMENSIONS]  # those that must be resolved for every element
    cdef floating row[PATCH]
    cdef const Dimension* d
    cdef Py_ssize_t j, k, start
    cdef int i, n = 0
    memset(lane_offsets, 0, sizeof(lane_offsets))
    memset(step_offsets, 0, sizeof(step_offsets))
    for i in range(factor.rank):
        d = &factor.dimensions[i]
        list_offsets(&d.items, 0, item, 1, &start)
        start += d.offset
        list_offsets(&d.lanes, 0, first, count, lane_parts[n])
        list_offsets(&d.steps, 0, step, depth, step_parts[n])
        if not d.with_steps:
            for j in range(count):
                lane_offsets[j] += offset_along(d, start + lane_parts[n][j])
        elif not d.with_lanes:
            for k in range(depth):
                step_offsets[k] += offset_along(d, start + step_parts[n][k])
        else:
            for k in range(depth):
                step_parts[n][k] += start
            mixed[n] = d
            n += 1
    for k in range(depth):
        if n or k == 0 or step_offsets[k] != step_offsets[k - 1]:  # a block's scales are read once
            for j in range(count):
                offsets[j] = lane_offsets[j] + step_offsets[k]
            for i in range(n):
                for j in range(count):
                    offsets[j] += offset_along(mixed[i], lane_parts[i][j] + step_parts[i][k])
            load(&row[0], factor, offsets, count)
        for j in range(count):
            panel[k * width + j] = row[j] if is_first else panel[k * width + j] * row[j]


cdef Panels read_factors(
    void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil:
    cdef const Factors* factors = <Factors*>context
    cdef Py_ssize_t itemsize = 4 if factors.accumulator == F32 else 8, j = 0, k, lanes, steps
    cdef char* to
    cdef int i
    while j < count:
        lanes, k = min(width, count - j), 0
        if lanes < width:
            memset(scratch + j * depth * itemsize, 0, width * depth * itemsize)
        while k < depth:
            to, steps = scratch + (j * depth + k * width) * itemsize, min(<Py_ssize_t>PATCH, depth - k)
            for i in range(factors.count):
                if factors.accumulator == F32:
                    apply_factor(<float*>to, width, &factors.each[i], i == 0, item, first + j, lanes, step + k, steps)
                else:
                    apply_factor(<double*>to, width, &factors.each[i], i == 0, item, first + j, lanes, step + k, steps)
            k += steps
        j += width
    return Panels(scratch, width * depth * itemsize)


@cython.final
cdef class Resolver:
    """Owns the description that `read_factors` works from."""

    cdef Source source
    cdef Factors factors
    cdef list arrays

    def __dealloc__(self):
        PyMem_Free(self.factors.each)

    cdef int describe(self, list factors, cnp.ndarray out, list extents, list groups) except -1:
        cdef cnp.ndarray array, table
        cdef Py_ssize_t count = len(factors), dimensions = sum([(<cnp.ndarray?>each[0]).ndim for each in factors])
        self.factors.each = <Factor*>PyMem_Malloc(count * sizeof(Factor) + dimensions * sizeof(Dimension))
        if self.factors.each == NULL:
            raise MemoryError()
        self.factors.count, self.factors.accumulator, self.arrays = count, real_type(out), []
        self.source = Source(read_factors, &self.factors)
        cdef Dimension* unused = <Dimension*>(self.factors.each + count)
        cdef int i, d
        for i in range(count):
            array, table, indices, clamps = factors[i]
            self.arrays += [array, table]
            if not array.size or array.ndim > MOST_DIMENSIONS or len(indices) != array.ndim:
                raise ValueError(f"a factor needs elements, and an index for each of at most {MOST_RANK} dimensions")
            if (array if table is None else table).dtype != out.dtype or not (
                table is None or (array.itemsize <= 2 and table.size == 256**array.itemsize and table.flags.contiguous)
            ):
                raise ValueError("a factor needs the result's dtype, or a table of its values in that dtype")
            self.factors.each[i] = Factor(array.data, NULL, array.itemsize, array.ndim, unused)
            if table is not None:
                self.factors.each[i].table = table.data
            for d in range(array.ndim):
                steps, unused.offset, unused.divisor = indices[d]
                unused.extent, unused.stride, unused.clamps = array.shape[d], array.strides[d], clamps
                group_steps(unused, steps, extents, groups)
                unused += 1
        return 0


cdef int group_steps(Dimension* d, steps, list extents, list groups) except -1:
    """`groups` has None for the other operand's own axes."""
    cdef Axis axis
    memset(&axis, 0, sizeof(axis))
    clear_axes(&d.items)
    clear_axes(&d.lanes)
    clear_axes(&d.steps)
    d.with_lanes = d.with_steps = False
    for axis.stride[0], axis.extent, group in zip(steps, extents, groups, strict=True):
        if group is not None:
            add_axis(&d.items if group == BATCH else &d.steps if group == STEPS else &d.lanes, &axis)
            d.with_lanes |= axis.stride[0] != 0 and group in (ROWS, COLUMNS)
            d.with_steps |= axis.stride[0] != 0 and group == STEPS
    return 0


def contract(str semiring not None, a, b, cnp.ndarray out not None, cnp.ndarray winners=None, bint no_nan=False):
    """Set `out` to the semiring's sum of products of `a` and `b`, over the axes where `out` has size 1.

    All have one rank and no empty axis. An operand is an array, or has a `shape` and `factors`, each of which is
    `(array, table, indices, clamps)`. `winners` gets each extremum's position among its terms, which must be below
    2**31. `no_nan` promises that no term is NaN.
    """
    cdef int accumulator = real_type(out), side, d
    if accumulator < 0 or not cnp.PyArray_ISCARRAY(out):
        raise ValueError("the result must be a writable, contiguous array of float32 or float64")
    shape = (<object>out).shape
    if winners is not None and not (
        cnp.PyArray_ISCARRAY(winners) and winners.dtype == "int64" and (<object>winners).shape == shape
        and semiring not in ("sum_product", "log")
    ):
        raise ValueError("winners need an extremum, and a writable, contiguous int64 array of the result's shape")
    cdef list extents = [], groups = [], sizes = [1, 1, 1, 1]
    for in_a, in_b, in_c in zip(a.shape, b.shape, shape, strict=True):
        extent = max(in_a, in_b)
        if extent < 1 or in_a not in (1, extent) or in_b not in (1, extent) or in_c not in (1, extent):
            raise ValueError(f"shapes {a.shape} and {b.shape} do not contract to {shape}")
        group = STEPS if in_c == 1 else ROWS if in_b == 1 else COLUMNS if in_a == 1 else BATCH
        extents.append(extent)
        groups.append(group)
        sizes[group] *= extent
    # The driver takes resolved operands as they come, so the one that suits the vectors goes second.
    rows_last = next(reversed([group for group in groups if group != STEPS]), None) == ROWS
    if (rows_last and sizes[ROWS] >= 8) or sizes[COLUMNS] < min(8, sizes[ROWS]):
        a, b, groups = b, a, [COLUMNS if group == ROWS else ROWS if group == COLUMNS else group for group in groups]

    cdef Product p
    cdef GemmKernels kernels
    cdef Algebra algebra
    clear_product(&p, kernels_for(accumulator))
    p.beta.i64 = 0
    if accumulator == F32:
        p.one.f32 = p.alpha.f32 = 1
    else:
        p.one.f64 = p.alpha.f64 = 1
    if semiring != "sum_product":
        algebra = Algebra(CODES[semiring], NO_NAN if no_nan else ANY_VALUES, sizes[STEPS])
        if winners is not None:
            algebra.care, p.data[<int>ADDEND] = WINNERS, winners.data
        kernels = semiring_kernels[instruction_set()][accumulator][0]
        kernels.pack[<int>NATIVE] = p.kernels.pack[<int>NATIVE]
        p.kernels, p.context, p.sum_size = &kernels, &algebra, 2
    p.data[<int>C] = out.data

    cdef list arrays = [a, b, out, winners], resolvers = []
    cdef Resolver resolver
    cdef cnp.ndarray array
    for side, foreign in ((A, COLUMNS), (B, ROWS)):
        if isinstance(arrays[side], cnp.ndarray):
            if arrays[side].dtype != out.dtype:
                raise ValueError("operands must have the result's dtype")
            p.data[side] = (<cnp.ndarray>arrays[side]).data
            continue
        resolver = Resolver()
        resolver.describe(arrays[side].factors, out, extents, [None if g == foreign else g for g in groups])
        resolvers.append(resolver)
        p.sources[side], arrays[side] = &resolver.source, None

    cdef Axis axis
    cdef Axes* axes[4]
    axes[:] = [&p.batch, &p.m, &p.n, &p.k]
    for d in range(out.ndim):
        axis.extent = extents[d]
        for side in range(4):
            array = arrays[side]
            axis.stride[side] = array.strides[d] if array is not None and array.shape[d] != 1 else 0
        add_axis(axes[<int>groups[d]], &axis)
    multiply(&p)
