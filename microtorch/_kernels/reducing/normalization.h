/* Layer and RMS normalisation, as kernels for lines.pyx. They decline a line whose squares are out of range. */
#ifndef T
#include "lines.h"

enum { MOST_STANDARDIZED = 32 }; /* lines in a block */

typedef struct {
    const char *weight, *bias; /* with an element for each position, or null */
    char *sums; /* backward: for each task, a row towards the weight's gradient and one towards the bias's */
    double eps;
    int centred;
} LayerSettings;

typedef struct {
    LineKernel forward, backward;
} LayerKernels;

#define TEMPLATE "reducing/normalization.h"
#include "simd/variants.h"
static const LayerKernels *const layer_kernels[][2] = VARIANTS(&kernels);

#else
#include "bundles.h"

/* A mean rounded to T can be further from the true one than the elements are, so the offset makes up for the rest. */
typedef struct {
    T mean, scale, offset;
} NAME(Standardizer);
#define STANDARD vfma(LOAD(x) - m.mean, splat(m.scale), splat(m.offset))

/* Each step is taken for all lines before the next, so that short lines do not wait on their own last step. */
KERNEL int NAME(measure)(const LineBlock *block, NAME(Standardizer) *found) {
    const LayerSettings s = *(const LayerSettings *)block->settings;
    T roughs[MOST_STANDARDIZED], sums[MOST_STANDARDIZED][2];
    EACH_BUNDLE_LYING(0) {
        const Strip x = STRIP(0);
        DEVIATIONS(x, 0, plain, squares)
        roughs[b.first] = 0, sums[b.first][0] = s.centred ? plain[0][0] : 0, sums[b.first][1] = squares[0][0];
    }
    if (s.centred) EACH_BUNDLE_LYING(0) {
        if (IS_WELL_CENTRED(sums[b.first][0], sums[b.first][1])) continue;
        const Strip x = STRIP(0);
        const T rough = roughs[b.first] = sums[b.first][0] / block->length;
        DEVIATIONS(x, rough, plain, squares)
        sums[b.first][0] = plain[0][0], sums[b.first][1] = squares[0][0];
    }
    const double share = 1.0 / block->length;
    for (ptrdiff_t j = 0; j < block->lines; j++) {
        const double error = (double)sums[j][0] / block->length;
        const double padded = (sums[j][1] - sums[j][0] * error) * share + s.eps;
        if (!(padded >= LEAST_MEAN_SQUARE && padded < INFINITY)) return 0;
        const T mean = roughs[j] + error, scale = 1 / sqrt(padded);
        found[j] = (NAME(Standardizer)){mean, scale, -((roughs[j] - mean) + error) * scale};
    }
    return 1;
}

#define WEIGHTED(value) (s.weight ? (value) * BY_POSITION(s.weight) : (value))

KERNEL int NAME(forward)(const LineBlock *block) {
    const LayerSettings s = *(const LayerSettings *)block->settings;
    NAME(Standardizer) found[MOST_STANDARDIZED];
    if (!NAME(measure)(block, found)) return 0;
    EACH_BUNDLE_LYING(0) {
        const Strip x = STRIP(0), out = STRIP(1);
        const NAME(Standardizer) m = found[b.first];
        if (s.weight && s.bias) EACH_VECTOR(STORE(out, vfma(STANDARD, BY_POSITION(s.weight), BY_POSITION(s.bias))))
        else EACH_VECTOR(STORE(out, s.bias ? STANDARD + BY_POSITION(s.bias) : WEIGHTED(STANDARD)))
    }
    return 1;
}

/* Measuring a line again brings it into the cache for the rest. */
KERNEL int NAME(backward)(const LineBlock *block) {
    const LayerSettings s = *(const LayerSettings *)block->settings;
    const ptrdiff_t row = block->length * sizeof(T);
    const Strip to_weight = {s.sums + 2 * row * block->task, 4 * VECTOR_BYTES};
    const Strip to_bias = {to_weight.data + row, 4 * VECTOR_BYTES};
    const double share = 1.0 / block->length;
    NAME(Standardizer) found[MOST_STANDARDIZED];
    T slopes[MOST_STANDARDIZED], shifts[MOST_STANDARDIZED];
    if (!NAME(measure)(block, found)) return 0;
    if (block->starts_task) memset(to_weight.data, 0, 2 * row);
    EACH_BUNDLE_LYING(0) {
        const Strip x = STRIP(0), grad = STRIP(1);
        const NAME(Standardizer) m = found[b.first];
        TWO_SUMS(total, along,
            const V g = LOAD(grad), standard = PADDED(STANDARD, splat(0)), weighted = WEIGHTED(g);
            total[k] += weighted, along[k] = vfma(weighted, standard, along[k]);
            STORE(to_weight, vfma(g, standard, LOAD(to_weight))), STORE(to_bias, g + LOAD(to_bias)))
        slopes[b.first] = -along[0][0] * share, shifts[b.first] = s.centred ? total[0][0] * share : 0;
    }
    EACH_BUNDLE_LYING(0) {
        const Strip x = STRIP(0), grad = STRIP(1), out = STRIP(2);
        const NAME(Standardizer) m = found[b.first];
        const T slope = slopes[b.first], shift = shifts[b.first];
        EACH_VECTOR(STORE(out, vfma(STANDARD, splat(slope), WEIGHTED(LOAD(grad)) - shift) * m.scale))
    }
    return 1;
}

static const LayerKernels NAME(kernels) = {NAME(forward), NAME(backward)};
#endif
