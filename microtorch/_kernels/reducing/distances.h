/* Distances between rows, and their gradients, from the rows' differences: a product of the rows would lose the digits
 * of those that lie close together. A panel holds some rows transposed, a row to a lane, and meets the other rows. */
#ifndef T
#include "lines.h"

typedef struct {
    const char *panel;  /* [features][width], where the width is 2 vectors forward and 1 backward */
    const char *others; /* [count][features] */
    ptrdiff_t features, count, lanes; /* `lanes` are in use */
    double order;                     /* 1, 2 or infinity */
    char *out; /* forward: [count][lanes], `pitch` bytes apart; backward: like the panel, added to */
    ptrdiff_t pitch;
    char *grads; /* backward: [count][width], and overwritten */
    const char *distances;
} Meeting;

typedef struct {
    int (*forward)(const Meeting *); /* returns 0 if squares are out of range */
    void (*backward)(const Meeting *);
    int width; /* of a vector */
} DistanceKernels;

enum { FEATURES_IN_A_RUN = 1024 }; /* terms that add up in T, before their total joins one in double */

#define TEMPLATE "reducing/distances.h"
#include "simd/variants.h"
static const DistanceKernels *const distance_kernels[][2] = VARIANTS(&kernels);

#else
#include "bundles.h"

enum { NAME(ROWS) = 4, NAME(FEATURES) = 6 }; /* at once: what fits 16 registers, and hides the latency of a sum */

/* Order 0 stands for infinity. A row past the last repeats it. */
INLINE void NAME(measure)(const Meeting *m, ptrdiff_t first, ptrdiff_t start, ptrdiff_t stop, int order,
                          V totals[NAME(ROWS)][2]) {
    const T *rows[NAME(ROWS)], *panel = (const T *)m->panel + start * 2 * W;
    UNROLL for (int i = 0; i < NAME(ROWS); i++) {
        rows[i] = (const T *)m->others + MIN(first + i, m->count - 1) * m->features;
        totals[i][0] = totals[i][1] = splat(0);
    }
    for (ptrdiff_t f = start; f < stop; f++, panel += 2 * W)
        UNROLL for (int i = 0; i < NAME(ROWS); i++) UNROLL for (int j = 0; j < 2; j++) {
            const V d = vload(panel + j * W) - rows[i][f], so_far = totals[i][j];
            totals[i][j] = order == 2 ? vfma(d, d, so_far) : order == 1 ? so_far + vabs(d) : vmaximum(so_far, vabs(d));
        }
}

KERNEL void NAME(measure_largest)(const Meeting *m, ptrdiff_t first, V totals[NAME(ROWS)][2]) {
    V own[NAME(ROWS)][2];
    NAME(measure)(m, first, 0, m->features, 0, own);
    memcpy(totals, own, sizeof own);
}

#define EACH_TOTAL UNROLL for (int i = 0; i < NAME(ROWS); i++) UNROLL for (int j = 0; j < 2; j++)

KERNEL void NAME(sum_in_runs)(const Meeting *m, ptrdiff_t first, int order, V totals[NAME(ROWS)][2]) {
    WideLanes wide[NAME(ROWS)][2] = {0};
    for (ptrdiff_t start = 0; start < m->features; start += FEATURES_IN_A_RUN) {
        const ptrdiff_t stop = MIN(start + FEATURES_IN_A_RUN, m->features);
        V run[NAME(ROWS)][2];
        if (order == 2) NAME(measure)(m, first, start, stop, 2, run);
        else NAME(measure)(m, first, start, stop, 1, run);
        EACH_TOTAL EACH_PART wide[i][j].part[h] += NAME(in_double)(run[i][j]).part[h];
    }
    EACH_TOTAL totals[i][j] = NAME(from_double)(wide[i][j]);
}

INLINE void NAME(sum)(const Meeting *meeting, const Meeting *m, ptrdiff_t first, int order, V totals[NAME(ROWS)][2]) {
    V sums[NAME(ROWS)][2]; /* apart, so that the totals of short rows can stay in registers */
    if (m->features <= FEATURES_IN_A_RUN) NAME(measure)(m, first, 0, m->features, order, totals);
    else {
        NAME(sum_in_runs)(meeting, first, order, sums);
        EACH_TOTAL totals[i][j] = sums[i][j];
    }
}

KERNEL int NAME(forward)(const Meeting *meeting) {
    const Meeting copy = *meeting, *const m = &copy; /* no store can change a copy, so its fields stay in registers */
    const T least = LEAST_MEAN_SQUARE * m->features;
    for (ptrdiff_t first = 0; first < m->count; first += NAME(ROWS)) {
        V totals[NAME(ROWS)][2], largest[NAME(ROWS)][2];
        if (m->order == 2) {
            VI doubtful = {0};
            NAME(sum)(meeting, m, first, 2, totals);
#define IS_DOUBTFUL ((totals[i][j] < least) | (totals[i][j] == (T)INFINITY))
            EACH_TOTAL doubtful |= IS_DOUBTFUL;
            if (vany(doubtful)) { /* equal rows are common, and exact */
                NAME(measure_largest)(meeting, first, largest);
                doubtful = (VI){0};
                EACH_TOTAL doubtful |= IS_DOUBTFUL & (largest[i][j] != 0);
                if (vany(doubtful)) return 0;
            }
            EACH_TOTAL totals[i][j] = vsqrt(totals[i][j]);
        } else if (m->order == 1) NAME(sum)(meeting, m, first, 1, totals);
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
