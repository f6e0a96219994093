/* Tiles for the tropical semirings (min-plus, max-plus and max-product) and the log semiring. They meet the contract
 * in contract.h, and their operands are packed by the kernels of gemm.h.
 *
 * Sums are always staged, because each vector of extrema is followed by a second vector. For the tropical semirings
 * that holds the winning step, counted back from the last one done, so that a later block of K need not know where it
 * starts. For the log semiring it holds the sum of exp(term - extremum). */
#ifndef T
#include "contract.h"

enum { MIN_PLUS, MAX_PLUS, MAX_PRODUCT, LOG };
enum { NO_NAN, ANY_VALUES, WINNERS }; /* how much care the terms need: each costs more than the last */

typedef struct { /* the product's context */
    int semiring, care;
    ptrdiff_t steps;
} Algebra;

typedef int (*Tameness)(const char *x, ptrdiff_t count, ptrdiff_t stride, int semiring);

#define TEMPLATE "products/semirings.h"
#include "simd/variants.h"
static const GemmKernels *const semiring_kernels[][2] = VARIANTS(&kernels);
static const Tameness tameness_kernels[][2] = VARIANTS(is_tame);

#else
#include "simd/convert.h"

#define EACH_SUM UNROLL for (int i = 0; i < rows; i++) UNROLL for (int j = 0; j < vectors; j++)
#define TERM(combine) combine(splat(*(const T *)(a[i] + t->a_steps[k])), vload(b + k * b_step + j * VECTOR_BYTES))
#define PLUS(x, y) ((x) + (y))
#define TIMES(x, y) ((x) * (y))

/* Whether `count` elements, `stride` bytes apart, hold no NaN and no infinity but the semiring's zero. If both operands
 * are so, no term can be NaN. */
KERNEL int NAME(is_tame)(const char *x, ptrdiff_t count, ptrdiff_t stride, int semiring) {
    const T sign = semiring == MIN_PLUS ? -1 : 1;
    V wild = splat(0);
    ptrdiff_t i = 0;
    for (; stride == sizeof(T) && i + W <= count; i += W)
        wild = vselect(vload(x + i * sizeof(T)) * sign < (T)INFINITY, wild, splat(1));
    int tame = vsum(wild) == 0;
    for (; i < count; i++) tame &= *(const T *)(x + i * stride) * sign < (T)INFINITY;
    return tame;
}

/* What a log-sum-exp subtracts from its terms so that none overflows: the largest, unless that is infinite. */
INLINE V NAME(shift)(V largest) { return vselect(vabs(largest) < (T)INFINITY, largest, splat(0)); }

/* The part of a tile that starts at `row` and `vector`. */
INLINE void NAME(part)(const Tile *t, const int semiring, const int care, int row, const int rows, int vector,
                       const int vectors) {
    V best[TILE_ROWS][2], second[TILE_ROWS][2], before[TILE_ROWS][2];
    const char *a[TILE_ROWS], *b = t->b + vector * VECTOR_BYTES;
    const ptrdiff_t depth = t->depth, b_step = t->b_step;
    const int has_second = semiring == LOG || care == WINNERS;
    EACH_SUM {
        a[i] = t->a + t->a_rows[row + i];
        best[i][j] = splat(semiring == MIN_PLUS ? INFINITY : semiring == MAX_PRODUCT ? 0 : -INFINITY);
        second[i][j] = splat(0);
        if (t->addend) {
            const char *earlier = t->addend + t->addend_rows[row + i] + 2 * (vector + j) * VECTOR_BYTES;
            best[i][j] = vload(earlier);
            if (has_second) second[i][j] = vload(earlier + VECTOR_BYTES);
        }
        before[i][j] = best[i][j];
    }
    VI step = {0};
    for (ptrdiff_t k = 0; k < depth; k++, step += 1) EACH_SUM {
        const V term = semiring == MAX_PRODUCT ? TERM(TIMES) : TERM(PLUS), old = best[i][j];
        best[i][j] = semiring == MIN_PLUS ? vmin(term, old) : vmax(term, old);
        if (care != NO_NAN) best[i][j] = (V)((VI)best[i][j] | (term != term)); /* all ones is a NaN, and stays */
        if (care == WINNERS) second[i][j] = vselect((VI)best[i][j] != (VI)old, (V)step, second[i][j]);
    }
    if (care == WINNERS) EACH_SUM second[i][j] = (V)((VI)second[i][j] - step);
    if (semiring == LOG) { /* a NaN term reaches the result through the sum */
        V shift[TILE_ROWS][2], sum[TILE_ROWS][2];
        EACH_SUM shift[i][j] = NAME(shift)(best[i][j]), sum[i][j] = splat(0);
        for (ptrdiff_t k = 0; k < depth; k++) EACH_SUM sum[i][j] += vexp(TERM(PLUS) - shift[i][j]);
        EACH_SUM second[i][j] = t->addend ? vfma(second[i][j], vexp(before[i][j] - shift[i][j]), sum[i][j]) : sum[i][j];
    }
    EACH_SUM {
        char *to = t->c + t->c_rows[row + i] + 2 * (vector + j) * VECTOR_BYTES;
        vstore(to, best[i][j]);
        if (has_second) vstore(to + VECTOR_BYTES, second[i][j]);
    }
}

/* Only the NO_NAN tile is compiled at full size. The others do so much arithmetic for each load that parts of three
 * rows by one vector are as quick, and they compile much sooner. */
INLINE void NAME(in_parts)(const Tile *t, const int semiring, const int care, int rows) {
    for (int vector = 0; vector * W < t->columns; vector++) {
        int row = 0;
        for (; row + 3 <= rows; row += 3) NAME(part)(t, semiring, care, row, 3, vector, 1);
        for (; row < rows; row++) NAME(part)(t, semiring, care, row, 1, vector, 1);
    }
}

INLINE void NAME(tropical)(const Tile *t, const int semiring, int care, int rows) {
    if (care == WINNERS) NAME(in_parts)(t, semiring, WINNERS, rows);
    else if (care == NO_NAN && rows == TILE_ROWS && t->columns > W) NAME(part)(t, semiring, NO_NAN, 0, TILE_ROWS, 0, 2);
    else NAME(in_parts)(t, semiring, ANY_VALUES, rows);
}

KERNEL __attribute__((noinline)) void NAME(tile)(const Tile *t, int rows) {
    const Algebra *algebra = t->context;
    if (algebra->semiring == MIN_PLUS) NAME(tropical)(t, MIN_PLUS, algebra->care, rows);
    else if (algebra->semiring == MAX_PLUS) NAME(tropical)(t, MAX_PLUS, algebra->care, rows);
    else if (algebra->semiring == MAX_PRODUCT) NAME(tropical)(t, MAX_PRODUCT, algebra->care, rows);
    else NAME(in_parts)(t, LOG, NO_NAN, rows);
}

#define DEFINE_TILE(rows) KERNEL void NAME(tile##rows)(const Tile *t) { NAME(tile)(t, rows); }
DEFINE_TILE(1) DEFINE_TILE(2) DEFINE_TILE(3) DEFINE_TILE(4) DEFINE_TILE(5) DEFINE_TILE(6)

/* Stores the results. These products have no addend, so its address and offsets serve for the int64 winners. */
KERNEL void NAME(finish)(const Staged *s) {
    const Algebra *algebra = s->context;
    ptrdiff_t gaps = 0;
    for (ptrdiff_t j = 1; j < s->columns; j++) gaps |= s->c_columns[j] - s->c_columns[j - 1] - sizeof(T);
    for (ptrdiff_t i = 0; i < s->rows; i++)
        for (ptrdiff_t j = 0; j < s->columns; j += W) {
            const char *sums = s->sums + i * s->pitch + 2 * j * sizeof(T);
            const ptrdiff_t n = MIN(s->columns - j, W);
            V value = vload(sums);
            if (algebra->semiring == LOG) {
                V sum = vload(sums + VECTOR_BYTES);
                for (int lane = 0; lane < n; lane++) sum[lane] = BITS == 32 ? logf(sum[lane]) : log(sum[lane]);
                value = NAME(shift)(value) + sum;
            } else if (algebra->care == WINNERS) {
                const VI back = (VI)vload(sums + VECTOR_BYTES);
                for (int lane = 0; lane < n; lane++)
                    *(int64_t *)(s->addend + s->addend_rows[i] + s->addend_columns[j + lane]) = algebra->steps + back[lane];
            }
            if (gaps) vscatter(NATIVE, s->c + s->c_rows[i], s->c_columns + j, value, n);
            else vstore_n(s->c + s->c_rows[i] + s->c_columns[j], value, n);
        }
}

#define TILES(rows) {NAME(tile##rows), NAME(tile##rows)}
static const GemmKernels NAME(kernels) = {
    sizeof(T), W, 2, {TILES(1), TILES(2), TILES(3), TILES(4), TILES(5), TILES(6)}, .finish = NAME(finish)};
#endif
