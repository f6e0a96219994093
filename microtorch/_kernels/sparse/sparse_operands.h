/* What the sparse kernels work on. They trust a matrix's structure, which is checked when a tensor is made. */
#pragma once
#include <stddef.h>
#include <stdint.h>

typedef struct { /* row i has the entries from pointers[i] to pointers[i + 1], by ascending column */
    ptrdiff_t count, width, entries;
    const int64_t *pointers;
    const int32_t *indices;
    const char *values;
} Csr;

typedef struct { /* pitches count elements; `out` has no gaps */
    Csr a;
    const char *b, *addend;
    char *out;
    ptrdiff_t columns, b_pitch, addend_pitch;
    int addend_repeats; /* one value a row, not one a column */
    int b_is_far;       /* it outgrows the cache, so prefetching pays */
    int upper, unit;
    double alpha, beta;
} SparseJob;

/* The first i, up to count, at which totals[i] + i * each reaches the target. */
static inline ptrdiff_t first_reaching(const int64_t *totals, ptrdiff_t count, ptrdiff_t each, int64_t target) {
    ptrdiff_t low = 0, high = count;
    while (low < high) {
        const ptrdiff_t middle = low + (high - low) / 2;
        if (totals[middle] + middle * each < target) low = middle + 1;
        else high = middle;
    }
    return low;
}

static inline ptrdiff_t row_holding(const Csr *a, ptrdiff_t entry) {
    return first_reaching(a->pointers, a->count, 0, entry + 1) - 1;
}

/* The row that starts one of `parts` equal shares of work, given its running totals. A row itself costs a little. */
static inline ptrdiff_t share_start(const int64_t *totals, ptrdiff_t count, ptrdiff_t part, ptrdiff_t parts) {
    enum { ROW_COST = 4 };
    const int64_t share = (totals[count] + count * ROW_COST) / parts;
    return part == parts ? count : first_reaching(totals, count, ROW_COST, share * part);
}
