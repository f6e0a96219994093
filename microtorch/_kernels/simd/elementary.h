/* More functions on vectors, as in maths.h, that only some families need. */
#define vmaximum NAME(vmaximum)
#define vminimum NAME(vminimum)
#define vexpm1_below_zero NAME(vexpm1_below_zero)
#define vlog NAME(vlog)
#define vsine NAME(vsine)
#define verf NAME(verf)

/* NaN where either is. */
INLINE V vmaximum(V a, V b) { return vselect(a == a, vmax(a, b), a); }
INLINE V vminimum(V a, V b) { return vselect(a == a, vmin(a, b), a); }

/* expm1(min(x, 0)) */
INLINE V vexpm1_below_zero(V x) {
    V n, q = vexp_parts(vmin(splat(0), vmax(splat(-40), x)), &n), scale = vpow2(n);
    return vfma(scale, q, scale - 1);
}

/* With x = 2**e * m and m near 1, log(m) is the series of 2 atanh(s) at s = (m - 1) / (m + 1). */
INLINE V vlog(V x) {
    enum { FRACTION_BITS = BITS == 32 ? 23 : 52, TERMS = BITS == 32 ? 4 : 10 };
    VI subnormal = x < BY_WIDTH(0x1p-126, 0x1p-1022);
    VI bits = (VI)vabs(vselect(subnormal, x * (T)0x1p54, x));
    VI exponent = (bits - (VI)splat(0.7071067811865476)) >> FRACTION_BITS;
    V m = (V)(bits - (exponent << FRACTION_BITS));
    V e = (V)((VI)splat(ROUNDER) + exponent) - ROUNDER - vselect(subnormal, splat(54), splat(0));
    V f = m - 1, s = f / (m + 1), series = splat(0);
    UNROLL for (int i = TERMS; i >= 1; i--) series = vfma(series, s * s, splat(2. / (2 * i + 1)));
    V log_m = vfma(-s, f - series * (s * s), f); /* 2s is f - sf, which keeps the leading term exact */
    V y = vfma(e, splat(0.693145751953125), vfma(e, splat(1.4286068203094173e-06), log_m));
    return vselect((x > 0) & (x < (T)INFINITY), y, vselect(x == 0, splat(-INFINITY), vselect(x < 0, splat(NAN), x)));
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
    if (vlargest(vselect(far, splat(1), splat(0))) > 0)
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
