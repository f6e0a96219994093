/* Softmax and its relatives, one row of n adjacent elements at a time. */
#ifndef T
#include <stddef.h>

/* out = f(x) for the forward kernels; out = the input's gradient, from the result x, for the backward ones. */
typedef void (*RowKernel)(char *out, const char *x, const char *grad, ptrdiff_t n);
typedef struct {
    RowKernel rows[4]; /* softmax, log_softmax, and their gradients */
    /* Returns weight * -log(softmax(x)[label]), and writes its gradient to `slope`. */
    double (*cross_entropy)(char *slope, const char *x, ptrdiff_t label, double weight, ptrdiff_t n);
    /* The same for up to `lanes` rows of up to `lanes` classes, a row to a lane. A label below zero is ignored. */
    void (*few_classes)(char *losses, char *slopes, const char *x, const int *labels, double weight, ptrdiff_t rows,
                        ptrdiff_t n);
    int lanes;
} SoftmaxKernels;

#define TEMPLATE "reducing/softmax.h"
#include "simd/variants.h"
static const SoftmaxKernels *const softmax_kernels[][2] = VARIANTS(&kernels);

#else
#include "simd/elementary.h"

#define AT(row, i) ((T *)(row) + (i))
#define EACH_VECTOR(i, n) for (ptrdiff_t i = 0; i < (n); i += W)

/* Sets `total` to the sum of `value` over the row, passing to double often enough for a row of any length. */
#define SUM_ROW(total, i, n, value) \
    double total = 0; \
    for (ptrdiff_t start = 0; start < (n); start += 64 * W) { \
        V run = {0}; \
        for (ptrdiff_t i = start; i < MIN(n, start + 64 * W); i += W) run += value; \
        total += vsum(run); \
    }

/* The lanes past the end read as minus infinity, which adds nothing to a softmax. */
INLINE V NAME(logits)(const char *x, ptrdiff_t i, ptrdiff_t n) {
    return n - i >= W ? vload(AT(x, i)) : vselect(vfirst(n - i), vload_n(AT(x, i), n - i), splat(-INFINITY));
}

INLINE T NAME(largest)(const char *x, ptrdiff_t n) {
    V best = splat(-INFINITY);
    EACH_VECTOR(i, n) best = vmax(NAME(logits)(x, i, n), best);
    return vlargest(best);
}

INLINE V NAME(store_exp)(char *out, const char *x, T shift, ptrdiff_t i, ptrdiff_t n) {
    V e = vexp(NAME(logits)(x, i, n) - shift);
    vstore_n(AT(out, i), e, n - i);
    return e;
}

/* Writes weight * (softmax(x) less one at `label`), and returns the sum of exp(x - shift). */
INLINE double NAME(normalise)(char *out, const char *x, T shift, ptrdiff_t label, T weight, ptrdiff_t n) {
    SUM_ROW(total, i, n, NAME(store_exp)(out, x, shift, i, n))
    const T scale = 1 / total;
    EACH_VECTOR(i, n) {
        V p = vload_n(AT(out, i), n - i) * scale;
        if ((size_t)(label - i) < W) p = vselect(vfirst(label - i + 1) & ~vfirst(label - i), p - 1, p);
        vstore_n(AT(out, i), p * weight, n - i);
    }
    return total;
}

KERNEL void NAME(softmax)(char *out, const char *x, const char *unused, ptrdiff_t n) {
    NAME(normalise)(out, x, NAME(largest)(x, n), -1, 1, n);
}

KERNEL void NAME(log_softmax)(char *out, const char *x, const char *unused, ptrdiff_t n) {
    const T shift = NAME(largest)(x, n);
    SUM_ROW(total, i, n, vexp(NAME(logits)(x, i, n) - shift))
    const T log_total = log(total);
    EACH_VECTOR(i, n) vstore_n(AT(out, i), (vload_n(AT(x, i), n - i) - shift) - log_total, n - i);
}

KERNEL void NAME(softmax_backward)(char *out, const char *y, const char *grad, ptrdiff_t n) {
    SUM_ROW(total, i, n, vload_n(AT(grad, i), n - i) * vload_n(AT(y, i), n - i))
    EACH_VECTOR(i, n) vstore_n(AT(out, i), (vload_n(AT(grad, i), n - i) - (T)total) * vload_n(AT(y, i), n - i), n - i);
}

KERNEL void NAME(log_softmax_backward)(char *out, const char *y, const char *grad, ptrdiff_t n) {
    SUM_ROW(total, i, n, vload_n(AT(grad, i), n - i))
    EACH_VECTOR(i, n) vstore_n(AT(out, i), vload_n(AT(grad, i), n - i) - vexp(vload_n(AT(y, i), n - i)) * (T)total, n - i);
}

KERNEL double NAME(cross_entropy)(char *slope, const char *x, ptrdiff_t label, double weight, ptrdiff_t n) {
    const T shift = NAME(largest)(x, n);
    return weight * (log(NAME(normalise)(slope, x, shift, label, weight, n)) - ((double)*AT(x, label) - shift));
}

KERNEL void NAME(few_classes)(char *losses, char *slopes, const char *x, const int *labels, double weight,
                              ptrdiff_t rows, ptrdiff_t n) {
    V square[W], shift = splat(-INFINITY), total = {0}, chosen = {0};
    VI label;
    UNROLL for (int i = 0; i < W; i++) {
        square[i] = vload_n(AT(x, MIN(i, rows - 1) * n), n);
        label[i] = labels[MIN(i, rows - 1)];
    }
    vtranspose(square);
    for (int j = 0; j < n; j++) shift = vmax(square[j], shift);
    for (int j = 0; j < n; j++) {
        chosen = vselect(label == j, square[j] - shift, chosen);
        total += square[j] = vexp(square[j] - shift);
    }
    const V scale = 1 / total;
    for (int j = 0; j < n; j++) {
        const V p = square[j] * scale;
        square[j] = vselect(label < 0, splat(0), vselect(label == j, p - 1, p) * (T)weight);
    }
    vstore_n(losses, vselect(label < 0, splat(0), vlog(total) - chosen) * (T)weight, rows);
    vtranspose(square);
    UNROLL for (int i = 0; i < W; i++) if (i < rows) vstore_n(AT(slopes, i * n), square[i], n);
}

static const SoftmaxKernels NAME(kernels) = {
    {NAME(softmax), NAME(log_softmax), NAME(softmax_backward), NAME(log_softmax_backward)},
    NAME(cross_entropy), NAME(few_classes), W};
#endif
