"""The epilogue of a fused product: steps that each block of sums runs through while it is in cache.

A post-op is the kernel of its formula, the same one that runs when the function is called alone.
"""

import numpy as np

from microtorch._kernels.elementwise.chains import Chain

cimport numpy as cnp
from libc.stdint cimport uint64_t

from microtorch._kernels.arrays cimport F32, F64, I32, Axes, extent_from_end, real_type, stride_from_end
from microtorch._kernels.elementwise.compiled cimport CompiledFormula, FormulaKernel, Plane, compiled_for, number_of
from microtorch._kernels.jobs cimport Job
from microtorch._kernels.products.driver cimport ADDEND, C, Product, Sink, plan_product, product_of
from microtorch._kernels.products.micro cimport NATIVE
from microtorch._kernels.runtime cimport instruction_set

cnp.import_array()


cdef extern from "fused/epilogue.h" nogil:
    ctypedef struct ResultFormat:
        int bits, mantissa, is_integer, has_infinity, has_nan
        double least_binade, last_binade, lowest, highest

    ctypedef void (*FormatKernel)(Py_ssize_t, Py_ssize_t, const Plane*, const ResultFormat*) noexcept nogil

    ctypedef struct EpilogueKernels:
        FormatKernel round_nearest, round_stochastic, from_int32, from_float32, encode
        void (*uniform)(char*, uint64_t, Py_ssize_t, Py_ssize_t) noexcept nogil

    const EpilogueKernels* epilogue_kernels[3][2]

cdef object COPY = Chain(1, (), [], False)

cdef enum:
    MOST_STEPS = 40  # 32 post-ops, and room for widening, a bias, dropout, a scale, a zero point, rounding and encoding
    PATCH = 2048  # elements that go through every step together, in the level 1 cache

cdef enum:  # streams of random numbers
    NO_NOISE, DROPOUT, ROUNDING

# A step calls either `formula` or `stage`, with the values so far, then any operand or noise, then its settings.
cdef struct EpilogueStep:
    FormulaKernel formula
    FormatKernel stage
    int noise, setting_count
    double settings[2]  # each in the type computed in
    const char* operand
    Py_ssize_t stride[MOST_RANK]

cdef struct Epilogue:
    const EpilogueKernels* kernels
    EpilogueStep steps[MOST_STEPS]
    int first, count, rank  # `first` is 1 where the tiles add the bias themselves, and otherwise 0
    Py_ssize_t shape[MOST_RANK]
    Py_ssize_t item_rows, itemsize, result_itemsize  # itemsize is that of the type computed in
    ResultFormat format
    uint64_t seed
    char* result
    char* mask


cdef inline uint64_t advance(uint64_t state, uint64_t count) noexcept nogil:
    """Output number `count` of the generator SplitMix64."""
    state += count * 0x9E3779B97F4A7C15ULL
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9ULL
    state = (state ^ (state >> 27)) * 0x94D049BB133111EBULL
    return state ^ (state >> 31)


cdef void draw(
    const Epilogue* epilogue, const EpilogueStep* step, Plane noise, Py_ssize_t row, Py_ssize_t rows, Py_ssize_t column,
    Py_ssize_t columns,
) noexcept nogil:
    """Fill `noise` for a patch. For dropout, also note in the mask what is kept."""
    cdef Py_ssize_t i, j
    cdef uint64_t stream = advance(epilogue.seed, step.noise)
    cdef float narrow_threshold = (<const float*>step.settings)[0]
    cdef double threshold = step.settings[0]
    cdef char* drawn
    cdef char* mask
    for i in range(rows):
        drawn = noise.data + i * noise.pitch
        epilogue.kernels.uniform(drawn, advance(stream, row + i), column, columns)
        if step.noise == DROPOUT:
            mask = epilogue.mask + (row + i) * epilogue.shape[epilogue.rank - 1] + column
            if epilogue.itemsize == 4:
                for j in range(columns):
                    mask[j] = (<float*>drawn)[j] >= narrow_threshold
            else:
                for j in range(columns):
                    mask[j] = (<double*>drawn)[j] >= threshold


cdef void finish_patch(
    const Epilogue* epilogue, Plane sums, Py_ssize_t row, Py_ssize_t rows, Py_ssize_t column, Py_ssize_t columns
) noexcept nogil:
    """Take rows of one matrix of the result through every step. `row` counts through all its matrices."""
    cdef double space[2 * PATCH + 8]  # for the values and the noise, with room to start on a cache line
    cdef Py_ssize_t size = epilogue.itemsize, width = epilogue.shape[epilogue.rank - 1], rest = row
    cdef Plane values = Plane(<char*>((<size_t>&space[0] + 63) & ~<size_t>63), columns * size, size)
    cdef Plane noise = Plane(values.data + PATCH * sizeof(double), values.pitch, size)
    cdef Plane planes[5]  # the values, an operand, two settings and the result
    cdef Py_ssize_t index[MOST_RANK]
    cdef const EpilogueStep* step
    cdef int d, s, count
    index[epilogue.rank - 1] = column
    for d in range(epilogue.rank - 2, -1, -1):
        index[d], rest = rest % epilogue.shape[d], rest // epilogue.shape[d]
    planes[0] = sums
    for s in range(epilogue.first, epilogue.count):
        step = &epilogue.steps[s]
        count = 1
        if step.noise:
            draw(epilogue, step, noise, row, rows, column, columns)
            planes[1], count = noise, 2
        elif step.operand != NULL:
            planes[1] = Plane(<char*>step.operand, step.stride[epilogue.rank - 2], step.stride[epilogue.rank - 1])
            count = 2
            for d in range(epilogue.rank):
                planes[1].data += index[d] * step.stride[d]
        for d in range(step.setting_count):
            planes[count + d] = Plane(<char*>&step.settings[d], 0, 0)
        count += step.setting_count
        planes[count] = values
        if s == epilogue.count - 1:
            size = epilogue.result_itemsize
            planes[count] = Plane(epilogue.result + (row * width + column) * size, width * size, size)
        if step.formula != NULL:
            step.formula(rows, columns, planes)
        else:
            step.stage(rows, columns, planes, &epilogue.format)
        planes[0] = values


cdef void finish_block(
    void* context, char* sums, Py_ssize_t pitch, Py_ssize_t item, Py_ssize_t row, Py_ssize_t rows, Py_ssize_t column,
    Py_ssize_t columns,
) noexcept nogil:
    """The product's sink. It cuts a block into patches, none of which crosses from one matrix into the next."""
    cdef const Epilogue* epilogue = <Epilogue*>context
    cdef Py_ssize_t height = epilogue.shape[epilogue.rank - 2], i = 0, tall
    while columns > PATCH:  # a block that was computed as its transpose can be this wide
        finish_block(context, sums, pitch, item, row, rows, column, PATCH)
        sums, column, columns = sums + PATCH * epilogue.itemsize, column + PATCH, columns - PATCH
    row += item * epilogue.item_rows
    while i < rows:
        tall = min(rows - i, PATCH // columns, height - (row + i) % height)
        finish_patch(epilogue, Plane(sums + i * pitch, pitch, epilogue.itemsize), row + i, tall, column, columns)
        i += tall


cdef EpilogueStep* add_step(Epilogue* epilogue, FormatKernel stage, int noise) except NULL:
    if epilogue.count == MOST_STEPS:
        raise ValueError("too many post-ops")
    cdef EpilogueStep* step = &epilogue.steps[epilogue.count]
    epilogue.count += 1
    step.formula, step.stage, step.noise, step.operand, step.setting_count = NULL, stage, noise, NULL, 0
    return step


cdef EpilogueStep* add_formula(Epilogue* epilogue, str name, int noise, int operands, tuple settings) except NULL:
    """Add a step that takes this many operands besides the values, and as many of the settings as it needs."""
    cdef const CompiledFormula* formula = &compiled_for(F32 if epilogue.itemsize == 4 else F64)[number_of(name)]
    cdef EpilogueStep* step = add_step(epilogue, NULL, noise)
    cdef int i
    step.formula, step.setting_count = formula.run, formula.arity - 1 - operands
    if not 0 <= step.setting_count <= min(2, len(settings)):
        raise ValueError(f"{name} takes {formula.arity} operands")
    for i in range(step.setting_count):
        if epilogue.itemsize == 4:
            (<float*>&step.settings[i])[0] = <float><double>settings[i]
        else:
            step.settings[i] = settings[i]
    return step


cdef Job copy_of(cnp.ndarray array, dtype):
    """Prepare a C-ordered copy in this dtype, which is the job's result. A copy in the same dtype is never declined."""
    return COPY(array, out=np.empty((<object>array).shape, dtype))


cdef int attach(const Epilogue* epilogue, EpilogueStep* step, cnp.ndarray operand) except -1:
    cdef int back
    if operand.ndim > epilogue.rank:
        raise ValueError("a post-op's operand has more axes than the result")
    for back in range(1, epilogue.rank + 1):
        if extent_from_end(operand, back) not in (1, epilogue.shape[epilogue.rank - back]):
            raise ValueError(f"cannot broadcast {(<object>operand).shape} to the result")
        step.stride[epilogue.rank - back] = stride_from_end(operand, back)
    step.operand = operand.data
    return 0


cdef Py_ssize_t lay_out(Axes* axes, Py_ssize_t stride) noexcept:
    """Give these axes C-ordered strides in C, of which the last is `stride`. Return the stride of the axis before."""
    cdef int d
    for d in range(axes.rank - 1, -1, -1):
        axes.axis[d].stride[<int>C] = stride
        stride *= axes.axis[d].extent
    return stride


cdef void store_directly(Product* p, Epilogue* epilogue, bint starts_with_add) noexcept:
    """Have the tiles write to the result, and add the bias too if it is one row. Later steps then work in place."""
    cdef const EpilogueStep* first = &epilogue.steps[0]
    cdef int d
    lay_out(&p.batch, lay_out(&p.m, lay_out(&p.n, epilogue.itemsize)))
    p.data[<int>C] = epilogue.result
    for d in range(epilogue.rank - 1):
        starts_with_add = starts_with_add and first.stride[d] == 0
    if starts_with_add:
        p.data[<int>ADDEND], p.n.axis[0].stride[<int>ADDEND] = <char*>first.operand, first.stride[epilogue.rank - 1]
        epilogue.first = 1


cdef size_t epilogue_bytes() noexcept:
    return sizeof(Epilogue)


cdef Job plan_with_epilogue(Job job, void* space, finish):
    """`plan_product`, for a product whose sums go through `finish`, and which has its shape.

    `space` is `epilogue_bytes()` of the job's context. The result is the finished product and its dropout mask or
    None. An operand whose dtype the chain evaluator cannot widen is declined.
    """
    cdef Product* product = product_of(job)
    shape, form, steps, operands, seed, stochastic, _ = finish
    cdef cnp.ndarray result = np.empty(shape, form.storage), mask = None
    cdef Epilogue* epilogue = <Epilogue*>space
    cdef int sums = product.accumulator, stored = real_type(result), d
    if stored < 0:
        epilogue.format = ResultFormat(
            form.bits, form.mantissa, form.is_integer, form.has_infinity, form.has_nan, form.least_binade,
            form.last_binade, form.lowest, form.highest,
        )
    else:
        epilogue.format = ResultFormat(form.bits, 23, 0, 1, 1, 2.0 ** -126, 2.0 ** 127, 0, form.highest)
    if epilogue.format.is_integer and epilogue.format.bits == 32:
        stored = I32
    cdef int work = F64 if sums == F64 or stored == F64 or stored == I32 else F32
    epilogue.kernels = epilogue_kernels[instruction_set()][work]
    epilogue.first, epilogue.count, epilogue.seed = 0, 0, seed
    epilogue.result, epilogue.result_itemsize = result.data, cnp.PyArray_ITEMSIZE(result)
    epilogue.rank, epilogue.item_rows, epilogue.itemsize = result.ndim, product.m.size, 4 if work == F32 else 8
    for d in range(epilogue.rank):
        epilogue.shape[d] = result.shape[d]

    cdef bint untouched = sums == stored and not steps
    if sums != work and not untouched:
        add_step(epilogue, epilogue.kernels.from_int32 if sums == I32 else epilogue.kernels.from_float32, NO_NOISE)
    cdef list held = [job.held, result], copies = []
    cdef Job copying
    cdef EpilogueStep* step
    for (formula, alpha, beta), operand in zip(steps, operands):
        if formula.name == "dropout":
            add_formula(epilogue, formula.name, DROPOUT, 1, (alpha, beta))
            mask = np.empty(shape, np.bool_)
            epilogue.mask = mask.data
            held.append(mask)
        else:
            step = add_formula(epilogue, formula.name, NO_NOISE, operand is not None, (alpha, beta))
            if operand is None:
                continue
            if real_type(operand) != work or stride_from_end(operand, 1) not in (0, epilogue.itemsize):
                copying = copy_of(operand, np.float32 if work == F32 else np.float64)
                if copying is None:
                    return None
                operand = copying.result
                copies.append(copying)
            attach(epilogue, step, operand)
            held.append(operand)
    if stored != work and not untouched:
        if stochastic:
            add_step(epilogue, epilogue.kernels.round_stochastic, ROUNDING)
        else:
            add_step(epilogue, epilogue.kernels.round_nearest, NO_NOISE)
        add_step(epilogue, epilogue.kernels.encode, NO_NOISE)
    if sums == stored == work and product.storage == NATIVE and product.kernels.finish != NULL:
        store_directly(product, epilogue, epilogue.count and steps[0][0].name == "add")
    elif epilogue.count == 0:
        epilogue.itemsize = epilogue.result_itemsize  # a copy moves bits alone, so float32's serves for int32
        add_formula(epilogue, "copy", NO_NOISE, 0, ())

    if epilogue.first < epilogue.count:
        product.sink = Sink(finish_block, epilogue)
    job.held, job.result = held, (result, mask)
    job = plan_product(job)
    for copying in copies:
        job = copying.then(job)
    return job
