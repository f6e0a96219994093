/* The normal distribution and the error functions on vectors. Include elementary.h first.
 * Each polynomial is a Chebyshev or minimax fit, whose own error is below a unit or two in the last place. */
#define vbell NAME(vbell)
#define vnormal NAME(vnormal)
#define verf NAME(verf)
#define verfc NAME(verfc)
#define verfinv NAME(verfinv)

/* exp(-x * x / 2), or zero where that is subnormal. It cannot overflow, which spares a third of vexp's work. */
INLINE V vbell(V x) {
    V n, exponent = x * x * (T)-0.5;
    VI vanishes = exponent < BY_WIDTH(-87, -708);
    V q = vexp_parts(vselect(vanishes, splat(0), exponent), &n), scale = vselect(vanishes, splat(0), vpow2(n));
    return vfma(q, scale, scale);
}

/* The normal distribution's tail beyond x, over the bell at x: from 0 to 14.5 in float32, and to 39 in float64. */
INLINE V NAME(tail_over_bell)(V x) {
    V t = 1 / vfma(x, splat(BY_WIDTH(0.3, 0.25)), splat(1));
    if (BITS == 32)
        return t * POLYNOMIAL(t, 0.119631989, 0.120712416, 0.100174224, 0.127697349, -0.0520442954, 0.204567612,
                              -0.156164507, 0.0354251294);
    return t * POLYNOMIAL(t - (T)0.5, 0.18882128260393788, 0.3039483209859455, 0.38713740074220449,
        0.37304371591954719, 0.24158629956550129, 0.060321511704846959, -0.055675077990564082, -0.05218618897894153,
        0.0085340392625427294, 0.029580099007614979, -4.8855491213109098e-4, -0.017993077116075769,
        7.3381425348072931e-4, 0.012112650405959201, -0.0025712321911593588, -0.0082814209409635162,
        0.0043489020247506535, 0.0047022322705230421, -0.0049469251875836404, -9.5365619589834133e-4,
        0.0030876611593198768, -0.0011521926588516777);
}

/* The standard normal distribution function. */
INLINE V vnormal(V x) {
    V tail = vbell(x) * NAME(tail_over_bell)(vabs(x));
    return vselect(x < 0, tail, 1 - tail);
}

/* erf(x) for |x| <= 1. */
INLINE V NAME(small_erf)(V x) {
    if (BITS == 32)
        return x * POLYNOMIAL(x * x, 1.12837917, -0.376126267, 0.112835947, -0.026854212, 0.00518908742,
                              -8.01686429e-4, 7.87587506e-5);
    return x * POLYNOMIAL(x * x, 1.1283791670955126, -0.3761263890318354, 0.11283791670945006, -0.02686617064323777,
        0.0052239776071164227, -8.5483259753896921e-4, 1.2055294904839708e-4, -1.492473690741966e-5,
        1.6447424703317362e-6, -1.6208483801871706e-7, 1.3720064546777686e-8, -7.7958988270021422e-10);
}

INLINE V verf(V x) {
    V z = vabs(x) * (T)1.4142135623730951, large = 1 - 2 * vbell(z) * NAME(tail_over_bell)(z);
    return vselect(vabs(x) < 1, NAME(small_erf)(x), vcopysign(large, x));
}

/* Rounding x * x would spoil the far tail. So the leading half of x's digits, whose square is exact, goes first. */
KERNEL V verfc(V x) {
    V size = vmin(splat(BY_WIDTH(10.25, 27.5)), vabs(x));
    V head = (V)((VB)size >> (FRACTION_BITS / 2 + 1) << (FRACTION_BITS / 2 + 1));
    V rest = vpolynomial((head - size) * (head + size), inverse_factorial, 5);
    V tail = vexp(-head * head) * (2 * rest * NAME(tail_over_bell)(size * (T)1.4142135623730951));
    return vselect(size < (T)0.5, 1 - NAME(small_erf)(x), vselect(x < 0, 2 - tail, tail));
}

/* erfinv(x) / x is smooth in w = -log(1 - x * x), and further out in its root (Giles, 2010). The fits give seven
 * digits, which a step of Halley's method more than doubles for float64. */
KERNEL V verfinv(V x) {
    V size = vabs(x), w = -vlog((1 - size) * (1 + size));
    V y = POLYNOMIAL(w - (T)2.5, 1.50140936, 0.246640279, -0.00417739288, -0.00125272639, 2.18349386e-4,
                     -4.97241969e-6, -3.46398527e-6, 4.68131348e-7, 2.33359672e-8, -8.93192597e-9);
    if (vany(w > 5))
        y = vselect(w > 5, POLYNOMIAL(vsqrt(w) - 4, 3.8397838, 1.00949324, 0.00125980115, -8.68674146e-4, 3.21378056e-4,
            -1.1934876e-4, 5.48349304e-5, -2.98467325e-5, 1.90912279e-5, -1.11886841e-5, 3.26512408e-6, 5.24119512e-7,
            -5.79520239e-7, 1.02441598e-7), y);
    y *= size;
    if (BITS == 64) {
        V excess = vselect(y < 1, NAME(small_erf)(y) - size, (1 - size) - verfc(y));
        V newton = excess * vexp(y * y) * (T)0.886226925452758;
        y -= newton / vfma(newton, y, splat(1));
    }
    return vcopysign(vselect(size == 1, splat(INFINITY), y), x);
}
