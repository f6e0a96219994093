/* Softmax and its relatives, as kernels for lines.pyx. Each names its operands in order. */
#ifndef T
#include "lines.h"

typedef struct {
    const char *weights; /* of the classes, or null */
    int64_t ignored;
    double smoothing;
    double total_weight, scale; /* of all classes; and of each loss, which is one over the divisor of a mean */
} LabelSettings;

typedef struct {
    LineKernel softmax[2], softmax_backward[2]; /* the second is for the logarithm */
    LineKernel logsumexp, logsumexp_backward, cross_entropy;
} SoftmaxKernels;

#define TEMPLATE "reducing/softmax.h"
#include "simd/variants.h"
static const SoftmaxKernels *const softmax_kernels[][2] = VARIANTS(&kernels);

#else
#include "bundles.h"

/* exp(x) for x <= 0, which spares vexp's care for overflow. One more factor takes it down to the subnormal numbers. */
INLINE V NAME(decay)(V x) {
    const VI counts = ~(x < BY_WIDTH(-104, -746));
    V n, q = vexp_parts((V)((VI)x & counts), &n);
    const V raised = (V)((VI)(n + (ROUNDER + BY_WIDTH(127, 1023) + 64)) << (BITS == 32 ? 23 : 52));
    return (V)((VI)(vfma(q, raised, raised) * (T)0x1p-64) & counts);
}

/* The lanes past the end read as minus infinity, which adds nothing to a softmax. */
#define LOGITS PADDED(LOAD(x), splat(-INFINITY))
#define POWER(shift) NAME(decay)(LOGITS - shift[k])
#define FIND_LARGEST(largest) \
    V largest[4]; \
    EACH_OF_FOUR largest[k] = splat(-INFINITY); \
    EACH_VECTOR(largest[k] = vmax(LOGITS, largest[k])) \
    JOIN_LANES(largest, vmax)

/* Stores softmax(x) times a number for each line. */
#define STORE_SHARES(factor) \
    FIND_LARGEST(largest) \
    SUM(total, const V power = POWER(largest); STORE(out, power); total[k] += power) \
    FOR_LINES(scale, factor); \
    EACH_VECTOR(STORE(out, LOAD(out) * scale[k]))

KERNEL int NAME(softmax)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0), out = STRIP(1);
        STORE_SHARES(1 / total[k])
    }
    return 1;
}

KERNEL int NAME(log_softmax)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0), out = STRIP(1);
        FIND_LARGEST(largest)
        SUM(total, total[k] += POWER(largest))
        FOR_LINES(log_total, vlog(total[k]));
        EACH_VECTOR(STORE(out, (LOAD(x) - largest[k]) - log_total[k]))
    }
    return 1;
}

KERNEL int NAME(softmax_backward)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip result = STRIP(0), grad = STRIP(1), out = STRIP(2);
        SUM(total, total[k] = vfma(LOAD(grad), LOAD(result), total[k]))
        EACH_VECTOR(STORE(out, (LOAD(grad) - total[k]) * LOAD(result)))
    }
    return 1;
}

KERNEL int NAME(log_softmax_backward)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip result = STRIP(0), grad = STRIP(1), out = STRIP(2);
        SUM(total, total[k] += LOAD(grad))
        EACH_VECTOR(STORE(out, vfma(NAME(decay)(LOAD(result)), -total[k], LOAD(grad))))
    }
    return 1;
}

/* Its operands are x and the result. An infinite largest element is the answer, unless there is a NaN too. */
KERNEL int NAME(logsumexp)(const LineBlock *block) {
    const V most = splat(BY_WIDTH(FLT_MAX, DBL_MAX));
    EACH_BUNDLE {
        const Strip x = STRIP(0);
        FIND_LARGEST(largest)
        FOR_LINES(shift, vmax(-most, vmin(most, largest[k])));
        SUM(total, total[k] += NAME(decay)(vmin(splat(0), LOGITS - shift[k])))
        FOR_LINES(result, largest[k] + vlog(total[k]));
        STORE_FOR_LINES(1, result);
    }
    return 1;
}

/* Beside an infinite element, the finite ones get zero. */
KERNEL int NAME(logsumexp_backward)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0), out = STRIP(2);
        LOAD_FOR_LINES(grad, 1);
        STORE_SHARES(vselect(largest[k] == (T)INFINITY, grad[k], grad[k] / total[k]))
    }
    return 1;
}

/* Its operands are the logits, the labels, the losses and their gradients. Of a loss, a `share` goes to the label's
 * class, and `even` times its weight to every class. */
KERNEL int NAME(cross_entropy)(const LineBlock *block) {
    const LabelSettings s = *(const LabelSettings *)block->settings;
    const T even = s.smoothing / block->length * s.scale, labelled = (1 - s.smoothing) * s.scale;
    const T all_even = even * s.total_weight;
    const T *const weights = (const T *)s.weights;
#define WEIGHT (weights ? BY_POSITION(weights) : splat(1))
#define PER_LINE(values) (b.across ? vload_n(values + k * W, b.lines - k * W) : splat(values[0]))
    EACH_BUNDLE {
        const Strip x = STRIP(0), slope = STRIP(3);
        int64_t labels[LANES];
        T shares[LANES], chosen[LANES], ignores[LANES];
        for (ptrdiff_t j = 0; j < b.lines; j++) {
            const int64_t label = *(const int64_t *)LINE_OF(1, b.first + j);
            const int counts = label != s.ignored && (uint64_t)label < (uint64_t)block->length;
            labels[j] = counts ? label : 0, ignores[j] = !counts;
            shares[j] = !counts ? 0 : weights ? labelled * weights[label] : labelled;
            chosen[j] = *(const T *)(LINE_OF(0, b.first + j) + labels[j] * block->planes[0].step);
        }
        FIND_LARGEST(largest)
        SUM(total, const V power = POWER(largest); STORE(slope, power); total[k] += power)
        FOR_LINES(log_total, vlog(total[k]));
        FOR_LINES(ignored, (V)(PER_LINE(ignores) != 0));
        FOR_LINES(losses, PER_LINE(shares) * (log_total[k] - (PER_LINE(chosen) - largest[k])));
        FOR_LINES(scale, (PER_LINE(shares) + (s.smoothing ? all_even : 0)) / total[k]);
#define UNLESS_IGNORED(value) ((V)((VI)(value) & ~(VI)ignored[k]))
        if (s.smoothing) {
            SUM(gaps, gaps[k] += PADDED((largest[k] - LOAD(x)) * WEIGHT, splat(0));
                STORE(slope, UNLESS_IGNORED(LOAD(slope) * scale[k] - WEIGHT * even)))
            EACH_OF_FOUR losses[k] += gaps[k] * even + log_total[k] * all_even;
        } else EACH_VECTOR(STORE(slope, UNLESS_IGNORED(LOAD(slope) * scale[k])))
        EACH_OF_FOUR losses[k] = UNLESS_IGNORED(losses[k]);
        STORE_FOR_LINES(2, losses);
        for (ptrdiff_t j = 0; j < b.lines; j++)
            *(T *)(LINE_OF(3, b.first + j) + labels[j] * block->planes[3].step) -= shares[j];
    }
    return 1;
}

static const SoftmaxKernels NAME(kernels) = {
    {NAME(softmax), NAME(log_softmax)}, {NAME(softmax_backward), NAME(log_softmax_backward)},
    NAME(logsumexp), NAME(logsumexp_backward), NAME(cross_entropy)};
#endif
