/* More functions on vectors, as in maths.h, that only some families need. */
#define vmaximum NAME(vmaximum)
#define vminimum NAME(vminimum)
#define vcopysign NAME(vcopysign)
#define vany NAME(vany)
#define vround NAME(vround)
#define vceil NAME(vceil)
#define vfloor NAME(vfloor)
#define vtrunc NAME(vtrunc)
#define vfmod NAME(vfmod)
#define vexp2 NAME(vexp2)
#define vexpm1 NAME(vexpm1)
#define vlog_parts NAME(vlog_parts)
#define vlog NAME(vlog)
#define vlog1p NAME(vlog1p)
#define vlog1p_of_fraction NAME(vlog1p_of_fraction)
#define vlog2 NAME(vlog2)
#define vlog10 NAME(vlog10)
#define vpow NAME(vpow)
#define vatan2 NAME(vatan2)
#define vsine NAME(vsine)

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

/* In `vround`, ties go to the even number. */
#if VECTOR_BYTES > 16
#undef ROUNDING
#if VECTOR_BYTES == 64
#define ROUNDING X86(roundscale)
#else
#define ROUNDING X86(round)
#endif
INLINE V vround(V x) { return ROUNDING(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE V vfloor(V x) { return ROUNDING(x, _MM_FROUND_TO_NEG_INF); }
INLINE V vceil(V x) { return ROUNDING(x, _MM_FROUND_TO_POS_INF); }
INLINE V vtrunc(V x) { return ROUNDING(x, _MM_FROUND_TO_ZERO); }
#else
INLINE V vround(V x) {
    const T whole = BY_WIDTH(0x1p23, 0x1p52); /* from here on, every number is */
    return vselect(vabs(x) < whole, vcopysign((vabs(x) + whole) - whole, x), x);
}

INLINE V vfloor(V x) { return vcopysign(vround(x) - vselect(vround(x) > x, splat(1), splat(0)), x); }
INLINE V vceil(V x) { return -vfloor(-x); }
INLINE V vtrunc(V x) { return vcopysign(vfloor(vabs(x)), x); }
#endif

/* Exact. A fused multiply-add finds it from the quotient, which rounding can make one too large but never too small. */
KERNEL V vfmod(V a, V b) {
    V quotient = vfloor(vabs(a / b)), rest = vfma(-quotient, vabs(b), vabs(a));
    rest = vcopysign(vselect(rest < 0, rest + vabs(b), rest), a);
    VI hard = ~((quotient < BY_WIDTH(0x1p22, 0x1p51)) & (vabs(b) < (T)INFINITY));
    if (VECTOR_BYTES == 16 || vany(hard))
        for (int i = 0; i < W; i++) rest[i] = fmod(a[i], b[i]);
    return rest;
}

/* The whole part is taken out exactly. It is applied in two steps, which reach subnormals and infinity. */
INLINE V vexp2(V x) {
    x = vmin(splat(BY_WIDTH(129, 1025)), vmax(splat(BY_WIDTH(-151, -1076)), x));
    V n = vround(x), half = vround(n * (T)0.5), r = (x - n) * (T)0.6931471805599453;
    return vpolynomial(r, inverse_factorial, BITS == 32 ? 8 : 14) * vpow2(half) * vpow2(n - half);
}

/* Half the power of two is taken, and the sum doubled, so that nothing overflows before the result does. */
INLINE V vexpm1(V x) {
    V n, q = vexp_parts(vmin(splat(BY_WIDTH(89, 710)), vmax(splat(-40), x)), &n), half = vpow2(n - 1);
    return vselect(n == 0, vcopysign(q, x), 2 * vfma(half, q, half - (T)0.5));
}

static const T NAME(atanh_terms)[] = {2. / 3,  2. / 5,  2. / 7,  2. / 9,  2. / 11, 2. / 13, 2. / 15, 2. / 17,
                                      2. / 19, 2. / 21, 2. / 23, 2. / 25, 2. / 27, 2. / 29, 2. / 31, 2. / 33};

/* For a finite x above 0, the m within a factor of sqrt(2) of 1 for which x = 2**e * m. */
INLINE V NAME(significand)(V x, V *e) {
    VI subnormal = x < BY_WIDTH(0x1p-126, 0x1p-1022);
    VI bits = (VI)vabs(vselect(subnormal, x * (T)0x1p54, x));
    VI exponent = (bits - (VI)splat(0.7071067811865476)) >> FRACTION_BITS;
    *e = (V)((VI)splat(ROUNDER) + exponent) - ROUNDER - vselect(subnormal, splat(54), splat(0));
    return (V)(bits - (exponent << FRACTION_BITS));
}

/* A logarithm of x, if that is finite, and otherwise what every logarithm of x is. */
INLINE V NAME(if_finite)(V x, V logarithm) {
    V other = vselect(x == 0, splat(-INFINITY), vselect(x < 0, splat(NAN), x));
    return vselect((x > 0) & (x < (T)INFINITY), logarithm, other);
}

/* With x = 2**e * m and m near 1, log(m) is the series of 2 atanh(s) at s = (m - 1) / (m + 1). This returns log(m),
 * or log(x) itself where that is not finite. */
INLINE V vlog_parts(V x, V *e) {
    V m = NAME(significand)(x, e), f = m - 1, s = f / (m + 1);
    V series = splat(0); /* in this order for good, since a seed's exponential numbers depend on every bit */
    UNROLL for (int i = BITS == 32 ? 3 : 9; i >= 0; i--) series = vfma(series, s * s, splat(NAME(atanh_terms)[i]));
    return NAME(if_finite)(x, vfma(-s, f - series * (s * s), f)); /* 2s is f - sf, which keeps the leading term exact */
}

INLINE V vlog(V x) {
    V e, log_m = vlog_parts(x, &e);
    return vfma(e, splat(0.693145751953125), vfma(e, splat(1.4286068203094173e-06), log_m));
}

INLINE V vlog2(V x) {
    V e, log_m = vlog_parts(x, &e);
    return vfma(log_m, splat(1.4426950408889634), e);
}

/* log10(2) is in two parts, the first so short that its product is exact. Powers of ten then come out whole. */
INLINE V vlog10(V x) {
    V e, log_m = vlog_parts(x, &e);
    return vfma(e, splat(0.301025390625), vfma(log_m, splat(0.4342944819032518), e * (T)4.605038981195214e-06));
}

/* What rounding took from 1 + x is put back, times the logarithm's slope. */
INLINE V vlog1p(V x) {
    V sum = 1 + x, lost = vselect((sum > 0) & (sum < (T)INFINITY), (x - (sum - 1)) / sum, splat(0));
    return vcopysign(vlog(sum) + lost, x);
}

/* log(1 + x) for x from 0 to 1, where the series needs no reduction first. */
INLINE V vlog1p_of_fraction(V x) {
    V s = x / (x + 2);
    return vfma(-s, x - vpolynomial(s * s, NAME(atanh_terms), BITS == 32 ? 7 : 16) * (s * s), x);
}

/* A power needs more digits of the logarithm than T has. Float32 finds them in float64, half a vector at a time, and
 * float64 leaves it to libm. */
#if BITS == 32
#define VD NAME(VD)
typedef double VD __attribute__((vector_size(VECTOR_BYTES)));
INLINE VD JOIN(power_of_parts, ISA, f64)(VD m, VD e, VD b);

KERNEL V vpow(V a, V b) {
    typedef double Wide __attribute__((vector_size(2 * VECTOR_BYTES)));
    V e, m = NAME(significand)(vabs(a), &e), half = b * 0.5f;
    const V narrow[] = {m, NAME(if_finite)(vabs(a), e), b};
    union { Wide whole; VD half[2]; } wide[3];
    UNROLL for (int i = 0; i < 3; i++) wide[i].whole = __builtin_convertvector(narrow[i], Wide);
    UNROLL for (int i = 0; i < 2; i++)
        wide[0].half[i] = JOIN(power_of_parts, ISA, f64)(wide[0].half[i], wide[1].half[i], wide[2].half[i]);
    V y = __builtin_convertvector(wide[0].whole, V);
    VI whole = vround(b) == b, odd = whole & (vround(half) != half);
    y = vselect(odd, vcopysign(y, a), vselect(~whole & (a < 0) & (a > -INFINITY), splat(NAN), y));
    return vselect((b == 0) | (a == 1) | ((a == -1) & (vabs(b) == INFINITY)), splat(1), y);
}
#else
/* (m * 2**e)**b to about nine digits, within float32's range. */
INLINE V NAME(power_of_parts)(V m, V e, V b) {
    V s = (m - 1) / (m + 1), log_m = s * vfma(vpolynomial(s * s, NAME(atanh_terms), 6), s * s, splat(2));
    V t = vmin(splat(200), vmax(splat(-200), b * vfma(log_m, splat(1.4426950408889634), e))), n = vround(t);
    return vpolynomial((t - n) * 0.6931471805599453, inverse_factorial, 9) * vpow2(n);
}

KERNEL V vpow(V a, V b) {
    for (int i = 0; i < W; i++) a[i] = pow(a[i], b[i]);
    return a;
}
#endif

/* Symmetries bring the ratio t within tan(pi / 8). There, the polynomial is a Chebyshev fit of (atan(t) - t) / t**3. */
KERNEL V vatan2(V y, V x) {
    const T quarter = 0.7853981633974483;
    V low = vmin(vabs(x), vabs(y)), high = vmax(vabs(x), vabs(y));
    V ratio = vselect(high == 0, splat(0), vselect(low == high, splat(1), low / high));
    VI far = ratio > (T)0.41421356237309503;
    V t = vselect(far, (ratio - 1) / (ratio + 1), ratio);
    V series = BITS == 32 ? POLYNOMIAL(t * t, -0.333333318, 0.199995402, -0.142639464, 0.107436316, -0.0645159726)
        : POLYNOMIAL(t * t, -0.3333333333333333, 0.19999999999995514, -0.1428571428466518, 0.11111111015146715,
                     -0.0909090457366906, 0.076921830873420259, -0.066645099898180445, 0.058581362519061463,
                     -0.050853834888428314, 0.039229744536612231, -0.019174543572021332);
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
