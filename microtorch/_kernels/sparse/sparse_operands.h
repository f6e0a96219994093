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

/* A pitch is the number of elements from one row to the next. The rows of `out` have no gaps between them. */
typedef struct {
    Csr a;
    const char *b, *addend;
    char *out;
    ptrdiff_t columns, b_pitch, addend_pitch;
    int addend_repeats; /* whether the addend is one column, which serves for all */
    int b_is_far;       /* whether b outgrows the cache, so that prefetching pays */
    int upper, unit;    /* for a solve: which triangle is read, and whether its diagonal is taken as ones */
    double alpha, beta;
} SparseOperands;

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

/* The row that starts one of `parts` equal shares of work, given the work's running totals over the rows. */
static inline ptrdiff_t share_start(const int64_t *totals, ptrdiff_t count, ptrdiff_t part, ptrdiff_t parts) {
    enum { ROW_COST = 4 }; /* in entries: a row has to be started and stored even if it is empty */
    const int64_t share = (totals[count] + count * ROW_COST) / parts;
    return part == parts ? count : first_reaching(totals, count, ROW_COST, share * part);
}
