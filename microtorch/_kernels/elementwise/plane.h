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

/* The same for planes of FLOAT16 or BFLOAT16. Each operand with a bit in `wide` is one float32 instead. */
typedef void (*HalfKernel)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes, int storage, unsigned wide);

typedef struct {
    const char *name;
    int arity, cost;
    FormulaKernel run;
    HalfKernel run_on_halves; /* null unless the formula is so cheap that passes to convert would outweigh it */
} CompiledFormula;
