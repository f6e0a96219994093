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
    ptrdiff_t length;             /* of every run, or 0 if they differ */
    const TapRun *runs;
    const void *weights, *divisors; /* the divisors, one for each result, may be null */
} TapAxis;

/* The input is (samples, channels, depth, height, width), and the result is C-ordered. */
typedef struct {
    TapAxis axes[3];
    const char *x;
    ptrdiff_t samples, channels, stride[5], itemsize;
    int storage, by_channels;
    int is_of_rows; /* only the last axis has taps */
    char *out;
    char *indices; /* integers as wide as T */
} PooledArrays;

/* Some bundles of W rows, and some columns of them, which read the `span` columns of the input from `low`. */
typedef struct {
    ptrdiff_t first, stop, column, columns, low, span;
    char *scratch; /* for 2 * (span + columns + 2 * W) vectors */
} PooledPart;

typedef void (*PoolingKernel)(const PooledArrays *, const PooledPart *);
typedef struct {
    PoolingKernel weigh, largest;
    PoolingKernel locate; /* the largest, with their indices */
    /* Here the input is the gradient of the largest, `first` and `stop` count planes, and the scratch holds one. */
    PoolingKernel unpool;
} PoolingKernels;

enum { MOST_ROWS_AT_ONCE = 4 }; /* of the input, in one pass over a row of sums */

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

/* One more tap of a sum, or of a maximum in which NaN wins. */
INLINE V NAME(combine)(const int largest, V total, V tap, T weight) {
    return largest ? (V)((VI)vmax(tap, total) | (tap != tap)) : vfma(tap, splat(weight), total);
}

/* How a row of the input is read as vectors: W columns to each, or W channels. */
typedef struct {
    ptrdiff_t step, apart;     /* bytes between lanes, and between vectors */
    ptrdiff_t whole, count;    /* vectors that are full, and in all */
    ptrdiff_t lanes;           /* of the others */
    ptrdiff_t row, depth_step; /* bytes between taps */
} NAME(Reading);

INLINE V NAME(combine_vectors)(const int largest, const int plain, const int taps, const PooledArrays *p,
                               const NAME(Reading) r, const V *earlier, const char *from, const T *weights,
                               ptrdiff_t n) {
    V total = NAME(read)(plain, p, from, r.step, n);
    total = earlier ? NAME(combine)(largest, *earlier, total, weights[0]) : largest ? total : total * weights[0];
    UNROLL for (int k = 1; k < taps; k++)
        total = NAME(combine)(largest, total, NAME(read)(plain, p, from + k * r.row, r.step, n), weights[k]);
    return total;
}

/* Combines a few rows of the input in one pass, and unless they are the first, what `to` already holds. */
INLINE void NAME(combine_some)(const int largest, const int plain, const int taps, const PooledArrays *p,
                               const NAME(Reading) r, V *to, const char *from, const T *given, T scale, int is_first) {
    T weights[MOST_ROWS_AT_ONCE];
    UNROLL for (int k = 0; k < taps; k++) weights[k] = largest ? 1 : given[k] * scale;
    const ptrdiff_t n = MIN(r.lanes, W - 1);
    ptrdiff_t i = 0;
    UNROLL for (int storage = FLOAT16; storage <= BFLOAT16; storage++) /* a loop for each, with no test inside */
        for (; !plain && p->storage == storage && r.step == 2 && i < r.whole; i++, from += r.apart) {
            const V tap = vread(storage, from, W);
            to[i] = !is_first ? NAME(combine)(largest, to[i], tap, weights[0]) : largest ? tap : tap * weights[0];
        }
    for (; i < r.whole; i++, from += r.apart)
        to[i] = NAME(combine_vectors)(largest, plain, taps, p, r, is_first ? NULL : to + i, from, weights, W);
    for (; i < r.count; i++, from += r.apart)
        to[i] = NAME(combine_vectors)(largest, plain, taps, p, r, is_first ? NULL : to + i, from, weights, n);
}

/* Combines the rows of the input that one row of the result reads. Returns them: in `to`, or in the input. */
INLINE const char *NAME(combine_rows)(const int largest, const int plain, const PooledArrays *p, const NAME(Reading) r,
                                      const char *corner, RowPlace at, V *to) {
    const TapRun planes = p->axes[0].runs[at.depth], rows = p->axes[1].runs[at.row];
    const T *scales = (const T *)p->axes[0].weights + planes.offset;
    const T *weights = (const T *)p->axes[1].weights + rows.offset;
    corner += planes.start * p->stride[2] + rows.start * p->stride[3];
    if (plain && planes.length == 1 && rows.length == 1 && *scales * *weights == 1) return corner;
    if (!planes.length || !rows.length)
        for (ptrdiff_t i = 0; i < r.count; i++) to[i] = splat(largest ? -INFINITY : 0);
    for (int i = 0; i < planes.length; i++, corner += r.depth_step)
        for (int j = 0; j < rows.length; j += plain ? MOST_ROWS_AT_ONCE : 1) {
#define COMBINE(taps) \
    NAME(combine_some)(largest, plain, taps, p, r, to, corner + j * r.row, weights + j, scales[i], !(i | j))
            if (!plain || rows.length - j == 1) COMBINE(1);
            else if (rows.length - j == 2) COMBINE(2);
            else if (rows.length - j == 3) COMBINE(3);
            else COMBINE(MOST_ROWS_AT_ONCE);
        }
    return (const char *)to;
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
        vtranspose(square);
        UNROLL for (int j = 0; j < W; j++) columns[i + j] = square[j];
    }
}

INLINE void NAME(write_square)(int storage, char *to, ptrdiff_t pitch, const V *columns, ptrdiff_t rows, ptrdiff_t n) {
    V square[W];
    UNROLL for (int i = 0; i < W; i++) square[i] = columns[i];
    vtranspose(square);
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

INLINE T NAME(divisor_of)(const TapAxis *axis, ptrdiff_t i) {
    return axis->divisors ? ((const T *)axis->divisors)[i] : 1;
}

/* Column i of the input is the vector at `cells + i * pitch`. `length` is that of every run, or 0 if they differ. */
INLINE void NAME(combine_runs)(const int largest, const int length, const TapAxis across, ptrdiff_t columns, V *results,
                               const char *cells, ptrdiff_t pitch) {
    const ptrdiff_t gap = across.gap * pitch;
    for (ptrdiff_t j = 0; j < columns; j++) {
        const TapRun run = across.runs[j];
        const T *weights = (const T *)across.weights + run.offset;
        const char *tap = cells + run.start * pitch;
        const int taps = length ? length : run.length;
        V total = !taps ? splat(largest ? -INFINITY : 0) : largest ? vload(tap) : vload(tap) * weights[0];
        int k = 1;
        if (!length && taps > 2 * MOST_ROWS_AT_ONCE) { /* a second total halves the wait for each step's result */
            V other = largest ? total : (V){0};
            for (; k + 1 < taps; k += 2) {
                total = NAME(combine)(largest, total, vload(tap += gap), weights[k]);
                other = NAME(combine)(largest, other, vload(tap += gap), weights[k + 1]);
            }
            total = NAME(combine)(largest, total, other, 1);
        }
        for (; k < taps; k++) total = NAME(combine)(largest, total, vload(tap += gap), weights[k]);
        results[j] = total;
    }
}

KERNEL void NAME(combine_columns)(int largest, const TapAxis *axis, const PooledPart *part, V *results,
                                  const char *cells, ptrdiff_t pitch, V divisors) {
    TapAxis across = *axis;
    const ptrdiff_t columns = part->columns;
    across.runs += part->column, cells -= part->low * pitch;
#define COMBINE_RUNS(largest, length) NAME(combine_runs)(largest, length, across, columns, results, cells, pitch)
    if (largest && across.length == 2) COMBINE_RUNS(1, 2);
    else if (largest) COMBINE_RUNS(1, 0);
    else if (across.length == 1) COMBINE_RUNS(0, 1);
    else if (across.length == 2) COMBINE_RUNS(0, 2);
    else COMBINE_RUNS(0, 0);
    for (ptrdiff_t j = 0; !largest && across.divisors && j < columns; j++)
        results[j] /= divisors * ((const T *)across.divisors)[part->column + j];
}

INLINE void NAME(pool)(const int largest, const int plain, const PooledArrays arrays, const PooledPart part) {
    const PooledArrays *p = &arrays;
    const ptrdiff_t line = (part.span + W - 1) / W, low = part.low * p->stride[4];
    V *cells = (V *)part.scratch, *lines = cells + W * line, *results = lines + W * line;
    NAME(Reading) r = {p->stride[4], W * p->stride[4], part.span / W, line, part.span % W,
                       p->axes[1].gap * p->stride[3], p->axes[0].gap * p->stride[2]};
    if (p->by_channels) r.step = p->stride[1], r.apart = p->stride[4], r.count = part.span;
    memset(results, 0, W * sizeof(V));
    RowPlace at = place_of(p, part.first, W);
    for (ptrdiff_t bundle = part.first; bundle < part.stop; bundle++) {
        const RowPlace start = at;
        const char *rows[W], *columns = (const char *)cells;
        T divisors[W];
        ptrdiff_t count = 0, pitch = sizeof(V);
        if (p->by_channels) r.lanes = p->channels - at.channel, r.whole = r.lanes < W ? 0 : r.count;
        if (plain && p->is_of_rows && !p->by_channels) { /* short rows cannot afford the general loop */
            for (; count < W && at.sample < p->samples; count++) {
                rows[count] = plane_of(p, at) + low, divisors[count] = 1;
                if (++at.channel == p->channels) at.channel = 0, at.sample++;
            }
        } else do {
            rows[count] = NAME(combine_rows)(largest, plain, p, r, plane_of(p, at) + low, at, lines + count * line);
            divisors[count++] = NAME(divisor_of)(&p->axes[0], at.depth) * NAME(divisor_of)(&p->axes[1], at.row);
            if (p->by_channels) break;
            next_row(p, &at);
        } while (count < W && at.sample < p->samples);
        for (int j = count; j < W; j++) rows[j] = rows[0], divisors[j] = divisors[0];
        if (p->by_channels) {
            count = r.lanes, columns = rows[0];
            if (columns != (const char *)lines && count >= W) {
                pitch = r.apart;
            } else if (columns != (const char *)lines) {
                for (ptrdiff_t i = 0; i < r.count; i++) cells[i] = vload_n(columns + i * r.apart, count);
                columns = (const char *)cells;
            }
            next_channels(p, &at, W);
        } else {
            NAME(turn_rows)(cells, rows, part.span);
        }
        NAME(combine_columns)(largest, &p->axes[2], &part, results, columns, pitch, vload(divisors));
        NAME(write_rows)(p, &part, p->storage, p->out, start, results, count);
    }
}

INLINE int NAME(is_plain)(const PooledArrays *p) {
    return p->storage == NATIVE && (p->by_channels || p->stride[4] == sizeof(T));
}

KERNEL void NAME(weigh)(const PooledArrays *p, const PooledPart *part) {
    if (NAME(is_plain)(p)) NAME(pool)(0, 1, *p, *part);
    else NAME(pool)(0, 0, *p, *part);
}

KERNEL void NAME(largest)(const PooledArrays *p, const PooledPart *part) {
    if (NAME(is_plain)(p)) NAME(pool)(1, 1, *p, *part);
    else NAME(pool)(1, 0, *p, *part);
}

/* Brings one row of each window to bear. As in PyTorch, the first of equals is kept, or the last NaN. */
INLINE void NAME(compare_runs)(const int is_first, const int length, const TapAxis across, const PooledPart part,
                               V *bests, VI *wheres, const V *cells, VI row_indices) {
    for (ptrdiff_t j = 0; j < part.columns; j++) {
        const TapRun run = across.runs[part.column + j];
        const V *tap = cells + (run.start - part.low);
        VI index = row_indices + run.start, where = is_first ? index : wheres[j];
        if (!length && !run.length) {
            bests[j] = splat(-INFINITY), wheres[j] = (VI){0} - 1;
            continue;
        }
        V best = is_first ? *tap : bests[j];
        if (is_first) tap += across.gap, index += (INDEX)across.gap;
        for (int k = is_first; k < (length ? length : run.length); k++, tap += across.gap, index += (INDEX)across.gap) {
            const VI better = (*tap > best) | (*tap != *tap);
            best = vblend(better, *tap, best), where = (VI)vblend(better, (V)index, (V)where);
        }
        bests[j] = best, wheres[j] = where;
    }
}

KERNEL void NAME(compare_columns)(int is_first, const TapAxis *across, const PooledPart *part, V *bests, VI *wheres,
                                  const V *cells, VI row_indices) {
#define COMPARE_RUNS(is_first, length) \
    NAME(compare_runs)(is_first, length, *across, *part, bests, wheres, cells, row_indices)
    if (across->length == 2 && is_first) COMPARE_RUNS(1, 2);
    else if (across->length == 2) COMPARE_RUNS(0, 2);
    else if (is_first) COMPARE_RUNS(1, 0);
    else COMPARE_RUNS(0, 0);
}

/* The input has no depth. A row of the result that has fewer taps than another in its bundle repeats its last. */
KERNEL void NAME(locate)(const PooledArrays *arrays, const PooledPart *whole) {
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
                for (ptrdiff_t i = 0; i < part.span; i++)
                    cells[i] = vread(p->storage, rows[0] + i * p->stride[4], count);
            } else if (NAME(is_plain)(p)) {
                NAME(turn_rows)(cells, rows, part.span);
            } else {
                for (int j = 0; j < W; j++) {
                    for (ptrdiff_t i = 0; i < line; i++)
                        lines[j * line + i] =
                            NAME(read)(0, p, rows[j] + i * W * p->stride[4], p->stride[4], part.span - i * W);
                    given[j] = (const char *)(lines + j * line);
                }
                NAME(turn_rows)(cells, given, W * line);
            }
            NAME(compare_columns)(tap == 0, &arrays->axes[2], whole, bests, wheres, cells, indices);
            indices += (tap < lasts) & (INDEX)(down.gap * p->axes[2].extent);
            UNROLL for (int j = 0; j < W; j++) rows[j] += tap + 1 < lengths[j] ? down.gap * p->stride[3] : 0;
        }
        for (ptrdiff_t j = 0; !shortest && j < part.columns; j++)
            bests[j] = vselect(lasts < 0, splat(-INFINITY), bests[j]), wheres[j] |= lasts < 0;
        NAME(write_rows)(p, &part, p->storage, p->out, start, bests, count);
        NAME(write_rows)(p, &part, NATIVE, p->indices, start, (V *)wheres, count);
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

static const PoolingKernels NAME(kernels) = {NAME(weigh), NAME(largest), NAME(locate), NAME(unpool)};
#endif
