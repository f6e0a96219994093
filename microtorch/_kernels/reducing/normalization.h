/* Standardising one group of elements: `planes` runs of `run` adjacent elements, `pitch` elements apart. */
#ifndef T
#include <float.h>
#include <stddef.h>

typedef struct {
    ptrdiff_t planes, run, pitch;
    double eps;
    int centred;
    int elementwise;       /* weight and bias run along a plane; otherwise plane p has the one at p * affine_step */
    ptrdiff_t affine_step;
    const char *x, *weight, *bias, *grad;
    char *out;
    char *mean, *variance;         /* forward: where to store them */
    char *weight_sums, *bias_sums; /* backward: added to, element by element or one for each plane */
} Group;

/* Both return 0, and leave the work undone, if the group's squares are out of their type's range. */
typedef struct {
    int (*forward)(const Group *);
    int (*backward)(const Group *); /* measures the group again, which brings it into cache for the rest */
} NormalizationKernels;

#define TEMPLATE "reducing/normalization.h"
#include "simd/variants.h"
static const NormalizationKernels *const normalization_kernels[][2] = VARIANTS(&kernels);

#else
#define LOAD(array, at, i) vload_n((const T *)(array) + (at) + (i), g->run - (i))
#define STORE(array, at, i, value) vstore_n((T *)(array) + (at) + (i), value, g->run - (i))
#define AFFINE(array, p, i) (g->elementwise ? LOAD(array, 0, i) : splat(((const T *)(array))[(p) * g->affine_step]))
#define EACH_PLANE(p, at) for (ptrdiff_t p = 0, at = 0; p < g->planes; p++, at += g->pitch)
/* Sums pass to double after each stretch, so that they stay accurate over any length. */
#define EACH_STRETCH(start) for (ptrdiff_t start = 0; start < g->run; start += 64 * W)
#define EACH_VECTOR(i, start) for (ptrdiff_t i = start, end = MIN(g->run, start + 64 * W); i < end; i += W)

/* A mean rounded to T can be further from the true one than the elements are, so the rest of it is kept too. */
#define Moments NAME(Moments)
typedef struct {
    T mean, rest, variance, scale;
} Moments;

/* x - mean, with zeros past the end of the run. */
INLINE V NAME(deviation)(const Group *g, ptrdiff_t at, ptrdiff_t i, T mean) {
    const V deviation = LOAD(g->x, at, i) - mean;
    return g->run - i >= W ? deviation : vselect(vfirst(g->run - i), deviation, (V){0});
}

#define STANDARD(m, deviation) vfma(deviation, splat((m).scale), splat(-(m).rest * (m).scale))

/* The averages of x - about, and of its square. One that the caller does not use costs nothing. */
INLINE void NAME(average)(const Group *g, T about, double *plain, double *squared) {
    double total = 0, total_of_squares = 0;
    V sum = {0}, squares = {0};
    ptrdiff_t vectors = 0; /* in `sum`, which short runs share */
    EACH_PLANE(p, at) EACH_STRETCH(start) {
        if (vectors >= 32) total += vsum(sum), total_of_squares += vsum(squares), sum = squares = (V){0}, vectors = 0;
        const ptrdiff_t end = MIN(g->run, start + 64 * W);
        const T *const x = (const T *)g->x + at;
        ptrdiff_t i = start;
        for (; i + 2 * W <= end; i += 2 * W) { /* in pairs, since each addition to a sum waits for the one before */
            const V a = vload(x + i) - about, b = vload(x + i + W) - about;
            sum += a + b, squares += vfma(a, a, b * b);
        }
        for (; i < end; i += W) {
            const V a = NAME(deviation)(g, at, i, about);
            sum += a, squares += a * a;
        }
        vectors += (end - start + W - 1) / W;
    }
    *plain = (total + vsum(sum)) / (g->planes * g->run);
    *squared = (total_of_squares + vsum(squares)) / (g->planes * g->run);
}

/* The deviations from a rough mean are small, so their own average corrects it with no loss of digits. */
INLINE int NAME(measure)(const Group *g, Moments *m) {
    double estimate = 0, error, squared;
    if (g->centred) NAME(average)(g, 0, &estimate, &squared);
    const T rough = estimate;
    NAME(average)(g, rough, &error, &squared);
    if (!g->centred) error = 0;
    m->mean = rough + error, m->rest = (rough - m->mean) + error, m->variance = squared - error * error;
    const double padded = m->variance + g->eps;
    m->scale = 1 / sqrt(padded);
    /* Below the lower bound, squares that underflowed would have counted. */
    return padded < INFINITY && padded >= (BITS == 32 ? FLT_MIN / FLT_EPSILON : DBL_MIN / DBL_EPSILON);
}

KERNEL int NAME(forward)(const Group *group) {
    const Group copy = *group, *const g = &copy; /* no store can change a copy, so its fields stay in registers */
    Moments m;
    if (!NAME(measure)(g, &m)) return 0;
    *(T *)g->mean = m.mean, *(T *)g->variance = m.variance;
    EACH_PLANE(p, at) for (ptrdiff_t i = 0; i < g->run; i += W) {
        const V standard = STANDARD(m, LOAD(g->x, at, i) - m.mean);
        STORE(g->out, at, i, vfma(standard, AFFINE(g->weight, p, i), AFFINE(g->bias, p, i)));
    }
    return 1;
}

KERNEL int NAME(backward)(const Group *group) {
    const Group copy = *group, *const g = &copy;
    Moments m;
    if (!NAME(measure)(g, &m)) return 0;
    double total = 0, along = 0; /* of grad * weight, and of that times the standardised x */
    EACH_PLANE(p, at) EACH_STRETCH(start) {
        V sum = {0}, product = {0};
        EACH_VECTOR(i, start) {
            const V grad = LOAD(g->grad, at, i), standard = STANDARD(m, NAME(deviation)(g, at, i, m.mean));
            const V weighted = g->elementwise ? grad * LOAD(g->weight, 0, i) : grad;
            sum += weighted, product += weighted * standard;
            if (g->elementwise) {
                STORE(g->weight_sums, 0, i, vfma(grad, standard, LOAD(g->weight_sums, 0, i)));
                STORE(g->bias_sums, 0, i, grad + LOAD(g->bias_sums, 0, i));
            }
        }
        const T summed = vsum(sum), multiplied = vsum(product);
        const T weight = g->elementwise ? 1 : ((const T *)g->weight)[p * g->affine_step];
        if (!g->elementwise) ((T *)g->weight_sums)[p] += multiplied, ((T *)g->bias_sums)[p] += summed;
        total += summed * weight, along += multiplied * weight;
    }
    const double share = 1.0 / (g->planes * g->run);
    const T slope = along * share * m.scale, shift = g->centred ? total * share - m.rest * slope : 0;
    EACH_PLANE(p, at) for (ptrdiff_t i = 0; i < g->run; i += W) {
        const V weighted = LOAD(g->grad, at, i) * AFFINE(g->weight, p, i);
        STORE(g->out, at, i, (weighted - shift - (LOAD(g->x, at, i) - m.mean) * slope) * m.scale);
    }
    return 1;
}

static const NormalizationKernels NAME(kernels) = {NAME(forward), NAME(backward)};
#endif
