/* Padding and max pooling, one plane at a time. Indices are integers as wide as the elements. */
#ifndef T
#include <stddef.h>

#include "evens.h"

/* Element k of window i is at i * stride + k * dilation - padding, among `extent` elements. */
typedef struct {
    ptrdiff_t extent, windows, size, stride, dilation, padding;
} Slide;

typedef struct {
    Slide down, across;
    const char *begin, *end; /* of the whole input, any of which may be read */
    ptrdiff_t pitch;         /* pad: elements from one row of the input to the next */
    double fill;
} Planes;

typedef void (*PlaneKernel)(const Planes *, char *out, const char *x, char *indices);
typedef struct {
    PlaneKernel pad; /* to `windows` elements along each axis, of which `padding` come first */
    PlaneKernel max_pool, unpool;
} PlaneKernels;

static inline int in_pairs(Slide s) {
    return s.size == 2 && s.stride == 2 && s.dilation == 1 && s.padding == 0 && 2 * s.windows <= s.extent;
}

#define TEMPLATE "sliding/planes.h"
#include "simd/variants.h"
static const PlaneKernels *const plane_kernels[][2] = VARIANTS(&kernels);

#else
#define INDEX __typeof__(((VI){0})[0])

KERNEL void NAME(pad)(const Planes *p, char *out, const char *x, char *unused) {
    const ptrdiff_t width = p->across.windows, size = p->down.windows * width;
    const ptrdiff_t rows = p->down.extent, columns = p->across.extent, pitch = p->pitch;
    const V fill = splat(p->fill);
    for (ptrdiff_t i = 0; i < size; i += W) vstore_n((T *)out + i, fill, size - i);
    T *to = (T *)out + p->down.padding * width + p->across.padding;
    for (ptrdiff_t row = 0; row < rows; row++, to += width)
        for (ptrdiff_t j = 0; j < columns; j += W)
            vstore_n(to + j, vload_n((const T *)x + row * pitch + j, columns - j), columns - j);
}

/* Elements `stride` apart. Lanes that are not `wanted` hold anything. */
INLINE V NAME(spaced)(const Planes *p, const T *from, ptrdiff_t stride, VI wanted) {
    if (stride <= 2 && from >= (const T *)p->begin && from + stride * W <= (const T *)p->end)
        return stride == 1 ? vload(from) : EVENS(vload(from), vload(from + W));
    V v = {0};
    for (int i = 0; i < W; i++)
        if (wanted[i]) v[i] = from[i * stride];
    return v;
}

/* The usual pooling, over 2 by 2 windows that tile the plane, has no borders to mind. */
INLINE void NAME(max_of_four)(const Planes p, T *out, const T *x, T *indices) {
    for (ptrdiff_t j = 0; j < p.across.windows; j += W) {
        const ptrdiff_t n = MIN(p.across.windows - j, W);
        for (ptrdiff_t i = 0; i < p.down.windows; i++) {
            V best = {0};
            VI where = {0};
            UNROLL for (int a = 0; a < 2; a++) {
                const ptrdiff_t start = (2 * i + a) * p.across.extent + 2 * j;
                const V low = vload_n(x + start, 2 * n), high = 2 * n > W ? vload_n(x + start + W, 2 * n - W) : low;
                UNROLL for (int b = 0; b < 2; b++) {
                    const V value = b ? ODDS(low, high) : EVENS(low, high);
                    const VI better = a + b ? (value > best) | (value != value) : (VI){0} - 1;
                    best = vselect(better, value, best);
                    where = (VI)vselect(better, (V)((VI){0} + (INDEX)(start + b)), (V)where);
                }
            }
            vstore_n(out + i * p.across.windows + j, best, n);
            vstore_n(indices + i * p.across.windows + j, (V)(where + 2 * (VI){EACH_PAIR(EVEN_LANE, ODD_LANE)}), n);
        }
    }
}

/* Each lane takes one window of a row. It keeps the first of equals, or the last NaN, as PyTorch does. */
KERNEL void NAME(max_pool)(const Planes *planes, char *out, const char *x, char *indices) {
    const Planes p = *planes;
    if (in_pairs(p.down) && in_pairs(p.across)) {
        NAME(max_of_four)(p, (T *)out, (const T *)x, (T *)indices);
        return;
    }
    for (ptrdiff_t j = 0; j < p.across.windows; j += W) {
        const ptrdiff_t n = MIN(p.across.windows - j, W), left = j * p.across.stride - p.across.padding;
        const VI lanes = ((VI){EACH_PAIR(EVEN_LANE, ODD_LANE)} & vfirst(n)) * (INDEX)p.across.stride;
        const VI first_columns = lanes + (INDEX)left;
        for (ptrdiff_t i = 0; i < p.down.windows; i++) {
            V best = splat(-INFINITY);
            VI where = (VI){0} - 1;
            for (ptrdiff_t a = 0; a < p.down.size; a++) {
                const ptrdiff_t row = i * p.down.stride + a * p.down.dilation - p.down.padding;
                if (row < 0 || row >= p.down.extent) continue;
                const ptrdiff_t start = row * p.across.extent;
                for (ptrdiff_t b = 0, shift = 0; b < p.across.size; b++, shift += p.across.dilation) {
                    const VI columns = first_columns + (INDEX)shift;
                    const VI inside = (columns >= 0) & (columns < (INDEX)p.across.extent);
                    const T *from = (const T *)x + start + left + shift;
                    const V value = NAME(spaced)(&p, from, p.across.stride, inside & vfirst(n));
                    const VI better = inside & ((value > best) | (value != value) | (where < 0));
                    best = vselect(better, value, best);
                    where = (VI)vselect(better, (V)(columns + (INDEX)start), (V)where);
                }
            }
            vstore_n((T *)out + i * p.across.windows + j, best, n);
            vstore_n((T *)indices + i * p.across.windows + j, (V)where, n);
        }
    }
}

KERNEL void NAME(unpool)(const Planes *p, char *out, const char *values, char *indices) {
    const size_t size = p->down.extent * p->across.extent, count = p->down.windows * p->across.windows;
    memset(out, 0, size * sizeof(T));
    for (size_t i = 0; i < count; i++) {
        const size_t index = ((const INDEX *)indices)[i];
        if (index < size) ((T *)out)[index] += ((const T *)values)[i];
    }
}

static const PlaneKernels NAME(kernels) = {NAME(pad), NAME(max_pool), NAME(unpool)};
#endif
