/* A matrix that is addressed by two strides in bytes: element (i, j) is at data + i * down + j * across. */
#pragma once
#include <stddef.h>

typedef struct {
    char *data;
    ptrdiff_t down, across;
} Matrix;
