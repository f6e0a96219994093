/* Elementary functions on vectors, good to a few units in the last place. NaN and infinities behave as in libm. */
#define inverse_factorial NAME(inverse_factorial)
#define vabs NAME(vabs)
#define vsqrt NAME(vsqrt)
#define vpolynomial NAME(vpolynomial)
#define vpow2 NAME(vpow2)
#define vexp_parts NAME(vexp_parts)
#define vexp NAME(vexp)
#define vtanh NAME(vtanh)
#define vsigmoid NAME(vsigmoid)

#undef BY_WIDTH
#if BITS == 32
#define BY_WIDTH(narrow, wide) ((T)(narrow))
#else
#define BY_WIDTH(narrow, wide) ((T)(wide))
#endif
#define FRACTION_BITS (BITS == 32 ? 23 : 52)
#define EXPONENT_BIAS BY_WIDTH(127, 1023)
#define SIGN_BIT ((VI)splat(-0.0))
#define ROUNDER BY_WIDTH(0x1.8p23, 0x1.8p52) /* adding it leaves the nearest integer in the low bits */

static const T inverse_factorial[] = {
    1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040, 1. / 40320, 1. / 362880, 1. / 3628800, 1. / 39916800,
    1. / 479001600, 1. / 6227020800, 1. / 87178291200, 1. / 1307674368000, 1. / 20922789888000, 1. / 355687428096000};

INLINE V vabs(V x) { return (V)((VI)x & ~SIGN_BIT); }

INLINE V vsqrt(V x) {
#ifdef X86
    return X86(sqrt)(x);
#else
    UNROLL for (int i = 0; i < W; i++) x[i] = BITS == 32 ? sqrtf(x[i]) : sqrt(x[i]);
    return x;
#endif
}

/* The constant term comes first. Even and odd terms add up apart, so that neither waits for the other. */
INLINE V vpolynomial(V x, const T *terms, int count) {
    V last = splat(terms[count - 1]), other = splat(terms[count - 2]);
    UNROLL for (int i = count - 3; i >= 0; i -= 2) {
        last = vfma(last, x * x, splat(terms[i]));
        if (i) other = vfma(other, x * x, splat(terms[i - 1]));
    }
    return count % 2 ? vfma(other, x, last) : vfma(last, x, other);
}
#define POLYNOMIAL(x, ...) ({ \
        static const T terms[] = {__VA_ARGS__}; \
        vpolynomial(x, terms, sizeof terms / sizeof(T)); \
    })

/* 2**n, for whole n in the range of normal numbers. */
INLINE V vpow2(V n) { return (V)((VB)(n + (ROUNDER + EXPONENT_BIAS)) << FRACTION_BITS); }

/* Splits exp(x) into 2**n * (1 + q), and returns q: the Taylor series of expm1 on |r| <= ln(2) / 2. */
INLINE V vexp_parts(V x, V *n) {
    enum { DEGREE = BITS == 32 ? 7 : 13 };
    *n = vfma(x, splat(1.4426950408889634), splat(ROUNDER)) - ROUNDER;
    V r = vfma(*n, splat(-0.693145751953125), x); /* ln(2) in two parts, so that this product is exact */
    r = vfma(*n, splat(-1.4286068203094173e-06), r);
    return vfma(vpolynomial(r, inverse_factorial + 2, DEGREE - 1), r * r, r);
}

INLINE V vexp(V x) {
    /* Underflow is slow on some processors, and masked scores are full of it: those lanes compute exp(0). */
    VI vanishes = x < BY_WIDTH(-104, -746);
    V n, q = vexp_parts(vmin(splat(BY_WIDTH(89, 710)), vselect(vanishes, splat(0), x)), &n);
#if VECTOR_BYTES == 64
    V y = X86(scalef)(q + 1, n);
#else
    VB whole = (VB)(n + (ROUNDER + 2 * EXPONENT_BIAS)), half = whole >> 1; /* two steps reach subnormals and infinity */
    V y = (q + 1) * (V)(half << FRACTION_BITS) * (V)((whole - half) << FRACTION_BITS);
#endif
    return vselect(vanishes, splat(0), y);
}

INLINE V vtanh(V x) {
    V n, q = vexp_parts(vmin(splat(40), vabs(x + x)), &n), scale = vpow2(n);
    V expm1 = vfma(scale, q, scale - 1);
    return (V)((VI)(expm1 / (expm1 + 2)) | ((VI)x & SIGN_BIT));
}

INLINE V vsigmoid(V x) { return 1 / (1 + vexp(-x)); }
