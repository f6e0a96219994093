/* The steps of a fused product's epilogue that are not formulas: rounding to a format, encoding, and drawing noise. */
#ifndef T
#include <stddef.h>
#include <stdint.h>

#include "elementwise/plane.h"

/* A type of result, as `Format` in backends/common/fused.py describes it. A binade is the span from one power of two to
 * the next. Integers count as a format whose only binade starts at 1 and has no mantissa. */
typedef struct {
    int bits, mantissa, is_integer, has_infinity, has_nan;
    double least_binade, last_binade, lowest, highest;
} ResultFormat;

/* Takes planes as a formula's kernel does: the values, then for stochastic rounding noise in [0, 1), then the result. */
typedef void (*FormatKernel)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes, const ResultFormat *format);

typedef struct {
    FormatKernel round_nearest, round_stochastic; /* to the values of `format` */
    FormatKernel from_int32, from_float32;
    FormatKernel encode; /* stores rounded values in the bits of `format` */
    void (*uniform)(char *to, uint64_t key, ptrdiff_t column, ptrdiff_t count);
} EpilogueKernels;

#define TEMPLATE "fused/epilogue.h"
#include "simd/variants.h"
static const EpilogueKernels *const epilogue_kernels[][2] = VARIANTS(&kernels);

#else
#include "simd/elementary.h"

/* Within a binade a format's values are evenly spaced, so x is scaled until they are the whole numbers, and rounded. */
INLINE V NAME(round_to)(const ResultFormat *f, V x, int stochastic, V noise) {
    V binade = vmin(splat(f->last_binade), vmax(splat(f->least_binade), (V)((VI)x & (VI)splat(INFINITY))));
    const T steps = 1 << f->mantissa;
    V exact = x / binade * steps, whole = vround(exact);
    if (stochastic) {
        whole = vselect(whole > exact, whole - 1, whole);
        whole = vselect(noise < exact - whole, whole + 1, whole);
    }
    x = whole * (1 / steps) * binade;
    if (f->has_infinity) return vselect(vabs(x) > (T)f->highest, x * (T)INFINITY, x);
    x = vmin(splat(f->highest), vmax(splat(f->lowest), x));
    return f->has_nan ? x : vselect(x == x, x, splat(0));
}

#define DEFINE_ROUNDING(name, stochastic) \
    KERNEL void NAME(name)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes, const ResultFormat *format) { \
        const Plane from = planes[0], noise = planes[stochastic], to = planes[stochastic + 1]; \
        const ResultFormat f = *format; \
        for (ptrdiff_t i = 0; i < rows; i++) \
            for (ptrdiff_t j = 0, n = columns; n > 0; j += VECTOR_BYTES, n -= W) { \
                V x = vload_n(from.data + i * from.pitch + j, n), chance = vload_n(noise.data + i * noise.pitch + j, n); \
                vstore_n(to.data + i * to.pitch + j, NAME(round_to)(&f, x, stochastic, chance), n); \
            } \
    }
DEFINE_ROUNDING(round_nearest, 0)
DEFINE_ROUNDING(round_stochastic, 1)

/* Copies min(n, W) elements of `size` bytes. The whole vector's case has a constant length, so it is one move. */
#define COPY_LANES(to, from, n, size) ((n) >= W ? memcpy(to, from, W * (size)) : memcpy(to, from, (n) * (size)))

#define DEFINE_WIDENING(name, Sum) \
    KERNEL void NAME(name)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes, const ResultFormat *unused) { \
        const Plane from = planes[0], to = planes[1]; \
        for (ptrdiff_t i = 0; i < rows; i++) \
            for (ptrdiff_t j = 0; j < columns; j += W) { \
                Sum __attribute__((vector_size(4 * W))) sums = {0}; \
                COPY_LANES(&sums, from.data + i * from.pitch + 4 * j, columns - j, 4); \
                vstore_n((T *)(to.data + i * to.pitch) + j, __builtin_convertvector(sums, V), columns - j); \
            } \
    }
DEFINE_WIDENING(from_int32, int32_t)
DEFINE_WIDENING(from_float32, float)

/* The bits of x, which is one of the values of a float format of 32 bits or fewer. */
INLINE VI NAME(float_bits)(const ResultFormat *f, V x) {
    const int dropped = (BITS == 32 ? 23 : 52) - f->mantissa;
    const VI least = (VI)splat(f->least_binade), ones = (VI){0} + (int32_t)((1u << (f->bits - 1)) - 1);
    V size = vabs(x), subnormal = vmin(splat(1), size / (V)least) * (T)(1 << f->mantissa);
    VI code = (((VI)size - least) >> dropped) + (1 << f->mantissa);
    code = (VI)vselect(size < (V)least, (V)__builtin_convertvector(subnormal, VI), (V)code);
    code = (VI)vselect(size == (T)INFINITY, (V)(ones >> f->mantissa << f->mantissa), (V)code);
    return (VI)vselect(x != x, (V)ones, (V)(code | (((VI)x < 0) & (ones + 1))));
}

KERNEL void NAME(encode)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes, const ResultFormat *format) {
    const Plane from = planes[0], to = planes[1];
    const ResultFormat f = *format;
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t j = 0, n = columns; n > 0; j += W, n -= W) {
            V x = vload_n((const T *)(from.data + i * from.pitch) + j, n);
            NAME(Integers) code = f.is_integer ? __builtin_convertvector(x, NAME(Integers))
                                               : __builtin_convertvector(NAME(float_bits)(&f, x), NAME(Integers));
            NAME(Shorts) shorts = __builtin_convertvector(code, NAME(Shorts));
            NAME(Bytes) bytes = __builtin_convertvector(shorts, NAME(Bytes));
            char *row = to.data + i * to.pitch;
            if (f.bits == 32) COPY_LANES(row + 4 * j, &code, n, 4);
            else if (f.bits == 16) COPY_LANES(row + 2 * j, &shorts, n, 2);
            else COPY_LANES(row + j, &bytes, n, 1);
        }
}

/* The finaliser of MurmurHash3, after which each bit depends on every bit of x. */
INLINE NAME(Words) NAME(scramble)(NAME(Words) x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

/* Numbers in [0, 1) that depend on a row's key and on their columns alone. */
KERNEL void NAME(uniform)(char *to, uint64_t key, ptrdiff_t column, ptrdiff_t count) {
    for (ptrdiff_t j = 0; j < count; j += W) {
        NAME(Words) bits = (NAME(Words)){EACH_PAIR(EVEN_LANE, ODD_LANE)} + (uint32_t)(column + j);
        bits = NAME(scramble)(NAME(scramble)(bits ^ (uint32_t)key) + (uint32_t)(key >> 32));
        vstore_n((T *)to + j, __builtin_convertvector((NAME(Integers))(bits >> 8), V) * (T)0x1p-24, count - j);
    }
}

static const EpilogueKernels NAME(kernels) = {
    NAME(round_nearest), NAME(round_stochastic), NAME(from_int32), NAME(from_float32), NAME(encode), NAME(uniform)};
#endif
