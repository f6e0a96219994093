/* Moving, converting and summing the tiles of a walk: see walks.pxd. */
#ifndef T
#include <stdint.h>

#include "storage.h"

/* Integers are worked on as int64. */
#define CONVERT_EACH(To, From) for (ptrdiff_t i = 0; i < count; i++) ((To *)to)[i] = ((const From *)from)[i]; return

static inline void widen_integers(char *restrict to, const char *restrict from, ptrdiff_t count, int storage) {
    switch (storage) {
    case BOOL: for (ptrdiff_t i = 0; i < count; i++) ((int64_t *)to)[i] = from[i] != 0; return;
    case UINT8: CONVERT_EACH(int64_t, uint8_t);
    case INT8: CONVERT_EACH(int64_t, int8_t);
    case INT16: CONVERT_EACH(int64_t, int16_t);
    default: CONVERT_EACH(int64_t, int32_t);
    }
}

static inline void narrow_integers(char *restrict to, const char *restrict from, ptrdiff_t count, int storage) {
    switch (storage) {
    case INT32: CONVERT_EACH(int32_t, int64_t);
    case INT16: CONVERT_EACH(int16_t, int64_t);
    default: CONVERT_EACH(int8_t, int64_t);
    }
}
#undef CONVERT_EACH

#define TEMPLATE "elementwise/tiles.h"
#include "simd/variants.h"
static const TileKernels *const tile_kernels[][2] = VARIANTS(&kernels);

#else
#include "simd/convert.h"

INLINE void NAME(turn)(char *to, ptrdiff_t to_pitch, const char *from, ptrdiff_t step, int rows, int columns) {
    V block[W];
    UNROLL for (int j = 0; j < W; j++) block[j] = j < columns ? vload_n(from + j * step, rows) : splat(0);
    vtranspose(block);
    UNROLL for (int i = 0; i < W; i++) if (i < rows) vstore_n(to + i * to_pitch, block[i], columns);
}

/* For a source whose columns are adjacent in memory, and a destination whose rows are. */
KERNEL void NAME(transpose)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t columns) {
    for (ptrdiff_t i = 0; i < rows; i += W)
        for (ptrdiff_t j = 0; j < columns; j += W) {
            char *corner = to.data + i * to.pitch + j * sizeof(T);
            const char *source = from.data + j * from.step + i * sizeof(T);
            if (i + W <= rows && j + W <= columns) NAME(turn)(corner, to.pitch, source, from.step, W, W);
            else NAME(turn)(corner, to.pitch, source, from.step, MIN(rows - i, W), MIN(columns - j, W));
        }
}

#if BITS == 32
/* The same for elements of 1 or 2 bytes, in whole squares whose side is a vector. Neighbours along a row are packed
 * into lanes, and those are transposed. */
INLINE void NAME(transpose_narrow)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t columns, int size) {
    const int packed = 4 / size, side = W * packed, bits = 8 * size;
    for (ptrdiff_t i = 0; i < rows; i += side)
        for (ptrdiff_t j = 0; j < columns; j += side) {
            const ptrdiff_t top = MIN(i, rows - side), left = MIN(j, columns - side); /* the last squares overlap */
            NAME(Words) square[4 * W]; /* read once, since its lines may compete for one place in the cache */
            for (int k = 0; k < side; k++) square[k] = (NAME(Words))vload(from.data + (left + k) * from.step + top * size);
            for (int part = 0; part < packed; part++) {
                V block[W];
                UNROLL for (int k = 0; k < W; k++) {
                    NAME(Words) lanes = {0};
                    UNROLL for (int q = 0; q < packed; q++)
                        lanes |= (square[k * packed + q] >> bits * part & ((1u << bits) - 1)) << bits * q;
                    block[k] = (V)lanes;
                }
                vtranspose(block);
                UNROLL for (int k = 0; k < W; k++) vstore(to.data + (top + k * packed + part) * to.pitch + left * size, block[k]);
            }
        }
}
#endif

/* For a source of two such columns, and a destination that has no gaps. There are at least W rows. */
KERNEL void NAME(interleave)(char *to, Plane from, ptrdiff_t rows) {
    for (ptrdiff_t i = 0; i < rows; i += W) {
        const ptrdiff_t at = MIN(i, rows - W) * sizeof(T);
        const V left = vload(from.data + at), right = vload(from.data + from.step + at);
        vstore(to + 2 * at, ZIP_LOW(left, right));
        vstore(to + 2 * at + VECTOR_BYTES, ZIP_HIGH(left, right));
    }
}

typedef uint64_t NAME(Longs) __attribute__((vector_size(VECTOR_BYTES)));

INLINE void NAME(move_chunk)(char *to, const char *from, ptrdiff_t at, int chunk, int repeats, NAME(Longs) copies) {
    if (chunk == VECTOR_BYTES) vstore(to + at, repeats ? (V)copies : vload(from + at));
    else if (repeats) memcpy(to + at, &copies, chunk);
    else memmove(to + at, from + at, chunk);
}

/* Rows of adjacent bytes, in chunks of a constant size, of which the last may overlap the one before. With `repeats`,
 * the size of an element, each row is its source's one element again and again. The C library's copy is no faster
 * than this, and on some AMD processors it is ten times slower where the two addresses nearly agree in their low bits. */
INLINE void NAME(move_chunks)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t bytes, int chunk, int repeats) {
    const int loops = chunk == VECTOR_BYTES || (chunk == 16 && VECTOR_BYTES > 32); /* or else two chunks make a row */
    for (; rows > 0; rows--, to.data += to.pitch, from.data += from.pitch) {
        uint64_t word = 0;
        memcpy(&word, from.data, repeats);
        word *= repeats == 1 ? 0x0101010101010101 : repeats == 2 ? 0x0001000100010001 : repeats == 4 ? 0x100000001 : 1;
        const NAME(Longs) copies = word + (NAME(Longs)){0};
        NAME(move_chunk)(to.data, from.data, 0, chunk, repeats, copies);
        /* So that no store spans two lines. A pattern moves by whole elements, and complex64 may start at half of one. */
        ptrdiff_t j = chunk - (bytes > 8 * chunk ? (uintptr_t)to.data % chunk & -(repeats ? repeats : 1) : 0);
        for (; chunk == VECTOR_BYTES && j + 4 * chunk < bytes; j += 4 * chunk) {
            UNROLL for (int k = 0; k < 4; k++) NAME(move_chunk)(to.data, from.data, j + k * chunk, chunk, repeats, copies);
        }
        for (; loops && j + chunk < bytes; j += chunk) NAME(move_chunk)(to.data, from.data, j, chunk, repeats, copies);
        NAME(move_chunk)(to.data, from.data, bytes - chunk, chunk, repeats, copies);
    }
}

/* There are at least 4 bytes in a row. */
INLINE void NAME(move_rows)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t bytes, int repeats) {
    if (bytes >= VECTOR_BYTES) NAME(move_chunks)(to, from, rows, bytes, VECTOR_BYTES, repeats);
    else if (bytes >= 16) NAME(move_chunks)(to, from, rows, bytes, 16, repeats);
    else if (bytes >= 8) NAME(move_chunks)(to, from, rows, bytes, 8, repeats);
    else NAME(move_chunks)(to, from, rows, bytes, 4, repeats);
}

#define FROM_THE_END(i) (W - 1 - 2 * (i))
#define NEXT_FROM_THE_END(i) (W - 2 - 2 * (i))

/* The element at `from` and those before it, which are no wider than T. */
INLINE V NAME(read_backwards)(const char *from, int size) {
    V v = vload(from + size - VECTOR_BYTES);
    v = SHUFFLE(v, v, EACH_PAIR(FROM_THE_END, NEXT_FROM_THE_END));
#if BITS == 32
    if (size < 4) v = (V)((NAME(Words))v << 16 | (NAME(Words))v >> 16);
    if (size < 2) v = (V)(((NAME(Words))v & 0x00ff00ff) << 8 | ((NAME(Words))v >> 8 & 0x00ff00ff));
#endif
    return v;
}

/* For rows of at least one vector, whose source runs backwards. */
INLINE void NAME(move_reversed)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t bytes, int size) {
    for (; rows > 0; rows--, to.data += to.pitch, from.data += from.pitch) {
        vstore(to.data, NAME(read_backwards)(from.data, size));
        ptrdiff_t j = VECTOR_BYTES - ((uintptr_t)to.data % VECTOR_BYTES & -size);
        _Pragma("GCC unroll 4") for (; j + VECTOR_BYTES < bytes; j += VECTOR_BYTES)
            vstore(to.data + j, NAME(read_backwards)(from.data - j, size));
        vstore(to.data + bytes - VECTOR_BYTES, NAME(read_backwards)(from.data - (bytes - VECTOR_BYTES), size));
    }
}

/* Inlined with a constant size, so that each copy is one load and one store. */
INLINE void NAME(move_each)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t size) {
    const ptrdiff_t bytes = columns * size;
    const int is_word = size <= 8, fits = BITS == 32 ? size <= 4 : size == 8;
    if (is_word && to.step == size && !from.step && columns > 1 && bytes >= 4) {
        NAME(move_rows)(to, from, rows, bytes, size);
    } else if (fits && to.step == size && from.step == -size && bytes >= VECTOR_BYTES) {
        NAME(move_reversed)(to, from, rows, bytes, size);
    } else {
        if (columns < MIN(rows, 8)) { /* the longer loop goes inside */
            const ptrdiff_t count = rows;
            to = (Plane){to.data, to.step, to.pitch}, from = (Plane){from.data, from.step, from.pitch};
            rows = columns, columns = count;
        }
        for (; rows > 0; rows--, to.data += to.pitch, from.data += from.pitch) {
            _Pragma("GCC unroll 4") for (ptrdiff_t j = 0; j < columns; j++)
                memmove(to.data + j * to.step, from.data + j * from.step, size);
        }
    }
}

KERNEL void NAME(move)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t size) {
    const Plane to_turned = {to.data, to.step, to.pitch}, from_turned = {from.data, from.step, from.pitch};
    const int turns = size == sizeof(T) && 2 * MIN(rows, columns) > W;
    const int pairs = size == sizeof(T) && columns == 2 && rows >= W;
    if (from.pitch == -size && rows > 1 && columns > 1) { /* from the last row up, the source's columns can be transposed */
        to.data += (rows - 1) * to.pitch, to.pitch = -to.pitch, from.data -= (rows - 1) * size, from.pitch = size;
        NAME(move)(to, from, rows, columns, size);
    } else if (columns == 1 && rows > 1) NAME(move)(to_turned, from_turned, columns, rows, size);
    else if (to.step == size && from.step == size && columns * size >= 4) NAME(move_rows)(to, from, rows, columns * size, 0);
    else if (turns && to.step == size && from.pitch == size && from.step) NAME(transpose)(to, from, rows, columns);
#if BITS == 32
    else if (size <= 2 && MIN(rows, columns) * size >= VECTOR_BYTES && to.step == size && from.pitch == size && from.step)
        size == 2 ? NAME(transpose_narrow)(to, from, rows, columns, 2) : NAME(transpose_narrow)(to, from, rows, columns, 1);
#endif
    else if (pairs && to.step == size && to.pitch == 2 * size && from.pitch == size) NAME(interleave)(to.data, from, rows);
    else if (size == 4) NAME(move_each)(to, from, rows, columns, 4);
    else if (size == 8) NAME(move_each)(to, from, rows, columns, 8);
    else if (size == 2) NAME(move_each)(to, from, rows, columns, 2);
    else if (size == 1) NAME(move_each)(to, from, rows, columns, 1);
    else if (size == 16) NAME(move_each)(to, from, rows, columns, 16);
    else
        for (; rows > 0; rows--, to.data += to.pitch, from.data += from.pitch)
            for (ptrdiff_t j = 0; j < columns; j++) memmove(to.data + j * to.step, from.data + j * from.step, size);
}

/* Sets each vector of `to` to an expression of `x`, the same lanes of `from`. The two have elements of these types. */
#define CONVERT(To, From, expression) { \
        typedef From Source __attribute__((vector_size(W * sizeof(From)))); \
        typedef To Result __attribute__((vector_size(W * sizeof(To)))); \
        _Pragma("GCC unroll 4") for (; count >= W; count -= W, from += sizeof(Source), to += sizeof(Result)) \
            CONVERT_PART(W, expression) \
        if (count > 0) CONVERT_PART(count, expression) \
        return; \
    }
#define CONVERT_PART(lanes, expression) { \
        Source x = {0}; \
        memcpy(&x, from, lanes * sizeof x[0]); \
        const Result y = (Result)(expression); \
        memcpy(to, &y, lanes * sizeof y[0]); \
    }
#define CAST __builtin_convertvector
/* Compilers widen and narrow integers well only by one doubling at a time. */
#define FROM_SHORTS(x) CAST(CAST(x, NAME(Integers)), V)

/* Between lanes and booleans. On AVX2, compilers find neither of these short ways. */
INLINE V NAME(from_booleans)(NAME(Bytes) x) {
#if VECTOR_BYTES == 32
    int64_t bytes = 0;
    memcpy(&bytes, &x, W);
    const __m128i packed = _mm_cvtsi64_si128(bytes);
    return vselect((VI)(BITS == 32 ? _mm256_cvtepu8_epi32(packed) : _mm256_cvtepu8_epi64(packed)) > 0, splat(1), splat(0));
#else
    return FROM_SHORTS(CAST(-(x != 0), NAME(Shorts)));
#endif
}

INLINE NAME(Bytes) NAME(to_booleans)(V x) {
#if VECTOR_BYTES == 32
    const __m256i truths = (__m256i)(x != 0);
    __m128i packed = _mm_packs_epi32(_mm256_castsi256_si128(truths), _mm256_extracti128_si256(truths, 1));
    if (BITS == 64) packed = _mm_packs_epi32(packed, packed);
    packed = _mm_abs_epi8(_mm_packs_epi16(packed, packed));
    NAME(Bytes) bytes;
    memcpy(&bytes, &packed, W);
    return bytes;
#else
    return CAST(CAST(CAST(-(x != 0), NAME(Integers)), NAME(Shorts)), NAME(Bytes));
#endif
}

KERNEL void NAME(widen)(char *to, const char *from, ptrdiff_t count, int storage) {
    switch (storage) {
    case BOOL: CONVERT(T, int8_t, NAME(from_booleans)(x))
    case UINT8: CONVERT(T, uint8_t, FROM_SHORTS(CAST(x, NAME(Shorts))))
    case INT8: CONVERT(T, int8_t, FROM_SHORTS(CAST(x, NAME(Shorts))))
    case INT16: CONVERT(T, int16_t, FROM_SHORTS(x))
    case INT32: CONVERT(T, int32_t, CAST(x, V))
    case INT64: CONVERT(T, int64_t, CAST(x, V))
    case FLOAT32: CONVERT(T, float, CAST(x, V))
    case FLOAT64: CONVERT(T, double, CAST(x, V))
#if BITS == 32
    case FLOAT16: CONVERT(T, uint16_t, vwiden(FLOAT16, x))
    case BFLOAT16: CONVERT(T, uint16_t, vwiden(BFLOAT16, x))
#else
    default:
        for (float part[64]; count > 0; count -= 64, from += 2 * 64, to += 8 * 64) {
            JOIN(widen, ISA, f32)((char *)part, from, MIN(count, 64), storage);
            NAME(widen)(to, (char *)part, MIN(count, 64), FLOAT32);
        }
#endif
    }
}

KERNEL void NAME(narrow)(char *to, const char *from, ptrdiff_t count, int storage) {
    switch (storage) {
    case BOOL: CONVERT(int8_t, T, NAME(to_booleans)(x))
    case FLOAT32: CONVERT(float, T, CAST(x, Result))
    case FLOAT64: CONVERT(double, T, CAST(x, Result))
#if BITS == 32
    case FLOAT16: CONVERT(uint16_t, T, vnarrow(FLOAT16, x))
    case BFLOAT16: CONVERT(uint16_t, T, vnarrow(BFLOAT16, x))
#else
    default:
        for (float part[64]; count > 0; count -= 64, from += 8 * 64, to += 2 * 64) {
            NAME(narrow)((char *)part, from, MIN(count, 64), FLOAT32);
            JOIN(narrow, ISA, f32)(to, (char *)part, MIN(count, 64), storage);
        }
#endif
    }
}

KERNEL void NAME(sum_rows)(double *totals, ptrdiff_t apart, Plane plane, ptrdiff_t rows, ptrdiff_t columns) {
    for (; rows > 0; rows--, totals += apart, plane.data += plane.pitch)
        for (ptrdiff_t start = 0; start < columns; start += 4 * W * SHORT_RUN) {
            const T *x = (const T *)plane.data;
            const ptrdiff_t end = MIN(columns, start + 4 * W * SHORT_RUN);
            V run[4] = {{0}}; /* four, to hide the latency of an addition */
            ptrdiff_t i = start;
            for (; i + 4 * W <= end; i += 4 * W) {
                UNROLL for (int j = 0; j < 4; j++) run[j] += vload(x + i + j * W);
            }
            for (; i < end; i += W) run[0] += vload_n(x + i, end - i);
            *totals += vsum((run[0] + run[1]) + (run[2] + run[3]));
        }
}

/* The sums of a few rows, for so many vectors of columns. Several vectors hide the latency of an addition. */
INLINE void NAME(add_rows)(V *runs, int vectors, const char *from, ptrdiff_t pitch, ptrdiff_t rows, ptrdiff_t columns) {
    UNROLL for (int k = 0; k < vectors; k++) runs[k] = splat(0);
    for (; rows > 0; rows--, from += pitch)
        UNROLL for (int k = 0; k < vectors; k++) runs[k] += vload_n(from + k * VECTOR_BYTES, columns);
}

KERNEL void NAME(sum_columns)(double *totals, Plane plane, ptrdiff_t rows, ptrdiff_t columns) {
    typedef double Doubles __attribute__((vector_size(W * sizeof(double))));
    for (; rows > 0; rows -= SHORT_RUN, plane.data += SHORT_RUN * plane.pitch)
        for (ptrdiff_t j = 0; j < columns;) {
            const int vectors = columns - j >= 4 * W ? 4 : 1;
            V runs[4] = {{0}};
            if (vectors == 4) NAME(add_rows)(runs, 4, plane.data + j * sizeof(T), plane.pitch, MIN(rows, SHORT_RUN), W);
            else NAME(add_rows)(runs, 1, plane.data + j * sizeof(T), plane.pitch, MIN(rows, SHORT_RUN), columns - j);
            UNROLL for (int k = 0; k < 4; k++) {
                if (k == vectors) break;
                Doubles total;
                memcpy(&total, totals + j, sizeof total);
                total += CAST(runs[k], Doubles);
                memcpy(totals + j, &total, sizeof total);
                j += W;
            }
        }
}

KERNEL void NAME(sum_one_run)(char *to, Plane plane, ptrdiff_t rows, ptrdiff_t columns, double divisor) {
    for (ptrdiff_t j = 0; j < columns; j += W) {
        V run;
        if (columns - j >= W) NAME(add_rows)(&run, 1, plane.data + j * sizeof(T), plane.pitch, rows, W);
        else NAME(add_rows)(&run, 1, plane.data + j * sizeof(T), plane.pitch, rows, columns - j);
        vstore_n(to + j * sizeof(T), divisor == 1 ? run : run / (T)divisor, columns - j);
    }
}

static const TileKernels NAME(kernels) = {
    BITS == 32 ? FLOAT32 : FLOAT64, sizeof(T), NAME(move), NAME(widen), NAME(narrow), NAME(sum_rows), NAME(sum_columns),
    NAME(sum_one_run)};
#endif
