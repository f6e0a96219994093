/* Sorting a few distinct numbers without branches: each one's place is the count of those below it. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { MOST_RANKED = 96 };

/* `items` has room for three more. */
static inline void sort_by_rank(int32_t *items, ptrdiff_t count) {
    typedef int32_t Four __attribute__((vector_size(16)));
    int32_t sorted[MOST_RANKED + 1];
    items[count] = items[count + 1] = items[count + 2] = INT32_MAX;
    for (ptrdiff_t i = 0; i < count; i += 4) {
        Four these, ranks = {0};
        memcpy(&these, items + i, sizeof these);
        for (ptrdiff_t j = 0; j < count; j++) ranks -= items[j] < these;
        for (int lane = 0; lane < 4; lane++) sorted[ranks[lane]] = these[lane];
    }
    memcpy(items, sorted, count * sizeof *items);
}
