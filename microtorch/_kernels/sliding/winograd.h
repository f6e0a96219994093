/* The transforms of Winograd's F(2x2, 3x3), on a strip of tiles along one row of an image. A vector lies along
 * channels, so pixels pass through a transposed buffer on their way in and out. */
#ifndef T
#include <stddef.h>

enum { STRIP_TILES = 16, STRIP_COLUMNS = 2 * STRIP_TILES + 2 };

/* Component s (of 16) of tile t, for channel c, is element s * component_pitch + t * channels + c of `components`. */
typedef struct {
    char *image; /* one sample: (channels, height, width) */
    ptrdiff_t channels, height, width;
    ptrdiff_t top, left, tiles; /* where the first tile starts, which may be outside the image */
    char *components;
    ptrdiff_t component_pitch;
    const char *bias; /* may be null */
} Strip;

typedef int (*StripKernel)(const Strip *); /* returns whether it wrote a pixel that is not finite */
typedef struct {
    StripKernel from_inputs, from_gradients, to_outputs;
} WinogradKernels;

#define TEMPLATE "sliding/winograd.h"
#include "simd/variants.h"
static const WinogradKernels *const winograd_kernels[][2] = VARIANTS(&kernels);

#else
#define PIXEL(s, channel, row, column) ((T *)(s).image + ((channel) * (s).height + (row)) * (s).width + (column))
#define COMPONENT(s, i, j, tile, channel) \
    ((T *)(s).components + (4 * (i) + (j)) * (s).component_pitch + (tile) * (s).channels + (channel))

/* One row of the strip for the channels from `channel` on, with zeros outside the image. */
INLINE void NAME(read_row)(const Strip s, V *cells, ptrdiff_t channel, ptrdiff_t row, ptrdiff_t columns) {
    ptrdiff_t j = 0;
    const ptrdiff_t end = row < 0 || row >= s.height ? 0 : MIN(columns, s.width - s.left);
    for (; j < MIN(-s.left, columns); j++) cells[j] = (V){0};
    for (; j < end; j = MIN(j + W, end)) {
        V square[W];
        UNROLL for (int c = 0; c < W; c++)
            square[c] = vload_n(PIXEL(s, MIN(channel + c, s.channels - 1), row, s.left + j), end - j);
        vtranspose(square);
        UNROLL for (int i = 0; i < W; i++) cells[j + i] = square[i];
    }
    for (; j < columns; j++) cells[j] = (V){0};
}

/* In one dimension: four inputs, or the gradients of two outputs, to four components. */
INLINE void NAME(spread)(const int size, const V *d, V *to) {
    if (size == 4) to[0] = d[0] - d[2], to[1] = d[1] + d[2], to[2] = d[2] - d[1], to[3] = d[1] - d[3];
    else to[0] = d[0], to[1] = d[0] + d[1], to[2] = d[0] - d[1], to[3] = -d[1];
}

INLINE int NAME(from_pixels)(const int size, const Strip s) {
    V cells[4][STRIP_COLUMNS + W];
    for (ptrdiff_t channel = 0; channel < s.channels; channel += W) {
        for (int i = 0; i < size; i++) NAME(read_row)(s, cells[i], channel, s.top + i, 2 * s.tiles + size - 2);
        for (ptrdiff_t tile = 0; tile < s.tiles; tile++) {
            V across[4][4], column[4], down[4];
            UNROLL for (int i = 0; i < size; i++) NAME(spread)(size, cells[i] + 2 * tile, across[i]);
            UNROLL for (int j = 0; j < 4; j++) {
                UNROLL for (int i = 0; i < size; i++) column[i] = across[i][j];
                NAME(spread)(size, column, down);
                UNROLL for (int i = 0; i < 4; i++)
                    vstore_n(COMPONENT(s, i, j, tile, channel), down[i], s.channels - channel);
            }
        }
    }
    return 0;
}

KERNEL int NAME(from_inputs)(const Strip *s) { return NAME(from_pixels)(4, *s); }
KERNEL int NAME(from_gradients)(const Strip *s) { return NAME(from_pixels)(2, *s); }

KERNEL int NAME(to_outputs)(const Strip *strip) {
    const Strip s = *strip;
    const ptrdiff_t columns = MIN(2 * s.tiles, s.width - s.left);
    V cells[2][STRIP_COLUMNS], poison = {0};
    for (ptrdiff_t channel = 0; channel < s.channels; channel += W) {
        const ptrdiff_t n = MIN(s.channels - channel, W);
        const V bias = s.bias ? vload_n((const T *)s.bias + channel, n) : (V){0};
        for (ptrdiff_t tile = 0; tile < s.tiles; tile++) {
            V rows[2][4];
            UNROLL for (int j = 0; j < 4; j++) {
                V m[4];
                UNROLL for (int i = 0; i < 4; i++) m[i] = vload_n(COMPONENT(s, i, j, tile, channel), n);
                rows[0][j] = m[0] + m[1] + m[2], rows[1][j] = m[1] - m[2] - m[3];
            }
            UNROLL for (int i = 0; i < 2; i++) {
                const V *m = rows[i], first = m[0] + m[1] + m[2] + bias, second = m[1] - m[2] - m[3] + bias;
                cells[i][2 * tile] = first, cells[i][2 * tile + 1] = second;
                poison += (first + second) * 0;
            }
        }
        for (ptrdiff_t i = 0; i < MIN(2, s.height - s.top); i++)
            for (ptrdiff_t j = 0; j < columns; j += W) {
                V square[W];
                UNROLL for (int k = 0; k < W; k++) square[k] = cells[i][MIN(j + k, columns - 1)];
                vtranspose(square);
                UNROLL for (int c = 0; c < W; c++)
                    if (c < n) vstore_n(PIXEL(s, channel + c, s.top + i, s.left + j), square[c], columns - j);
            }
    }
    return vsum(poison) != 0;
}

static const WinogradKernels NAME(kernels) = {NAME(from_inputs), NAME(from_gradients), NAME(to_outputs)};
#endif
