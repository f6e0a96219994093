/* Moving blocks of elements. Pitches are the bytes from one row to the next. */
#ifndef T
#include <stddef.h>

typedef struct {
    /* to[i][j] = from[j][i]. It moves bits alone, so it serves any type of this width. */
    void (*transpose)(char *to, ptrdiff_t to_pitch, const char *from, ptrdiff_t pitch, ptrdiff_t rows, ptrdiff_t columns);
    void (*add)(char *to, const char *from, ptrdiff_t count);
} MovingKernels;

#define TEMPLATE "moving/moving.h"
#include "simd/variants.h"
static const MovingKernels *const moving_kernels[][2] = VARIANTS(&kernels);

#else
INLINE void NAME(tile)(T *to, ptrdiff_t to_pitch, const T *from, ptrdiff_t pitch, ptrdiff_t rows, ptrdiff_t columns) {
    V tile[W];
    UNROLL for (int j = 0; j < W; j++) tile[j] = j < columns ? vload_n((const char *)from + j * pitch, rows) : splat(0);
    vtranspose(tile);
    UNROLL for (int i = 0; i < W; i++) if (i < rows) vstore_n((char *)to + i * to_pitch, tile[i], columns);
}

KERNEL void NAME(transpose)(
    char *to, ptrdiff_t to_pitch, const char *from, ptrdiff_t pitch, ptrdiff_t rows, ptrdiff_t columns) {
    for (ptrdiff_t i = 0; i < rows; i += W)
        for (ptrdiff_t j = 0; j < columns; j += W) {
            T *corner = (T *)(to + i * to_pitch) + j;
            const T *source = (const T *)(from + j * pitch) + i;
            if (i + W <= rows && j + W <= columns)
                NAME(tile)(corner, to_pitch, source, pitch, W, W);
            else
                NAME(tile)(corner, to_pitch, source, pitch, rows - i, columns - j);
        }
}

/* Rows are often a few elements long and met again at once, which masked stores would make twice as slow. */
KERNEL void NAME(add)(char *to, const char *from, ptrdiff_t count) {
    for (; count >= W; count -= W, to += VECTOR_BYTES, from += VECTOR_BYTES) vstore(to, vload(to) + vload(from));
    for (ptrdiff_t i = 0; i < count; i++) ((T *)to)[i] += ((const T *)from)[i];
}

static const MovingKernels NAME(kernels) = {NAME(transpose), NAME(add)};
#endif
