/* The products of many tiny matrices, one in each lane. batches.pyx packs them, and stores the results. */
#ifndef T
#include <stddef.h>

/* Each element of the three C-ordered matrices is a run of BATCH_LANES values. */
typedef void (*BatchKernel)(char *c, const char *a, const char *b, ptrdiff_t m, ptrdiff_t k, ptrdiff_t n);

enum { BATCH_LANES = 32 }; /* two of the widest vectors, which gives two sums in flight */

#define WITH_INTEGERS
#define TEMPLATE "products/batches.h"
#include "simd/variants.h"
static const BatchKernel batch_kernels[][4] = VARIANTS(multiply);

#else
KERNEL void NAME(multiply)(char *c, const char *a, const char *b, ptrdiff_t m, ptrdiff_t k, ptrdiff_t n) {
    const ptrdiff_t pitch = BATCH_LANES * sizeof(T);
    for (ptrdiff_t at = 0; at < pitch; at += 2 * VECTOR_BYTES)
        for (ptrdiff_t i = 0; i < m; i++)
            for (ptrdiff_t j = 0; j < n; j++) {
                const char *x = a + i * k * pitch + at, *y = b + j * pitch + at;
                V sum[2] = {{0}};
                for (ptrdiff_t step = 0; step < k; step++, x += pitch, y += n * pitch)
                    UNROLL for (int v = 0; v < 2; v++)
                        sum[v] = vfma(vload(x + v * VECTOR_BYTES), vload(y + v * VECTOR_BYTES), sum[v]);
                UNROLL for (int v = 0; v < 2; v++) vstore(c + (i * n + j) * pitch + at + v * VECTOR_BYTES, sum[v]);
            }
}
#endif
