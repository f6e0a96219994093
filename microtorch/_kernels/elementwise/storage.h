/* The types that a walk reads and writes, and the contract of the kernels in tiles.h. */
#pragma once
#include "products/contract.h"
#include "plane.h"

/* How elements are stored. These go on from FLOAT16 and BFLOAT16, in contract.h. */
enum { FLOAT32 = BFLOAT16 + 1, FLOAT64, BOOL, UINT8, INT8, INT16, INT32, INT64, OTHER };
enum { SHORT_RUN = 16 }; /* terms that add up in T, before their total joins one in double */

typedef struct {
    int storage, itemsize; /* of T */
    /* Copies elements of any size. Those as wide as T are transposed in registers. */
    void (*move)(Plane to, Plane from, ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t size);
    /* Adjacent elements to T, and back to floats or booleans. */
    void (*widen)(char *to, const char *from, ptrdiff_t count, int storage);
    void (*narrow)(char *to, const char *from, ptrdiff_t count, int storage);
    /* Add each row to totals[row * apart], or each column to totals[column], which has room for whole vectors. */
    void (*sum_rows)(double *totals, ptrdiff_t apart, Plane x, ptrdiff_t rows, ptrdiff_t columns);
    void (*sum_columns)(double *totals, Plane x, ptrdiff_t rows, ptrdiff_t columns);
    /* For no more than SHORT_RUN rows, which need no totals: stores each column's sum over the divisor. */
    void (*sum_one_run)(char *to, Plane x, ptrdiff_t rows, ptrdiff_t columns, double divisor);
} TileKernels;
