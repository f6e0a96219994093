"""Weights of 8 or 4 bits, packed into the records that fused/lowbit.h describes, and their products."""

import numpy as np

cimport numpy as cnp
from libc.math cimport fmaxf, fminf, rintf
from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport (
    F32, F64, I32, OPERANDS, Axes, Axis, add_axis, ceil_div, clear_axes, extent_from_end, locate, real_type,
    round_up, stride_from_end,
)
from microtorch._kernels.products.driver cimport B, Panels, Product, Source, clear_product
from microtorch._kernels.fused.epilogue cimport multiply_and_finish
from microtorch._kernels.fused.floats cimport Packed, describe, read_packed, start_real, weights_of
from microtorch._kernels.products.micro cimport NATIVE, GemmKernels
from microtorch._kernels.runtime cimport instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "fused/lowbit.h" nogil:
    enum:
        INTEGERS
        MINIFLOATS
        TABLE

    ctypedef struct Layout:
        Py_ssize_t group, words, rows, zero_row, sum_row
        int bits, kind, exact
        int32_t zero, mantissa, finite
        float least_binade, overflow
        float table[16]

    ctypedef struct Header:
        int32_t minus_sum, minus_zero, start
        float scale

    ctypedef struct LowBitKernels:
        GemmKernels integer[2]
        GemmKernels real[2][3]
        int field_bits[2]
        void (*interleave)(uint32_t*, const uint8_t*, Py_ssize_t, uint32_t) noexcept nogil
        void (*arrange)(char*, const Layout*, int) noexcept nogil
        int32_t (*copy_codes)(char*, const char*, Py_ssize_t, Py_ssize_t, int, int) noexcept nogil
        int32_t (*round_codes)(char*, const float*, Py_ssize_t, Py_ssize_t, int, float*) noexcept nogil
        void (*dequantise)(float*, Py_ssize_t, const char*, const Layout*, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*find_range)(float*, const float*, Py_ssize_t) noexcept nogil
        void (*round_bytes)(uint8_t*, const float*, Py_ssize_t, float, float) noexcept nogil

    const LowBitKernels* choose_lowbit_kernels(int instruction_set)

cdef enum:
    MOST_WIDTH = 64
    FEW_ROWS = 4  # the most that the tiles which decode in registers take
    SHARES = 16  # of an array that is rounded to bytes

cdef struct Weights:
    const LowBitKernels* kernels
    Layout layout
    Py_ssize_t k, n, groups, width, panel_bytes
    int field_bits  # of the source's codes, or 0 where the source is float
    double values[256]  # of each stored code

cdef struct Packing:
    const Weights* weights
    const uint8_t* codes
    Axes batch
    Py_ssize_t k_stride, n_stride
    bint k_pairs, n_pairs  # along which axis two codes share a byte
    uint32_t flip
    char* panels

cdef struct Table:  # a value for each row and group of the source, or none
    const char* data
    Py_ssize_t row_stride, group_stride

cdef struct Laying:
    const Weights* weights
    const char* source
    char* records
    Py_ssize_t rows, share, source_pitch, pitch, record_bytes
    bint rounds, is_unsigned
    Table scale, zero

cdef struct Spreading:
    const LowBitKernels* kernels
    const float* values
    uint8_t* codes
    Py_ssize_t count, share
    float scale, zero
    float ends[SHARES][2]

cdef struct Reading:  # the context of the sources that dequantise
    const Product* product
    const Weights* weights
    bint turned


cdef void read_words(
    const Packing* job, uint32_t* words, const uint8_t* codes, Py_ssize_t first, Py_ssize_t k, int count
) noexcept nogil:
    """For a panel's columns from `first`, read `count` codes from step `k` into a word, the first lowest."""
    cdef const Weights* w = job.weights
    cdef int bits = w.layout.bits, i
    cdef Py_ssize_t columns = min(w.width, w.n - first), k_stride = job.k_stride, n_stride = job.n_stride, j
    cdef const uint8_t* row = codes + (k >> job.k_pairs) * k_stride + (first >> job.n_pairs) * n_stride
    cdef uint32_t code, flip = job.flip
    cdef bint four_bytes = count * bits == 32 and not job.n_pairs and not (job.k_pairs and k & 1)
    if four_bytes and n_stride == 1 and columns == w.width:
        w.kernels.interleave(words, row, k_stride, flip)
    elif four_bytes and k_stride == 1:
        for j in range(columns):
            words[j] = (row[0] | row[1] << 8 | row[2] << 16 | <uint32_t>row[3] << 24) ^ flip
            row += n_stride
    else:
        for i in range(count):
            row = codes + ((k + i) >> job.k_pairs) * k_stride
            for j in range(first, first + columns):
                code = row[(j >> job.n_pairs) * n_stride] >> 4 * ((k + i) & job.k_pairs | j & job.n_pairs)
                words[j - first] |= ((code ^ flip) & ((1 << bits) - 1)) << i * bits


cdef void pack_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Packing* job = <Packing*>argument
    cdef const Weights* w = job.weights
    cdef Layout layout = w.layout
    cdef Py_ssize_t offsets[OPERANDS]
    cdef Py_ssize_t panels = ceil_div(w.n, w.width), per_word = 32 // layout.bits, g, row, k, count
    cdef uint32_t* record = <uint32_t*>(job.panels + task * w.panel_bytes)
    locate(&job.batch, task // panels, offsets)
    for g in range(w.groups):
        for row in range(layout.words):
            k = g * layout.group + row * per_word
            count = min(per_word, min((g + 1) * layout.group, w.k) - k)
            if count > 0:
                read_words(job, record + row * w.width, job.codes + offsets[0], task % panels * w.width, k, count)
        if w.field_bits:
            w.kernels.arrange(<char*>record, &layout, w.field_bits)
        record += layout.rows * w.width


cdef inline const char* entry(Table table, Py_ssize_t row, Py_ssize_t group) noexcept nogil:
    return table.data + row * table.row_stride + group * table.group_stride


cdef void lay_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    """Lay rows of the source out in records: floats as they are, or a header and signed codes."""
    cdef const Laying* job = <Laying*>argument
    cdef const Weights* w = job.weights
    cdef Py_ssize_t group = w.layout.group, padded = w.layout.words * 32 // w.layout.bits, i, g, count
    cdef const char* row
    cdef char* record
    cdef Header* header
    for i in range(task * job.share, min((task + 1) * job.share, job.rows)):
        row, record = job.source + i * job.source_pitch, job.records + i * job.pitch
        for g in range(w.groups):
            count, header = min(group, w.k - g * group), <Header*>record
            if not w.field_bits:
                memcpy(record, row + 4 * g * group, 4 * count)
                memset(record + 4 * count, 0, 4 * (padded - count))
            elif job.rounds:
                header.minus_zero, header.minus_sum = 0, -w.kernels.round_codes(
                    <char*>(header + 1), <const float*>row + g * group, count, padded, w.field_bits, &header.scale
                )
            else:
                header.minus_sum = -w.kernels.copy_codes(
                    <char*>(header + 1), row + g * group, count, padded, w.field_bits, 128 * job.is_unsigned
                )
                header.minus_zero = 128 * job.is_unsigned
                if job.zero.data:
                    header.minus_zero -= (<int32_t*>entry(job.zero, i, g))[0]
                header.scale = (<float*>entry(job.scale, i, g))[0] if job.scale.data else 1
            if w.field_bits:
                header.start = <uint32_t>header.minus_sum * <uint32_t>w.layout.zero
            record += job.record_bytes


cdef Panels read_floats(
    void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil:
    """Dequantise a block to float32. For the weights' transpose, that goes a square at a time through a turn."""
    cdef const Reading* reading = <Reading*>context
    cdef const Weights* w = reading.weights
    cdef const char* panels = weights_of(reading.product, item)
    cdef float square[MOST_WIDTH * MOST_WIDTH]
    cdef Py_ssize_t lanes[MOST_WIDTH]
    cdef Py_ssize_t steps[MOST_WIDTH]
    cdef Py_ssize_t i, j, k, run, columns
    cdef float* to
    for i in range(MOST_WIDTH):
        lanes[i], steps[i] = 4 * i * w.width, 4 * i
    for i in range(ceil_div(count, width)):
        j, to, k = first + i * width, <float*>scratch + i * width * depth, step
        if not reading.turned:
            w.kernels.dequantise(to, width, panels + j // w.width * w.panel_bytes, &w.layout, step, depth)
            continue
        columns = min(width, first + count - j)
        while k < step + depth:
            run = min(w.width - k % w.width, step + depth - k)
            w.kernels.dequantise(square, w.width, panels + k // w.width * w.panel_bytes, &w.layout, j, columns)
            reading.product.kernels.pack[<int>NATIVE](
                <char*>(to + (k - step) * width), <char*>(square + k % w.width), lanes, columns, steps, run, width
            )
            k += run
    return Panels(scratch, 4 * width * depth)


cdef inline double weight_at(const Weights* w, const char* panels, Py_ssize_t k, Py_ssize_t n) noexcept nogil:
    cdef const Layout* layout = &w.layout
    cdef const uint32_t* record = <const uint32_t*>(panels + n // w.width * w.panel_bytes) + n % w.width
    record += k // layout.group * layout.rows * w.width
    cdef Py_ssize_t bit = k % layout.group * layout.bits
    cdef double value = w.values[record[(bit >> 5) * w.width] >> (bit & 31) & ((1 << layout.bits) - 1)]
    value -= <int32_t>record[layout.zero_row * w.width] if layout.zero_row else layout.zero
    return value * (<const float*>record)[layout.words * w.width]


cdef Panels read_doubles(
    void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil:
    cdef const Reading* reading = <Reading*>context
    cdef const char* panels = weights_of(reading.product, item)
    cdef Py_ssize_t j, k
    cdef double* to
    for j in range(round_up(count, reading.product.kernels.lanes)):
        to = <double*>scratch + j // width * width * depth + j % width
        for k in range(depth):
            if j >= count:
                to[k * width] = 0
            elif reading.turned:
                to[k * width] = weight_at(reading.weights, panels, first + j, step + k)
            else:
                to[k * width] = weight_at(reading.weights, panels, step + k, first + j)
    return Panels(scratch, 8 * width * depth)


cdef Table table_of(cnp.ndarray values, int type_number, Py_ssize_t rows, Py_ssize_t groups) except *:
    if values is None:
        return Table(NULL, 0, 0)
    if (
        cnp.PyArray_TYPE(values) != type_number or values.ndim > 2
        or extent_from_end(values, 2) not in (1, rows) or extent_from_end(values, 1) not in (1, groups)
    ):
        raise ValueError("expected float32 scales and int32 zero points, by row and group")
    return Table(values.data, stride_from_end(values, 2), stride_from_end(values, 1))


cdef class Records:
    """Weights of shape (*batch, K, N), packed for the instruction set in use.

    `codes` are bytes, in which 4-bit codes lie in pairs along `packed_axis`. `scale` and `zero` broadcast to
    (*batch, groups, N). With `integers` the source will be integers; if those have zero points, or are unsigned,
    the records need to be `with_sums`.
    """

    cdef Weights weights
    cdef cnp.ndarray panels  # (*batch, panel, group, row, column)
    cdef bint scaled

    def __cinit__(
        self, cnp.ndarray codes not None, form, tuple shape not None, int packed_axis, Py_ssize_t group, scale, zero,
        bint integers, bint with_sums,
    ):
        cdef Weights* w = &self.weights
        cdef Layout* layout = &w.layout
        cdef Packing job
        *batch, w.k, w.n = shape
        layout.bits, layout.group = form.bits, group
        job.k_pairs, job.n_pairs = layout.bits == 4 and packed_axis == -2, layout.bits == 4 and packed_axis != -2
        if (
            layout.bits not in (4, 8) or not 1 <= group <= max(1, w.k) or cnp.PyArray_ITEMSIZE(codes) != 1
            or (<object>codes).shape != (*batch, ceil_div(w.k, 1 + job.k_pairs), ceil_div(w.n, 1 + job.n_pairs))
        ):
            raise ValueError(f"{(<object>codes).shape} bytes do not hold {form.name} weights of shape {shape}")
        w.kernels = choose_lowbit_kernels(instruction_set())
        w.width, w.groups = w.kernels.integer[0].lanes, ceil_div(w.k, group)
        w.field_bits = w.kernels.field_bits[layout.bits == 8] if integers else 0
        offset = -int(form.lowest) if form.is_integer else 0
        job.flip = offset * (0x01010101 if layout.bits == 8 else 0x11111111)
        zero = np.minimum(np.asarray(0 if zero is None else zero, np.int64) + offset, 2**31 - 1).astype(np.int32)
        self.choose_layout(form, zero, with_sums)
        w.panel_bytes = w.groups * layout.rows * w.width * 4
        self.panels = np.zeros((*batch, ceil_div(w.n, w.width), w.groups, layout.rows, w.width), np.int32)
        self.scaled = scale is not None
        self.fill(layout.words, np.asarray(1 if scale is None else scale, np.float32).view(np.int32))
        if layout.zero_row:
            self.fill(layout.zero_row, zero)
        if layout.sum_row:
            self.fill(layout.sum_row, -zero * np.minimum(group, w.k - group * np.arange(w.groups))[:, None])

        cdef int d
        cdef Axis axis
        clear_axes(&job.batch)
        for d in range(codes.ndim - 2):
            axis = Axis(codes.shape[d], [codes.strides[d], 0, 0, 0])
            add_axis(&job.batch, &axis)
        job.weights, job.codes, job.panels = w, <uint8_t*>codes.data, self.panels.data
        job.k_stride, job.n_stride = stride_from_end(codes, 2), stride_from_end(codes, 1)
        run_tasks(pack_task, &job, job.batch.size * ceil_div(w.n, w.width), threads_for(cnp.PyArray_SIZE(self.panels)))

    cdef int choose_layout(self, form, zero, bint with_sums) except -1:
        cdef Layout* layout = &self.weights.layout
        cdef bint one_zero = zero.size and (zero == zero.flat[0]).all()
        cdef int code
        layout.zero = zero.flat[0] if one_zero else 0
        layout.words = ceil_div(layout.group * layout.bits, 32)
        layout.zero_row = 0 if one_zero else layout.words + 1
        layout.rows = layout.words + 1 + (not one_zero) + with_sums
        layout.sum_row = layout.rows - 1 if with_sums else 0
        layout.kind, layout.mantissa, layout.least_binade = INTEGERS, form.mantissa, form.least_binade
        for code in range(1 << layout.bits):
            self.weights.values[code] = code
        if not form.is_integer:
            for code, value in enumerate(form.values.tolist()):
                self.weights.values[code] = value
            layout.kind, layout.finite = MINIFLOATS, np.isfinite(form.values).sum() // 2
            layout.overflow = self.weights.values[layout.finite]
        if layout.bits == 4 and one_zero and self.weights.kernels.real[0][<int>TABLE].tile[0][0] != NULL:
            layout.kind = TABLE
            for code in range(16):
                layout.table[code] = self.weights.values[code] - layout.zero
        return 0

    cdef int fill(self, Py_ssize_t row, values) except -1:
        """Set one row of every record."""
        *batch, panels, groups, _, width = (<object>self.panels).shape
        padded = np.zeros((*batch, groups, panels * width), np.int32)
        padded[..., :self.weights.n] = values
        self.panels[..., row, :] = padded.reshape(*batch, groups, panels, width).swapaxes(-2, -3)
        return 0

    cdef tuple multiply_records(self, cnp.ndarray a, cnp.ndarray scale, cnp.ndarray zero, finish):
        """Multiply in tiles that read the records as they lie."""
        cdef const Weights* w = &self.weights
        cdef Layout layout = w.layout
        cdef tuple shape = finish[0]
        if a.ndim < 2 or extent_from_end(a, 1) != w.k or shape[len(shape) - 1] != w.n:
            raise ValueError("the packed weights do not suit the source or the result")
        cdef Laying job
        cdef Py_ssize_t padded = layout.words * 32 // layout.bits
        cdef int d
        a, job.rows = cnp.PyArray_GETCONTIGUOUS(a), 1
        for d in range(a.ndim - 1):
            job.rows *= a.shape[d]
        job.weights, job.source, job.source_pitch = w, a.data, w.k * cnp.PyArray_ITEMSIZE(a)
        job.rounds, job.is_unsigned = real_type(a) == F32, cnp.PyArray_ISUNSIGNED(a)
        job.scale = table_of(scale, cnp.NPY_FLOAT32, job.rows, w.groups)
        job.zero = table_of(zero, cnp.NPY_INT32, job.rows, w.groups)
        job.record_bytes = sizeof(Header) + padded * w.field_bits // 8 if w.field_bits else 4 * padded
        job.pitch = round_up(w.groups * job.record_bytes, 64) + 64
        cdef cnp.ndarray records = np.empty((*(<object>a).shape[:a.ndim - 1], job.pitch), np.uint8)
        cdef int threads = threads_for(job.rows * (w.k / 8.0 + 10 * w.groups)) if job.rows > 1 else 1
        job.records, job.share = records.data, max(1, ceil_div(job.rows, threads))
        run_tasks(lay_task, &job, ceil_div(job.rows, job.share), threads)

        cdef Product p
        cdef bint bytewide = layout.bits == 8
        if w.field_bits:
            clear_product(&p, &w.kernels.integer[bytewide])
        else:
            clear_product(&p, &w.kernels.real[bytewide][layout.kind])
        layout.exact = not (job.rounds or self.scaled or scale is not None)
        p.context, p.step_size = &layout, layout.rows
        describe(&p, shape, records, self.panels, 4, w.groups, job.record_bytes)
        cdef Packed packed = Packed(&p, w.panel_bytes, layout.rows * w.width * 4)
        cdef Source source = Source(read_packed, &packed)
        p.sources[<int>B] = &source
        return multiply_and_finish(&p, I32 if layout.exact else F32, finish)

    def multiply_integers(self, cnp.ndarray a not None, cnp.ndarray scale, cnp.ndarray zero, finish):
        """Return the finished product and its dropout mask, for 8-bit integers or for float32 to be rounded to them.

        `scale` and `zero` have a value for each of the source's rows, counted through its batch, and each group.
        """
        if not self.weights.field_bits or not (real_type(a) == F32 or cnp.PyArray_ITEMSIZE(a) == 1):
            raise ValueError("expected bytes or float32, and weights packed for them")
        return self.multiply_records(a, scale, zero, finish)

    def multiply(self, cnp.ndarray a not None, bint turned, finish):
        """Return the finished product of floats and these weights or their transpose, and its dropout mask."""
        cdef const Weights* w = &self.weights
        cdef Product p
        cdef int sums = start_real(&p, a)
        cdef tuple shape = finish[0]
        cdef Py_ssize_t k = w.n if turned else w.k, n = w.k if turned else w.n
        if (
            w.field_bits or w.kernels != choose_lowbit_kernels(instruction_set())
            or extent_from_end(a, 1) != k or shape[len(shape) - 1] != n
        ):
            raise ValueError("the packed weights do not suit the source or the result")
        describe(&p, shape, a, self.panels, 4, k, stride_from_end(a, 1))
        if p.m.size <= FEW_ROWS and sums == F32 and not turned:
            return self.multiply_records(a if p.storage == NATIVE else a.astype(np.float32), None, None, finish)
        cdef Reading reading = Reading(&p, w, turned)
        cdef Source source = Source(read_floats, &reading)
        if sums == F64:
            source.read = read_doubles
        p.sources[<int>B] = &source
        return multiply_and_finish(&p, sums, finish)


cdef void range_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef Spreading* job = <Spreading*>argument
    cdef Py_ssize_t first = task * job.share
    job.kernels.find_range(job.ends[task], job.values + first, min(job.share, job.count - first))


cdef void round_task(void* argument, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Spreading* job = <Spreading*>argument
    cdef Py_ssize_t first = task * job.share, count = min(job.share, job.count - first)
    job.kernels.round_bytes(job.codes + first, job.values + first, count, job.scale, job.zero)


def spread_over_bytes(cnp.ndarray x not None):
    """Return uint8 codes for float32 values, and the scale and zero point that spread them and 0 over all 256."""
    if real_type(x) != F32:
        raise ValueError("expected float32")
    cdef cnp.ndarray codes = np.empty((<object>x).shape, np.uint8)
    cdef Spreading job
    x = cnp.PyArray_GETCONTIGUOUS(x)
    job.kernels, job.count = choose_lowbit_kernels(instruction_set()), cnp.PyArray_SIZE(x)
    job.values, job.codes, job.share = <float*>x.data, <uint8_t*>codes.data, round_up(job.count // SHARES + 1, 64)
    cdef Py_ssize_t tasks = ceil_div(job.count, job.share), task
    cdef int threads = threads_for(job.count / 4.0)
    cdef float low = 0, high = 0
    run_tasks(range_task, &job, tasks, threads)
    for task in range(tasks):
        low, high = min(low, job.ends[task][0]), max(high, job.ends[task][1])
    job.scale = (high - low) / <float>255 if high > low else 1
    job.zero = fminf(fmaxf(rintf(-low / job.scale), 0), 255)
    run_tasks(round_task, &job, tasks, threads)
    return codes, np.array(job.scale, np.float32), np.array(<int>job.zero, np.uint8)
