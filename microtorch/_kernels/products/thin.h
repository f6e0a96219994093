/* Kernels for products that are too small or too thin to repay packing and offset tables. They read their operands
 * where they lie, by strides, and never beyond them. thin.pyx says when they are used. */
#ifndef T
#include "matrix.h"

/* c = alpha * left @ right + beta * addend. The addend's data may be null, or the same as c's. */
typedef struct {
    ptrdiff_t rows, depth, columns;
    Matrix left, right, c, addend;
    const void *alpha, *beta;
} ThinProduct;

typedef void (*ThinKernel)(const ThinProduct *);

typedef struct {
    int itemsize, lanes;
    ThinKernel along_columns; /* the right factor's columns are adjacent */
    ThinKernel along_depth;   /* the steps of K are adjacent in both factors */
    /* Copies a matrix to one whose columns are adjacent, and whose rows have room for whole vectors. */
    void (*copy)(const Matrix *to, const Matrix *from, ptrdiff_t rows, ptrdiff_t columns);
} ThinKernels;

enum { THIN_BAND = 96 }; /* rows that are finished together, while in the level 1 cache: a multiple of every height */

/* A tile may read a line from each of many distant rows, which is more than the processor's prefetchers follow. So it
 * asks for what the next tiles will read, this many bytes on: down the left factor's columns, and along the right
 * one's rows. */
enum { LEFT_LEAD = 128, RIGHT_LEAD = 512 };

#define TEMPLATE "products/thin.h"
#include "simd/variants.h"
static const ThinKernels *const thin_kernels[][2] = VARIANTS(&kernels);

#else
#include "registers.h"

#define EACH_ROW UNROLL for (int i = 0; i < tall; i++)
#define EACH_THIRD_ROW UNROLL for (int i = 0; i < tall; i += 3)
#define EACH_VECTOR UNROLL for (int j = 0; j < wide; j++)

/* Finishes `count` sums, which belong in C from this row and column on, either downwards or across. */
KERNEL __attribute__((noinline)) void NAME(deliver)(const ThinProduct *p, const T *sums, ptrdiff_t count, ptrdiff_t row,
                                                    ptrdiff_t column, int downwards) {
    const T alpha = *(const T *)p->alpha, beta = *(const T *)p->beta;
    const ptrdiff_t c_step = downwards ? p->c.down : p->c.across;
    char *c = p->c.data + row * p->c.down + column * p->c.across;
    if (p->addend.data) {
        const ptrdiff_t addend_step = downwards ? p->addend.down : p->addend.across;
        const char *addend = p->addend.data + row * p->addend.down + column * p->addend.across;
        for (ptrdiff_t i = 0; i < count; i++)
            *(T *)(c + i * c_step) = alpha * sums[i] + beta * *(const T *)(addend + i * addend_step);
    } else if (c_step == sizeof(T)) {
        for (ptrdiff_t i = 0; i < count; i += W) vstore_n((T *)c + i, alpha * vload(sums + i), count - i);
    } else {
        _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < count; i++, c += c_step) *(T *)c = alpha * sums[i];
    }
}

/* Computes a part of C in tiles of `tall` rows by `wide` vectors. The part is a whole number of tiles.
 *
 * Where the columns end in part of a vector, the last vector overlaps the one before, which needs no mask. A tile with
 * too few sums to hide the latency of a multiply-add keeps `splits` sets of them, which take the steps of K in turn. */
INLINE void NAME(tiles)(const ThinProduct *p, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t first, ptrdiff_t columns,
                        const int tall, const int wide, const int splits) {
    const ptrdiff_t down = p->left.down, a_step = p->left.across, b_step = p->right.down;
    const int repeats = p->addend.across == 0;
    const int in_vectors = p->c.across == sizeof(T) && (repeats || p->addend.across == sizeof(T));
    for (; rows > 0; row += tall, rows -= tall)
        for (ptrdiff_t column = first; column < first + columns; column += wide * W) {
            const ptrdiff_t n = MIN(first + columns - column, wide * W), last = wide > 1 ? (n - W) * sizeof(T) : 0;
#define PLACE(j) ((j) < wide - 1 ? (j) * VECTOR_BYTES : last)
#define READ(from, j) (wide > 1 ? vload((from) + PLACE(j)) : vload_n(from, n))
            const char *a[3], *b = p->right.data + column * sizeof(T); /* an address can reach three rows */
            EACH_THIRD_ROW a[i / 3] = p->left.data + (row + i) * down;
            V sum[4][8][8];
            UNROLL for (int s = 0; s < splits; s++) EACH_ROW EACH_VECTOR sum[s][i][j] = splat(0);
#define ADD_STEP(s) { \
                V right[8]; \
                if (tall > 4) __builtin_prefetch(a[0] + LEFT_LEAD); \
                if (tall > 1 && wide > 1) EACH_VECTOR if (j * VECTOR_BYTES % 64 == 0) \
                    __builtin_prefetch(b + RIGHT_LEAD + j * VECTOR_BYTES); \
                EACH_VECTOR right[j] = READ(b, j); \
                EACH_ROW { \
                    const V left = splat(*(const T *)(a[i / 3] + i % 3 * down)); \
                    EACH_VECTOR sum[s][i][j] = vfma(left, right[j], sum[s][i][j]); \
                } \
                EACH_THIRD_ROW { \
                    a[i / 3] += a_step; \
                    __asm__("" : "+r"(a[i / 3])); /* or the compiler keeps an offset for every row, in memory */ \
                } \
                b += b_step; \
            }
            ptrdiff_t k = p->depth;
            for (; k >= splits; k -= splits) UNROLL for (int s = 0; s < splits; s++) ADD_STEP(s)
            if (splits > 1) for (; k; k--) ADD_STEP(0)
            UNROLL for (int s = 1; s < splits; s++) EACH_ROW EACH_VECTOR sum[0][i][j] += sum[s][i][j];

            if (!in_vectors) {
                T spilled[12 * W];
                EACH_ROW EACH_VECTOR vstore((char *)(spilled + i * wide * W) + PLACE(j), sum[0][i][j]);
                for (int i = 0; i < tall; i++) NAME(deliver)(p, spilled + i * wide * W, n, row + i, column, 0);
                continue;
            }
            if (*(const T *)p->alpha != 1) EACH_ROW EACH_VECTOR sum[0][i][j] *= *(const T *)p->alpha;
            if (p->addend.data) {
                const V beta = splat(*(const T *)p->beta);
                const char *addend = p->addend.data + row * p->addend.down + column * p->addend.across;
                EACH_ROW {
                    if (repeats) EACH_VECTOR sum[0][i][j] = vfma(beta, splat(*(const T *)addend), sum[0][i][j]);
                    else EACH_VECTOR sum[0][i][j] = vfma(beta, READ(addend, j), sum[0][i][j]);
                    addend += p->addend.down;
                }
            }
            const ptrdiff_t c_down = p->c.down;
            char *c = p->c.data + row * c_down + column * sizeof(T);
            EACH_ROW {
                EACH_VECTOR vstore_n(c + PLACE(j), sum[0][i][j], wide > 1 ? W : n);
                c += c_down;
            }
        }
}

typedef void (*NAME(Tiles))(const ThinProduct *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t);
#define DEFINE_TILES(tall, wide, splits) \
    KERNEL void NAME(tiles##tall##x##wide)(const ThinProduct *p, ptrdiff_t row, ptrdiff_t rows, ptrdiff_t column, \
                                           ptrdiff_t columns) { \
        NAME(tiles)(p, row, rows, column, columns, tall, wide, splits); \
    }
DEFINE_TILES(1, 1, 4) DEFINE_TILES(1, 2, 4) DEFINE_TILES(1, 4, 2) DEFINE_TILES(1, 8, 1)
DEFINE_TILES(2, 1, 4) DEFINE_TILES(2, 2, 2) DEFINE_TILES(2, 4, 1) DEFINE_TILES(3, 1, 2) DEFINE_TILES(3, 3, 1)
DEFINE_TILES(4, 1, 2) DEFINE_TILES(4, 2, 1) DEFINE_TILES(4, 3, 1) DEFINE_TILES(6, 2, 1) DEFINE_TILES(8, 1, 1)

/* Covers a part of C with the largest tiles that fit it, and what they leave with smaller ones. Spare columns are taken
 * from the start, so that an overlapping vector is in the same tile as the vector that it overlaps. */
KERNEL void NAME(cover)(const ThinProduct *p, size_t row, size_t rows, size_t column, size_t columns) {
    const size_t vectors = (columns + W - 1) / W;
    size_t spare = 0, whole = rows;
    NAME(Tiles) tiles;
#define CHOOSE(tall, wide, left_over) \
    tiles = NAME(tiles##tall##x##wide), spare = left_over, whole = rows / tall * tall
    if (vectors == 1) {
        if (rows >= 8) CHOOSE(8, 1, 0);
        else if (rows >= 4) CHOOSE(4, 1, 0);
        else if (rows == 3) CHOOSE(3, 1, 0);
        else if (rows == 2) CHOOSE(2, 1, 0);
        else CHOOSE(1, 1, 0);
    } else if (rows == 1) {
        if (vectors >= 8) CHOOSE(1, 8, vectors % 8);
        else if (vectors >= 4) CHOOSE(1, 4, vectors % 4);
        else CHOOSE(1, 2, vectors % 2);
    } else if (rows == 2 || (rows == 3 && (vectors == 2 || vectors == 4))) {
        if (vectors >= 4) CHOOSE(2, 4, vectors % 4);
        else CHOOSE(2, 2, vectors % 2);
    } else if (rows == 3) CHOOSE(3, 3, vectors % 3);
    else if (rows >= 6 && rows != 8 && vectors != 3) CHOOSE(6, 2, vectors % 2 * 3);
    else if (vectors == 2 || vectors == 4) CHOOSE(4, 2, 0);
    else CHOOSE(4, 3, vectors % 3 == 1 ? 4 : vectors % 3);
    if (spare) NAME(cover)(p, row, rows, column, spare * W);
    column += spare * W, columns -= spare * W;
    tiles(p, row, whole, column, columns);
    if (whole < rows) NAME(cover)(p, row + whole, rows - whole, column, columns);
}

KERNEL void NAME(along_columns)(const ThinProduct *p) {
    for (ptrdiff_t row = 0; row < p->rows; row += THIN_BAND)
        NAME(cover)(p, row, MIN(p->rows - row, THIN_BAND), 0, p->columns);
}

/* The dot products of some rows with `wide` columns, eight at a time. Those of column j go to sums[j], which
 * already holds the first `done`. */
INLINE void NAME(dots)(const ThinProduct *p, T sums[][THIN_BAND + W], ptrdiff_t row, ptrdiff_t done, ptrdiff_t rows,
                       ptrdiff_t column, const int wide) {
    const int tall = 8 / wide;
    const ptrdiff_t depth = p->depth, down = p->left.down, across = p->right.across;
    for (; done < rows; done += tall) {
        const char *a[8], *b = p->right.data + column * across;
        V sum[8];
        EACH_ROW a[i] = p->left.data + (row + done + i) * down;
        if (rows - done < tall) EACH_ROW a[i] = done + i < rows ? a[i] : a[0];
        EACH_ROW EACH_VECTOR sum[j * tall + i] = splat(0);
#define ADD_DOTS(n) { \
            V right[2]; \
            EACH_VECTOR right[j] = vload_n((const T *)(b + j * across) + k, n); \
            EACH_ROW { \
                const V left = vload_n((const T *)a[i] + k, n); \
                if (wide == 1) sum[i] = vfma(left, right[0], sum[i]); \
                else EACH_VECTOR sum[j * tall + i] = NAME(add_product)(sum[j * tall + i], left, right[j]); \
            } \
        }
        ptrdiff_t k = 0;
        for (; k + W <= depth; k += W) ADD_DOTS(W)
        if (k < depth) ADD_DOTS(MIN(depth - k, W - 1))
        T totals[8];
        NAME(add_lanes)(wide == 1 ? sums[0] + done : totals, sum);
        if (wide > 1) EACH_VECTOR memcpy(sums[j] + done, totals + j * tall, tall * sizeof(T));
    }
}

/* The same where a row has four steps at most. Turning W rows then takes fewer shuffles than summing their lanes, and
 * needs no masks while more rows follow in memory. Returns how many rows it has done. */
INLINE ptrdiff_t NAME(short_dots)(const ThinProduct *p, T sums[][THIN_BAND + W], ptrdiff_t row, ptrdiff_t rows,
                                  ptrdiff_t column, int wide) {
    const ptrdiff_t depth = p->depth, down = p->left.down, across = p->right.across;
    ptrdiff_t lanes[W], done = 0;
    if (depth > 4 || down < (ptrdiff_t)sizeof(T)) return 0;
    UNROLL for (int i = 0; i < W; i++) lanes[i] = i * down;
    for (; done + W <= MIN(rows, p->rows - row - (W + 4)); done += W) {
        V steps[W + 4];
        UNROLL for (int k = 0; k < 4; k += STRIP)
            NAME(turn_strip)(steps + k, p->left.data + (row + done) * down + k * sizeof(T), lanes, STRIP);
        for (int j = 0; j < wide; j++) {
            const T *b = (const T *)(p->right.data + (column + j) * across);
            V sum = splat(0);
            UNROLL for (int k = 0; k < 4; k++) if (k < depth) sum = vfma(steps[k], splat(b[k]), sum);
            vstore(sums[j] + done, sum);
        }
    }
    return done;
}

KERNEL T NAME(dot)(const T *a, const T *b, ptrdiff_t depth) {
    V sum[4] = {{0}};
    ptrdiff_t k = 0;
    for (; k + 4 * W <= depth; k += 4 * W)
        UNROLL for (int s = 0; s < 4; s++) sum[s] = vfma(vload(a + k + s * W), vload(b + k + s * W), sum[s]);
    for (; k < depth; k += W) sum[0] = vfma(vload_n(a + k, depth - k), vload_n(b + k, depth - k), sum[0]);
    return vsum((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

KERNEL void NAME(along_depth)(const ThinProduct *p) {
    T sums[2][THIN_BAND + W];
    for (ptrdiff_t row = 0; row < p->rows; row += THIN_BAND)
        for (ptrdiff_t column = 0; column < p->columns; column += 2) {
            const ptrdiff_t rows = MIN(p->rows - row, THIN_BAND), wide = MIN(p->columns - column, 2);
            const ptrdiff_t lone = wide == 1 && rows % 8 <= 3 ? rows % 8 : 0; /* too few to be worth eight sums */
            const ptrdiff_t done = VECTOR_BYTES == 32 ? NAME(short_dots)(p, sums, row, rows, column, wide) / 8 * 8 : 0;
            if (wide == 2) NAME(dots)(p, sums, row, done, rows, column, 2);
            else NAME(dots)(p, sums, row, done, rows - lone, column, 1);
            for (ptrdiff_t i = rows - lone; i < rows; i++)
                sums[0][i] = NAME(dot)((const T *)(p->left.data + (row + i) * p->left.down),
                                       (const T *)(p->right.data + column * p->right.across), p->depth);
            for (int j = 0; j < wide; j++) NAME(deliver)(p, sums[j], rows, row, column + j, 1);
        }
}

KERNEL void NAME(copy)(const Matrix *destination, const Matrix *source, ptrdiff_t rows, ptrdiff_t columns) {
    const Matrix to = *destination, from = *source;
    if (from.down != sizeof(T) || columns == 1) {
        for (ptrdiff_t i = 0; i < rows; i++)
            for (ptrdiff_t j = 0; j < columns; j++)
                ((T *)(to.data + i * to.down))[j] = *(const T *)(from.data + i * from.down + j * from.across);
        return;
    }
    for (ptrdiff_t column = 0; column < columns; column += W) {
        ptrdiff_t lanes[W], row = 0;
        V steps[W];
        const char *first = from.data + column * from.across;
        char *place = to.data + column * sizeof(T);
        UNROLL for (int j = 0; j < W; j++) lanes[j] = column + j < columns ? j * from.across : 0;
        for (; row + STRIP <= rows; row += STRIP) {
            NAME(turn_strip)(steps, first + row * sizeof(T), lanes, STRIP);
            UNROLL for (int k = 0; k < STRIP; k++, place += to.down) vstore(place, steps[k]);
        }
        if (row == rows) continue;
        NAME(turn_strip)(steps, first + row * sizeof(T), lanes, MIN(rows - row, STRIP - 1));
        UNROLL for (int k = 0; k < STRIP - 1; k++) if (row + k < rows) vstore(place + k * to.down, steps[k]);
    }
}

static const ThinKernels NAME(kernels) = {sizeof(T), W, NAME(along_columns), NAME(along_depth), NAME(copy)};
#endif
