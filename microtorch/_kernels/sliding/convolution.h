/* The vector kernels of convolution. All but the stencil's work on buffers in which a pixel's channels are adjacent. */
#ifndef T
#include "products/contract.h"

/* Evenly spaced pixels of an array, and where each lies in a buffer. The buffer holds whole vectors of channels. */
typedef struct {
    char *array;
    ptrdiff_t count, step, channels, channel_stride;
    char *buffer;
    const ptrdiff_t *places;
    const char *bias; /* is added on the way to the array; may be null */
} PixelRun;

/* Small squares of pixels, and their 16 components in Winograd's method. All distances are in bytes. */
typedef struct {
    char *pixels;
    const ptrdiff_t *places; /* of each square's first pixel */
    ptrdiff_t count, down, across, channel_bytes;
    char *components;
    ptrdiff_t pitch, component_pitch; /* from one square to the next, and from one component to the next */
    ptrdiff_t top, left;              /* how many first rows and columns of taps are another piece's, and so left out */
} SquareRun;

/* Taps whose inputs are as far apart as the vectors of a strip of results, from `offset` in the buffer. */
typedef struct {
    ptrdiff_t offset, length;
} TapChain;

/* One part of the planes of a group: see stencils.pxd. All distances are in bytes. */
typedef struct {
    int storage, stride, along_rows;
    ptrdiff_t inputs, outputs, taps;               /* channels, and weights for each output */
    ptrdiff_t x_rows, x_columns, x_row, x_channel; /* what is read */
    char *buffer;
    ptrdiff_t buffer_row, buffer_channel, even_at, odd_at; /* where that goes, and its first two columns */
    ptrdiff_t window_row;
    const TapChain *chains;
    ptrdiff_t chain_count;
    ptrdiff_t rows, columns, y_row, y_channel; /* what is written */
} Stencil;

enum { TALLEST_STRIP = 8, LONGEST_CHAIN = 4 }; /* their sums and weights leave a few of 16 registers for the inputs */

typedef int (*PixelKernel)(const PixelRun *); /* returns whether it wrote an element that is not finite */
typedef void (*SquareKernel)(const SquareRun *);

typedef struct {
    PixelKernel read[3], write[3]; /* by storage */
    /* A sweep of tiles one vector wide, in which each element of A is a whole vector too: a lane is a group. */
    void (*sweep_lanes)(const Tile *, ptrdiff_t rows, int unused);
    SquareKernel from_inputs, from_gradients, from_taps, to_outputs, to_taps;
    void (*apply_stencil)(const Stencil *, const char *x, char *y, const char *weights, const char *bias);
    int (*gather)(int storage, char *to, const char *from, const ptrdiff_t *offsets, ptrdiff_t count);
} ConvolutionKernels;

enum { LANE_ROWS = 9 }; /* of a tile: enough sums in flight, and the number of taps in the commonest kernel */

#define TEMPLATE "sliding/convolution.h"
#include "simd/variants.h"
static const ConvolutionKernels *const convolution_kernels[][2] = VARIANTS(&kernels);

#else
#include "simd/convert.h"

#include "pixels.h"
#include "stencils.h"
#include "winograd.h"

INLINE void NAME(tile_of_lanes)(const Tile *t, const ptrdiff_t *a_rows, const ptrdiff_t *c_rows, const int tall) {
    const char *a[LANE_ROWS], *b = t->b;
    const ptrdiff_t *step = t->a_steps, *const end = step + t->depth, b_step = t->b_step;
    V sums[LANE_ROWS];
    UNROLL for (int i = 0; i < LANE_ROWS; i++) a[i] = t->a + a_rows[i < tall ? i : 0], sums[i] = (V){0};
    do {
        const V right = vload(b);
        UNROLL for (int i = 0; i < LANE_ROWS; i++) {
            __asm__("" : "+r"(a[i])); /* or GCC reloads the rows' offsets at each step, and loads are what limit this */
            sums[i] = vfma(vload(a[i] + *step), right, sums[i]);
        }
        b += b_step;
    } while (++step != end);
    char *const c = t->c;
    if (t->addend) {
        UNROLL for (int i = 0; i < LANE_ROWS; i++) if (i < tall) sums[i] += vload(c + c_rows[i]);
    }
    UNROLL for (int i = 0; i < LANE_ROWS; i++) if (i < tall) vstore(c + c_rows[i], sums[i]);
}

KERNEL void NAME(sweep_lanes)(const Tile *t, ptrdiff_t rows, int unused) {
    const ptrdiff_t *a_rows = t->a_rows, *c_rows = t->c_rows;
    if (t->depth == 1 && t->addend) { /* one tap of a depthwise input's gradient */
        const V weight = vload(t->b);
        const char *a = t->a + t->a_steps[0];
        char *c = t->c;
        _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < rows; i++)
            vstore(c + c_rows[i], vfma(vload(a + a_rows[i]), weight, vload(c + c_rows[i])));
        return;
    }
    for (; rows >= LANE_ROWS; rows -= LANE_ROWS, a_rows += LANE_ROWS, c_rows += LANE_ROWS)
        NAME(tile_of_lanes)(t, a_rows, c_rows, LANE_ROWS);
    if (rows) NAME(tile_of_lanes)(t, a_rows, c_rows, rows);
}

static const ConvolutionKernels NAME(kernels) = {
#if BITS == 32
    {NAME(read_native), NAME(read_float16), NAME(read_bfloat16)},
    {NAME(write_native), NAME(write_float16), NAME(write_bfloat16)},
#else
    {NAME(read_native)}, {NAME(write_native)},
#endif
    NAME(sweep_lanes),
    NAME(from_inputs), NAME(from_gradients), NAME(from_taps), NAME(to_outputs), NAME(to_taps),
    NAME(apply_stencil), NAME(gather)};
#endif
