/* The sum-of-products kernels, written once to contract.h. */
#ifndef T
#include "contract.h"

static inline int is_run(const ptrdiff_t *offsets, ptrdiff_t count, ptrdiff_t itemsize) {
    ptrdiff_t gaps = 0;
    for (ptrdiff_t i = 1; i < count; i++) gaps |= offsets[i] - offsets[i - 1] - itemsize;
    return !gaps;
}

#define WITH_INTEGERS
#define TEMPLATE "gemm.h"
#include "variants.h"
static const GemmKernels *const gemm_kernels[][4] = VARIANTS(&kernels);

#else
#include "convert.h"

/* 24 accumulators where there are 32 registers, 12 where there are 16. Integer tiles are not tuned. */
#undef VECTORS
#if !REAL
#define VECTORS 1
#elif VECTOR_BYTES == 64 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif

INLINE void NAME(tile)(const Tile *t, const int rows, const int vectors) {
    V sum[TILE_ROWS][VECTORS];
    const char *a[TILE_ROWS], *b = t->b;
    UNROLL for (int i = 0; i < rows; i++) {
        a[i] = t->a + t->a_rows[i];
        UNROLL for (int j = 0; j < vectors; j++) {
            sum[i][j] = (V){0};
            __builtin_prefetch(t->c + t->c_rows[i] + j * VECTOR_BYTES, 1);
        }
    }
    const ptrdiff_t b_step = t->b_step;
    for (const ptrdiff_t *step = t->a_steps, *end = step + t->depth; step != end; step++, b += b_step) {
        V right[VECTORS];
        UNROLL for (int j = 0; j < vectors; j++) right[j] = vload(b + j * VECTOR_BYTES);
        UNROLL for (int i = 0; i < rows; i++) {
            V left = splat(*(const T *)(a[i] + *step));
            UNROLL for (int j = 0; j < vectors; j++) sum[i][j] = vfma(left, right[j], sum[i][j]);
        }
    }

    const ptrdiff_t last = t->columns - (vectors - 1) * W;
    if (*(const T *)t->alpha != 1) {
        UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++) sum[i][j] *= *(const T *)t->alpha;
    }
    if (t->addend) {
        const V beta = splat(*(const T *)t->beta);
        UNROLL for (int i = 0; i < rows; i++) {
            const char *addend = t->addend + t->addend_rows[i];
            UNROLL for (int j = 0; j < vectors; j++) {
                V value = t->addend_repeats ? splat(*(const T *)addend)
                                            : vload_n(addend + j * VECTOR_BYTES, j < vectors - 1 ? W : last);
                sum[i][j] = vfma(beta, value, sum[i][j]);
            }
        }
    }
    char *const c = t->c;
    const ptrdiff_t *const c_rows = t->c_rows;
    UNROLL for (int i = 0; i < rows; i++) {
        char *row = c + c_rows[i];
        UNROLL for (int j = 0; j < vectors; j++) vstore_n(row + j * VECTOR_BYTES, sum[i][j], j < vectors - 1 ? W : last);
    }
}

INLINE void NAME(dots)(const Tile *t, const int rows) {
    V sum[TILE_ROWS];
    const T *a[TILE_ROWS], *b = (const T *)t->b;
    UNROLL for (int i = 0; i < rows; i++) {
        sum[i] = (V){0};
        a[i] = (const T *)(t->a + t->a_rows[i]);
    }
    ptrdiff_t k = 0;
    for (; k + W <= t->depth; k += W) {
        UNROLL for (int i = 0; i < rows; i++) sum[i] = vfma(vload(a[i] + k), vload(b + k), sum[i]);
    }
    UNROLL for (int i = 0; i < rows; i++) {
        if (k < t->depth) sum[i] = vfma(vload_n(a[i] + k, t->depth - k), vload_n(b + k, t->depth - k), sum[i]);
        T earlier = t->addend ? *(const T *)(t->addend + t->addend_rows[i]) : 0;
        *(T *)(t->c + t->c_rows[i]) = earlier + vsum(sum[i]);
    }
}

#define DEFINE_TILE(rows, vectors) \
    KERNEL void NAME(tile##rows##x##vectors)(const Tile *t) { NAME(tile)(t, rows, MIN(vectors, VECTORS)); }
#define DEFINE_ROWS(rows) \
    DEFINE_TILE(rows, 1) DEFINE_TILE(rows, 2) DEFINE_TILE(rows, 3) DEFINE_TILE(rows, 4) \
    KERNEL void NAME(dots##rows)(const Tile *t) { NAME(dots)(t, rows); }
DEFINE_ROWS(1) DEFINE_ROWS(2) DEFINE_ROWS(3) DEFINE_ROWS(4) DEFINE_ROWS(5) DEFINE_ROWS(6)

/* Packs n <= W lanes whose elements are adjacent along k, a transposed square at a time. */
INLINE void NAME(pack_turned)(int storage, T *to, const char *from, const ptrdiff_t *lanes, ptrdiff_t n,
                              ptrdiff_t depth, ptrdiff_t width) {
    V square[W];
    if (n >= W && depth >= W) {
        UNROLL for (int j = 0; j < W; j++) square[j] = vread(storage, from + lanes[j], W);
        vtranspose(square);
        UNROLL for (int k = 0; k < W; k++) vstore(to + k * width, square[k]);
        return;
    }
    UNROLL for (int j = 0; j < W; j++) square[j] = j < n ? vread(storage, from + lanes[j], depth) : (V){0};
    vtranspose(square);
    UNROLL for (int k = 0; k < W; k++) if (k < depth) vstore(to + k * width, square[k]);
}

INLINE void NAME(pack)(int storage, char *panels, const char *from, const ptrdiff_t *lanes, ptrdiff_t count,
                       const ptrdiff_t *steps, ptrdiff_t depth, ptrdiff_t width) {
    const ptrdiff_t size = storage == NATIVE ? sizeof(T) : 2;
    if (count > 1 && is_run(lanes, count, size)) { /* read each source row from end to end */
        for (ptrdiff_t k = 0; k < depth; k++) {
            const char *row = from + lanes[0] + steps[k], *ahead = from + lanes[0] + steps[MIN(k + 4, depth - 1)];
            for (ptrdiff_t first = 0; first < count; first += width) {
                T *to = (T *)panels + first * depth + k * width;
                for (ptrdiff_t j = first; j < MIN(first + width, count); j += W, to += W) {
                    __builtin_prefetch(ahead + j * size);
                    vstore(to, vread(storage, row + j * size, count - j));
                }
            }
        }
        return;
    }
    const int one_run = is_run(steps, depth, size);
    for (ptrdiff_t j = 0; j < count; j += W) {
        T *to = (T *)panels + (j - j % width) * depth + j % width;
        const ptrdiff_t n = MIN(count - j, W);
        if (n > 1 && is_run(lanes + j, n, size)) {
            for (ptrdiff_t k = 0; k < depth; k++) vstore(to + k * width, vread(storage, from + lanes[j] + steps[k], n));
            continue;
        }
        for (ptrdiff_t k = 0; k < depth; k += W) {
            const ptrdiff_t rest = MIN(depth - k, W);
            if (one_run || is_run(steps + k, rest, size))
                NAME(pack_turned)(storage, to + k * width, from + steps[k], lanes + j, n, rest, width);
            else
                for (ptrdiff_t i = k; i < k + rest; i++)
                    vstore(to + i * width, vgather(storage, from + steps[i], lanes + j, n));
        }
    }
}

#define DEFINE_PACK(name, storage) \
    KERNEL void NAME(name)(char *panels, const char *from, const ptrdiff_t *lanes, ptrdiff_t count, \
                           const ptrdiff_t *steps, ptrdiff_t depth, ptrdiff_t width) { \
        NAME(pack)(storage, panels, from, lanes, count, steps, depth, width); \
    }
DEFINE_PACK(pack_native, NATIVE)
#if REAL && BITS == 32
DEFINE_PACK(pack_float16, FLOAT16)
DEFINE_PACK(pack_bfloat16, BFLOAT16)
#endif

KERNEL void NAME(finish)(const Staged *s) {
    const V alpha = splat(*(const T *)s->alpha), beta = splat(*(const T *)s->beta);
    const int adjacent = s->storage == NATIVE && is_run(s->c_columns, s->columns, sizeof(T));
    for (ptrdiff_t i = 0; i < s->rows; i++)
        for (ptrdiff_t j = 0; j < s->columns; j += W) {
            const ptrdiff_t n = s->columns - j;
            V value = alpha * vload_n(s->sums + i * s->pitch + j * sizeof(T), n);
            if (s->addend)
                value = vfma(beta, vgather(s->storage, s->addend + s->addend_rows[i], s->addend_columns + j, n), value);
            if (adjacent) vstore_n(s->c + s->c_rows[i] + s->c_columns[j], value, n);
            else vscatter(s->storage, s->c + s->c_rows[i], s->c_columns + j, value, n);
        }
}

KERNEL void NAME(accumulate)(char *total, const char *part, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i < count; i += W)
        vstore_n((T *)total + i, vload_n((T *)total + i, count - i) + vload_n((const T *)part + i, count - i), count - i);
}

#define TILE_OR_NONE(rows, vectors) (vectors <= VECTORS ? NAME(tile##rows##x##vectors) : NULL)
#define TILES(rows) {TILE_OR_NONE(rows, 1), TILE_OR_NONE(rows, 2), TILE_OR_NONE(rows, 3), TILE_OR_NONE(rows, 4)}
static const GemmKernels NAME(kernels) = {
    sizeof(T), W, VECTORS,
    {TILES(1), TILES(2), TILES(3), TILES(4), TILES(5), TILES(6)},
    {NAME(dots1), NAME(dots2), NAME(dots3), NAME(dots4), NAME(dots5), NAME(dots6)},
#if REAL && BITS == 32
    {NAME(pack_native), NAME(pack_float16), NAME(pack_bfloat16)},
#else
    {NAME(pack_native)},
#endif
    NAME(finish), NAME(accumulate)};
#endif
