/* The stages of a fused product's epilogue. Each post-op has a twin of its name in backends/reference/fused.py. */
#ifndef T
#include <stddef.h>
#include <stdint.h>

/* name, whether it has an operand y, value. Only the elementary functions fuse a multiply with an add, so that
 * scaling gives the same bits on every instruction set. */
#define EACH_POST_OP(OP) \
    OP(relu, 0, vmax(zero, x)) \
    OP(leaky_relu, 0, vselect(x > 0, x, alpha * x)) \
    OP(elu, 0, vselect(x > 0, x, alpha * vexpm1_below_zero(x))) \
    OP(tanh, 0, vtanh(x)) \
    OP(logistic, 0, vsigmoid(x)) \
    OP(gelu_erf, 0, x * vnormal(x, &y)) \
    OP(gelu_tanh, 0, x * vsigmoid(x * vfma(x * x, splat(0.07135481627260025), splat(1.5957691216057308)))) \
    OP(swish, 0, x * vsigmoid(alpha * x)) \
    OP(mish, 0, x * NAME(tanh_of_softplus)(x)) \
    OP(soft_relu, 0, NAME(softplus)(alpha * x) / alpha) \
    OP(hardsigmoid, 0, vmin(one, vmax(zero, alpha * x + beta))) \
    OP(hardswish, 0, x * vmin(one, vmax(zero, alpha * x + beta))) \
    OP(abs, 0, vabs(x)) \
    OP(exp, 0, vexp(x)) \
    OP(log, 0, vlog(x)) \
    OP(sqrt, 0, vsqrt(x)) \
    OP(square, 0, x * x) \
    OP(round, 0, NAME(nearest)(x)) \
    OP(linear, 0, alpha * x + beta) \
    OP(pow, 0, alpha * NAME(power)(x, beta[0])) \
    OP(clip, 0, vmin(beta, vmax(alpha, x))) \
    OP(add, 1, x + y) \
    OP(sub, 1, x - y) \
    OP(mul, 1, x * y) \
    OP(div, 1, x / y) \
    OP(min, 1, vminimum(y, x)) \
    OP(max, 1, vmaximum(y, x)) \
    OP(eq, 1, vselect(x == y, one, zero)) \
    OP(ne, 1, vselect(x != y, one, zero)) \
    OP(lt, 1, vselect(x < y, one, zero)) \
    OP(le, 1, vselect(x <= y, one, zero)) \
    OP(gt, 1, vselect(x > y, one, zero)) \
    OP(ge, 1, vselect(x >= y, one, zero)) \
    OP(prelu, 1, vselect(x > 0, x, x * y)) \
    OP(sum, 1, x + alpha * (y - beta)) \
    OP(dropout, 1, vselect(y >= alpha, x * beta, zero))

/* A type of result. Integers are the format whose only binade starts at 1 and has no mantissa. */
typedef struct {
    int bits, mantissa, is_integer, has_infinity, has_nan;
    double least_binade, last_binade, lowest, highest;
} Format;

/* A few rows of values, and what a stage needs besides. Pitches are in bytes. `to` may be `from`. */
typedef struct {
    ptrdiff_t rows, columns, from_pitch, to_pitch, operand_pitch;
    const char *from, *operand;
    char *to;
    int operand_repeats; /* one value a row, not one a column */
    double alpha, beta;
    const Format *format;
} Patch;

typedef void (*Stage)(const Patch *);
typedef struct {
    const char *name;
    int has_operand;
    Stage run;
} PostOp;

typedef struct {
    const PostOp *post_ops;
    Stage round_nearest, round_stochastic; /* to the values of `format`; the operand is uniform in [0, 1) */
    Stage from_int32, encode;              /* encode stores rounded values in the bits of `format` */
    void (*uniform)(char *to, uint64_t key, ptrdiff_t column, ptrdiff_t count);
} EpilogueKernels;

#define TEMPLATE "epilogue.h"
#include "variants.h"
static const EpilogueKernels *const epilogue_kernels[][2] = VARIANTS(&kernels);

#else
#include "elementary.h"

INLINE V NAME(nearest)(V x) {
    const T whole = BY_WIDTH(0x1p23, 0x1p52); /* from here on, every number is */
    V size = vabs(x);
    return vselect(size < whole, (V)((VI)((size + whole) - whole) | ((VI)x & SIGN_BIT)), x);
}

INLINE V NAME(tanh_of_softplus)(V x) {
    V e = vexp(vmin(splat(20), x)), n = e * (e + 2);
    return n / (n + 2);
}

/* log((1 + s) / (1 - s)) by its series, for |s| <= 1 / 3. */
INLINE V NAME(log_ratio)(V s) {
    V series = splat(0);
    UNROLL for (int i = BITS == 32 ? 7 : 15; i >= 0; i--) series = vfma(series, s * s, splat(2. / (2 * i + 1)));
    return series * s;
}

INLINE V NAME(softplus)(V x) {
    V e = vexp(-vabs(x));
    return vmax(splat(0), x) + NAME(log_ratio)(e / (e + 2));
}

INLINE V NAME(power)(V x, T exponent) {
    for (int i = 0; i < W; i++) x[i] = BITS == 32 ? powf(x[i], exponent) : pow(x[i], exponent);
    return x;
}

INLINE V NAME(round_to)(const Format *f, V x, int stochastic, V noise) {
    V binade = vmin(splat(f->last_binade), vmax(splat(f->least_binade), (V)((VI)x & (VI)splat(INFINITY))));
    const T steps = 1 << f->mantissa;
    V exact = x / binade * steps, whole = NAME(nearest)(exact);
    if (stochastic) {
        whole = vselect(whole > exact, whole - 1, whole);
        whole = vselect(noise < exact - whole, whole + 1, whole);
    }
    x = whole * (1 / steps) * binade;
    if (f->has_infinity) return vselect(vabs(x) > (T)f->highest, x * (T)INFINITY, x);
    x = vmin(splat(f->highest), vmax(splat(f->lowest), x));
    return f->has_nan ? x : vselect(x == x, x, splat(0));
}

#define DEFINE_STAGE(name, has_operand, value) \
    KERNEL void NAME(stage_##name)(const Patch *patch) { \
        const Patch p = *patch; \
        const V alpha = splat(p.alpha), beta = splat(p.beta), zero = splat(0), one = splat(1); \
        for (ptrdiff_t i = 0; i < p.rows; i++) { \
            const T *from = (const T *)(p.from + i * p.from_pitch); \
            const T *operand = has_operand ? (const T *)(p.operand + i * p.operand_pitch) : from; \
            T *to = (T *)(p.to + i * p.to_pitch); \
            for (ptrdiff_t j = 0; j < p.columns; j += W) { \
                V x = vload_n(from + j, p.columns - j); \
                V y = !has_operand ? x : p.operand_repeats ? splat(*operand) : vload_n(operand + j, p.columns - j); \
                (void)y, (void)alpha, (void)beta, (void)zero, (void)one; \
                vstore_n(to + j, value, p.columns - j); \
            } \
        } \
    }
EACH_POST_OP(DEFINE_STAGE)
DEFINE_STAGE(round_nearest, 0, NAME(round_to)(p.format, x, 0, y))
DEFINE_STAGE(round_stochastic, 1, NAME(round_to)(p.format, x, 1, y))

/* Copies min(n, W) elements of `size` bytes. The whole vector's case has a constant length, so it is one move. */
#define COPY_LANES(to, from, n, size) ((n) >= W ? memcpy(to, from, W * (size)) : memcpy(to, from, (n) * (size)))

KERNEL void NAME(from_int32)(const Patch *p) {
    for (ptrdiff_t i = 0; i < p->rows; i++)
        for (ptrdiff_t j = 0; j < p->columns; j += W) {
            NAME(Integers) sums = {0};
            COPY_LANES(&sums, p->from + i * p->from_pitch + 4 * j, p->columns - j, 4);
            vstore_n((T *)(p->to + i * p->to_pitch) + j, __builtin_convertvector(sums, V), p->columns - j);
        }
}

/* The bits of x, which is one of the values of a float format of 32 bits or fewer. */
INLINE VI NAME(float_bits)(const Format *f, V x) {
    const int dropped = (BITS == 32 ? 23 : 52) - f->mantissa;
    const VI least = (VI)splat(f->least_binade), ones = (VI){0} + (int32_t)((1u << (f->bits - 1)) - 1);
    V size = vabs(x), subnormal = vmin(splat(1), size / (V)least) * (T)(1 << f->mantissa);
    VI code = (((VI)size - least) >> dropped) + (1 << f->mantissa);
    code = (VI)vselect(size < (V)least, (V)__builtin_convertvector(subnormal, VI), (V)code);
    code = (VI)vselect(size == (T)INFINITY, (V)(ones >> f->mantissa << f->mantissa), (V)code);
    return (VI)vselect(x != x, (V)ones, (V)(code | (((VI)x < 0) & (ones + 1))));
}

KERNEL void NAME(encode)(const Patch *patch) {
    const Patch p = *patch;
    const Format f = *p.format;
    for (ptrdiff_t i = 0; i < p.rows; i++)
        for (ptrdiff_t j = 0, n = p.columns; n > 0; j += W, n -= W) {
            V x = vload_n((const T *)(p.from + i * p.from_pitch) + j, n);
            NAME(Integers) code = f.is_integer ? __builtin_convertvector(x, NAME(Integers))
                                               : __builtin_convertvector(NAME(float_bits)(&f, x), NAME(Integers));
            NAME(Shorts) shorts = __builtin_convertvector(code, NAME(Shorts));
            NAME(Bytes) bytes = __builtin_convertvector(shorts, NAME(Bytes));
            char *row = p.to + i * p.to_pitch;
            if (f.bits == 32) COPY_LANES(row + 4 * j, &code, n, 4);
            else if (f.bits == 16) COPY_LANES(row + 2 * j, &shorts, n, 2);
            else COPY_LANES(row + j, &bytes, n, 1);
        }
}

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

#define LIST_POST_OP(name, has_operand, value) {#name, has_operand, NAME(stage_##name)},
static const PostOp NAME(post_ops)[] = {EACH_POST_OP(LIST_POST_OP){NULL}};
static const EpilogueKernels NAME(kernels) = {
    NAME(post_ops), NAME(stage_round_nearest), NAME(stage_round_stochastic), NAME(from_int32), NAME(encode),
    NAME(uniform)};
#endif
