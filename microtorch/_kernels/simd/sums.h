/* Sums that stay accurate over any length: short runs add in T, and their totals in double. */
#ifndef T
#include <stddef.h>

typedef struct {
    double (*along)(const char *x, ptrdiff_t count);
    /* totals[j] = the sum of column j, over rows that start `pitch` bytes apart */
    void (*down)(double *totals, const char *x, ptrdiff_t rows, ptrdiff_t pitch, ptrdiff_t columns);
} SumKernels;

enum { SHORT_RUN = 16 };

#define TEMPLATE "sums.h"
#include "variants.h"
static const SumKernels *const sum_kernels[][2] = VARIANTS(&kernels);

#else
#define VD NAME(VD)
typedef double VD __attribute__((vector_size(W * sizeof(double))));

KERNEL double NAME(along)(const char *data, ptrdiff_t count) {
    const T *x = (const T *)data;
    double total = 0;
    for (ptrdiff_t start = 0; start < count; start += 4 * W * SHORT_RUN) {
        const ptrdiff_t end = MIN(count, start + 4 * W * SHORT_RUN);
        V run[4] = {{0}};
        ptrdiff_t i = start;
        for (; i + 4 * W <= end; i += 4 * W) {
            UNROLL for (int j = 0; j < 4; j++) run[j] += vload(x + i + j * W);
        }
        for (; i < end; i += W) run[0] += vload_n(x + i, end - i);
        total += vsum((run[0] + run[1]) + (run[2] + run[3]));
    }
    return total;
}

KERNEL void NAME(down)(double *totals, const char *x, ptrdiff_t rows, ptrdiff_t pitch, ptrdiff_t columns) {
    memset(totals, 0, (columns + W - 1) / W * sizeof(VD));
    for (ptrdiff_t start = 0; start < rows; start += SHORT_RUN)
        for (ptrdiff_t j = 0; j < columns; j += W) {
            V run = {0};
            for (ptrdiff_t i = start; i < MIN(rows, start + SHORT_RUN); i++)
                run += vload_n((const T *)(x + i * pitch) + j, columns - j);
            VD total;
            memcpy(&total, totals + j, sizeof total);
            total += __builtin_convertvector(run, VD);
            memcpy(totals + j, &total, sizeof total);
        }
}

static const SumKernels NAME(kernels) = {NAME(along), NAME(down)};
#endif
