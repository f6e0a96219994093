/* What elementwise kernels read and write. */
#pragma once
#include <stddef.h>

/* Element (i, j) is at data + i * pitch + j * step. A pitch or a step of zero repeats. */
typedef struct {
    char *data;
    ptrdiff_t pitch, step;
} Plane;

/* Computes a formula on its operands' planes, into the one after them. A step is the size of an element, or for an
 * operand zero. The result may be one of the operands. */
typedef void (*FormulaKernel)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes);

typedef struct {
    const char *name;
    int arity, cost;
    FormulaKernel run;
} CompiledFormula;
