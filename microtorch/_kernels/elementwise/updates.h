/* Optimiser steps: one pass over a parameter, its gradient and its state. */
#ifndef T
#include <float.h>
#include <stddef.h>

typedef struct {
    double lr, sign, weight_decay; /* sign is -1 to maximise; weight_decay adds to the gradient */
    double shrink;                 /* decoupled decay: multiplies the parameter */
    double beta1, beta2, eps;      /* SGD: beta1 is the momentum, and beta2 the share of the gradient that it takes */
                                   /* The rest: beta1 is the momentum or Adagrad's lr_decay, and beta2 alpha or rho */
    double unbias;                 /* Adam: 1 / sqrt(1 - beta2**step) */
    int nesterov, centered;
} UpdateSettings;

/* arrays: the parameter, its gradient, then its state, where an absent one is null. */
typedef void (*UpdateKernel)(char *const *arrays, ptrdiff_t count, const UpdateSettings *);
enum { SGD, ADAM, RMSPROP, ADAGRAD, ADADELTA }; /* places in a list of kernels */

#define TEMPLATE "elementwise/updates.h"
#include "simd/variants.h"
static const UpdateKernel *const update_kernels[][2] = VARIANTS(kernels);

#else
#define GET(array) vload_n(array + i, count - i)
#define PUT(array, value) vstore_n(array + i, value, count - i)

/* With no gradient, as behind a dead ReLU, a running mean decays until rounding holds it among the denormal numbers
 * for ever. There it is far too small to move a parameter, and costs some processors a hundred cycles an operation. */
INLINE V NAME(unless_denormal)(V x) {
    const V least = splat(BITS == 32 ? FLT_MIN : DBL_MIN);
    return vselect(vmax(-x, x) < least, splat(0), x);
}

KERNEL void NAME(sgd)(char *const *arrays, ptrdiff_t count, const UpdateSettings *s) {
    T *parameter = (T *)arrays[0], *gradient = (T *)arrays[1], *velocity = (T *)arrays[2];
    const T lr = s->lr, sign = s->sign, decay = s->weight_decay, momentum = s->beta1, share = s->beta2;
    const int nesterov = s->nesterov;
    for (ptrdiff_t i = 0; i < count; i += W) {
        V p = GET(parameter), g = GET(gradient) * sign;
        if (decay != 0) g = vfma(splat(decay), p, g);
        if (velocity) {
            V v = vfma(splat(share), g, GET(velocity) * momentum);
            PUT(velocity, NAME(unless_denormal)(v));
            g = nesterov ? vfma(splat(momentum), v, g) : v;
        }
        PUT(parameter, vfma(splat(-lr), g, p));
    }
}

KERNEL void NAME(adam)(char *const *arrays, ptrdiff_t count, const UpdateSettings *s) {
    T *parameter = (T *)arrays[0], *gradient = (T *)arrays[1];
    T *mean = (T *)arrays[2], *square = (T *)arrays[3], *largest = (T *)arrays[4];
    const T lr = s->lr, sign = s->sign, decay = s->weight_decay, shrink = s->shrink, eps = s->eps, unbias = s->unbias;
    const T beta2 = s->beta2, rest1 = 1 - s->beta1, rest2 = 1 - s->beta2;
    const int flushes = eps >= 1e-9; /* a smaller one would not hide the root of what is lost */
    for (ptrdiff_t i = 0; i < count; i += W) {
        V p = GET(parameter) * shrink, g = GET(gradient) * sign, m = GET(mean);
        if (decay != 0) g = vfma(splat(decay), p, g);
        m = vfma(g - m, splat(rest1), m);
        V v = vfma(g * rest2, g, GET(square) * beta2);
        PUT(mean, flushes ? NAME(unless_denormal)(m) : m);
        PUT(square, flushes ? NAME(unless_denormal)(v) : v);
        if (largest) {
            v = vmax(GET(largest), v);
            PUT(largest, v);
        }
        PUT(parameter, p - m * lr / vfma(vsqrt(v), splat(unbias), splat(eps)));
    }
}

KERNEL void NAME(rmsprop)(char *const *arrays, ptrdiff_t count, const UpdateSettings *s) {
    T *parameter = (T *)arrays[0], *gradient = (T *)arrays[1], *square = (T *)arrays[2];
    T *velocity = s->beta1 != 0 ? (T *)arrays[3] : NULL, *mean = s->centered ? (T *)arrays[velocity ? 4 : 3] : NULL;
    const T lr = s->lr, sign = s->sign, decay = s->weight_decay, eps = s->eps;
    const T momentum = s->beta1, alpha = s->beta2, rest = 1 - s->beta2;
    for (ptrdiff_t i = 0; i < count; i += W) {
        V p = GET(parameter), g = GET(gradient) * sign;
        if (decay != 0) g = vfma(splat(decay), p, g);
        V v = vfma(g * rest, g, GET(square) * alpha);
        PUT(square, v);
        if (mean) {
            V m = vfma(g - GET(mean), splat(rest), GET(mean));
            PUT(mean, m);
            v = vfma(-m, m, v);
        }
        g = g / (vsqrt(v) + eps);
        if (velocity) {
            g = vfma(splat(momentum), GET(velocity), g);
            PUT(velocity, g);
        }
        PUT(parameter, vfma(splat(-lr), g, p));
    }
}

KERNEL void NAME(adagrad)(char *const *arrays, ptrdiff_t count, const UpdateSettings *s) {
    T *parameter = (T *)arrays[0], *gradient = (T *)arrays[1], *total = (T *)arrays[2];
    const T lr = s->lr, sign = s->sign, decay = s->weight_decay, eps = s->eps;
    for (ptrdiff_t i = 0; i < count; i += W) {
        V p = GET(parameter), g = GET(gradient) * sign;
        if (decay != 0) g = vfma(splat(decay), p, g);
        V v = vfma(g, g, GET(total));
        PUT(total, v);
        PUT(parameter, p - g * lr / (vsqrt(v) + eps));
    }
}

KERNEL void NAME(adadelta)(char *const *arrays, ptrdiff_t count, const UpdateSettings *s) {
    T *parameter = (T *)arrays[0], *gradient = (T *)arrays[1], *square = (T *)arrays[2], *change = (T *)arrays[3];
    const T lr = s->lr, sign = s->sign, decay = s->weight_decay, eps = s->eps, rho = s->beta2, rest = 1 - s->beta2;
    for (ptrdiff_t i = 0; i < count; i += W) {
        V p = GET(parameter), g = GET(gradient) * sign, u = GET(change);
        if (decay != 0) g = vfma(splat(decay), p, g);
        V v = vfma(g * rest, g, GET(square) * rho), delta = g * vsqrt((u + eps) / (v + eps));
        PUT(square, v);
        PUT(change, vfma(delta * rest, delta, u * rho));
        PUT(parameter, vfma(splat(-lr), delta, p));
    }
}

static const UpdateKernel NAME(kernels)[] = {NAME(sgd), NAME(adam), NAME(rmsprop), NAME(adagrad), NAME(adadelta)};
#endif
