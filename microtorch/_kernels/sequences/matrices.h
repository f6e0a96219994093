/* Moving matrices between arrays, which have any strides and may hold 16-bit floats, and scratch space.
 * Rows of scratch space are `pitch` bytes apart, and hold whole vectors of T. */
#ifndef T
#include "products/contract.h"

enum { FLAGS = -1 }; /* a boolean mask, which reads as what it adds to a score: zero if true, or else minus infinity */

typedef struct { /* element (i, j) is at data + i * down + j * across. Where it is written, columns are adjacent */
    char *data;
    ptrdiff_t down, across;
    int storage;
} StoredMatrix;

#else
#include "simd/convert.h"

INLINE ptrdiff_t NAME(size_of)(int storage) { return storage == NATIVE ? sizeof(T) : storage == FLAGS ? 1 : 2; }

INLINE V NAME(as_bias)(NAME(Bytes) flags) {
    return vselect(__builtin_convertvector(flags == 0, VI), splat(-INFINITY), splat(0));
}

KERNEL __attribute__((noinline)) V NAME(fetch_part)(int storage, const char *from, ptrdiff_t across, ptrdiff_t n) {
    if (storage == FLAGS) {
        NAME(Bytes) flags = {0};
        for (int i = 0; i < MIN(n, W); i++) flags[i] = from[i * across];
        return NAME(as_bias)(flags);
    }
    if (across == NAME(size_of)(storage)) return vread(storage, from, n);
    ptrdiff_t offsets[W];
    UNROLL for (int i = 0; i < W; i++) offsets[i] = i * across;
    return vgather(storage, from, offsets, n);
}

/* Reads min(n, W) elements of a row, from column j on. Past them come zeros, or flags that are false. */
INLINE V NAME(fetch)(const StoredMatrix *m, ptrdiff_t i, ptrdiff_t j, ptrdiff_t n) {
    const char *from = m->data + i * m->down + j * m->across;
    if (n < W || m->across != NAME(size_of)(m->storage)) return NAME(fetch_part)(m->storage, from, m->across, n);
    if (m->storage != FLAGS) return vread(m->storage, from, W);
    NAME(Bytes) flags;
    memcpy(&flags, from, W);
    return NAME(as_bias)(flags);
}

INLINE void NAME(put)(const StoredMatrix *m, ptrdiff_t i, ptrdiff_t j, V v, ptrdiff_t n) {
    char *to = m->data + i * m->down + j * m->across;
#if BITS == 32
    if (m->storage != NATIVE) {
        const VH narrow = vnarrow(m->storage, v);
        if (n >= W) memcpy(to, &narrow, sizeof narrow);
        else memcpy(to, &narrow, 2 * n);
        return;
    }
#endif
    vstore_n(to, v, n);
}

INLINE void NAME(read_rows_as)(const int storage, char *to, ptrdiff_t pitch, StoredMatrix from, ptrdiff_t rows,
                               ptrdiff_t columns) {
    const ptrdiff_t size = NAME(size_of)(storage), whole = from.across == size ? columns & -W : 0;
    for (ptrdiff_t i = 0, j; i < rows; i++, to += pitch, from.data += from.down) {
        for (j = 0; j < whole; j += W) vstore((T *)to + j, vread(storage, from.data + j * size, W));
        for (; j < columns; j += W)
            vstore((T *)to + j, NAME(fetch_part)(storage, from.data + j * from.across, from.across, columns - j));
    }
}

KERNEL void NAME(read_rows)(char *to, ptrdiff_t pitch, StoredMatrix from, ptrdiff_t rows, ptrdiff_t columns) {
    if (BITS == 64 || from.storage == NATIVE) NAME(read_rows_as)(NATIVE, to, pitch, from, rows, columns);
    else if (from.storage == FLOAT16) NAME(read_rows_as)(FLOAT16, to, pitch, from, rows, columns);
    else NAME(read_rows_as)(BFLOAT16, to, pitch, from, rows, columns);
}

/* Reads each row into a column of scratch space. The lanes past the last row repeat it. */
KERNEL void NAME(read_turned)(char *to, ptrdiff_t pitch, StoredMatrix from, ptrdiff_t rows, ptrdiff_t columns) {
    for (ptrdiff_t j = 0; j < columns; j += W)
        for (ptrdiff_t i = 0; i < rows; i += W) {
            V square[W];
            if (from.down) {
                UNROLL for (int k = 0; k < W; k++) square[k] = NAME(fetch)(&from, MIN(i + k, rows - 1), j, columns - j);
                vtranspose(square);
            } else {
                const V row = NAME(fetch)(&from, 0, j, columns - j);
                UNROLL for (int k = 0; k < W; k++) square[k] = splat(row[k]);
            }
            UNROLL for (int k = 0; k < W; k++) if (j + k < columns) vstore((T *)(to + (j + k) * pitch) + i, square[k]);
        }
}

/* Writes each column of scratch space as a row. */
KERNEL void NAME(write_turned)(StoredMatrix to, const char *from, ptrdiff_t pitch, ptrdiff_t rows, ptrdiff_t columns) {
    for (ptrdiff_t i = 0; i < rows; i += W)
        for (ptrdiff_t j = 0; j < columns; j += W) {
            V square[W];
            UNROLL for (int k = 0; k < W; k++)
                square[k] = vload((const T *)(from + MIN(j + k, columns - 1) * pitch) + i);
            vtranspose(square);
            for (int k = 0; k < MIN(W, rows - i); k++) NAME(put)(&to, i + k, j, square[k], columns - j);
        }
}

/* Writes the sum of `count` matrices of scratch space, which are `apart` bytes apart. T is added to, not replaced. */
KERNEL void NAME(write_sums)(StoredMatrix to, const char *from, ptrdiff_t pitch, ptrdiff_t rows, ptrdiff_t columns,
                             ptrdiff_t count, ptrdiff_t apart) {
    for (ptrdiff_t i = 0; i < rows; i++, from += pitch)
        for (ptrdiff_t j = 0; j < columns; j += W) {
            V sum = to.storage == NATIVE ? NAME(fetch)(&to, i, j, columns - j) : (V){0};
            for (ptrdiff_t k = 0; k < count; k++) sum += vload((const T *)(from + k * apart) + j);
            NAME(put)(&to, i, j, sum, columns - j);
        }
}
#endif
