"""Contractions on the blocked driver in any semiring, of arrays or of operands that are resolved while packing."""

cimport numpy as cnp
from cython cimport floating
from libc.stdint cimport uint8_t, uint16_t
from libc.string cimport memset

from microtorch._kernels.arrays cimport (
    F32, OPERANDS, Axes, Axis, add_axis, clear_axes, inner_extent, inner_stride, list_offsets, locate, real_type,
)
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.dense cimport new_product_like
from microtorch._kernels.products.driver cimport (
    ADDEND, A, B, C, Panels, PanelSource, Product, context_of, plan_product, product_of, run_product,
)
from microtorch._kernels.products.micro cimport NATIVE, GemmKernels
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "products/semirings.h" nogil:
    enum:
        MIN_PLUS, MAX_PLUS, MAX_PRODUCT, LOG
    enum:
        NO_NAN, ANY_VALUES, WINNERS

    ctypedef struct Algebra:
        int semiring, care
        Py_ssize_t steps

    ctypedef bint (*Tameness)(const char*, Py_ssize_t, Py_ssize_t, int) noexcept nogil

    const GemmKernels* semiring_kernels[3][2]
    const Tameness tameness_kernels[3][2]

cdef enum:
    BATCH, ROWS, COLUMNS, STEPS  # the groups of axes

cdef enum:
    MOST_DIMENSIONS = 16  # of a factor, whose tables are on the stack: MOST_FACTOR_RANK in backends/common/semirings.py
    PATCH = 64  # lanes and steps resolved at once: no panel is wider
    FILLS_A_VECTOR = 8  # rows or columns: with fewer, most of a vector's lanes would be idle

cdef Py_ssize_t OUTSIDE = -(<Py_ssize_t>1 << 58)  # an offset that stays negative whatever others are added to it
cdef dict CODES = {"min_plus": MIN_PLUS, "max_plus": MAX_PLUS, "max_product": MAX_PRODUCT, "log": LOG}

# One dimension of a factor's array. The index along it is floor((position + offset) / divisor), where the position is a
# sum of three parts: from the batch item, from the lane (a row of A or a column of B) and from the step of K.
cdef struct FactorAxis:
    Axes items, lanes, steps  # the first stride of each axis is what it adds to the position
    bint with_lanes, with_steps  # whether the position depends on them at all
    bint clamps  # an index outside the array reads its edge, and not zero
    Py_ssize_t offset, divisor, extent, stride

cdef struct StoredFactor:
    const char* data
    const char* table  # the value of each bit pattern of a narrow element, or null
    int itemsize, rank
    FactorAxis* dimensions

cdef struct StoredFactors:
    int count, accumulator
    bint is_affine
    StoredFactor* each

cdef struct Contraction:  # a job's context, which the factors and their axes follow
    GemmKernels kernels
    Algebra algebra
    StoredFactors factors[2]
    Tameness is_tame
    Axes elements[2]  # of each operand, in order of memory, for `is_tame`


cdef inline Py_ssize_t offset_along(const FactorAxis* d, Py_ssize_t index) noexcept nogil:
    if d.divisor > 1 and index > 0:  # any negative index is outside, however it is rounded
        index //= d.divisor
    if 0 <= index < d.extent:
        return index * d.stride
    return OUTSIDE if not d.clamps else 0 if index < 0 else (d.extent - 1) * d.stride


cdef inline void load(floating* row, const StoredFactor* f, const Py_ssize_t* offsets, Py_ssize_t count) noexcept nogil:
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
    floating* panel, Py_ssize_t width, const StoredFactor* factor, bint is_first, Py_ssize_t item, Py_ssize_t first,
    Py_ssize_t count, Py_ssize_t step, Py_ssize_t depth,
) noexcept nogil:
    """Store a patch of a factor in a panel, or multiply the panel by it."""
    cdef Py_ssize_t lane_parts[MOST_DIMENSIONS][PATCH]
    cdef Py_ssize_t step_parts[MOST_DIMENSIONS][PATCH]
    cdef Py_ssize_t lane_offsets[PATCH]
    cdef Py_ssize_t step_offsets[PATCH]
    cdef Py_ssize_t offsets[PATCH]
    cdef const FactorAxis* mixed[MOST_DIMENSIONS]  # those that must be resolved for every element
    cdef floating row[PATCH]
    cdef const FactorAxis* d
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
        if n or k == 0 or step_offsets[k] != step_offsets[k - 1]:  # a scale that serves many steps is loaded once
            for j in range(count):
                offsets[j] = lane_offsets[j] + step_offsets[k]
            for i in range(n):
                for j in range(count):
                    offsets[j] += offset_along(mixed[i], lane_parts[i][j] + step_parts[i][k])
            load(&row[0], factor, offsets, count)
        for j in range(count):
            panel[k * width + j] = row[j] if is_first else panel[k * width + j] * row[j]


cdef void store_affine(
    floating* panel, Py_ssize_t width, const StoredFactors* terms, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count,
    Py_ssize_t step, Py_ssize_t depth,
) noexcept nogil:
    """Store a patch of an affine operand in a panel. Each term varies along the lanes or the steps, not both."""
    cdef double of_lanes[PATCH]
    cdef double of_steps[PATCH]
    cdef Py_ssize_t positions[PATCH]
    cdef Py_ssize_t start, length, i, j, k
    cdef const FactorAxis* d
    cdef double* sums
    memset(of_lanes, 0, sizeof(of_lanes))
    memset(of_steps, 0, sizeof(of_steps))
    for i in range(terms.count):
        d = terms.each[i].dimensions
        sums, length = &of_steps[0] if d.with_steps else &of_lanes[0], depth if d.with_steps else count
        list_offsets(&d.items, 0, item, 1, &start)
        list_offsets(&d.steps if d.with_steps else &d.lanes, 0, step if d.with_steps else first, length, positions)
        for j in range(length):
            sums[j] += (<const double*>terms.each[i].data)[0] * (d.offset + start + positions[j])
    for k in range(depth):
        for j in range(count):
            panel[k * width + j] = <floating>(of_lanes[j] + of_steps[k])


cdef Panels read_factors(
    void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil:
    """The source of an operand that is described by factors."""
    cdef const StoredFactors* factors = <StoredFactors*>context
    cdef Py_ssize_t itemsize = 4 if factors.accumulator == F32 else 8, j = 0, k, lanes, steps
    cdef char* to
    cdef int i
    while j < count:
        lanes, k = min(width, count - j), 0
        if lanes < width:
            memset(scratch + j * depth * itemsize, 0, width * depth * itemsize)
        while k < depth:
            to, steps = scratch + (j * depth + k * width) * itemsize, min(<Py_ssize_t>PATCH, depth - k)
            if factors.is_affine and factors.accumulator == F32:
                store_affine(<float*>to, width, factors, item, first + j, lanes, step + k, steps)
            elif factors.is_affine:
                store_affine(<double*>to, width, factors, item, first + j, lanes, step + k, steps)
            for i in range(0 if factors.is_affine else factors.count):
                if factors.accumulator == F32:
                    apply_factor(<float*>to, width, &factors.each[i], i == 0, item, first + j, lanes, step + k, steps)
                else:
                    apply_factor(<double*>to, width, &factors.each[i], i == 0, item, first + j, lanes, step + k, steps)
            k += steps
        j += width
    return Panels(scratch, width * depth * itemsize)


cdef bint run_after_checking(void* state, char* scratch, int threads) noexcept nogil:
    """Use the quicker tiles, which do not pass NaN on, if a look at the operands shows that no term can be NaN."""
    cdef const Product* p = <Product*>state
    cdef Contraction* contraction = <Contraction*>p.kernels  # they are its first field
    cdef const Axes* axes
    cdef Py_ssize_t offsets[OPERANDS]
    cdef Py_ssize_t start
    cdef bint tame = True
    cdef int side
    for side in range(2):
        axes, start = &contraction.elements[side], 0
        while tame and start < axes.size:
            locate(axes, start, offsets)
            tame = contraction.is_tame(
                p.data[side] + offsets[0], inner_extent(axes), inner_stride(axes, 0), contraction.algebra.semiring
            )
            start += inner_extent(axes)
    contraction.algebra.care = NO_NAN if tame else ANY_VALUES
    return run_product(state, scratch, threads)


cdef int list_elements(Axes* axes, cnp.ndarray array) except -1:
    cdef Axis axis
    clear_axes(axes)
    for _, d in sorted([(-abs(array.strides[d]), d) for d in range(array.ndim) if array.strides[d]]):
        axis = Axis(array.shape[d], [array.strides[d], 0, 0, 0])
        add_axis(axes, &axis)
    return 0


cdef size_t bytes_for(tuple factors) except? 0:
    cdef size_t dimensions = sum([(<cnp.ndarray?>each[0]).ndim for each in factors])
    return len(factors) * sizeof(StoredFactor) + dimensions * sizeof(FactorAxis)


cdef int describe_factors(
    StoredFactors* described, char* space, tuple factors, bint is_affine, cnp.ndarray out, list extents, list groups
) except -1:
    """Write what `read_factors` works from, in `bytes_for(factors)` of space."""
    cdef cnp.ndarray array, table
    described[0] = StoredFactors(len(factors), real_type(out), is_affine, <StoredFactor*>space)
    cdef FactorAxis* unused = <FactorAxis*>(described.each + described.count)
    cdef int i, d
    for i in range(described.count):
        array, table, indices, clamps = factors[i]
        if not array.size or array.ndim > MOST_DIMENSIONS or len(indices) != array.ndim:
            raise ValueError(
                f"a factor needs elements, and an index for each of at most {<int>MOST_DIMENSIONS} dimensions"
            )
        if is_affine and (array.ndim != 1 or array.dtype != "float64"):
            raise ValueError("the coefficients of an affine operand must be vectors of float64")
        if not is_affine and (array if table is None else table).dtype != out.dtype or not (
            table is None or (array.itemsize <= 2 and table.size == 256**array.itemsize and table.flags.contiguous)
        ):
            raise ValueError("a factor needs the result's dtype, or a table of its values in that dtype")
        described.each[i] = StoredFactor(array.data, NULL, array.itemsize, array.ndim, unused)
        if table is not None:
            described.each[i].table = table.data
        for d in range(array.ndim):
            steps, unused.offset, unused.divisor = indices[d]
            unused.extent, unused.stride, unused.clamps = array.shape[d], array.strides[d], clamps
            group_steps(unused, steps, extents, groups)
            unused += 1
    return 0


cdef int group_steps(FactorAxis* d, steps, list extents, list groups) except -1:
    """Sort an index's steps into those of items, lanes and K. `groups` has None for the other operand's own axes."""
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


def contract(str semiring not None, a, b, cnp.ndarray out not None, cnp.ndarray winners=None, bint checks=False):
    """Prepare to set `out` to the semiring's sum of products of `a` and `b`, over the axes where `out` has size 1.

    All have one rank and no empty axis. An operand is an array, or is like a `Factored` whose factors are each
    `(array, table, indices, clamps)`. `winners` gets each extremum's position among its terms, which must be below
    2**31. With `checks`, each run first reads arrays through, to learn whether it may use the tiles that ignore NaN.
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
    # The driver never transposes a product that has a source, so choose here. Vectors run along B's columns, so B
    # should be the operand that gives the result its last axis, unless it has too few columns to fill them.
    rows_last = next(reversed([group for group in groups if group != STEPS]), None) == ROWS
    if (rows_last and sizes[ROWS] >= FILLS_A_VECTOR) or sizes[COLUMNS] < min(<int>FILLS_A_VECTOR, sizes[ROWS]):
        a, b, groups = b, a, [COLUMNS if group == ROWS else ROWS if group == COLUMNS else group for group in groups]

    cdef list arrays = [a, b, out, winners]
    cdef list factors = [None if isinstance(x, cnp.ndarray) else tuple([tuple(f) for f in x.factors]) for x in (a, b)]
    cdef Job job = new_product_like(out, sizeof(Contraction) + bytes_for((factors[0] or ()) + (factors[1] or ())))
    cdef Product* p = product_of(job)
    cdef Contraction* contraction = <Contraction*>context_of(job)
    p.data[<int>C], job.held, job.result = out.data, (a, b, out, winners, factors), out
    if semiring != "sum_product":
        contraction.algebra = Algebra(CODES[semiring], ANY_VALUES, sizes[STEPS])
        if winners is not None:
            contraction.algebra.care, p.data[<int>ADDEND] = WINNERS, winners.data
        contraction.kernels = semiring_kernels[instruction_set()][accumulator][0]
        contraction.kernels.pack[<int>NATIVE] = p.kernels.pack[<int>NATIVE]
        p.kernels, p.context, p.sum_size = &contraction.kernels, &contraction.algebra, 2
        if checks and winners is None and semiring != "log" and factors == [None, None]:
            job.runner, contraction.is_tame = run_after_checking, tameness_kernels[instruction_set()][accumulator]
            list_elements(&contraction.elements[0], a)
            list_elements(&contraction.elements[1], b)

    cdef char* space = <char*>(contraction + 1)
    cdef cnp.ndarray array
    for side, foreign in ((A, COLUMNS), (B, ROWS)):
        if factors[side] is None:
            if arrays[side].dtype != out.dtype:
                raise ValueError("operands must have the result's dtype")
            p.data[side] = (<cnp.ndarray>arrays[side]).data
            continue
        own = [None if group == foreign else group for group in groups]
        describe_factors(&contraction.factors[side], space, factors[side], arrays[side].is_affine, out, extents, own)
        p.sources[side], arrays[side] = PanelSource(read_factors, &contraction.factors[side]), None
        space += bytes_for(factors[side])

    cdef Axis axis
    cdef Axes* axes[4]
    axes[:] = [&p.batch, &p.m, &p.n, &p.k]
    for d in range(out.ndim):
        axis.extent = extents[d]
        for side in range(4):
            array = arrays[side]
            axis.stride[side] = array.strides[d] if array is not None and array.shape[d] != 1 else 0
        add_axis(axes[<int>groups[d]], &axis)
    return plan_product(job)
