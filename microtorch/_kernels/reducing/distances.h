/* Distances between rows, and their gradients. A panel holds some rows transposed, a row to a lane, and meets the others.
 *
 * Products of rows take half the arithmetic of their differences, but lose the digits of rows that lie close together.
 * So they are tried where allowed, and a tile that they do not serve well is measured again. */
#ifndef T
#include "lines.h"

typedef struct {
    const char *panel;  /* [features][width], where the width is 2 vectors forward and 1 backward */
    const char *others; /* [count][features] */
    ptrdiff_t features, count, lanes; /* `lanes` are in use */
    double order;                     /* 1, 2 or infinity */
    int tries_products;
    char *out;                        /* forward: [count][lanes], `pitch` bytes apart; backward: like the panel, added to */
    ptrdiff_t pitch;
    char *grads; /* backward: [count][width], and overwritten */
    const char *distances;
} Meeting;

typedef struct {
    int (*forward)(const Meeting *); /* returns 0 if squares are out of range */
    void (*backward)(const Meeting *);
    int width; /* of a vector */
} DistanceKernels;

#define TEMPLATE "reducing/distances.h"
#include "simd/variants.h"
static const DistanceKernels *const distance_kernels[][2] = VARIANTS(&kernels);

#else
#include "bundles.h"

enum { NAME(ROWS) = 4, NAME(FEATURES) = 6 }; /* at once: what fits 16 registers, and hides the latency of a sum */

/* Order 0 stands for infinity, and -1 for products. A row past the last repeats it. */
INLINE void NAME(measure)(const Meeting *m, ptrdiff_t first, int order, V totals[NAME(ROWS)][2]) {
    const T *rows[NAME(ROWS)], *panel = (const T *)m->panel;
    UNROLL for (int i = 0; i < NAME(ROWS); i++) {
        rows[i] = (const T *)m->others + MIN(first + i, m->count - 1) * m->features;
        totals[i][0] = totals[i][1] = splat(0);
    }
    for (ptrdiff_t f = 0; f < m->features; f++, panel += 2 * W)
        UNROLL for (int i = 0; i < NAME(ROWS); i++) UNROLL for (int j = 0; j < 2; j++) {
            const V d = vload(panel + j * W) - rows[i][f], so_far = totals[i][j];
            if (order < 0) totals[i][j] = vfma(vload(panel + j * W), splat(rows[i][f]), so_far);
            else totals[i][j] = order == 2 ? vfma(d, d, so_far) : order == 1 ? so_far + vabs(d) : vmaximum(so_far, vabs(d));
        }
}

KERNEL void NAME(measure_largest)(const Meeting *m, ptrdiff_t first, V totals[NAME(ROWS)][2]) {
    V own[NAME(ROWS)][2];
    NAME(measure)(m, first, 0, own);
    memcpy(totals, own, sizeof own);
}

#define EACH_TOTAL UNROLL for (int i = 0; i < NAME(ROWS); i++) UNROLL for (int j = 0; j < 2; j++)

/* Finds the squared distances from products, given the panel's squared norms. Returns whether each is at least an eighth
 * of the terms that it is the difference of, and so has lost at most three bits. */
INLINE int NAME(multiply)(const Meeting *m, ptrdiff_t first, const V norms[2], V totals[NAME(ROWS)][2]) {
    VI is_good = ~(VI){0};
    V squares[NAME(ROWS)] = {{0}};
    for (ptrdiff_t f = 0; f < m->features; f += W)
        UNROLL for (int i = 0; i < NAME(ROWS); i++) {
            const V v = vload_n((const T *)m->others + MIN(first + i, m->count - 1) * m->features + f, m->features - f);
            squares[i] = vfma(v, v, squares[i]);
        }
    UNROLL for (int i = 0; i < NAME(ROWS); i++) {
        JOIN_PARTNERS(squares[i], PLUS, 8) JOIN_PARTNERS(squares[i], PLUS, 4)
        JOIN_PARTNERS(squares[i], PLUS, 2) JOIN_PARTNERS(squares[i], PLUS, 1)
    }
    NAME(measure)(m, first, -1, totals);
    EACH_TOTAL {
        const V both = norms[j] + squares[i];
        totals[i][j] = vfma(totals[i][j], splat(-2), both);
        is_good &= vfma(both, splat(-0.125), totals[i][j]) > (T)(LEAST_MEAN_SQUARE * m->features);
    }
    return !vany(~is_good);
}

KERNEL int NAME(forward)(const Meeting *meeting) {
    const Meeting copy = *meeting, *const m = &copy; /* no store can change a copy, so its fields stay in registers */
    const T least = LEAST_MEAN_SQUARE * m->features;
    int patience = m->tries_products ? 8 : 0; /* tiles that products may fail on, more than they have served */
    V norms[2] = {{0}};
    for (ptrdiff_t f = 0; patience && f < 2 * m->features; f += 2)
        UNROLL for (int j = 0; j < 2; j++) {
            const V v = vload(m->panel + (f + j) * VECTOR_BYTES);
            norms[j] = vfma(v, v, norms[j]);
        }
    for (ptrdiff_t first = 0; first < m->count; first += NAME(ROWS)) {
        V totals[NAME(ROWS)][2], largest[NAME(ROWS)][2];
        const int is_served = patience && NAME(multiply)(m, first, norms, totals);
        if (patience) patience += is_served ? 1 : -1;
        if (is_served) {
            EACH_TOTAL totals[i][j] = vsqrt(totals[i][j]);
        } else if (m->order == 2) {
            VI doubtful = {0};
            NAME(measure)(m, first, 2, totals);
#define IS_DOUBTFUL ((totals[i][j] < least) | (totals[i][j] == (T)INFINITY))
            EACH_TOTAL doubtful |= IS_DOUBTFUL;
            if (vany(doubtful)) { /* equal rows are common, and exact */
                NAME(measure_largest)(meeting, first, largest);
                doubtful = (VI){0};
                EACH_TOTAL doubtful |= IS_DOUBTFUL & (largest[i][j] != 0);
                if (vany(doubtful)) return 0;
            }
            EACH_TOTAL totals[i][j] = vsqrt(totals[i][j]);
        } else if (m->order == 1) NAME(measure)(m, first, 1, totals);
        else {
            NAME(measure_largest)(meeting, first, largest);
            EACH_TOTAL totals[i][j] = largest[i][j];
        }
        EACH_TOTAL if (first + i < m->count && j * W < m->lanes)
            vstore_n(m->out + (first + i) * m->pitch + j * VECTOR_BYTES, totals[i][j], m->lanes - j * W);
    }
    return 1;
}

/* Adds to the gradients of `width` features from `first`. */
INLINE void NAME(pull)(const Meeting *m, ptrdiff_t first, int width, int order) {
    V own[NAME(FEATURES)], totals[NAME(FEATURES)];
    const T *other = (const T *)m->others + first;
    UNROLL for (int f = 0; f < width; f++) own[f] = vload(m->panel + (first + f) * VECTOR_BYTES), totals[f] = splat(0);
    for (ptrdiff_t j = 0; j < m->count; j++, other += m->features) {
        const V grad = vload(m->grads + j * VECTOR_BYTES);
        UNROLL for (int f = 0; f < width; f++) {
            const V d = own[f] - other[f], signed_grad = (V)(((VI)grad ^ ((VI)d & SIGN_BIT)) & (d != 0));
            if (order == 2) totals[f] = vfma(grad, d, totals[f]);
            else if (order == 1) totals[f] += signed_grad;
            else totals[f] += vselect(vabs(d) == vload(m->distances + j * VECTOR_BYTES), signed_grad, splat(0));
        }
    }
    UNROLL for (int f = 0; f < width; f++) {
        char *const to = m->out + (first + f) * VECTOR_BYTES;
        vstore(to, vload(to) + totals[f]);
    }
}

INLINE void NAME(pull_all)(const Meeting *m, int order) {
    ptrdiff_t first = 0;
    for (; first + NAME(FEATURES) <= m->features; first += NAME(FEATURES)) NAME(pull)(m, first, NAME(FEATURES), order);
    for (; first + 2 <= m->features; first += 2) NAME(pull)(m, first, 2, order);
    if (first < m->features) NAME(pull)(m, first, 1, order);
}

KERNEL void NAME(backward)(const Meeting *meeting) {
    const Meeting copy = *meeting, *const m = &copy;
    if (m->order == 2) {
        for (ptrdiff_t at = 0; at < m->count * VECTOR_BYTES; at += VECTOR_BYTES) {
            const V distance = vload(m->distances + at);
            vstore(m->grads + at, vselect(distance == 0, splat(0), vload(m->grads + at) / distance));
        }
        NAME(pull_all)(m, 2);
    } else if (m->order == 1) NAME(pull_all)(m, 1);
    else NAME(pull_all)(m, 0);
}

static const DistanceKernels NAME(kernels) = {NAME(forward), NAME(backward), W};
#endif
