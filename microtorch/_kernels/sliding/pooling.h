/* Pooling and resizing: each result is a weighted sum, or the largest, of a box of taps.
 *
 * A vector holds one column of W rows of the result, so what is done along a row is plain scalar code, whatever the
 * windows are. The rows are consecutive ones, or the same one of W channels if the input has its channels adjacent. */
#ifndef T
#include "products/contract.h"

/* The taps of one result along one axis: `length` elements from `start`, with their weights from `offset`. */
typedef struct {
    int start, length, offset;
} TapRun;

typedef struct {
    ptrdiff_t extent, count, gap; /* of the input; of the result; between taps */
    const TapRun *runs;
    const void *weights, *divisors; /* the divisors, one for each result, may be null */
} TapAxis;

/* The input is (samples, channels, depth, height, width), and the result is C-ordered. */
typedef struct {
    TapAxis axes[3];
    const char *x;
    ptrdiff_t samples, channels, stride[5], itemsize;
    int storage, by_channels;
    char *out;
    char *indices; /* integers as wide as T; may be null */
} PooledArrays;

/* Some bundles of W rows, and some columns of them, which read the `span` columns of the input from `low`. */
typedef struct {
    ptrdiff_t first, stop, column, columns, low, span;
    char *scratch; /* for 2 * (span + columns + 2 * W) vectors */
} PooledPart;

typedef void (*PoolingKernel)(const PooledArrays *, const PooledPart *);
typedef struct {
    PoolingKernel weigh, largest;
    /* Here the input is the gradient of the largest, `first` and `stop` count planes, and the scratch holds one. */
    PoolingKernel unpool;
} PoolingKernels;

typedef struct {
    ptrdiff_t sample, channel, depth, row;
} RowPlace;

static inline ptrdiff_t divide_off(ptrdiff_t *number, ptrdiff_t base) {
    const ptrdiff_t digit = *number % base;
    *number /= base;
    return digit;
}

/* Where a bundle starts. Bundles of channels are counted through the channels first. */
static inline RowPlace place_of(const PooledArrays *p, ptrdiff_t bundle, int lanes) {
    RowPlace at;
    if (p->by_channels) at.channel = lanes * divide_off(&bundle, (p->channels + lanes - 1) / lanes);
    else bundle *= lanes;
    at.row = divide_off(&bundle, p->axes[1].count);
    at.depth = divide_off(&bundle, p->axes[0].count);
    if (!p->by_channels) at.channel = divide_off(&bundle, p->channels);
    at.sample = bundle;
    return at;
}

static inline void next_row(const PooledArrays *p, RowPlace *at) {
    if (++at->row < p->axes[1].count) return;
    at->row = 0;
    if (++at->depth < p->axes[0].count) return;
    at->depth = 0;
    if (p->by_channels || ++at->channel == p->channels) at->channel = 0, at->sample++;
}

static inline void next_channels(const PooledArrays *p, RowPlace *at, int lanes) {
    if ((at->channel += lanes) >= p->channels) at->channel = 0, next_row(p, at);
}

static inline ptrdiff_t row_number(const PooledArrays *p, RowPlace at) {
    return ((at.sample * p->channels + at.channel) * p->axes[0].count + at.depth) * p->axes[1].count + at.row;
}

static inline const char *plane_of(const PooledArrays *p, RowPlace at) {
    return p->x + at.sample * p->stride[0] + at.channel * p->stride[1];
}

#define TEMPLATE "sliding/pooling.h"
#include "simd/variants.h"
static const PoolingKernels *const pooling_kernels[][2] = VARIANTS(&kernels);

#else
#include "simd/convert.h"
#include "turning.h"
#define INDEX __typeof__(((VI){0})[0])

/* `vselect`, which compilers do not make one instruction where the condition joins two comparisons. */
#define vblend NAME(vblend)
INLINE V vblend(VI condition, V yes, V no) {
#if VECTOR_BYTES == 32
    return X86(blendv)(no, yes, (V)condition);
#else
    return vselect(condition, yes, no);
#endif
}

KERNEL V NAME(read_spaced)(int storage, const char *from, ptrdiff_t step, ptrdiff_t n) {
    ptrdiff_t offsets[W];
    UNROLL for (int i = 0; i < W; i++) offsets[i] = i * step;
    return vgather(storage, from, offsets, n);
}

/* min(n, W) elements, `step` apart. `plain` promises that they are adjacent, and of type T. */
INLINE V NAME(read)(const int plain, const PooledArrays *p, const char *from, ptrdiff_t step, ptrdiff_t n) {
    if (plain) return vload_n(from, n);
    if (step == p->itemsize) return vread(p->storage, from, n);
    return step || p->storage != NATIVE ? NAME(read_spaced)(p->storage, from, step, n) : splat(*(const T *)from);
}

/* Sets or adds to `to` the multiples of `count` vectors, which are `apart` in the input. The last has `n` lanes. */
INLINE void NAME(add_vectors)(const int plain, const PooledArrays *p, V *to, const char *from, ptrdiff_t step,
                              ptrdiff_t apart, ptrdiff_t count, ptrdiff_t lanes, ptrdiff_t n, T weight, int adds) {
    for (ptrdiff_t i = 0; i < count; i++, from += apart) {
        const V v = NAME(read)(plain, p, from, step, i < count - 1 ? lanes : n);
        to[i] = adds ? vfma(v, splat(weight), to[i]) : v * weight;
    }
}

/* The weighted sum of the input's rows for one row of the result: W columns to a vector, or W channels. */
INLINE void NAME(sum_rows)(const int plain, const int by_channels, const PooledArrays *p, const PooledPart *part,
                           RowPlace at, V *to) {
    const TapAxis *deep = &p->axes[0], *down = &p->axes[1];
    const TapRun planes = deep->runs[at.depth], rows = down->runs[at.row];
    const ptrdiff_t step = p->stride[by_channels ? 1 : 4], apart = by_channels ? p->stride[4] : W * step;
    const ptrdiff_t count = by_channels ? part->span : (part->span + W - 1) / W;
    const ptrdiff_t lanes = by_channels ? p->channels - at.channel : W;
    const ptrdiff_t n = by_channels ? lanes : part->span - (count - 1) * W;
    const char *corner = plane_of(p, at) + part->low * p->stride[4];
    if (!planes.length || !rows.length) memset(to, 0, count * sizeof(V));
    for (ptrdiff_t i = 0; i < planes.length; i++)
        for (ptrdiff_t j = 0; j < rows.length; j++) {
            const char *from = corner + (planes.start + i) * p->stride[2] + (rows.start + j) * p->stride[3];
            const T weight = ((const T *)deep->weights)[planes.offset + i] * ((const T *)down->weights)[rows.offset + j];
            if (i + j) NAME(add_vectors)(plain, p, to, from, step, apart, count, lanes, n, weight, 1);
            else NAME(add_vectors)(plain, p, to, from, step, apart, count, lanes, n, weight, 0);
        }
}

/* Makes a vector of each column of W rows. It may write up to a square of vectors past the last. */
INLINE void NAME(turn_rows)(V *columns, const char *rows[W], ptrdiff_t count) {
    V square[W];
    for (ptrdiff_t i = 0; i < count; i += W) {
        if (count - i >= W) {
            UNROLL for (int j = 0; j < W; j++) square[j] = vload(rows[j] + i * sizeof(T));
        } else {
            UNROLL for (int j = 0; j < W; j++) square[j] = vload_n(rows[j] + i * sizeof(T), MIN(count - i, W - 1));
        }
        vturn(square);
        UNROLL for (int j = 0; j < W; j++) columns[i + j] = square[j];
    }
}

INLINE void NAME(write_square)(int storage, char *to, ptrdiff_t pitch, const V *columns, ptrdiff_t rows, ptrdiff_t n) {
    V square[W];
    UNROLL for (int i = 0; i < W; i++) square[i] = columns[i];
    vturn(square);
    UNROLL for (int j = 0; j < W; j++) if (j < rows) vwrite(storage, to + j * pitch, square[j], n);
}

/* Writes the columns of a bundle that has so many rows. The last square overlaps the one before. */
KERNEL void NAME(write_rows)(const PooledArrays *p, const PooledPart *part, int storage, char *to, RowPlace at,
                             const V *columns, ptrdiff_t rows) {
    const ptrdiff_t size = storage == NATIVE ? sizeof(T) : 2, count = part->columns, width = p->axes[2].count;
    const ptrdiff_t pitch = width * size * (p->by_channels ? p->axes[0].count * p->axes[1].count : 1);
    to += (row_number(p, at) * width + part->column) * size;
    for (ptrdiff_t next = 0; next < count; next += W) {
        const ptrdiff_t i = count < W ? 0 : MIN(next, count - W);
        if (storage == NATIVE && count >= W) NAME(write_square)(NATIVE, to + i * size, pitch, columns + i, rows, W);
        else NAME(write_square)(storage, to + i * size, pitch, columns + i, rows, count);
    }
}

INLINE T NAME(divisor_of)(const TapAxis *axis, ptrdiff_t i) { return axis->divisors ? ((const T *)axis->divisors)[i] : 1; }

KERNEL void NAME(weigh_columns)(const TapAxis *across, const PooledPart *part, V *results, const V *cells, V divisors) {
    const TapRun *runs = across->runs + part->column;
    const T *all_weights = across->weights;
    const ptrdiff_t columns = part->columns;
    cells -= part->low;
    for (ptrdiff_t j = 0; j < columns; j++) {
        const TapRun run = runs[j];
        const T *weights = all_weights + run.offset;
        const V *taps = cells + run.start;
        V sum = run.length ? taps[0] * weights[0] : (V){0};
        if (run.length > 1) {
            sum = vfma(taps[1], splat(weights[1]), sum);
            for (ptrdiff_t k = 2; k < run.length; k++) sum = vfma(taps[k], splat(weights[k]), sum);
        }
        results[j] = sum;
    }
    if (across->divisors)
        for (ptrdiff_t j = 0; j < columns; j++) results[j] /= divisors * ((const T *)across->divisors)[part->column + j];
}

INLINE void NAME(weigh_with)(const int plain, const PooledArrays arrays, const PooledPart whole) {
    const PooledArrays *p = &arrays;
    const PooledPart *part = &whole;
    const ptrdiff_t line = (part->span + W - 1) / W;
    V *cells = (V *)part->scratch, *lines = cells + W * line, *results = lines + W * line;
    memset(results, 0, W * sizeof(V));
    RowPlace at = place_of(p, part->first, W);
    for (ptrdiff_t bundle = part->first; bundle < part->stop; bundle++) {
        const RowPlace start = at;
        ptrdiff_t count = 0;
        V divisors = splat(NAME(divisor_of)(&p->axes[0], at.depth) * NAME(divisor_of)(&p->axes[1], at.row));
        if (p->by_channels) {
            NAME(sum_rows)(plain, 1, p, part, at, cells);
            count = p->channels - at.channel;
            next_channels(p, &at, W);
        } else {
            const char *rows[W];
            T by_row[W];
            vstore(by_row, divisors);
            for (; count < W && at.sample < p->samples; count++, next_row(p, &at)) {
                NAME(sum_rows)(plain, 0, p, part, at, lines + count * line);
                if (p->axes[2].divisors)
                    by_row[count] = NAME(divisor_of)(&p->axes[0], at.depth) * NAME(divisor_of)(&p->axes[1], at.row);
            }
            UNROLL for (int j = 0; j < W; j++) rows[j] = (const char *)(lines + (j < count ? j : 0) * line);
            NAME(turn_rows)(cells, rows, W * line);
            divisors = vload(by_row);
        }
        NAME(weigh_columns)(&p->axes[2], part, results, cells, divisors);
        NAME(write_rows)(p, part, p->storage, p->out, start, results, count);
    }
}

INLINE int NAME(is_plain)(const PooledArrays *p) {
    return p->storage == NATIVE && (p->by_channels || p->stride[4] == sizeof(T));
}

KERNEL void NAME(weigh)(const PooledArrays *p, const PooledPart *part) {
    if (NAME(is_plain)(p)) NAME(weigh_with)(1, *p, *part);
    else NAME(weigh_with)(0, *p, *part);
}

/* Brings one row of each window to bear. As in PyTorch, the first of equals is kept, or the last NaN. */
INLINE void NAME(compare_columns)(const int is_first, const TapAxis across, const PooledPart part, V *bests, VI *wheres,
                                  const V *cells, VI row_indices) {
    for (ptrdiff_t j = 0; j < part.columns; j++) {
        const TapRun run = across.runs[part.column + j];
        const V *tap = cells + (run.start - part.low);
        VI index = row_indices + run.start, where = is_first ? index : wheres[j];
        if (!run.length) {
            bests[j] = splat(-INFINITY), wheres[j] = (VI){0} - 1;
            continue;
        }
        V best = is_first ? *tap : bests[j];
        if (is_first) tap += across.gap, index += (INDEX)across.gap;
        for (int k = is_first; k < run.length; k++, tap += across.gap, index += (INDEX)across.gap) {
            const VI better = (*tap > best) | (*tap != *tap);
            best = vblend(better, *tap, best), where = (VI)vblend(better, (V)index, (V)where);
        }
        bests[j] = best, wheres[j] = where;
    }
}

/* The input has no depth. A row of the result that has fewer taps than another in its bundle repeats its last. */
KERNEL void NAME(largest)(const PooledArrays *arrays, const PooledPart *whole) {
    const PooledArrays copy = *arrays, *p = &copy;
    const PooledPart part = *whole;
    const TapAxis down = p->axes[1];
    const ptrdiff_t line = (part.span + W - 1) / W, room = part.columns + W;
    V *cells = (V *)part.scratch, *lines = cells + W * line, *bests = lines + W * line;
    VI *wheres = (VI *)bests + room;
    RowPlace at = place_of(p, part.first, W);
    for (ptrdiff_t bundle = part.first; bundle < part.stop; bundle++) {
        const RowPlace start = at;
        const char *rows[W], *given[W];
        INDEX lengths[W], starts[W];
        ptrdiff_t count = 0, longest = 1, shortest = down.extent;
        for (int j = 0; j < W; j++) {
            const RowPlace lane = at.sample < p->samples ? at : start;
            const TapRun run = down.runs[lane.row];
            rows[j] = plane_of(p, lane) + run.start * p->stride[3] + part.low * p->stride[4];
            lengths[j] = run.length, starts[j] = run.start;
            longest = run.length > longest ? run.length : longest, shortest = MIN(shortest, run.length);
            if (!p->by_channels && at.sample < p->samples) count++, next_row(p, &at);
        }
        if (p->by_channels) count = p->channels - at.channel, next_channels(p, &at, W);
        const VI lasts = (VI)vload(lengths) - 1;
        VI indices = (VI)vload(starts) * (INDEX)p->axes[2].extent;
        for (INDEX tap = 0; tap < longest; tap++) {
            if (p->by_channels) {
                for (ptrdiff_t i = 0; i < part.span; i++) cells[i] = vread(p->storage, rows[0] + i * p->stride[4], count);
            } else if (NAME(is_plain)(p)) {
                NAME(turn_rows)(cells, rows, part.span);
            } else {
                for (int j = 0; j < W; j++) {
                    for (ptrdiff_t i = 0; i < line; i++)
                        lines[j * line + i] = NAME(read)(0, p, rows[j] + i * W * p->stride[4], p->stride[4], part.span - i * W);
                    given[j] = (const char *)(lines + j * line);
                }
                NAME(turn_rows)(cells, given, W * line);
            }
            if (tap) NAME(compare_columns)(0, p->axes[2], part, bests, wheres, cells, indices);
            else NAME(compare_columns)(1, p->axes[2], part, bests, wheres, cells, indices);
            indices += (tap < lasts) & (INDEX)(down.gap * p->axes[2].extent);
            UNROLL for (int j = 0; j < W; j++) rows[j] += tap + 1 < lengths[j] ? down.gap * p->stride[3] : 0;
        }
        for (ptrdiff_t j = 0; !shortest && j < part.columns; j++)
            bests[j] = vselect(lasts < 0, splat(-INFINITY), bests[j]), wheres[j] |= lasts < 0;
        NAME(write_rows)(p, &part, p->storage, p->out, start, bests, count);
        if (p->indices) NAME(write_rows)(p, &part, NATIVE, p->indices, start, (V *)wheres, count);
    }
}

/* An index that is out of range adds nothing. */
KERNEL void NAME(unpool)(const PooledArrays *arrays, const PooledPart *part) {
    const PooledArrays copy = *arrays, *p = &copy;
    const size_t size = p->axes[1].count * p->axes[2].count;
    const ptrdiff_t step = p->stride[4], joins = p->stride[3] == p->axes[2].extent * step;
    const ptrdiff_t rows = joins ? 1 : p->axes[1].extent, columns = p->axes[2].extent * (joins ? p->axes[1].extent : 1);
    for (ptrdiff_t plane = part->first; plane < part->stop; plane++) {
        char *out = p->out + plane * size * p->itemsize;
        T *sums = (T *)(p->storage == NATIVE ? out : part->scratch);
        const INDEX *index = (const INDEX *)p->indices + plane * rows * columns;
        const char *from = plane_of(p, (RowPlace){plane / p->channels, plane % p->channels});
        memset(sums, 0, size * sizeof(T));
        for (ptrdiff_t i = 0; i < rows; i++, from += p->stride[3], index += columns) {
            for (ptrdiff_t j = 0; p->storage == NATIVE && j < columns; j++)
                if ((size_t)index[j] < size) sums[index[j]] += *(const T *)(from + j * step);
            for (ptrdiff_t j = 0; p->storage != NATIVE && j < columns; j += W) {
                T values[W];
                vstore(values, NAME(read)(0, p, from + j * step, step, columns - j));
                for (ptrdiff_t k = 0; k < MIN(W, columns - j); k++)
                    if ((size_t)index[j + k] < size) sums[index[j + k]] += values[k];
            }
        }
        for (size_t i = 0; p->storage != NATIVE && i < size; i += W)
            vwrite(p->storage, out + 2 * i, vload_n(sums + i, size - i), size - i);
    }
}

static const PoolingKernels NAME(kernels) = {NAME(weigh), NAME(largest), NAME(unpool)};
#endif
