/* The contract of the three parts that plug into the blocked driver: pack, micro-kernel and epilogue.
 *
 * Matrices are addressed through tables of byte offsets: element (i, k) of A is at a + a_rows[i] + a_steps[k].
 * So transposes, slices, folded batch axes and convolution windows are all the same case. */
#pragma once
#include <stddef.h>

enum { TILE_ROWS = 6, MOST_VECTORS = 4 };
enum { NATIVE, FLOAT16, BFLOAT16 }; /* how an operand's elements are stored */

/* What the micro-kernel of `rows` by `vectors` computes, for i < rows and j < columns:
 *
 *     c[i, j] = alpha * sum(a[i, k] * b[k, j] for k < depth) + beta * addend[i, j]
 *
 * The sum runs in order of k in every variant, so a result does not depend on the tile that it falls in.
 * Columns are adjacent in b and c, and b can be read to the end of its last vector. A null addend counts as zero. */
typedef struct {
    ptrdiff_t depth, columns;
    const char *a;
    const ptrdiff_t *a_rows, *a_steps;
    const char *b;
    ptrdiff_t b_step;
    char *c;
    const ptrdiff_t *c_rows;
    const char *addend;
    const ptrdiff_t *addend_rows;
    int addend_repeats; /* one value a row, not one a column */
    const void *alpha, *beta;
    const void *context; /* the product's, for tiles that need to know more */
} Tile;

/* A block of sums, `pitch` bytes a row, and where alpha * sums + beta * addend is to be stored. */
typedef struct {
    ptrdiff_t rows, columns, pitch;
    const char *sums;
    int storage;
    char *c;
    const ptrdiff_t *c_rows, *c_columns;
    const char *addend;
    const ptrdiff_t *addend_rows, *addend_columns;
    const void *alpha, *beta, *context;
} Staged;

typedef void (*TileKernel)(const Tile *);

/* Copies the elements at from + lanes[j] + steps[k] to panels[j / width][k][j % width], padding with zeros
 * to a whole vector if the lanes are evenly spaced. `width` is a multiple of the vector length. */
typedef void (*PackKernel)(char *panels, const char *from, const ptrdiff_t *lanes, ptrdiff_t count,
                           const ptrdiff_t *steps, ptrdiff_t depth, ptrdiff_t width);

typedef struct {
    int itemsize, lanes, vectors;             /* a full tile is `vectors` vectors of `lanes` elements wide */
    TileKernel tile[TILE_ROWS][MOST_VECTORS]; /* by rows - 1 and vectors - 1 */
    /* A tile of any number of rows and a few columns, with vectors along k, which is adjacent in both operands.
     * Its columns are `b_step`, `c_step` and `addend_step` bytes apart. May be null. */
    void (*dots)(const Tile *, ptrdiff_t rows, ptrdiff_t c_step, ptrdiff_t addend_step);
    PackKernel pack[3]; /* by storage */
    void (*finish)(const Staged *);
    void (*accumulate)(char *total, const char *part, ptrdiff_t count); /* null: K is never sliced */
    /* Tiles down any number of rows, by vectors - 1; may be null. `adjacent` promises steps an element apart. */
    void (*sweep[MOST_VECTORS])(const Tile *, ptrdiff_t rows, int adjacent);
} GemmKernels;
