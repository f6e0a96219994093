/* The vector maths of attention. A block of scores has a row for each key and a column for each query, so that
 * a query's largest score and its sums are lanes of a vector, and nothing is reduced across lanes. */
#ifndef T
#include <stddef.h>
#include <stdint.h>

/* Rows of scratch space are `pitch` bytes apart, and hold whole vectors. The arrays have a value for each query. */
typedef struct {
    ptrdiff_t pitch, first, last; /* the queries to visit: `first` is a multiple of the vector length */
    ptrdiff_t key, keys;          /* the number of the first key, and how many there are */
    ptrdiff_t diagonal;           /* row j is hidden from the queries before j + diagonal */
    char *scores, *slopes;
    char *shift; /* the largest score so far. Backward: what was subtracted from the scores */
    char *total; /* the sum of exp(score - shift) so far. Backward: its reciprocal */
    char *delta; /* backward: the result dotted with its gradient */
    const uint32_t *seeds; /* null without dropout */
    uint32_t threshold;
    double boost;
} Scores;

typedef struct {
    void (*begin)(const Scores *);
    void (*weigh)(const Scores *, char *sums, ptrdiff_t rows);
    void (*end)(const Scores *, char *sums, ptrdiff_t rows);
    void (*dot)(const Scores *, const char *result, const char *grad, ptrdiff_t rows);
    void (*differentiate)(const Scores *);
    void (*unpack)(const Scores *, char *to, ptrdiff_t to_pitch, const char *sums, ptrdiff_t rows);
    void (*read_flags)(char *to, const char *flags, ptrdiff_t stride, ptrdiff_t count);
} AttentionKernels;

#define TEMPLATE "sequences/attention.h"
#include "simd/variants.h"
static const AttentionKernels *const attention_kernels[][2] = VARIANTS(&kernels);

#else
#define AT(matrix, row, i) ((T *)((matrix) + (row) * s->pitch) + (i))
#define EACH_QUERY(i) for (ptrdiff_t i = s->first; i < s->last; i += W)
#define EACH_KEY(j) for (ptrdiff_t j = 0; j < s->keys; j++)
/* A copy, so that stores to the scratch space cannot be thought to change it. */
#define OWN(s) const Scores copy = *s; s = &copy

INLINE V NAME(score)(const Scores *s, ptrdiff_t j, ptrdiff_t i) {
    const ptrdiff_t hidden = j + s->diagonal - i;
    const V score = vload(AT(s->scores, j, i));
    return hidden <= 0 ? score : vselect(vfirst(MIN(hidden, W)), splat(-INFINITY), score);
}

/* Dropout's factor: a hash of the query's seed and the key's number, as in backends/reference/attention.py. */
INLINE V NAME(survival)(const Scores *s, ptrdiff_t j, ptrdiff_t i) {
    NAME(Words) x;
    memcpy(&x, s->seeds + i, sizeof x);
    x += (uint32_t)(s->key + j) * 0x9e3779b9u;
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return vselect(__builtin_convertvector(x >= s->threshold, VI), splat(s->boost), splat(0));
}

/* A query that has seen no key yet has minus infinity for its largest score, and nothing to shift. */
INLINE V NAME(finite)(V largest) { return vselect(largest == -INFINITY, splat(0), largest); }

KERNEL void NAME(begin)(const Scores *s) {
    EACH_QUERY(i) {
        vstore(AT(s->shift, 0, i), splat(-INFINITY));
        vstore(AT(s->total, 0, i), splat(0));
    }
}

/* Turns scores into weights, and moves the `rows` of sums so far to the new shift: an online softmax. */
KERNEL void NAME(weigh)(const Scores *s, char *sums, ptrdiff_t rows) {
    OWN(s);
    EACH_QUERY(i) {
        const V before = vload(AT(s->shift, 0, i));
        V largest = before, total = {0};
        EACH_KEY(j) largest = vmax(NAME(score)(s, j, i), largest);
        const V shift = NAME(finite)(largest), decay = vexp(before - shift);
        EACH_KEY(j) {
            const V weight = vexp(NAME(score)(s, j, i) - shift);
            total += weight;
            vstore(AT(s->scores, j, i), s->seeds ? weight * NAME(survival)(s, j, i) : weight);
        }
        vstore(AT(s->shift, 0, i), largest);
        vstore(AT(s->total, 0, i), vfma(vload(AT(s->total, 0, i)), decay, total));
        for (ptrdiff_t r = 0; r < rows; r++) vstore(AT(sums, r, i), vload(AT(sums, r, i)) * decay);
    }
}

/* Divides the sums by the totals, and leaves `shift` and `total` as the backward pass wants them. */
KERNEL void NAME(end)(const Scores *s, char *sums, ptrdiff_t rows) {
    OWN(s);
    EACH_QUERY(i) {
        const V total = vload(AT(s->total, 0, i)), scale = vselect(total == 0, total, 1 / total);
        vstore(AT(s->shift, 0, i), NAME(finite)(vload(AT(s->shift, 0, i))));
        vstore(AT(s->total, 0, i), scale);
        for (ptrdiff_t r = 0; r < rows; r++) vstore(AT(sums, r, i), vload(AT(sums, r, i)) * scale);
    }
}

KERNEL void NAME(dot)(const Scores *s, const char *result, const char *grad, ptrdiff_t rows) {
    EACH_QUERY(i) {
        V sum = {0};
        for (ptrdiff_t r = 0; r < rows; r++) sum = vfma(vload(AT(result, r, i)), vload(AT(grad, r, i)), sum);
        vstore(AT(s->delta, 0, i), sum);
    }
}

/* Turns scores into final weights, and in `slopes` the weights' gradient into the scores'. */
KERNEL void NAME(differentiate)(const Scores *s) {
    OWN(s);
    EACH_QUERY(i) {
        const V shift = vload(AT(s->shift, 0, i)), scale = vload(AT(s->total, 0, i)), delta = vload(AT(s->delta, 0, i));
        EACH_KEY(j) {
            const V weight = vexp(NAME(score)(s, j, i) - shift) * scale;
            const V survival = s->seeds ? NAME(survival)(s, j, i) : splat(1);
            vstore(AT(s->scores, j, i), weight * survival);
            vstore(AT(s->slopes, j, i), weight * vfma(vload(AT(s->slopes, j, i)), survival, -delta));
        }
    }
}

/* Writes each query's column of sums as a row of `to`. */
KERNEL void NAME(unpack)(const Scores *s, char *to, ptrdiff_t to_pitch, const char *sums, ptrdiff_t rows) {
    OWN(s);
    EACH_QUERY(i) for (ptrdiff_t r = 0; r < rows; r += W) {
        V square[W];
        UNROLL for (int k = 0; k < W; k++) square[k] = vload(AT(sums, MIN(r + k, rows - 1), i));
        vtranspose(square);
        for (int k = 0; k < MIN(W, s->last - i); k++) vstore_n((T *)(to + (i + k) * to_pitch) + r, square[k], rows - r);
    }
}

/* A row of a boolean mask as what is added to the scores. */
KERNEL void NAME(read_flags)(char *to, const char *flags, ptrdiff_t stride, ptrdiff_t count) {
    static const T bias[] = {0, -INFINITY};
    ptrdiff_t j = 0;
    for (NAME(Bytes) bytes; stride == 1 && j + W <= count; j += W) {
        memcpy(&bytes, flags + j, W);
        vstore((T *)to + j, vselect(__builtin_convertvector(bytes == 0, VI), splat(-INFINITY), splat(0)));
    }
    for (; j < count; j++) ((T *)to)[j] = bias[!flags[j * stride]];
}

static const AttentionKernels NAME(kernels) = {
    NAME(begin), NAME(weigh), NAME(end), NAME(dot), NAME(differentiate), NAME(unpack), NAME(read_flags)};
#endif
