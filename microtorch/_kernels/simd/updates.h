/* Optimiser steps: one pass over a parameter, its gradient and its state. */
#ifndef T
#include <stddef.h>

typedef struct {
    double lr, sign, weight_decay; /* sign is -1 to maximise; weight_decay adds to the gradient */
    double shrink;                 /* decoupled decay: multiplies the parameter */
    double beta1, beta2, eps;      /* SGD: beta1 is the momentum, and beta2 the share of the gradient that it takes */
    double unbias;                 /* Adam: 1 / sqrt(1 - beta2**step) */
    int nesterov;
} Settings;

/* arrays: the parameter, its gradient, then its state, where an absent one is null. */
typedef void (*UpdateKernel)(char *const *arrays, ptrdiff_t start, ptrdiff_t stop, const Settings *);
typedef struct {
    UpdateKernel sgd, adam;
} UpdateKernels;

#define TEMPLATE "updates.h"
#include "variants.h"
static const UpdateKernels *const update_kernels[][2] = VARIANTS(&kernels);

#else
#define GET(array) vload_n(array + i, stop - i)
#define PUT(array, value) vstore_n(array + i, value, stop - i)

KERNEL void NAME(sgd)(char *const *arrays, ptrdiff_t start, ptrdiff_t stop, const Settings *s) {
    T *parameter = (T *)arrays[0], *gradient = (T *)arrays[1], *velocity = (T *)arrays[2];
    const T lr = s->lr, sign = s->sign, decay = s->weight_decay, momentum = s->beta1, share = s->beta2;
    const int nesterov = s->nesterov;
    for (ptrdiff_t i = start; i < stop; i += W) {
        V p = GET(parameter), g = GET(gradient) * sign;
        if (decay != 0) g = vfma(splat(decay), p, g);
        if (velocity) {
            V v = vfma(splat(share), g, GET(velocity) * momentum);
            PUT(velocity, v);
            g = nesterov ? vfma(splat(momentum), v, g) : v;
        }
        PUT(parameter, vfma(splat(-lr), g, p));
    }
}

KERNEL void NAME(adam)(char *const *arrays, ptrdiff_t start, ptrdiff_t stop, const Settings *s) {
    T *parameter = (T *)arrays[0], *gradient = (T *)arrays[1];
    T *mean = (T *)arrays[2], *square = (T *)arrays[3], *largest = (T *)arrays[4];
    const T lr = s->lr, sign = s->sign, decay = s->weight_decay, shrink = s->shrink, eps = s->eps, unbias = s->unbias;
    const T beta2 = s->beta2, rest1 = 1 - s->beta1, rest2 = 1 - s->beta2;
    for (ptrdiff_t i = start; i < stop; i += W) {
        V p = GET(parameter) * shrink, g = GET(gradient) * sign, m = GET(mean);
        if (decay != 0) g = vfma(splat(decay), p, g);
        m = vfma(g - m, splat(rest1), m);
        V v = vfma(g * rest2, g, GET(square) * beta2);
        PUT(mean, m);
        PUT(square, v);
        if (largest) {
            v = vmax(GET(largest), v);
            PUT(largest, v);
        }
        PUT(parameter, p - m * lr / vfma(vsqrt(v), splat(unbias), splat(eps)));
    }
}

static const UpdateKernels NAME(kernels) = {NAME(sgd), NAME(adam)};
#endif
