/* A CSR matrix with dense ones. Each element is summed in an order that its own row alone decides. */
#ifndef T
#include "sparse_operands.h"

typedef void (*SparseKernel)(const SparseOperands *, ptrdiff_t first, ptrdiff_t last);

/* Each kernel does the rows, entries or columns from `first` up to `last`. */
typedef struct {
    SparseKernel product; /* rows:    out = alpha * A @ b + beta * addend */
    SparseKernel vector;  /* rows:    the same, where b is one column without gaps */
    SparseKernel sample;  /* entries: out[p] = addend[row of p] . b[column of p] */
    SparseKernel solve;   /* columns: A's triangle @ out = b */
} SparseKernels;

enum {
    WIDEST = 8,     /* vectors of sums in a strip of columns: half of AVX2's registers, so that none spills */
    GATHERED = 256, /* elements of b that `vector` fetches at once, into a buffer that stays in the level 1 cache */
    AHEAD = 8,      /* entries between asking for a row of b and using it, to hide the wait for memory */
    LINE = 64       /* bytes in a cache line */
};

#define TEMPLATE "sparse/sparse.h"
#include "simd/variants.h"
static const SparseKernels *const sparse_kernels[][2] = VARIANTS(&kernels);

#else
/* Vector j of `vectors`, of which only the last may be short. */
#define LOAD(from, j) ((j) + 1 < vectors ? vload((from) + (j) * W) : vload_n((from) + (j) * W, tail))
#define STORE(to, j, v) ((j) + 1 < vectors ? vstore((to) + (j) * W, v) : vstore_n((to) + (j) * W, v, tail))
#define EACH_VECTOR UNROLL for (int j = 0; j < vectors; j++)
/* Calls `strip` on each run of columns, with a constant count of vectors so that its sums stay in registers. */
#define STRIP_OF(n, strip, ...) case n: strip(__VA_ARGS__, column, n, width - (n - 1) * W); break;
#define EACH_STRIP(start, end, ...)                                                         \
    for (ptrdiff_t column = start; column < end; column += WIDEST * W) {                    \
        const ptrdiff_t width = MIN(end - column, WIDEST * W);                              \
        switch ((width + W - 1) / W) {                                                      \
            STRIP_OF(1, __VA_ARGS__) STRIP_OF(2, __VA_ARGS__) STRIP_OF(3, __VA_ARGS__)      \
            STRIP_OF(4, __VA_ARGS__) STRIP_OF(5, __VA_ARGS__) STRIP_OF(6, __VA_ARGS__)      \
            STRIP_OF(7, __VA_ARGS__) STRIP_OF(8, __VA_ARGS__)                               \
        }                                                                                   \
    }

INLINE T NAME(total)(V v) {
#if VECTOR_BYTES == 64
    return X86(reduce_add)(v); /* which halves the vector at each step, and so is quicker for short rows */
#else
    return vsum(v);
#endif
}

INLINE void NAME(prefetch)(const T *row, const int vectors, ptrdiff_t tail) {
    UNROLL for (int at = 0; at < vectors * VECTOR_BYTES; at += LINE) __builtin_prefetch((const char *)row + at);
    __builtin_prefetch(row + (vectors - 1) * W + tail - 1);
}

INLINE void NAME(product_strip)(const SparseOperands *given, ptrdiff_t first, ptrdiff_t last, ptrdiff_t column,
                                const int vectors, ptrdiff_t tail) {
    const SparseOperands on = *given;
    const T *values = (const T *)on.a.values, *b = (const T *)on.b + column;
    /* An entry of a narrow strip takes less time, so its rows are asked for earlier. */
    const ptrdiff_t ahead = AHEAD + 32 / vectors, fetched = on.b_is_far ? on.a.pointers[last] - ahead : 0;
    for (ptrdiff_t i = first, p = on.a.pointers[first]; i < last; i++) {
        V sums[WIDEST];
        EACH_VECTOR sums[j] = (V){0};
        for (const ptrdiff_t end = on.a.pointers[i + 1]; p < end; p++) {
            if (p < fetched) NAME(prefetch)(b + on.a.indices[p + ahead] * on.b_pitch, vectors, tail);
            const T *row = b + on.a.indices[p] * on.b_pitch;
            const V value = splat(values[p]);
            EACH_VECTOR sums[j] = vfma(value, LOAD(row, j), sums[j]);
        }
        if (on.alpha != 1) EACH_VECTOR sums[j] *= (T)on.alpha;
        if (on.addend) {
            const T *addend = (const T *)on.addend + i * on.addend_pitch;
            EACH_VECTOR sums[j] += (T)on.beta * (on.addend_repeats ? splat(*addend) : LOAD(addend + column, j));
        }
        EACH_VECTOR STORE((T *)on.out + i * on.columns + column, j, sums[j]);
    }
}

KERNEL void NAME(product)(const SparseOperands *on, ptrdiff_t first, ptrdiff_t last) {
    EACH_STRIP(0, on->columns, NAME(product_strip), on, first, last)
}

/* Gathering a run of rows in one flat loop, and then summing each by vectors, leaves few branches to mispredict. */
KERNEL void NAME(vector)(const SparseOperands *on, ptrdiff_t first, ptrdiff_t last) {
    const int64_t *pointers = on->a.pointers;
    const int32_t *indices = on->a.indices;
    const T *values = (const T *)on->a.values, *b = (const T *)on->b;
    T *out = (T *)on->out, gathered[GATHERED];
    ptrdiff_t from = 0, to = 0; /* the entries that `gathered` holds */
    for (ptrdiff_t i = first, p = pointers[first]; i < last; i++) {
        const ptrdiff_t end = pointers[i + 1];
        V sum = {0};
        while (p < end) {
            const ptrdiff_t stop = MIN(end, p + GATHERED / 4);
            if (stop > to) {
                from = p, to = MIN(pointers[last], p + GATHERED);
                ptrdiff_t q = from;
                for (; q + 16 <= to; q += 16) {
                    __builtin_prefetch(indices + q + 2 * GATHERED);
                    UNROLL for (int j = 0; j < 16; j += LINE / sizeof(T)) __builtin_prefetch(values + q + j + GATHERED);
                    UNROLL for (int j = 0; j < 16; j++) gathered[q - from + j] = b[indices[q + j]];
                }
                for (; q < to; q++) gathered[q - from] = b[indices[q]];
            }
            for (; p + W < stop; p += W) sum = vfma(vload(values + p), vload(gathered + (p - from)), sum);
            sum = vfma(vload_n(values + p, stop - p), vload_n(gathered + (p - from), stop - p), sum);
            p = stop;
        }
        out[i] = NAME(total)(sum);
    }
    if (on->alpha != 1)
        for (ptrdiff_t i = first; i < last; i++) out[i] *= (T)on->alpha;
    if (on->addend)
        for (ptrdiff_t i = first; i < last; i++) out[i] += (T)on->beta * ((const T *)on->addend)[i * on->addend_pitch];
}

KERNEL void NAME(sample)(const SparseOperands *given, ptrdiff_t first, ptrdiff_t last) {
    const SparseOperands on = *given;
    const T *b = (const T *)on.b;
    const ptrdiff_t depth = on.columns, fetched = on.b_is_far ? last - AHEAD : 0;
    for (ptrdiff_t p = first, i = row_holding(&on.a, first); p < last; i++) {
        const T *left = (const T *)on.addend + i * on.addend_pitch;
        for (const ptrdiff_t end = MIN(last, on.a.pointers[i + 1]); p < end; p++) {
            const T *right = b + on.a.indices[p] * on.b_pitch;
            const T *next = p < fetched ? b + on.a.indices[p + AHEAD] * on.b_pitch : right;
            V even = {0}, odd = {0};
            ptrdiff_t k = 0;
            for (; k + 2 * W <= depth; k += 2 * W) {
                __builtin_prefetch(next + k), __builtin_prefetch(next + k + W);
                even = vfma(vload(left + k), vload(right + k), even);
                odd = vfma(vload(left + k + W), vload(right + k + W), odd);
            }
            for (; k < depth; k += W) even = vfma(vload_n(left + k, depth - k), vload_n(right + k, depth - k), even);
            __builtin_prefetch(next + depth - 1);
            ((T *)on.out)[p] = NAME(total)(even + odd);
        }
    }
}

INLINE void NAME(solve_strip)(const SparseOperands *given, ptrdiff_t column, const int vectors, ptrdiff_t tail) {
    const SparseOperands on = *given;
    const T *values = (const T *)on.a.values, *b = (const T *)on.b + column;
    T *x = (T *)on.out + column;
    const ptrdiff_t step = on.upper ? -1 : 1; /* through the rows, and through each towards its diagonal */
    for (ptrdiff_t done = 0, i = on.upper ? on.a.count - 1 : 0; done < on.a.count; done++, i += step) {
        ptrdiff_t p = on.a.pointers[i + on.upper] - on.upper;
        const ptrdiff_t end = on.a.pointers[i + !on.upper] - on.upper;
        V sums[WIDEST];
        EACH_VECTOR sums[j] = LOAD(b + i * on.b_pitch, j);
        for (; p != end && (on.a.indices[p] - i) * step < 0; p += step) {
            const V value = splat(-values[p]);
            EACH_VECTOR sums[j] = vfma(value, LOAD(x + on.a.indices[p] * on.columns, j), sums[j]);
        }
        if (!on.unit) EACH_VECTOR sums[j] /= splat(p != end && on.a.indices[p] == i ? values[p] : 0);
        EACH_VECTOR STORE(x + i * on.columns, j, sums[j]);
    }
}

KERNEL void NAME(solve)(const SparseOperands *on, ptrdiff_t first, ptrdiff_t last) {
    EACH_STRIP(first, last, NAME(solve_strip), on)
}

static const SparseKernels NAME(kernels) = {NAME(product), NAME(vector), NAME(sample), NAME(solve)};
#endif
