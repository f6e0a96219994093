/* Running sums and products, and the gradients of products, as kernels for lines.pyx. Floats accumulate in double. */
#ifndef T
#include "lines.h"

typedef struct {
    int multiplies, backwards;
} ScanSettings;

typedef struct {
    LineKernel scan, cumprod_backward, prod_backward;
} ScanKernels;

/* Scans lines whose positions are adjacent. Each total waits for the last, so `at_once` elements are joined first. */
#define SCAN_EACH_LINE(Element, Total, operator, at_once) \
    for (ptrdiff_t j = 0; j < block->lines; j++) { \
        const ptrdiff_t length = block->length, start = s.backwards ? length - 1 : 0, step = s.backwards ? -1 : 1; \
        const Element *x = (const Element *)(block->planes[0].data + j * block->planes[0].pitch) + start; \
        Element *out = (Element *)(block->planes[1].data + j * block->planes[1].pitch) + start; \
        Total total = s.multiplies; \
        ptrdiff_t left = length; \
        for (; left >= at_once; left -= at_once, x += at_once * step, out += at_once * step) { \
            const Total before = total; \
            Total part = 0; \
            _Pragma("GCC unroll 4") for (int i = 0; i < at_once; i++) { \
                part = i ? part operator x[i * step] : x[0]; \
                out[i * step] = total = before operator part; \
            } \
        } \
        for (; left > 0; left--, x += step, out += step) *out = total = total operator *x; \
    }

static int scan_integers(const LineBlock *block) {
    const ScanSettings s = *(const ScanSettings *)block->settings;
    if (s.multiplies) SCAN_EACH_LINE(uint64_t, uint64_t, *, 1) else SCAN_EACH_LINE(uint64_t, uint64_t, +, 1)
    return 1;
}

#define TEMPLATE "reducing/scans.h"
#include "simd/variants.h"
static const ScanKernels *const scan_kernels[][2] = VARIANTS(&kernels);

#else
#include "bundles.h"

/* The same strip, from its last step to its first. */
#define REVERSED(strip) ((Strip){strip.data + (b.steps - 1) * strip.stride, -strip.stride})

KERNEL int NAME(scan)(const LineBlock *block) {
    const ScanSettings s = *(const ScanSettings *)block->settings;
    if (!block->across) {
        enum { AT_ONCE = BITS == 32 ? 4 : 1 }; /* float64 has no digits or range to spare for another order */
        if (s.multiplies) SCAN_EACH_LINE(T, double, *, AT_ONCE) else SCAN_EACH_LINE(T, double, +, AT_ONCE)
        return 1;
    }
    EACH_BUNDLE_LYING(1) {
        const Strip x = s.backwards ? REVERSED(STRIP(0)) : STRIP(0), out = s.backwards ? REVERSED(STRIP(1)) : STRIP(1);
        WideLanes totals[4];
        EACH_OF_FOUR totals[k] = NAME(in_double)(splat(s.multiplies));
#define SCAN(assignment) EACH_VECTOR( \
            const WideLanes v = NAME(in_double)(LOAD(x)); \
            EACH_PART totals[k].part[h] assignment v.part[h]; \
            STORE(out, NAME(from_double)(totals[k])))
        if (s.multiplies) SCAN(*=) else SCAN(+=)
    }
    return 1;
}

/* Neither gradient divides by an element, which may be zero. Both start from the products of the elements before. */
KERNEL int NAME(cumprod_backward)(const LineBlock *block) {
    for (ptrdiff_t j = 0; j < block->lines; j++) {
        const T *x = (const T *)LINE_OF(0, j), *grad = (const T *)LINE_OF(1, j);
        T *out = (T *)LINE_OF(2, j);
        double before = 1, after = grad[block->length - 1];
        for (ptrdiff_t i = 0; i < block->length; i++) out[i] = before, before *= x[i];
        for (ptrdiff_t i = block->length - 1; i > 0; i--) {
            out[i] *= after;
            after = VECTOR_BYTES > 16 ? __builtin_fma(after, x[i], grad[i - 1]) : after * x[i] + grad[i - 1];
        }
        out[0] = after;
    }
    return 1;
}

/* The order of factors does not matter, so each lane of a line is scanned by itself, and times all the others. */
KERNEL int NAME(prod_backward)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0), out = STRIP(2);
        LOAD_FOR_LINES(grad, 1);
        WideLanes before[4], after[4];
        EACH_OF_FOUR before[k] = NAME(in_double)(splat(1)), after[k] = NAME(in_double)(grad[k]);
#define TAKE_IN(products) \
        const WideLanes v = NAME(in_double)(PADDED(LOAD(x), splat(1))); \
        EACH_PART products[k].part[h] *= v.part[h]
        EACH_VECTOR(STORE(out, NAME(from_double)(before[k])); TAKE_IN(before))
        if (!b.across) {
            double own[LANES], others[LANES], running = grad[0][0];
            memcpy(own, before, sizeof own);
            for (int lane = 0; lane < LANES; lane++) others[lane] = running, running *= own[lane];
            running = 1;
            for (int lane = LANES - 1; lane >= 0; lane--) others[lane] *= running, running *= own[lane];
            memcpy(after, others, sizeof others);
        }
        for (ptrdiff_t i = b.steps - 1; i >= 0; i--) EACH_OF_FOUR {
            const ptrdiff_t n = i < b.whole ? W : b.left - k * W;
            if (n <= 0) continue;
            WideLanes slope = NAME(in_double)(LOAD(out));
            EACH_PART slope.part[h] *= after[k].part[h];
            STORE(out, NAME(from_double)(slope));
            TAKE_IN(after);
        }
    }
    return 1;
}

static const ScanKernels NAME(kernels) = {NAME(scan), NAME(cumprod_backward), NAME(prod_backward)};
#endif
