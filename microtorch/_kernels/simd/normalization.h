/* Standardising one group of elements: `planes` runs of `run` adjacent elements, `pitch` elements apart. */
#ifndef T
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

typedef struct {
    void (*forward)(const Group *);
    void (*backward)(const Group *); /* measures the group again, which brings it into cache for the rest */
} NormalizationKernels;

#define TEMPLATE "normalization.h"
#include "variants.h"
static const NormalizationKernels *const normalization_kernels[][2] = VARIANTS(&kernels);

#else
#define LOAD(array, at, i) vload_n((const T *)(array) + (at) + (i), g->run - (i))
#define STORE(array, at, i, value) vstore_n((T *)(array) + (at) + (i), value, g->run - (i))
#define AFFINE(array, p, i) (g->elementwise ? LOAD(array, 0, i) : splat(((const T *)(array))[(p) * g->affine_step]))
#define EACH_PLANE(p, at) for (ptrdiff_t p = 0, at = 0; p < g->planes; p++, at += g->pitch)
/* Sums pass to double after each stretch, so that they stay accurate over any length. */
#define EACH_STRETCH(start) for (ptrdiff_t start = 0; start < g->run; start += 64 * W)
#define EACH_VECTOR(i, start) for (ptrdiff_t i = start, end = MIN(g->run, start + 64 * W); i < end; i += W)

/* x - mean, with zeros past the end of the run. */
INLINE V NAME(deviation)(const Group *g, ptrdiff_t at, ptrdiff_t i, T mean) {
    const V deviation = LOAD(g->x, at, i) - mean;
    return g->run - i >= W ? deviation : vselect(vfirst(g->run - i), deviation, (V){0});
}

INLINE T NAME(moment)(const Group *g, T about, const int squared) {
    double total = 0;
    EACH_PLANE(p, at) EACH_STRETCH(start) {
        V sum = {0};
        EACH_VECTOR(i, start) {
            const V deviation = NAME(deviation)(g, at, i, about);
            sum += squared ? deviation * deviation : deviation;
        }
        total += vsum(sum);
    }
    return total / (g->planes * g->run);
}

/* Measured from the first element, so that a large common offset costs no digits. */
INLINE T NAME(mean)(const Group *g) {
    const T first = *(const T *)g->x;
    return g->centred ? first + NAME(moment)(g, first, 0) : 0;
}

KERNEL void NAME(forward)(const Group *group) {
    const Group copy = *group, *const g = &copy; /* no store can change a copy, so its fields stay in registers */
    const T mean = NAME(mean)(g), variance = NAME(moment)(g, mean, 1), scale = 1 / sqrt(variance + g->eps);
    *(T *)g->mean = mean, *(T *)g->variance = variance;
    EACH_PLANE(p, at) for (ptrdiff_t i = 0; i < g->run; i += W)
        STORE(g->out, at, i, vfma((LOAD(g->x, at, i) - mean) * scale, AFFINE(g->weight, p, i), AFFINE(g->bias, p, i)));
}

KERNEL void NAME(backward)(const Group *group) {
    const Group copy = *group, *const g = &copy;
    const T mean = NAME(mean)(g), scale = 1 / sqrt(NAME(moment)(g, mean, 1) + g->eps);
    double total = 0, along = 0; /* of grad * weight, and of that times the standardised x */
    EACH_PLANE(p, at) EACH_STRETCH(start) {
        V sum = {0}, product = {0};
        EACH_VECTOR(i, start) {
            const V grad = LOAD(g->grad, at, i), standard = NAME(deviation)(g, at, i, mean) * scale;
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
    const T shift = g->centred ? total * share : 0, slope = along * share * scale;
    EACH_PLANE(p, at) for (ptrdiff_t i = 0; i < g->run; i += W) {
        const V weighted = LOAD(g->grad, at, i) * AFFINE(g->weight, p, i);
        STORE(g->out, at, i, (weighted - shift - (LOAD(g->x, at, i) - mean) * slope) * scale);
    }
}

static const NormalizationKernels NAME(kernels) = {NAME(forward), NAME(backward)};
#endif
