/* The sum-of-products kernels, which meet the contract in contract.h.
 *
 * simd/variants.h includes the second half of this file once for each instruction set and element type. There, T is the
 * element type, V a vector of W of them, and NAME() gives a function a name of its own for that variant. */
#ifndef T
#include "contract.h"
#if defined(__x86_64__)
#include <cpuid.h>
#endif

static inline int is_run(const ptrdiff_t *offsets, ptrdiff_t count, ptrdiff_t itemsize) {
    ptrdiff_t gaps = 0;
    for (ptrdiff_t i = 1; i < count; i++) gaps |= offsets[i] - offsets[i - 1] - itemsize;
    return !gaps;
}

/* Fetches a cache line in order to write to it. GCC would emit a plain prefetch unless told of a newer processor. */
static inline void claim_line(const char *address) {
#if defined(__x86_64__)
    __asm__ volatile("prefetchw (%0)" : : "r"(address));
#else
    __builtin_prefetch(address, 1);
#endif
}

enum { APART, ADJACENT, REPEATED };

static inline int how_it_lies(const ptrdiff_t *offsets, ptrdiff_t count, ptrdiff_t itemsize) {
    return is_run(offsets, count, 0) ? REPEATED : is_run(offsets, count, itemsize) ? ADJACENT : APART;
}

/* How many of the first `count` offsets are `step` apart. */
static inline ptrdiff_t run_length(const ptrdiff_t *offsets, ptrdiff_t count, ptrdiff_t step) {
    ptrdiff_t n = 1;
    while (n < count && offsets[n] - offsets[n - 1] == step) n++;
    return n;
}

enum { TALLEST = 8 };            /* rows: two multiply-add units with a latency of four cycles need eight sums */
enum { WORTH_PREFETCHING = 48 }; /* steps of K: a shallower tile is over before a line could arrive from memory */
enum { SHORTEST_RUN = 3 }; /* fewer elements than this move faster one by one */

/* Whether the runs of adjacent offsets are, on average, long enough to move as vectors. */
static inline int in_runs(const ptrdiff_t *offsets, ptrdiff_t count, ptrdiff_t itemsize) {
    ptrdiff_t runs = 1;
    for (ptrdiff_t i = 1; i < count; i++) runs += offsets[i] - offsets[i - 1] != itemsize;
    return runs * SHORTEST_RUN <= count;
}

/* What a tile's step does. A word of PAIRS holds two steps of K in bfloat16: see pairs.h. */
enum { ELEMENTS, PAIRS, EMULATED_PAIRS };

#define WITH_INTEGERS
#define TEMPLATE "products/gemm.h"
#include "simd/variants.h"
static const GemmKernels *const gemm_kernels[][4] = VARIANTS(kernels); /* those of float32 go on by storage */
static const GemmKernels *const pair_kernels[][4] = VARIANTS(pair_kernels); /* emulated, and then real */

#else
#include "simd/convert.h"
#include "registers.h"

/* The width of a tile. Six rows give 24 sums where there are 32 registers, and 12 where there are 16, which leaves
 * enough for one step of B and an element of A. Integer tiles are not tuned. */
#undef VECTORS
#if !REAL
#define VECTORS 1
#elif VECTOR_BYTES == 64 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif

/* Unrolled sweeps are slow to compile, so integers go without, and so does SSE2, which few processors still need. */
#undef SWEEPS
#if VECTOR_BYTES == 16 && defined(__x86_64__)
#define SWEEPS 0
#else
#define SWEEPS REAL
#endif

#undef STORAGES
#define STORAGES (REAL && BITS == 32 ? 3 : 1)

/* Rows of a tile within a sweep. A narrow tile has registers to spare, and needs more sums in flight. */
#undef TALL
#define TALL(vectors) (2 * (vectors) <= VECTORS ? TALLEST : TILE_ROWS)

#include "pairs.h"

INLINE void NAME(step)(V sum[][VECTORS], const char **a, ptrdiff_t step, const char *b, const int rows,
                       const int vectors, const int kind) {
    V right[VECTORS];
    UNROLL for (int j = 0; j < vectors; j++) right[j] = vload(b + j * VECTOR_BYTES);
    UNROLL for (int i = 0; i < rows; i++) {
#if REAL && BITS == 32
        if (kind != ELEMENTS) {
            const V pair = (V)((VI){0} + *(const int32_t *)(a[i] + step));
            UNROLL for (int j = 0; j < vectors; j++) sum[i][j] = NAME(add_pairs)(sum[i][j], pair, right[j], kind);
            continue;
        }
#endif
        V left = splat(*(const T *)(a[i] + step));
        UNROLL for (int j = 0; j < vectors; j++)
            sum[i][j] = vectors > 1 ? NAME(add_product)(sum[i][j], left, right[j]) : vfma(left, right[j], sum[i][j]);
    }
}

/* The loop is unrolled only where most of the work is done, which keeps the build short. */
INLINE void NAME(tile)(const Tile *t, const int rows, const int vectors, const int unrolled, int adjacent,
                       const int kind) {
    V sum[TALLEST][VECTORS];
    const char *a[TALLEST], *b = t->b;
    UNROLL for (int i = 0; i < rows; i++) {
        a[i] = t->a + t->a_rows[i];
        UNROLL for (int j = 0; j < vectors; j++) sum[i][j] = (V){0};
    }
    if (t->depth >= WORTH_PREFETCHING) { /* C's lines may be in another core's cache, and stores wait for them in turn */
        UNROLL for (int i = 0; i < rows; i++) {
            const char *row = t->c + t->c_rows[i];
            UNROLL for (int line = 0; line < vectors * VECTOR_BYTES; line += 64) claim_line(row + line);
            claim_line(row + vectors * VECTOR_BYTES - 1);
        }
    }
    const ptrdiff_t b_step = t->b_step, *step = t->a_steps, *const end = step + t->depth;
    if (unrolled && t->depth >= 4) {
        const ptrdiff_t *const whole = step + (t->depth & -4);
        if (adjacent) {
            const char *next[TALLEST];
            UNROLL for (int i = 0; i < rows; i++) next[i] = a[i] + *step;
            for (ptrdiff_t left = t->depth / 4; left; left--) {
                UNROLL for (int k = 0; k < 4; k++, b += b_step)
                    NAME(step)(sum, next, k * sizeof(T), b, rows, vectors, kind);
                UNROLL for (int i = 0; i < rows; i++) {
                    next[i] += 4 * sizeof(T);
                    if (vectors == 1) __asm__("" : "+r"(next[i])); /* an address with no index fuses with its FMA */
                }
            }
            step = whole;
        }
        for (; step != whole; step += 4) {
            UNROLL for (int k = 0; k < 4; k++, b += b_step) NAME(step)(sum, a, step[k], b, rows, vectors, kind);
        }
        UNROLL for (int i = 0; i < rows; i++) a[i] = t->a + t->a_rows[i]; /* reloaded, to free registers above */
    }
    for (; step != end; step++, b += b_step) NAME(step)(sum, a, *step, b, rows, vectors, kind);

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

/* Dot products of rows of A with a few columns of B. Several rows go at once, to have enough sums in flight. */
INLINE void NAME(dots_of)(const int storage, const Tile t, ptrdiff_t rows, const int columns, ptrdiff_t c_step,
                          ptrdiff_t addend_step) {
    const int tall = columns == 1 ? 8 : 4, size = storage == NATIVE ? sizeof(T) : 2;
    const T alpha = *(const T *)t.alpha, beta = *(const T *)t.beta;
    for (ptrdiff_t row = 0; row < rows; row += tall) {
        V sum[16] = {{0}}, right[MOST_VECTORS];
        const char *a[8];
        UNROLL for (int i = 0; i < tall; i++) a[i] = t.a + t.a_rows[MIN(row + i, rows - 1)];
#define ADD_DOTS(n) { \
            UNROLL for (int j = 0; j < columns; j++) right[j] = vread(storage, t.b + j * t.b_step + k * size, n); \
            UNROLL for (int i = 0; i < tall; i++) { \
                const V left = vread(storage, a[i] + k * size, n); \
                UNROLL for (int j = 0; j < columns; j++) \
                    sum[j * tall + i] = NAME(add_product)(sum[j * tall + i], left, right[j]); \
            } \
        }
        ptrdiff_t k = 0;
        if (columns == 1 && t.context) { /* the driver sets this for a lone dot product, whose rows are all one */
            V part[4] = {{0}};
            for (; k + 4 * W <= t.depth; k += 4 * W)
                UNROLL for (int s = 0; s < 4; s++) {
                    const ptrdiff_t at = (k + s * W) * size;
                    part[s] = vfma(vread(storage, a[0] + at, W), vread(storage, t.b + at, W), part[s]);
                }
            sum[0] = (part[0] + part[1]) + (part[2] + part[3]);
        }
        for (; k + W <= t.depth; k += W) ADD_DOTS(W)
        if (k < t.depth) ADD_DOTS(MIN(t.depth - k, W - 1))
        T sums[16];
        NAME(add_lanes)(sums, sum);
        if (columns > 2) NAME(add_lanes)(sums + 8, sum + 8);
        for (int i = 0; i < MIN(tall, rows - row); i++) {
            char *c = t.c + t.c_rows[row + i];
            const char *addend = t.addend ? t.addend + t.addend_rows[row + i] : NULL;
            UNROLL for (int j = 0; j < columns; j++) {
                const T value = alpha * sums[j * tall + i];
                *(T *)(c + j * c_step) = addend ? value + beta * *(const T *)(addend + j * addend_step) : value;
            }
        }
    }
}

#define DEFINE_DOTS(name, storage) \
    KERNEL void NAME(name)(const Tile *t, ptrdiff_t rows, ptrdiff_t c_step, ptrdiff_t addend_step) { \
        if (t->columns == 1 || VECTORS == 1) NAME(dots_of)(storage, *t, rows, 1, c_step, addend_step); \
        else if (t->columns == 2 || VECTORS == 2) NAME(dots_of)(storage, *t, rows, 2, c_step, addend_step); \
        else if (t->columns == 3) NAME(dots_of)(storage, *t, rows, 3, c_step, addend_step); \
        else NAME(dots_of)(storage, *t, rows, 4, c_step, addend_step); \
    }
DEFINE_DOTS(dots, NATIVE)

#define DEFINE_TILE(name, kind, rows, vectors) \
    KERNEL void NAME(name##rows##x##vectors)(const Tile *t) { NAME(tile)(t, rows, MIN(vectors, VECTORS), 0, 0, kind); }
#define DEFINE_ROWS(...) \
    DEFINE_TILE(__VA_ARGS__, 1) DEFINE_TILE(__VA_ARGS__, 2) DEFINE_TILE(__VA_ARGS__, 3) DEFINE_TILE(__VA_ARGS__, 4)
#define DEFINE_TILES(...) \
    DEFINE_ROWS(__VA_ARGS__, 1) DEFINE_ROWS(__VA_ARGS__, 2) DEFINE_ROWS(__VA_ARGS__, 3) DEFINE_ROWS(__VA_ARGS__, 4) \
    DEFINE_ROWS(__VA_ARGS__, 5) DEFINE_ROWS(__VA_ARGS__, 6)
DEFINE_TILES(tile, ELEMENTS)

static const GemmKernels NAME(kernels)[STORAGES];

INLINE void NAME(sweep)(const Tile *first, ptrdiff_t rows, int adjacent, const int vectors) {
    Tile t = *first;
    for (ptrdiff_t tall; rows; rows -= tall, t.a_rows += tall, t.c_rows += tall, t.addend_rows += tall) {
        tall = TALL(vectors);
        if (rows == tall || rows > tall + 2) {
            NAME(tile)(&t, TALL(vectors), vectors, 1, adjacent, ELEMENTS);
            continue;
        }
        tall = rows <= TILE_ROWS ? rows : rows / 2; /* a row or two alone could not hide the latency */
        const Tile rest = t;
        NAME(kernels)->tile[tall - 1][vectors - 1](&rest);
    }
}

#define DEFINE_SWEEP(vectors) \
    KERNEL void NAME(sweep##vectors)(const Tile *t, ptrdiff_t rows, int adjacent) { \
        NAME(sweep)(t, rows, adjacent, MIN(vectors, VECTORS)); \
    }
DEFINE_SWEEP(1) DEFINE_SWEEP(2) DEFINE_SWEEP(3) DEFINE_SWEEP(4)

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

/* Packs W lanes in the same way, as far as they have whole strips. Returns the steps done. */
INLINE ptrdiff_t NAME(pack_strips)(T *to, const char *from, const ptrdiff_t *lanes, ptrdiff_t depth, ptrdiff_t width) {
    ptrdiff_t own[W], k = 0;
    UNROLL for (int j = 0; j < W; j++) own[j] = lanes[j];
    for (; k + STRIP <= depth; k += STRIP) {
        V strip[W];
        NAME(turn_strip)(strip, from + k * sizeof(T), own, STRIP);
        UNROLL for (int i = 0; i < STRIP; i++, to += width) vstore(to, strip[i]);
    }
    return k;
}

/* Packs a panel whose lanes come in runs, as the rows of an image do. A store may spill into what is stored next. */
INLINE void NAME(pack_runs)(int storage, T *to, const char *from, const ptrdiff_t *lanes, ptrdiff_t count,
                            const ptrdiff_t *steps, ptrdiff_t depth, ptrdiff_t width, ptrdiff_t size) {
    ptrdiff_t starts[VECTORS * W + 1], runs = 0;
    for (ptrdiff_t j = 0; j < count; j += run_length(lanes + j, MIN(count - j, W), size)) starts[runs++] = j;
    starts[runs] = count;
    for (ptrdiff_t k = 0; k < depth; k++, to += width)
        for (ptrdiff_t r = 0; r < runs; r++) {
            const V run = vread(storage, from + steps[k] + lanes[starts[r]], starts[r + 1] - starts[r]);
            vstore_n(to + starts[r], run, k + 1 < depth ? W : width - starts[r]);
        }
}

/* Chooses how to pack by what is adjacent in memory: all the lanes, runs of lanes, the steps, or nothing. */
INLINE void NAME(pack)(int storage, char *panels, const char *from, const ptrdiff_t *lanes, ptrdiff_t count,
                       const ptrdiff_t *steps, ptrdiff_t depth, ptrdiff_t width) {
    const ptrdiff_t size = storage == NATIVE ? sizeof(T) : 2;
    const int side_by_side = count > 1 && is_run(lanes, count, size);
    if (side_by_side && count < MIN(width + 1, VECTORS * W)) {
        for (ptrdiff_t j = 0; j < count; j += W)
            for (ptrdiff_t k = 0; k < depth; k++)
                vstore((T *)panels + k * width + j, vread(storage, from + lanes[j] + steps[k], count - j));
        return;
    }
    if (side_by_side) { /* read each source row from end to end */
        for (ptrdiff_t k = 0; k < depth; k++) {
            const char *row = from + lanes[0] + steps[k], *ahead = from + lanes[0] + steps[MIN(k + 4, depth - 1)];
            for (ptrdiff_t first = 0; first < count; first += width) {
                T *to = (T *)panels + first * depth + k * width;
                if (width == VECTORS * W && first + width <= count) {
                    UNROLL for (int j = 0; j < VECTORS * W; j += W) {
                        if (j * size % 64 == 0) __builtin_prefetch(ahead + (first + j) * size);
                        vstore(to + j, vread(storage, row + (first + j) * size, W));
                    }
                    continue;
                }
                for (ptrdiff_t j = first; j < MIN(first + width, count); j += W, to += W) {
                    __builtin_prefetch(ahead + j * size);
                    vstore(to, vread(storage, row + j * size, count - j));
                }
            }
        }
        return;
    }
    const int one_run = is_run(steps, depth, size);
    if (!one_run && width <= VECTORS * W && in_runs(lanes, count, size)) {
        for (ptrdiff_t j = 0; j < count; j += width)
            NAME(pack_runs)(storage, (T *)panels + j * depth, from, lanes + j, MIN(count - j, width), steps, depth,
                            width, size);
        return;
    }
    for (ptrdiff_t j = 0, panel = 0, k; j < count; j += W) {
        if (j == panel + width) panel = j;
        T *to = (T *)panels + panel * depth + (j - panel);
        const ptrdiff_t n = MIN(count - j, W);
        if (n > 1 && is_run(lanes + j, n, size)) {
            for (k = 0; k < depth; k++) vstore(to + k * width, vread(storage, from + lanes[j] + steps[k], n));
            continue;
        }
        k = 0;
        if (REAL && storage == NATIVE && one_run && n == W && depth)
            k = NAME(pack_strips)(to, from + steps[0], lanes + j, depth, width);
        for (ptrdiff_t rest; k < depth; k += rest) {
            rest = one_run ? MIN(depth - k, W) : run_length(steps + k, MIN(depth - k, W), size);
            if (rest >= MIN(SHORTEST_RUN, W))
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

/* Finishes n <= W elements of C that lie at `c_offsets` from `c`. */
INLINE void NAME(finish_vector)(const Staged *s, V sums, char *c, const ptrdiff_t *c_offsets, int adjacent,
                                ptrdiff_t addend_at, const ptrdiff_t *addend_offsets, int addend_lies, ptrdiff_t n) {
    V value = *(const T *)s->alpha * sums;
    if (s->addend) {
        const char *addend = s->addend + addend_at;
        const V added = addend_lies == REPEATED   ? splat(vgather(s->storage, addend, addend_offsets, 1)[0])
                        : addend_lies == ADJACENT ? vread(s->storage, addend + addend_offsets[0], n)
                                                  : vgather(s->storage, addend, addend_offsets, n);
        value = vfma(splat(*(const T *)s->beta), added, value);
    }
    if (adjacent && s->storage == NATIVE) vstore_n(c + c_offsets[0], value, n);
#if REAL && BITS == 32
    else if (adjacent && n >= W) {
        const VH narrow = vnarrow(s->storage, value);
        memcpy(c + c_offsets[0], &narrow, sizeof narrow);
    }
#endif
    else vscatter(s->storage, c, c_offsets, value, n);
}

/* Finishes n <= W rows that are adjacent in C, a transposed square at a time. */
INLINE void NAME(finish_turned)(const Staged *s, ptrdiff_t i, ptrdiff_t n, ptrdiff_t size) {
    const int lies = s->addend ? how_it_lies(s->addend_rows + i, n, size) : APART;
    for (ptrdiff_t j = 0; j < s->columns; j += W) {
        V square[W];
        UNROLL for (int r = 0; r < W; r++)
            square[r] = vload_n(s->sums + (i + MIN(r, n - 1)) * s->pitch + j * sizeof(T), s->columns - j);
        vtranspose(square);
        for (ptrdiff_t at = j; at < MIN(s->columns, j + W); at++)
            NAME(finish_vector)(s, square[at - j], s->c + s->c_columns[at], s->c_rows + i, 1,
                                s->addend ? s->addend_columns[at] : 0, s->addend_rows + i, lies, n);
    }
}

KERNEL void NAME(finish)(const Staged *staged) {
    const Staged copy = *staged, *const s = &copy; /* no store can change a copy, so its fields stay in registers */
    const ptrdiff_t size = s->storage == NATIVE ? sizeof(T) : 2;
    const int adjacent = is_run(s->c_columns, s->columns, size);
    const int lies = s->addend ? how_it_lies(s->addend_columns, s->columns, size) : APART;
    for (ptrdiff_t i = 0, n; i < s->rows; i += n) {
        n = adjacent ? 1 : run_length(s->c_rows + i, MIN(s->rows - i, W), size);
        if (n >= MIN(SHORTEST_RUN, W)) {
            NAME(finish_turned)(s, i, n, size);
            continue;
        }
        n = 1;
        for (ptrdiff_t j = 0; j < s->columns; j += W)
            NAME(finish_vector)(s, vload_n(s->sums + i * s->pitch + j * sizeof(T), s->columns - j), s->c + s->c_rows[i],
                                s->c_columns + j, adjacent, s->addend ? s->addend_rows[i] : 0, s->addend_columns + j,
                                lies, s->columns - j);
    }
}

KERNEL void NAME(accumulate)(char *total, const char *part, ptrdiff_t count) {
    for (ptrdiff_t i = 0; i < count; i += W)
        vstore_n((T *)total + i, vload_n((T *)total + i, count - i) + vload_n((const T *)part + i, count - i), count - i);
}

#define TILE_OR_NONE(name, rows, vectors) (vectors <= VECTORS ? NAME(name##rows##x##vectors) : NULL)
#define ROWS_OF(...) \
    {TILE_OR_NONE(__VA_ARGS__, 1), TILE_OR_NONE(__VA_ARGS__, 2), TILE_OR_NONE(__VA_ARGS__, 3), \
     TILE_OR_NONE(__VA_ARGS__, 4)}
#define TILES(name) \
    {ROWS_OF(name, 1), ROWS_OF(name, 2), ROWS_OF(name, 3), ROWS_OF(name, 4), ROWS_OF(name, 5), ROWS_OF(name, 6)}
#define SWEEP_OR_NONE(vectors) (SWEEPS && vectors <= VECTORS ? NAME(sweep##vectors) : NULL)
#define KERNELS(dots, ...) \
    {sizeof(T), W, VECTORS, TILES(tile), NAME(dots), {__VA_ARGS__}, NAME(finish), NAME(accumulate), \
     {SWEEP_OR_NONE(1), SWEEP_OR_NONE(2), SWEEP_OR_NONE(3), SWEEP_OR_NONE(4)}}

#if REAL && BITS == 32
DEFINE_DOTS(dots_float16, FLOAT16)
DEFINE_DOTS(dots_bfloat16, BFLOAT16)
#define WITH_ALL_PACKS(dots) KERNELS(dots, NAME(pack_native), NAME(pack_float16), NAME(pack_bfloat16))
static const GemmKernels NAME(kernels)[] = {
    WITH_ALL_PACKS(dots), WITH_ALL_PACKS(dots_float16), WITH_ALL_PACKS(dots_bfloat16)};

#define DEFINE_PAIR_PACK(name, storage) \
    KERNEL void NAME(name)(char *panels, const char *from, const ptrdiff_t *lanes, ptrdiff_t count, \
                           const ptrdiff_t *steps, ptrdiff_t depth, ptrdiff_t width) { \
        NAME(pack_pairs)(NAME(kernels)->pack, storage, panels, from, lanes, count, steps, depth, width); \
    }
DEFINE_PAIR_PACK(pair_native, NATIVE) DEFINE_PAIR_PACK(pair_float16, FLOAT16) DEFINE_PAIR_PACK(pair_bfloat16, BFLOAT16)
#define PAIR_KERNELS(name) \
    {sizeof(T), W, VECTORS, TILES(name), NULL, {NAME(pair_native), NAME(pair_float16), NAME(pair_bfloat16)}, \
     NAME(finish), NAME(accumulate)}
DEFINE_TILES(emulated, EMULATED_PAIRS)
#if VECTOR_BYTES == 64
DEFINE_TILES(pairs, PAIRS)
static const GemmKernels NAME(pair_kernels)[] = {PAIR_KERNELS(emulated), PAIR_KERNELS(pairs)};
#else
static const GemmKernels NAME(pair_kernels)[] = {PAIR_KERNELS(emulated)};
#endif

#else
static const GemmKernels NAME(kernels)[] = {KERNELS(dots, NAME(pack_native))};
static const GemmKernels NAME(pair_kernels)[1];
#endif
#endif
