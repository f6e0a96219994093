/* The contract of the kernels that work along whole lines of an array: see lines.pyx. */
#pragma once
#include <float.h>
#include <stddef.h>
#include <stdint.h>

#include "elementwise/storage.h"

enum { MOST_LINE_OPERANDS = 4 };

/* Some lines of each operand. Position i of line j is at data + j * pitch + i * step. Either the positions of a line
 * are adjacent or, `across`, the lines are. Floats are in the kernel's type, and integers are int64. */
typedef struct {
    ptrdiff_t lines, length;
    int across;
    Plane planes[MOST_LINE_OPERANDS];
    const void *settings; /* the kernel's own struct */
    char *spare;          /* working space */
    ptrdiff_t task;       /* blocks of one task come in order, on one thread */
    int starts_task;
} LineBlock;

/* Returns 0 if it meets values that it cannot take. */
typedef int (*LineKernel)(const LineBlock *);

#define CONVERT_EACH(To, From) for (ptrdiff_t i = 0; i < count; i++) ((To *)to)[i] = ((const From *)from)[i]; return

static inline void widen_integers(char *restrict to, const char *restrict from, ptrdiff_t count, int storage) {
    switch (storage) {
    case BOOL: for (ptrdiff_t i = 0; i < count; i++) ((int64_t *)to)[i] = from[i] != 0; return;
    case UINT8: CONVERT_EACH(int64_t, uint8_t);
    case INT8: CONVERT_EACH(int64_t, int8_t);
    case INT16: CONVERT_EACH(int64_t, int16_t);
    default: CONVERT_EACH(int64_t, int32_t);
    }
}

static inline void narrow_integers(char *restrict to, const char *restrict from, ptrdiff_t count, int storage) {
    switch (storage) {
    case INT32: CONVERT_EACH(int32_t, int64_t);
    case INT16: CONVERT_EACH(int16_t, int64_t);
    default: CONVERT_EACH(int8_t, int64_t);
    }
}
