/* More functions on vectors, as in maths.h, that only some families need. */
#define vmaximum NAME(vmaximum)
#define vminimum NAME(vminimum)
#define vcopysign NAME(vcopysign)
#define vany NAME(vany)
#define vround NAME(vround)
#define vfloor NAME(vfloor)
#define vtrunc NAME(vtrunc)
#define vfmod NAME(vfmod)
#define vexpm1 NAME(vexpm1)
#define vlog_parts NAME(vlog_parts)
#define vlog NAME(vlog)
#define vlog1p NAME(vlog1p)
#define vlog2 NAME(vlog2)
#define vlog10 NAME(vlog10)
#define vpow NAME(vpow)
#define vatan2 NAME(vatan2)
#define verfc NAME(verfc)
#define vsine NAME(vsine)
#define verf NAME(verf)

/* NaN where either is. */
INLINE V vmaximum(V a, V b) { return vselect(a == a, vmax(a, b), a); }
INLINE V vminimum(V a, V b) { return vselect(a == a, vmin(a, b), a); }

INLINE V vcopysign(V size, V sign) { return (V)((VI)vabs(size) | ((VI)sign & SIGN_BIT)); }

INLINE int vany(VI condition) {
#if defined(X86) && VECTOR_BYTES < 64
    return X86(movemask)((V)condition);
#else
    return vlargest(vselect(condition, splat(1), splat(0))) > 0;
#endif
}

/* Ties go to the even number. */
INLINE V vround(V x) {
    const T whole = BY_WIDTH(0x1p23, 0x1p52); /* from here on, every number is */
    return vselect(vabs(x) < whole, vcopysign((vabs(x) + whole) - whole, x), x);
}

INLINE V vfloor(V x) { return vcopysign(vround(x) - vselect(vround(x) > x, splat(1), splat(0)), x); }
INLINE V vtrunc(V x) { return vcopysign(vfloor(vabs(x)), x); }

/* Exact. A fused multiply-add finds it from the quotient, which rounding can make one too large but never too small. */
KERNEL V vfmod(V a, V b) {
    V quotient = vfloor(vabs(a / b)), rest = vfma(-quotient, vabs(b), vabs(a));
    rest = vcopysign(vselect(rest < 0, rest + vabs(b), rest), a);
    VI hard = ~((quotient < BY_WIDTH(0x1p22, 0x1p51)) & (vabs(b) < (T)INFINITY));
    if (VECTOR_BYTES == 16 || vany(hard))
        for (int i = 0; i < W; i++) rest[i] = fmod(a[i], b[i]);
    return rest;
}

/* Half the power of two is taken, and the sum doubled, so that nothing overflows before the result does. */
INLINE V vexpm1(V x) {
    V n, q = vexp_parts(vmin(splat(BY_WIDTH(89, 710)), vmax(splat(-40), x)), &n), half = vpow2(n - 1);
    return vselect(n == 0, vcopysign(q, x), 2 * vfma(half, q, half - (T)0.5));
}

/* With x = 2**e * m and m near 1, log(m) is the series of 2 atanh(s) at s = (m - 1) / (m + 1). This returns log(m),
 * or log(x) itself where that is not finite. */
INLINE V vlog_parts(V x, V *e) {
    enum { FRACTION_BITS = BITS == 32 ? 23 : 52, TERMS = BITS == 32 ? 4 : 10 };
    VI subnormal = x < BY_WIDTH(0x1p-126, 0x1p-1022);
    VI bits = (VI)vabs(vselect(subnormal, x * (T)0x1p54, x));
    VI exponent = (bits - (VI)splat(0.7071067811865476)) >> FRACTION_BITS;
    V m = (V)(bits - (exponent << FRACTION_BITS));
    *e = (V)((VI)splat(ROUNDER) + exponent) - ROUNDER - vselect(subnormal, splat(54), splat(0));
    V f = m - 1, s = f / (m + 1), series = splat(0);
    UNROLL for (int i = TERMS; i >= 1; i--) series = vfma(series, s * s, splat(2. / (2 * i + 1)));
    V y = vfma(-s, f - series * (s * s), f); /* 2s is f - sf, which keeps the leading term exact */
    return vselect((x > 0) & (x < (T)INFINITY), y, vselect(x == 0, splat(-INFINITY), vselect(x < 0, splat(NAN), x)));
}

INLINE V vlog(V x) {
    V e, log_m = vlog_parts(x, &e);
    return vfma(e, splat(0.693145751953125), vfma(e, splat(1.4286068203094173e-06), log_m));
}

INLINE V vlog2(V x) {
    V e, log_m = vlog_parts(x, &e);
    return vfma(log_m, splat(1.4426950408889634), e);
}

/* What rounding took from 1 + x is put back, times the logarithm's slope. */
INLINE V vlog1p(V x) {
    V sum = 1 + x, lost = vselect((sum > 0) & (sum < (T)INFINITY), (x - (sum - 1)) / sum, splat(0));
    return vcopysign(vlog(sum) + lost, x);
}

/* A power needs more digits of the logarithm than T has, and so does a log10 that is whole at powers of ten.
 * Float32 takes them from the kernels for float64, half a vector at a time. Those take them from libm. */
#if BITS == 32
#define VD NAME(VD)
typedef double VD __attribute__((vector_size(VECTOR_BYTES)));
KERNEL VD JOIN(power_by_logarithm, ISA, f64)(VD a, VD b);
KERNEL VD JOIN(common_logarithm, ISA, f64)(VD a, VD unused);

INLINE V NAME(by_halves)(VD (*function)(VD, VD), V a, V b) {
    typedef double Wide __attribute__((vector_size(2 * VECTOR_BYTES)));
    union { Wide whole; VD half[2]; } x = {__builtin_convertvector(a, Wide)}, y = {__builtin_convertvector(b, Wide)};
    UNROLL for (int i = 0; i < 2; i++) x.half[i] = function(x.half[i], y.half[i]);
    return __builtin_convertvector(x.whole, V);
}

INLINE V vlog10(V x) { return NAME(by_halves)(JOIN(common_logarithm, ISA, f64), x, x); }

KERNEL V vpow(V a, V b) {
    V y = NAME(by_halves)(JOIN(power_by_logarithm, ISA, f64), vabs(a), b), half = b * 0.5f;
    VI whole = vround(b) == b, odd = whole & (vround(half) != half);
    y = vselect(odd, vcopysign(y, a), vselect(~whole & (a < 0) & (a > -INFINITY), splat(NAN), y));
    return vselect((b == 0) | (a == 1) | ((a == -1) & (vabs(b) == INFINITY)), splat(1), y);
}
#else
KERNEL V NAME(power_by_logarithm)(V a, V b) { return vexp(b * vlog(a)); }
KERNEL V NAME(common_logarithm)(V a, V unused) { return vlog(a) * 0.4342944819032518; }

KERNEL V vlog10(V x) {
    for (int i = 0; i < W; i++) x[i] = log10(x[i]);
    return x;
}

KERNEL V vpow(V a, V b) {
    for (int i = 0; i < W; i++) a[i] = pow(a[i], b[i]);
    return a;
}
#endif

/* The Taylor series of the arctangent, on a ratio that symmetries bring within tan(pi / 8). */
KERNEL V vatan2(V y, V x) {
    const T quarter = 0.7853981633974483;
    V low = vmin(vabs(x), vabs(y)), high = vmax(vabs(x), vabs(y)), series = splat(0);
    V ratio = vselect(high == 0, splat(0), vselect(low == high, splat(1), low / high));
    VI far = ratio > (T)0.41421356237309503;
    V t = vselect(far, (ratio - 1) / (ratio + 1), ratio);
    UNROLL for (int i = BITS == 32 ? 4 : 10; i >= 1; i--) { /* two terms a turn, within what UNROLL takes */
        series = vfma(series, -t * t, splat(-1. / (4 * i + 1)));
        series = vfma(series, -t * t, splat(-1. / (4 * i - 1)));
    }
    V angle = vfma(series * (t * t), t, t) + vselect(far, splat(quarter), splat(0));
    angle = vselect(vabs(y) > vabs(x), 2 * quarter - angle, angle);
    angle = vselect((VI)x < 0, 4 * quarter - angle, angle);
    return vselect((x == x) & (y == y), vcopysign(angle, y), x + y);
}

/* sin(x + quarter_turns * pi / 2), by the Taylor series about the nearest multiple of pi / 2. */
INLINE V vsine(V x, int quarter_turns) {
    static const T half_pi[] = { /* in parts so short that their products with n are exact */
        BY_WIDTH(0x1.922p+0, 0x1.921fb544p+0),
        BY_WIDTH(-0x1.2aep-18, 0x1.0b4611a6p-34),
        BY_WIDTH(-0x1.deap-31, 0x1.3198a2ep-69),
        BY_WIDTH(0x1.184698p-44, 0x1.b839a252049c1p-104)};
    V shifted = vfma(x, splat(0.6366197723675814), splat(ROUNDER)), n = shifted - ROUNDER;
    V r = x, sine = splat(0), cosine = splat(0);
    UNROLL for (int i = 0; i < 4; i++) r = vfma(n, splat(-half_pi[i]), r);
    r = vselect(n == 0, x, r); /* keeps the sign of zero */
    UNROLL for (int i = BITS == 32 ? 10 : 16; i >= 0; i -= 2) {
        cosine = vfma(cosine, -r * r, splat(inverse_factorial[i]));
        sine = vfma(sine, -r * r, splat(inverse_factorial[i + 1]));
    }
    VI quadrant = (VI)shifted + quarter_turns;
    V y = vselect((quadrant & 1) == 0, sine * r, cosine);
    y = vselect((quadrant & 2) == 0, y, -y);
    VI far = vabs(x) > BY_WIDTH(6e3, 1e6);
    if (vany(far))
        for (int i = 0; i < W; i++)
            if (far[i]) y[i] = quarter_turns ? cos(x[i]) : sin(x[i]);
    return y;
}

INLINE V verf(V x) {
#if BITS == 32
    /* The Taylor series below 1, and the normal distribution's tail above. */
    static const T terms[] = {1,         1. / 3,     1. / 10,     1. / 42,      1. / 216,     1. / 1320,
                              1. / 9360, 1. / 75600, 1. / 685440, 1. / 6894720, 1. / 76204800};
    V density, series = splat(0), large = 1 - 2 * vnormal(vabs(x) * -1.41421356f, &density);
    UNROLL for (int i = 10; i >= 0; i--) series = vfma(series, -x * x, splat(terms[i]));
    return vselect(vabs(x) < 1, series * 1.12837917f * x, (V)((VI)large | ((VI)x & SIGN_BIT)));
#else
    for (int i = 0; i < W; i++) x[i] = erf(x[i]);
    return x;
#endif
}

KERNEL V verfc(V x) {
    for (int i = 0; i < W; i++) x[i] = BITS == 32 ? erfcf(x[i]) : erfc(x[i]);
    return x;
}
