"""The epilogue of a fused product: a chain of stages that each block of sums runs through while it is in cache."""

import numpy as np

cimport numpy as cnp
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from microtorch._kernels.arrays cimport F32, F64, I32, Axes, extent_from_end, real_type, stride_from_end
from microtorch._kernels.driver cimport ADDEND, C, Product, Sink, multiply
from microtorch._kernels.micro cimport NATIVE
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "simd/epilogue.h" nogil:
    ctypedef struct Format:
        int bits, mantissa, is_integer, has_infinity, has_nan
        double least_binade, last_binade, lowest, highest

    ctypedef struct Patch:
        Py_ssize_t rows, columns, from_pitch, to_pitch, operand_pitch
        const char* source "from"
        const char* operand
        char* to
        bint operand_repeats
        double alpha, beta
        const Format* format

    ctypedef void (*Stage)(const Patch*) noexcept nogil

    ctypedef struct PostOp:
        const char* name
        bint has_operand
        Stage run

    ctypedef struct EpilogueKernels:
        const PostOp* post_ops
        Stage round_nearest, round_stochastic, from_int32, encode
        void (*uniform)(char*, uint64_t, Py_ssize_t, Py_ssize_t) noexcept nogil

    const EpilogueKernels* epilogue_kernels[3][2]

cdef enum:
    MOST_STEPS = 40  # 32 post-ops, and what comes before and after them
    PATCH = 2048  # elements that go through the whole chain together, in the level 1 cache. No block is wider

cdef enum:  # streams of random numbers
    NO_NOISE, DROPOUT, ROUNDING

cdef struct Step:
    Stage run
    double alpha, beta
    int noise
    const char* operand
    Py_ssize_t stride[MOST_RANK]

cdef struct Chain:
    const EpilogueKernels* kernels
    Step steps[MOST_STEPS]
    int first, count, rank  # the tiles see to the steps before `first`
    Py_ssize_t shape[MOST_RANK]
    Py_ssize_t item_rows, itemsize, result_itemsize  # itemsize is that of the type computed in
    Format format
    uint64_t seed
    char* result
    char* mask

cdef dict PLACES = {}
while epilogue_kernels[0][0].post_ops[<int>len(PLACES)].name != NULL:
    PLACES.setdefault(epilogue_kernels[0][0].post_ops[<int>len(PLACES)].name.decode(), len(PLACES))


cdef void copy_stage(const Patch* p) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(p.rows):
        memcpy(p.to + i * p.to_pitch, p.source + i * p.from_pitch, p.columns * p.format.bits // 8)


cdef void widen_stage(const Patch* p) noexcept nogil:
    cdef Py_ssize_t i, j
    for i in range(p.rows):
        for j in range(p.columns):
            (<double*>(p.to + i * p.to_pitch))[j] = (<const float*>(p.source + i * p.from_pitch))[j]


cdef inline uint64_t advance(uint64_t state, uint64_t count) noexcept nogil:
    """Output number `count` of the generator SplitMix64."""
    state += count * 0x9E3779B97F4A7C15ULL
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL
    return state ^ (state >> 31)


cdef void draw(
    const Chain* chain, const Step* step, const Patch* p, char* noise, Py_ssize_t row, Py_ssize_t column
) noexcept nogil:
    """Fill `noise` for a patch. For dropout, also note in the mask what is kept."""
    cdef Py_ssize_t i, j, columns = p.columns
    cdef uint64_t stream = advance(chain.seed, step.noise)
    cdef double threshold = step.alpha
    cdef char* mask
    for i in range(p.rows):
        chain.kernels.uniform(noise, advance(stream, row + i), column, columns)
        if step.noise == DROPOUT:
            mask = chain.mask + (row + i) * chain.shape[chain.rank - 1] + column
            if chain.itemsize == 4:
                for j in range(columns):
                    mask[j] = (<float*>noise)[j] >= <float>threshold
            else:
                for j in range(columns):
                    mask[j] = (<double*>noise)[j] >= threshold
        noise += p.operand_pitch


cdef void finish_patch(const Chain* chain, Patch p, Py_ssize_t row, Py_ssize_t column) noexcept nogil:
    """Take rows of one matrix of the result through every step. `row` counts through all its matrices."""
    cdef double space[2 * PATCH + 8]
    cdef char* values = <char*>((<size_t>&space[0] + 63) & ~<size_t>63)
    cdef char* noise = values + PATCH * sizeof(double)
    cdef Py_ssize_t index[MOST_RANK]
    cdef Py_ssize_t rest = row, width = chain.shape[chain.rank - 1], pitch = p.columns * chain.itemsize
    cdef const Step* step
    cdef int d, s
    index[chain.rank - 1] = column
    for d in range(chain.rank - 2, -1, -1):
        index[d], rest = rest % chain.shape[d], rest // chain.shape[d]
    p.to, p.to_pitch = values, pitch
    for s in range(chain.first, chain.count):
        step = &chain.steps[s]
        p.alpha, p.beta = step.alpha, step.beta
        if step.noise:
            p.operand, p.operand_pitch, p.operand_repeats = noise, pitch, False
            draw(chain, step, &p, noise, row, column)
        elif step.operand != NULL:
            p.operand, p.operand_pitch = step.operand, step.stride[chain.rank - 2]
            p.operand_repeats = step.stride[chain.rank - 1] == 0
            for d in range(chain.rank):
                p.operand += index[d] * step.stride[d]
        if s == chain.count - 1:
            p.to = chain.result + (row * width + column) * chain.result_itemsize
            p.to_pitch = width * chain.result_itemsize
        step.run(&p)
        p.source, p.from_pitch = values, pitch


cdef void finish_block(
    void* context, char* sums, Py_ssize_t pitch, Py_ssize_t item, Py_ssize_t row, Py_ssize_t rows, Py_ssize_t column,
    Py_ssize_t columns,
) noexcept nogil:
    cdef const Chain* chain = <Chain*>context
    cdef Py_ssize_t height = chain.shape[chain.rank - 2], i = 0
    cdef Patch p
    p.columns, p.from_pitch, p.format = columns, pitch, &chain.format
    row += item * chain.item_rows
    while i < rows:
        p.rows, p.source = min(rows - i, PATCH // columns, height - (row + i) % height), sums + i * pitch
        finish_patch(chain, p, row + i, column)
        i += p.rows


cdef Step* add_step(Chain* chain, Stage run, int noise) except NULL:
    if chain.count == MOST_STEPS:
        raise ValueError("too many post-ops")
    cdef Step* step = &chain.steps[chain.count]
    chain.count += 1
    step.run, step.noise, step.operand = run, noise, NULL
    return step


cdef cnp.ndarray attach(const Chain* chain, Step* step, cnp.ndarray operand, int work):
    """Give a step its operand. Return the array, perhaps a converted copy, that must outlive the product."""
    cdef int back
    if operand is None or operand.ndim > chain.rank:
        raise ValueError("a post-op's operand is missing, or has more axes than the result")
    if real_type(operand) != work or stride_from_end(operand, 1) not in (0, chain.itemsize):
        operand = operand.astype(np.float32 if work == F32 else np.float64, order="C")
    for back in range(1, chain.rank + 1):
        if extent_from_end(operand, back) not in (1, chain.shape[chain.rank - back]):
            raise ValueError(f"cannot broadcast {(<object>operand).shape} to the result")
        step.stride[chain.rank - back] = stride_from_end(operand, back)
    step.operand = operand.data
    return operand


cdef Py_ssize_t lay_out(Axes* axes, Py_ssize_t stride) noexcept:
    cdef int d
    for d in range(axes.rank - 1, -1, -1):
        axes.axis[d].stride[<int>C] = stride
        stride *= axes.axis[d].extent
    return stride


cdef void store_directly(Product* p, Chain* chain, bint starts_with_add) noexcept:
    """Have the tiles write to the result, adding a bias that is one row as they do. The rest happens in place."""
    cdef const Step* first = &chain.steps[0]
    cdef int d
    lay_out(&p.batch, lay_out(&p.m, lay_out(&p.n, chain.itemsize)))
    p.data[<int>C], p.alpha, p.beta = chain.result, p.one, p.one
    for d in range(chain.rank - 1):
        starts_with_add = starts_with_add and first.stride[d] == 0
    if starts_with_add:
        p.data[<int>ADDEND], p.n.axis[0].stride[<int>ADDEND] = <char*>first.operand, first.stride[chain.rank - 1]
        chain.first = 1


cdef tuple multiply_and_finish(Product* product, int sums, finish):
    """Run a product whose sums are F32, F64 or I32 through `finish`, whose shape it has. Return result and mask."""
    shape, form, steps, operands, seed, stochastic = finish
    cdef cnp.ndarray result = np.empty(shape, form.storage), mask = None
    cdef Chain chain
    cdef int stored = real_type(result), d
    if stored < 0:
        chain.format = Format(
            form.bits, form.mantissa, form.is_integer, form.has_infinity, form.has_nan, form.least_binade,
            form.last_binade, form.lowest, form.highest,
        )
    else:
        chain.format = Format(32 if stored == F32 else 64, 23, 0, 1, 1, 2.0 ** -126, 2.0 ** 127, 0, form.highest)
    if chain.format.is_integer and chain.format.bits == 32:
        stored = I32
    cdef int work = F64 if sums == F64 or stored == F64 or stored == I32 else F32
    chain.kernels, chain.first, chain.count, chain.seed = epilogue_kernels[instruction_set()][work], 0, 0, seed
    chain.result, chain.result_itemsize = result.data, cnp.PyArray_ITEMSIZE(result)
    chain.rank, chain.item_rows, chain.itemsize = result.ndim, product.m.size, 4 if work == F32 else 8
    for d in range(chain.rank):
        chain.shape[d] = result.shape[d]

    cdef bint untouched = sums == stored and not steps
    if sums != work and not untouched:
        add_step(&chain, chain.kernels.from_int32 if sums == I32 else widen_stage, NO_NOISE)
    cdef list alive = []
    cdef const PostOp* op
    cdef Step* step
    for (name, alpha, beta), operand in zip(steps, operands):
        op = &chain.kernels.post_ops[<int>PLACES[name]]
        step = add_step(&chain, op.run, DROPOUT if name == "dropout" else NO_NOISE)
        step.alpha, step.beta = alpha, beta
        if step.noise:
            mask = np.empty(shape, np.bool_)
            chain.mask = mask.data
        elif op.has_operand:
            alive.append(attach(&chain, step, operand, work))
    if stored != work and not untouched:
        if stochastic:
            add_step(&chain, chain.kernels.round_stochastic, ROUNDING)
        else:
            add_step(&chain, chain.kernels.round_nearest, NO_NOISE)
        add_step(&chain, chain.kernels.encode, NO_NOISE)
    if sums == stored == work and product.storage == NATIVE and product.kernels.finish != NULL:
        store_directly(product, &chain, chain.count and steps[0][0] == "add")
    elif chain.count == 0:
        add_step(&chain, copy_stage, NO_NOISE)

    cdef Sink sink = Sink(finish_block, &chain)
    if chain.first < chain.count:
        product.sink = &sink
    multiply(product)
    return result, mask
