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
