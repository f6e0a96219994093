"""Weights of 8 or 4 bits, packed into the records that fused/lowbit.h describes, and their products."""

import numpy as np

cimport numpy as cnp
from libc.math cimport fmaxf, fminf, rintf
from libc.stdint cimport int32_t, uint8_t, uint32_t
from libc.string cimport memcpy, memset

from microtorch._kernels.arrays cimport (
    F32, F64, I32, MOST_AXES, OPERANDS, Axes, Axis, add_axis, ceil_div, clear_axes, extent_from_end, locate, new_array,
    quotient, real_type, round_up, stride_from_end,
)
from microtorch._kernels.fused.epilogue cimport copy_of, epilogue_bytes, plan_with_epilogue
from microtorch._kernels.fused.floats cimport Packed, describe, read_packed, start_real, weights_of
from microtorch._kernels.jobs cimport Job, new_job
from microtorch._kernels.products.blocks cimport Matrix, count_in, multiply_panel
from microtorch._kernels.products.dense cimport kernels_for
from microtorch._kernels.products.driver cimport B, Panels, PanelSource, Product, context_of, new_product, product_of
from microtorch._kernels.products.micro cimport NATIVE, TILE_ROWS, GemmKernels, Tile
from microtorch._kernels.runtime cimport TASKS_A_THREAD, instruction_set, run_tasks, threads_for

cnp.import_array()


cdef extern from "fused/lowbit.h" nogil:
    enum:
        INTEGERS
        MINIFLOATS
        TABLE

    ctypedef struct RecordLayout:
        Py_ssize_t group, words, rows, zero_row, sum_row
        int bits, kind, exact
        int32_t zero, mantissa, finite
        float least_binade, overflow
        float table[16]

    ctypedef struct SourceHeader:
        int32_t minus_sum, minus_zero, start
        float scale

    ctypedef struct LowBitKernels:
        const GemmKernels integer[2]
        const GemmKernels real[2][3]
        int field_bits[2]
        void (*interleave)(uint32_t*, const uint8_t*, Py_ssize_t, uint32_t) noexcept nogil
        void (*arrange)(char*, const RecordLayout*, int) noexcept nogil
        int32_t (*copy_codes)(char*, const char*, Py_ssize_t, Py_ssize_t, int, int) noexcept nogil
        int32_t (*round_codes)(char*, const float*, Py_ssize_t, Py_ssize_t, int, float*) noexcept nogil
        void (*dequantise)(float*, Py_ssize_t, const char*, const RecordLayout*, Py_ssize_t, Py_ssize_t) noexcept nogil
        void (*find_range)(float*, const float*, Py_ssize_t) noexcept nogil
        void (*round_bytes)(uint8_t*, const float*, Py_ssize_t, float, float) noexcept nogil

    const LowBitKernels* choose_lowbit_kernels(int instruction_set)

cdef enum:
    MOST_WIDTH = 64  # columns in a panel: four vectors of 16 lanes
    FEW_ROWS = 4  # the most that the tiles which decode in registers take
    LAYER_ROWS = 128  # the most for `Records.linear`, which reads them all again for each panel
    DEQUANTISED = 4096  # weights at once in `Records.linear`: half of the level 1 cache
    GROUPS_AT_ONCE = 128  # in one call of a tile, which bounds a table on the stack
    SHARES = 16  # tasks for an array that is rounded to bytes: enough to keep a few threads evenly loaded
    # The time that a task takes is estimated from these, to choose between one thread and all of them.
    LAID_A_NANOSECOND = 8  # elements of the source, which are handled a vector at a time
    HEADER_NANOSECONDS = 10  # for each group of the source, whose sum and scale need reductions across lanes
    MULTIPLIED_A_NANOSECOND = 32  # weights by one row, where decoding them counts as another row
    SPREAD_A_NANOSECOND = 4  # elements, which are read twice and divided

cdef struct PackedWeights:
    const LowBitKernels* kernels
    RecordLayout layout
    Py_ssize_t k, n, groups, width, panel_bytes
    int field_bits  # of the source's codes, or 0 where the source is float
    double values[256]  # of each stored code

cdef struct Packing:  # the state of the job that turns stored codes into records
    const PackedWeights* weights
    const uint8_t* codes
    Axes batch
    Py_ssize_t k_stride, n_stride
    bint k_pairs, n_pairs  # along which axis two codes share a byte
    uint32_t flip  # the sign bit of each code in a word, if they are signed. Flipping it makes them unsigned
    char* panels

cdef struct GroupValues:  # a value for each row and group of the source, or none
    const char* data
    Py_ssize_t row_stride, group_stride

cdef struct Laying:  # the state of the job that turns the source into records
    const PackedWeights* weights
    const char* source
    char* records
    Py_ssize_t rows, share, source_pitch, pitch, record_bytes
    bint rounds, is_unsigned
    GroupValues scale, zero

cdef struct Spreading:  # the state of `spread_over_bytes`
    const LowBitKernels* kernels
    const float* values
    uint8_t* codes
    Py_ssize_t count, share
    float* scale_result
    uint8_t* zero_result
    float scale, zero
    float ends[SHARES][2]  # the least and the greatest value in each share

cdef struct RecordProduct:  # the context of a product whose tiles read the records
    Packed packed
    RecordLayout layout

cdef struct Layer:  # the state of `Records.linear`
    const PackedWeights* weights
    const GemmKernels* floats
    const GemmKernels* tiles  # those that read records, or null where the weights are dequantised
    const char* panels
    const char* source
    const float* bias
    float* out
    Py_ssize_t rows, source_pitch, share  # `share` is a task's columns

cdef struct Reading:  # the context of the sources that dequantise
    const Product* product
    const PackedWeights* weights
    bint turned


cdef void read_words(
    const Packing* packing, uint32_t* words, const uint8_t* codes, Py_ssize_t first, Py_ssize_t k, int count
) noexcept nogil:
    """For a panel's columns from `first`, read `count` codes from step `k` into a word, the first lowest."""
    cdef const PackedWeights* w = packing.weights
    cdef int bits = w.layout.bits, i
    cdef Py_ssize_t columns = min(w.width, w.n - first), k_stride = packing.k_stride, n_stride = packing.n_stride, j
    cdef const uint8_t* row = codes + (k >> packing.k_pairs) * k_stride + (first >> packing.n_pairs) * n_stride
    cdef uint32_t code, flip = packing.flip
    cdef bint four_bytes = count * bits == 32 and not packing.n_pairs and not (packing.k_pairs and k & 1)
    if four_bytes and n_stride == 1 and columns == w.width:
        w.kernels.interleave(words, row, k_stride, flip)
    elif four_bytes and k_stride == 1:
        for j in range(columns):
            words[j] = (row[0] | row[1] << 8 | row[2] << 16 | <uint32_t>row[3] << 24) ^ flip
            row += n_stride
    else:
        for i in range(count):
            row = codes + ((k + i) >> packing.k_pairs) * k_stride
            for j in range(first, first + columns):
                code = row[(j >> packing.n_pairs) * n_stride] >> 4 * ((k + i) & packing.k_pairs | j & packing.n_pairs)
                words[j - first] |= ((code ^ flip) & ((1 << bits) - 1)) << i * bits


cdef void pack_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Packing* packing = <Packing*>state
    cdef const PackedWeights* w = packing.weights
    cdef RecordLayout layout = w.layout
    cdef Py_ssize_t offsets[OPERANDS]
    cdef Py_ssize_t panels = ceil_div(w.n, w.width), per_word = 32 // layout.bits, g, row, k, count
    cdef Py_ssize_t first = task % panels * w.width
    cdef uint32_t* record = <uint32_t*>(packing.panels + task * w.panel_bytes)
    locate(&packing.batch, task // panels, offsets)
    for g in range(w.groups):
        for row in range(layout.words):
            k = g * layout.group + row * per_word
            count = min(per_word, min((g + 1) * layout.group, w.k) - k)
            if count > 0:
                read_words(packing, record + row * w.width, packing.codes + offsets[0], first, k, count)
        if w.field_bits:
            w.kernels.arrange(<char*>record, &layout, w.field_bits)
        record += layout.rows * w.width


cdef bint run_packing(void* state, char* _scratch, int threads) noexcept nogil:
    cdef const Packing* packing = <Packing*>state
    run_tasks(pack_task, state, packing.batch.size * ceil_div(packing.weights.n, packing.weights.width), threads)
    return True


cdef inline const char* entry(GroupValues table, Py_ssize_t row, Py_ssize_t group) noexcept nogil:
    return table.data + row * table.row_stride + group * table.group_stride


cdef inline Py_ssize_t source_record_bytes(const PackedWeights* w) noexcept nogil:
    cdef Py_ssize_t padded = w.layout.words * 32 // w.layout.bits
    return sizeof(SourceHeader) + padded * w.field_bits // 8 if w.field_bits else 4 * padded


cdef inline const GemmKernels* tiles_for(const PackedWeights* w) noexcept nogil:
    cdef bint bytewide = w.layout.bits == 8
    return &w.kernels.integer[bytewide] if w.field_bits else &w.kernels.real[bytewide][w.layout.kind]


cdef void lay_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    """Lay rows of the source out in records: floats as they are, or a header and signed codes."""
    cdef const Laying* laying = <Laying*>state
    cdef const PackedWeights* w = laying.weights
    cdef Py_ssize_t group = w.layout.group, padded = w.layout.words * 32 // w.layout.bits, i, g, count
    cdef const char* row
    cdef char* record
    cdef SourceHeader* header
    for i in range(task * laying.share, min((task + 1) * laying.share, laying.rows)):
        row, record = laying.source + i * laying.source_pitch, laying.records + i * laying.pitch
        for g in range(w.groups):
            count, header = min(group, w.k - g * group), <SourceHeader*>record
            if not w.field_bits:
                memcpy(record, row + 4 * g * group, 4 * count)
                memset(record + 4 * count, 0, 4 * (padded - count))
            elif laying.rounds:
                header.minus_zero, header.minus_sum = 0, -w.kernels.round_codes(
                    <char*>(header + 1), <const float*>row + g * group, count, padded, w.field_bits, &header.scale
                )
            else:
                header.minus_sum = -w.kernels.copy_codes(
                    <char*>(header + 1), row + g * group, count, padded, w.field_bits, 128 * laying.is_unsigned
                )
                header.minus_zero = 128 * laying.is_unsigned
                if laying.zero.data:
                    header.minus_zero -= (<int32_t*>entry(laying.zero, i, g))[0]
                header.scale = (<float*>entry(laying.scale, i, g))[0] if laying.scale.data else 1
            if w.field_bits:
                header.start = <uint32_t>header.minus_sum * <uint32_t>w.layout.zero
            record += laying.record_bytes


cdef bint run_laying(void* state, char* _scratch, int threads) noexcept nogil:
    run_tasks(lay_task, state, ceil_div((<Laying*>state).rows, (<Laying*>state).share), threads)
    return True


cdef void multiply_in_registers(const Layer* layer, const char* panel, float* out, Py_ssize_t columns) noexcept nogil:
    """Add a panel's product to `out`, in tiles of about equal height that read the records as they lie."""
    cdef const PackedWeights* w = layer.weights
    cdef float sums[TILE_ROWS * MOST_WIDTH]
    cdef Py_ssize_t a_rows[TILE_ROWS]
    cdef Py_ssize_t c_rows[TILE_ROWS]
    cdef Py_ssize_t a_steps[GROUPS_AT_ONCE]
    cdef Py_ssize_t record_bytes = source_record_bytes(w), row = 0, tall, left, g, i
    cdef Tile tile
    count_in(layer.source_pitch, TILE_ROWS, a_rows)
    count_in(4 * MOST_WIDTH, TILE_ROWS, c_rows)
    count_in(record_bytes, min(w.groups, <Py_ssize_t>GROUPS_AT_ONCE), a_steps)
    tile.a_rows, tile.a_steps, tile.c, tile.c_rows, tile.context = a_rows, a_steps, <char*>sums, c_rows, &w.layout
    for left in range(ceil_div(layer.rows, <int>TILE_ROWS if w.field_bits else <int>FEW_ROWS), 0, -1):
        tall, g = ceil_div(layer.rows - row, left), 0
        while g < w.groups:
            tile.depth, tile.addend = min(w.groups - g, <Py_ssize_t>GROUPS_AT_ONCE), tile.c if g else NULL
            tile.a = layer.source + row * layer.source_pitch + g * record_bytes
            tile.b = panel + g * w.layout.rows * w.width * 4
            layer.tiles.tile[tall - 1][0](&tile)
            g += GROUPS_AT_ONCE
        for i in range(tall):
            layer.floats.accumulate(<char*>(out + (row + i) * w.n), <char*>&sums[i * MOST_WIDTH], columns)
        row += tall


cdef void multiply_dequantised(const Layer* layer, const char* panel, float* out, Py_ssize_t columns) noexcept nogil:
    """Add a panel's product to `out` with the float tiles, a part at a time, which never leaves the level 1 cache."""
    cdef const PackedWeights* w = layer.weights
    cdef float space[DEQUANTISED + 16]  # with room to start on a cache line
    cdef Matrix part = Matrix(<char*>((<size_t>&space[0] + 63) & ~<size_t>63), 4 * w.width, 4), source
    cdef Py_ssize_t step = 0, depth
    while step < w.k:
        depth, source = min(w.k - step, DEQUANTISED // w.width), Matrix(<char*>layer.source + 4 * step, 4 * w.k, 4)
        w.kernels.dequantise(<float*>part.data, w.width, panel, &w.layout, step, depth)
        multiply_panel(layer.floats, Matrix(<char*>out, 4 * w.n, 4), source, part, layer.rows, depth, columns, True)
        step += depth


cdef void layer_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Layer* layer = <Layer*>state
    cdef const PackedWeights* w = layer.weights
    cdef Py_ssize_t column = task * layer.share, stop = min(column + layer.share, w.n), i
    for i in range(layer.rows):
        if layer.bias == NULL:
            memset(layer.out + i * w.n + column, 0, 4 * (stop - column))
        else:
            memcpy(layer.out + i * w.n + column, layer.bias + column, 4 * (stop - column))
    while column < stop:
        (multiply_dequantised if layer.tiles == NULL else multiply_in_registers)(
            layer, layer.panels + quotient(column, w.width) * w.panel_bytes, layer.out + column,
            min(w.width, stop - column),
        )
        column += w.width


cdef bint run_layer(void* state, char* _scratch, int threads) noexcept nogil:
    cdef const Layer* layer = <Layer*>state
    run_tasks(layer_task, state, ceil_div(layer.weights.n, layer.share), threads)
    return True


cdef Panels read_floats(
    void* context, char* scratch, Py_ssize_t item, Py_ssize_t first, Py_ssize_t count, Py_ssize_t step,
    Py_ssize_t depth, Py_ssize_t width,
) noexcept nogil:
    """Dequantise a block to float32. For the weights' transpose, each square is dequantised and then transposed."""
    cdef const Reading* reading = <Reading*>context
    cdef const PackedWeights* w = reading.weights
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


cdef inline double weight_at(const PackedWeights* w, const char* panels, Py_ssize_t k, Py_ssize_t n) noexcept nogil:
    cdef const RecordLayout* layout = &w.layout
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


cdef GroupValues group_values(cnp.ndarray values, int type_number, Py_ssize_t rows, Py_ssize_t groups) except *:
    if values is None:
        return GroupValues(NULL, 0, 0)
    if (
        cnp.PyArray_TYPE(values) != type_number or values.ndim > 2
        or extent_from_end(values, 2) not in (1, rows) or extent_from_end(values, 1) not in (1, groups)
    ):
        raise ValueError("expected float32 scales and int32 zero points, by row and group")
    return GroupValues(values.data, stride_from_end(values, 2), stride_from_end(values, 1))


cdef inline bint is_float_rows(cnp.ndarray x, Py_ssize_t length) noexcept:
    return real_type(x) == F32 and cnp.PyArray_IS_C_CONTIGUOUS(x) and x.ndim and x.shape[x.ndim - 1] == length


cdef class Records:
    """Weights of shape (*batch, K, N), packed for the instruction set in use.

    `codes` are bytes, in which 4-bit codes lie in pairs along `packed_axis`. `scale` and `zero` broadcast to
    (*batch, groups, N). With `integers` the source will be integers; if those have zero points, or are unsigned,
    the records need to be `with_sums`.
    """

    cdef PackedWeights weights
    cdef cnp.ndarray panels  # (*batch, panel, group, row, column)
    cdef bint scaled

    def __cinit__(
        self, cnp.ndarray codes not None, form, tuple shape not None, int packed_axis, Py_ssize_t group, scale, zero,
        bint integers, bint with_sums,
    ):
        cdef PackedWeights* w = &self.weights
        cdef RecordLayout* layout = &w.layout
        # This job adds to the sums in the records, so it is run once, here, and never handed out.
        cdef Job job = new_job(run_packing, sizeof(Packing), codes)
        cdef Packing* packing = <Packing*>job.state
        *batch, w.k, w.n = shape
        layout.bits, layout.group = form.bits, group
        packing.k_pairs = layout.bits == 4 and packed_axis == -2
        packing.n_pairs = layout.bits == 4 and packed_axis != -2
        if (
            layout.bits not in (4, 8) or not 1 <= group <= max(1, w.k) or cnp.PyArray_ITEMSIZE(codes) != 1
            or (<object>codes).shape != (*batch, ceil_div(w.k, 1 + packing.k_pairs), ceil_div(w.n, 1 + packing.n_pairs))
        ):
            raise ValueError(f"{(<object>codes).shape} bytes do not hold {form.name} weights of shape {shape}")
        w.kernels = choose_lowbit_kernels(instruction_set())
        w.width, w.groups = w.kernels.integer[0].lanes, ceil_div(w.k, group)
        w.field_bits = w.kernels.field_bits[layout.bits == 8] if integers else 0
        offset = -int(form.lowest) if form.is_integer else 0
        packing.flip = offset * (0x01010101 if layout.bits == 8 else 0x11111111)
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
        clear_axes(&packing.batch)
        for d in range(codes.ndim - 2):
            axis = Axis(codes.shape[d], [codes.strides[d], 0, 0, 0])
            add_axis(&packing.batch, &axis)
        packing.weights, packing.codes, packing.panels = w, <uint8_t*>codes.data, self.panels.data
        packing.k_stride, packing.n_stride = stride_from_end(codes, 2), stride_from_end(codes, 1)
        job.threads = threads_for(cnp.PyArray_SIZE(self.panels))  # a word takes about a nanosecond
        job.run()

    cdef int choose_layout(self, form, zero, bint with_sums) except -1:
        cdef RecordLayout* layout = &self.weights.layout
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

    cdef Job lay_out(self, cnp.ndarray a, cnp.ndarray scale, cnp.ndarray zero):
        """Prepare to turn a contiguous source into records, which are the job's result."""
        cdef const PackedWeights* w = &self.weights
        cdef Job job = new_job(run_laying, sizeof(Laying), None)
        cdef Laying* laying = <Laying*>job.state
        cdef int d
        laying.rows = 1
        for d in range(a.ndim - 1):
            laying.rows *= a.shape[d]
        laying.weights, laying.source, laying.source_pitch = w, a.data, w.k * cnp.PyArray_ITEMSIZE(a)
        laying.rounds, laying.is_unsigned = real_type(a) == F32, cnp.PyArray_ISUNSIGNED(a)
        laying.scale = group_values(scale, cnp.NPY_FLOAT32, laying.rows, w.groups)
        laying.zero = group_values(zero, cnp.NPY_INT32, laying.rows, w.groups)
        laying.record_bytes = source_record_bytes(w)
        laying.pitch = round_up(w.groups * laying.record_bytes, 64) + 64  # codes are written a whole vector at a time
        cdef cnp.ndarray records = np.empty((*(<object>a).shape[:a.ndim - 1], laying.pitch), np.uint8)
        if laying.rows > 1:
            job.threads = threads_for(laying.rows * (w.k / <double>LAID_A_NANOSECOND + HEADER_NANOSECONDS * w.groups))
        laying.records, laying.share = records.data, max(1, ceil_div(laying.rows, job.threads))
        job.held, job.result = (self, a, scale, zero, records), records
        return job

    cdef Job multiply_records(self, cnp.ndarray a, bint widens, cnp.ndarray scale, cnp.ndarray zero, finish):
        """Prepare a product in tiles that read the records as they lie. With `widens`, `a` is made float32 first."""
        cdef const PackedWeights* w = &self.weights
        cdef tuple shape = finish[0]
        if a.ndim < 2 or extent_from_end(a, 1) != w.k or shape[len(shape) - 1] != w.n:
            raise ValueError("the packed weights do not suit the source or the result")
        cdef Job copying = None
        if widens or not cnp.PyArray_IS_C_CONTIGUOUS(a):
            copying = copy_of(a, np.float32 if widens else a.dtype)
            if copying is None:
                return None
            a = copying.result
        cdef Job laying = self.lay_out(a, scale, zero)

        cdef bint exact = not (real_type(a) == F32 or self.scaled or scale is not None)
        cdef Job job = new_product(tiles_for(w), I32 if exact else F32, sizeof(RecordProduct) + epilogue_bytes())
        cdef Product* p = product_of(job)
        cdef RecordProduct* context = <RecordProduct*>context_of(job)
        context.packed, context.layout = Packed(p, w.panel_bytes, w.layout.rows * w.width * 4), w.layout
        context.layout.exact = exact
        p.context, p.step_size, job.held = &context.layout, w.layout.rows, laying.held
        p.sources[<int>B] = PanelSource(read_packed, &context.packed)
        describe(p, shape, laying.result, self.panels, 4, w.groups, source_record_bytes(w))
        job = laying.then(plan_with_epilogue(job, context + 1, finish))
        return job if copying is None else copying.then(job)

    def linear(self, cnp.ndarray a not None, cnp.ndarray bias):
        """Prepare `a @ weights + bias` in contiguous float32, with none of the planning that a large product repays."""
        cdef const PackedWeights* w = &self.weights
        if not (
            self.panels.ndim == 4 and w.n and is_float_rows(a, w.k) and 0 < cnp.PyArray_SIZE(a) <= LAYER_ROWS * w.k
            and (bias is None or (bias.ndim == 1 and is_float_rows(bias, w.n)))
            and w.kernels == choose_lowbit_kernels(instruction_set())
        ):
            return None
        cdef Py_ssize_t shape[MOST_AXES]
        memcpy(shape, a.shape, a.ndim * sizeof(Py_ssize_t))
        shape[a.ndim - 1] = w.n
        cdef cnp.ndarray out = new_array(a.ndim, shape, a)
        cdef Job job = new_job(run_layer, sizeof(Layer), (self, a, bias, out)), laying
        cdef Layer* layer = <Layer*>job.state
        layer.weights, layer.floats, layer.panels, layer.out = w, kernels_for(F32), self.panels.data, <float*>out.data
        layer.rows, layer.bias = cnp.PyArray_SIZE(a) // w.k, NULL if bias is None else <float*>bias.data
        # Integers are so quick to decode that doing it twice, for two short tiles, costs less than storing floats.
        cdef Py_ssize_t decoded = <int>FEW_ROWS if w.layout.kind == MINIFLOATS else <int>TILE_ROWS
        layer.tiles = tiles_for(w) if w.field_bits or layer.rows <= decoded else NULL
        layer.source, layer.source_pitch = a.data, 4 * w.k
        job.threads, job.result = threads_for(<double>(layer.rows + 1) * w.k * w.n / MULTIPLIED_A_NANOSECOND), out
        layer.share = round_up(ceil_div(w.n, TASKS_A_THREAD * job.threads), w.width)
        if layer.tiles == NULL or not (w.field_bits or w.groups * source_record_bytes(w) > 4 * w.k):
            return job  # floats that need no padding are records as they lie
        laying = self.lay_out(a, None, None)
        layer.source, layer.source_pitch = (<Laying*>laying.state).records, (<Laying*>laying.state).pitch
        return laying.then(job)

    def multiply_integers(self, cnp.ndarray a not None, cnp.ndarray scale, cnp.ndarray zero, finish):
        """Prepare the finished product and its dropout mask, for 8-bit integers or for float32 to be rounded to them.

        `scale` and `zero` have a value for each of the source's rows, counted through its batch, and each group.
        """
        if not self.weights.field_bits or not (real_type(a) == F32 or cnp.PyArray_ITEMSIZE(a) == 1):
            raise ValueError("expected bytes or float32, and weights packed for them")
        return self.multiply_records(a, False, scale, zero, finish)

    def multiply(self, cnp.ndarray a not None, bint turned, finish):
        """Prepare the finished product of floats and these weights or their transpose, and its dropout mask."""
        cdef const PackedWeights* w = &self.weights
        cdef Job job = start_real(a, sizeof(Reading))
        cdef Product* p = product_of(job)
        cdef tuple shape = finish[0]
        cdef Py_ssize_t k = w.n if turned else w.k, n = w.k if turned else w.n
        if (
            w.field_bits or w.kernels != choose_lowbit_kernels(instruction_set())
            or extent_from_end(a, 1) != k or shape[len(shape) - 1] != n
        ):
            raise ValueError("the packed weights do not suit the source or the result")
        describe(p, shape, a, self.panels, 4, k, stride_from_end(a, 1))
        if p.m.size <= FEW_ROWS and p.accumulator == F32 and not turned:
            return self.multiply_records(a, p.storage != NATIVE, None, None, finish)
        cdef Reading* reading = <Reading*>context_of(job)
        reading[0] = Reading(p, w, turned)
        p.sources[<int>B], job.held = PanelSource(read_floats, reading), (a, self)
        if p.accumulator == F64:
            p.sources[<int>B].read = read_doubles
        return plan_with_epilogue(job, reading + 1, finish)


cdef void range_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef Spreading* spreading = <Spreading*>state
    cdef Py_ssize_t first = task * spreading.share
    cdef Py_ssize_t count = min(spreading.share, spreading.count - first)
    spreading.kernels.find_range(spreading.ends[task], spreading.values + first, count)


cdef void round_task(void* state, Py_ssize_t task, int _worker) noexcept nogil:
    cdef const Spreading* spreading = <Spreading*>state
    cdef Py_ssize_t first = task * spreading.share, count = min(spreading.share, spreading.count - first)
    spreading.kernels.round_bytes(
        spreading.codes + first, spreading.values + first, count, spreading.scale, spreading.zero
    )


cdef bint run_spreading(void* state, char* _scratch, int threads) noexcept nogil:
    cdef Spreading spreading = (<Spreading*>state)[0]
    cdef Py_ssize_t tasks = ceil_div(spreading.count, spreading.share), task
    cdef float low = 0, high = 0
    run_tasks(range_task, &spreading, tasks, threads)
    for task in range(tasks):
        low, high = min(low, spreading.ends[task][0]), max(high, spreading.ends[task][1])
    spreading.scale = (high - low) / <float>255 if high > low else 1
    spreading.zero = fminf(fmaxf(rintf(-low / spreading.scale), 0), 255)
    run_tasks(round_task, &spreading, tasks, threads)
    spreading.scale_result[0], spreading.zero_result[0] = spreading.scale, <uint8_t>spreading.zero
    return True


def spread_over_bytes(cnp.ndarray x not None):
    """Prepare uint8 codes for float32 values, and the scale and zero point that spread them and 0 over all 256."""
    if real_type(x) != F32:
        return None
    cdef Job copying
    if not cnp.PyArray_IS_C_CONTIGUOUS(x):
        copying = copy_of(x, np.float32)
        return copying and copying.then(spread_over_bytes(copying.result))
    cdef cnp.ndarray codes = np.empty((<object>x).shape, np.uint8)
    cdef cnp.ndarray scale = np.empty((), np.float32), zero = np.empty((), np.uint8)
    cdef Job job = new_job(run_spreading, sizeof(Spreading), (x, codes, scale, zero))
    cdef Spreading* spreading = <Spreading*>job.state
    spreading.kernels, spreading.count = choose_lowbit_kernels(instruction_set()), cnp.PyArray_SIZE(x)
    spreading.values, spreading.codes = <float*>x.data, <uint8_t*>codes.data
    spreading.scale_result, spreading.zero_result = <float*>scale.data, <uint8_t*>zero.data
    spreading.share = round_up(spreading.count // SHARES + 1, 64)  # so that no two tasks write to one cache line
    job.threads, job.result = threads_for(spreading.count / <double>SPREAD_A_NANOSECOND), (codes, scale, zero)
    return job
