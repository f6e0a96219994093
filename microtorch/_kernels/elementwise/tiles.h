/* Moving, converting and summing the tiles of a walk: see walks.pxd. */
#ifndef T
#include "storage.h"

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

/* Inlined with a constant size, so that each copy is one load and one store. */
INLINE void NAME(move_each)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t columns, size_t size) {
    const int fills = to.step == (ptrdiff_t)size && !from.step && size <= 16 && !(size & (size - 1));
    for (ptrdiff_t i = 0; i < rows; i++, to.data += to.pitch, from.data += from.pitch) {
        ptrdiff_t j = 0;
        if (fills && columns * size >= VECTOR_BYTES) {
            V copies;
            for (size_t k = 0; k < VECTOR_BYTES; k += size) memcpy((char *)&copies + k, from.data, size);
            for (; (columns - j) * size >= VECTOR_BYTES; j += VECTOR_BYTES / size) vstore(to.data + j * size, copies);
        }
        for (; j < columns; j++) memcpy(to.data + j * to.step, from.data + j * from.step, size);
    }
}

KERNEL void NAME(move)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t size) {
    const Plane to_turned = {to.data, to.step, to.pitch}, from_turned = {from.data, from.step, from.pitch};
    const int turns = size == sizeof(T) && 2 * MIN(rows, columns) > W;
    if (to.step == size && from.step == size && columns * size >= 32) {
        for (ptrdiff_t i = 0; i < rows; i++) memmove(to.data + i * to.pitch, from.data + i * from.pitch, columns * size);
    } else if (turns && to.step == size && from.pitch == size && from.step) {
        NAME(transpose)(to, from, rows, columns);
    } else if (columns < MIN(rows, 8)) { /* the longer loop goes inside */
        NAME(move)(to_turned, from_turned, columns, rows, size);
    } else if (size == 4) NAME(move_each)(to, from, rows, columns, 4);
    else if (size == 8) NAME(move_each)(to, from, rows, columns, 8);
    else if (size == 2) NAME(move_each)(to, from, rows, columns, 2);
    else if (size == 1) NAME(move_each)(to, from, rows, columns, 1);
    else NAME(move_each)(to, from, rows, columns, size);
}

/* Sets each vector of `to` to an expression of `x`, the same lanes of `from`. The two have elements of these types. */
#define CONVERT(To, From, expression) { \
        typedef From Source __attribute__((vector_size(W * sizeof(From)))); \
        typedef To Result __attribute__((vector_size(W * sizeof(To)))); \
        for (; count >= W; count -= W, from += sizeof(Source), to += sizeof(Result)) \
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

KERNEL void NAME(sum_columns)(double *totals, Plane plane, ptrdiff_t rows, ptrdiff_t columns) {
    typedef double Doubles __attribute__((vector_size(W * sizeof(double))));
    for (ptrdiff_t start = 0; start < rows; start += SHORT_RUN)
        for (ptrdiff_t j = 0; j < columns; j += W) {
            V run = {0};
            for (ptrdiff_t i = start; i < MIN(rows, start + SHORT_RUN); i++)
                run += vload_n((const T *)(plane.data + i * plane.pitch) + j, columns - j);
            Doubles total;
            memcpy(&total, totals + j, sizeof total);
            total += CAST(run, Doubles);
            memcpy(totals + j, &total, sizeof total);
        }
}

static const TileKernels NAME(kernels) = {
    BITS == 32 ? FLOAT32 : FLOAT64, sizeof(T), NAME(move), NAME(widen), NAME(narrow), NAME(sum_rows), NAME(sum_columns)};
#endif
