/* Convolution for groups with few outputs, where a GEMM would spend its time packing. A vector lies along a row. */
#ifndef T
#include <stddef.h>

#include "evens.h"

/* One plane of results and its windows: tap k of window (i, j) is at x + taps[k] + i * x_row + j * x_column. */
typedef struct {
    ptrdiff_t rows, columns, count;
    const ptrdiff_t *taps;
    ptrdiff_t x_row, x_column, row, column; /* bytes; the last two are the plane's */
} Stencil;

enum { STENCIL_BLOCK = 5 }; /* rows or taps in flight */

typedef struct {
    /* plane[i, j] = bias + sum(weights[k] * x[k, i, j]); the bias may be null */
    void (*apply)(const Stencil *, char *plane, const char *x, const char *weights, const char *bias);
    /* totals[k] += sum(plane[i, j] * x[k, i, j]), for at most STENCIL_BLOCK taps and adjacent columns */
    void (*correlate)(const Stencil *, double *totals, const char *x, const char *plane);
} StencilKernels;

#define TEMPLATE "sliding/stencils.h"
#include "simd/variants.h"
static const StencilKernels *const stencil_kernels[][2] = VARIANTS(&kernels);

#else
/* Calls `function` with the distance between windows as a constant where that is 1 or 2 elements, else with 0. */
#define BY_SPACING(function, s, ...) \
    if (s->x_column == sizeof(T)) function(1, *s, __VA_ARGS__); \
    else if (s->x_column == 2 * sizeof(T)) function(2, *s, __VA_ARGS__); \
    else function(0, *s, __VA_ARGS__)

/* One tap of n <= W windows, then zeros. */
INLINE V NAME(tap)(const int spacing, const char *from, ptrdiff_t x_column, ptrdiff_t n) {
    if (spacing == 1) return vload_n(from, n);
    if (spacing == 2)
        return EVENS(vload_n(from, 2 * n - 1), 2 * n > W ? vload_n(from + VECTOR_BYTES, 2 * n - 1 - W) : (V){0});
    V v = {0};
    for (int i = 0; i < n; i++) v[i] = *(const T *)(from + i * x_column);
    return v;
}

INLINE void NAME(apply_spaced)(const int spacing, const Stencil s, char *plane, const char *x, const T *weights,
                               T bias) {
    for (ptrdiff_t i = 0; i < s.rows; i += STENCIL_BLOCK)
        for (ptrdiff_t j = 0; j < s.columns; j += W) {
            const ptrdiff_t n = MIN(s.columns - j, W);
            const char *from[STENCIL_BLOCK];
            V sums[STENCIL_BLOCK];
            UNROLL for (int r = 0; r < STENCIL_BLOCK; r++)
                from[r] = x + MIN(i + r, s.rows - 1) * s.x_row + j * s.x_column, sums[r] = splat(bias);
            for (ptrdiff_t k = 0; k < s.count; k++) {
                UNROLL for (int r = 0; r < STENCIL_BLOCK; r++)
                    sums[r] = vfma(splat(weights[k]), NAME(tap)(spacing, from[r] + s.taps[k], s.x_column, n), sums[r]);
            }
            UNROLL for (int r = 0; r < STENCIL_BLOCK; r++) {
                char *to = plane + MIN(i + r, s.rows - 1) * s.row + j * s.column;
                T lanes[W];
                vstore(lanes, sums[r]);
                if (s.column == sizeof(T)) vstore_n(to, sums[r], n);
                else for (int lane = 0; lane < n; lane++) *(T *)(to + lane * s.column) = lanes[lane];
            }
        }
}

INLINE void NAME(correlate_spaced)(const int spacing, const Stencil s, double *totals, const char *x,
                                   const char *plane) {
    ptrdiff_t taps[STENCIL_BLOCK];
    V sums[STENCIL_BLOCK];
    UNROLL for (int k = 0; k < STENCIL_BLOCK; k++) taps[k] = s.taps[MIN(k, s.count - 1)], sums[k] = (V){0};
    for (ptrdiff_t j = 0; j < s.columns; j += W) {
        const ptrdiff_t n = MIN(s.columns - j, W);
        for (ptrdiff_t i = 0; i < s.rows; i++) {
            const V values = vload_n((const T *)(plane + i * s.row) + j, n);
            const char *from = x + i * s.x_row + j * s.x_column;
            UNROLL for (int k = 0; k < STENCIL_BLOCK; k++)
                sums[k] = vfma(values, NAME(tap)(spacing, from + taps[k], s.x_column, n), sums[k]);
        }
        if (j + W >= s.columns || j % (8 * W) == 7 * W) { /* pass to double often enough for a plane of any width */
            UNROLL for (int k = 0; k < STENCIL_BLOCK; k++) totals[k] += vsum(sums[k]), sums[k] = (V){0};
        }
    }
}

KERNEL void NAME(apply)(const Stencil *s, char *plane, const char *x, const char *weights, const char *bias) {
    BY_SPACING(NAME(apply_spaced), s, plane, x, (const T *)weights, bias ? *(const T *)bias : 0);
}

KERNEL void NAME(correlate)(const Stencil *s, double *totals, const char *x, const char *plane) {
    BY_SPACING(NAME(correlate_spaced), s, totals, x, plane);
}

static const StencilKernels NAME(kernels) = {NAME(apply), NAME(correlate)};
#endif
