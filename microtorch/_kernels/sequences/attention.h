/* The vector maths of attention. A block of scores has a row for each key and a column for each query, so that
 * a query's largest score and its sums are lanes of a vector, and nothing is reduced across lanes. */
#ifndef T
#include <stdint.h>

#include "matrices.h"

enum { KEY_BLOCK = 96 }; /* keys at once. Their scores take 24 KiB with the widest panel, and so fit the level 1 cache */

/* Rows of scratch space are `pitch` bytes apart, and hold whole vectors. The arrays have a value for each query. */
typedef struct {
    ptrdiff_t pitch, first, last; /* the queries to visit: `first` is a multiple of the vector length */
    ptrdiff_t key, keys;          /* the number of the first key, and how many there are */
    ptrdiff_t diagonal;           /* row j is hidden from the queries before j + diagonal */
    char *scores, *slopes;        /* `slopes` is for the backward pass: the gradients of the scores */
    char *shift; /* the largest score so far. Backward: what was subtracted from the scores */
    char *total; /* the sum of exp(score - shift) so far. Backward: its reciprocal */
    char *delta; /* backward: the result dotted with its gradient */
    const uint32_t *seeds; /* null without dropout */
    uint32_t threshold;    /* a weight is dropped if its hash is less */
    double boost;          /* what the weights that are not dropped are multiplied by */
} Scores;

typedef struct { /* one query, and the rows that belong to it. Keys and values have adjacent columns */
    StoredMatrix query, key, value, mask, result;
    ptrdiff_t keys, depth, value_depth;
    double scale;
    char *scratch; /* for the query and its result, each in whole vectors */
} LoneQuery;

typedef struct {
    void (*begin)(const Scores *);
    void (*weigh)(const Scores *, char *sums, ptrdiff_t rows);
    void (*end)(const Scores *, char *sums, ptrdiff_t rows);
    void (*dot)(const Scores *, const char *result, const char *grad, ptrdiff_t rows);
    void (*differentiate)(const Scores *);
    void (*attend_alone)(const LoneQuery *);
    void (*read_rows)(char *, ptrdiff_t, StoredMatrix, ptrdiff_t, ptrdiff_t);
    void (*read_turned)(char *, ptrdiff_t, StoredMatrix, ptrdiff_t, ptrdiff_t);
    void (*write_turned)(StoredMatrix, const char *, ptrdiff_t, ptrdiff_t, ptrdiff_t);
    void (*write_sums)(StoredMatrix, const char *, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t, ptrdiff_t);
} AttentionKernels;

#define TEMPLATE "sequences/attention.h"
#include "simd/variants.h"
static const AttentionKernels *const attention_kernels[][2] = VARIANTS(&kernels);

#else
#include "matrices.h"

#define AT(matrix, row, i) ((T *)((matrix) + (row) * s->pitch) + (i))
#define EACH_QUERY(i) for (ptrdiff_t i = s->first; i < s->last; i += W)
#define EACH_KEY(j) for (ptrdiff_t j = 0; j < s->keys; j++)
/* Works on a local copy, or the compiler would read the fields again after every store to the scratch space. */
#define OWN(s) const Scores copy = *s; s = &copy

/* exp(x) for x <= 0, in fewer steps than `vexp`. What would be denormal is zero, since the largest weight is one. */
INLINE V NAME(decay)(V x) {
    const V least = splat(BY_WIDTH(-87, -708));
    V n;
    const V rest = vexp_parts(vmax(least, x), &n), power = vpow2(n);
    return (V)((VI)vfma(rest, power, power) & ~(x < least));
}

INLINE V NAME(score)(const Scores *s, ptrdiff_t j, ptrdiff_t i) {
    const ptrdiff_t hidden = j + s->diagonal - i;
    const V score = vload(AT(s->scores, j, i));
    return hidden <= 0 ? score : vselect(vfirst(MIN(hidden, W)), splat(-INFINITY), score);
}

/* Dropout's factor: a hash of the query's seed and the key's number, as in the reference's `survival`.
 * The multipliers are the golden ratio's, and then those of MurmurHash3's last step. */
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
        const V shift = NAME(finite)(largest), decay = NAME(decay)(before - shift);
        EACH_KEY(j) {
            const V weight = NAME(decay)(NAME(score)(s, j, i) - shift);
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

/* The gradient of softmax subtracts, from each weight's gradient, their weighted mean. That equals this product. */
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
            const V weight = NAME(decay)(NAME(score)(s, j, i) - shift) * scale;
            const V survival = s->seeds ? NAME(survival)(s, j, i) : splat(1);
            vstore(AT(s->scores, j, i), weight * survival);
            vstore(AT(s->slopes, j, i), weight * vfma(vload(AT(s->slopes, j, i)), survival, -delta));
        }
    }
}

/* The dot products of a query with the n <= W keys from `first` on, as the lanes of a vector. */
INLINE V NAME(dots)(const int storage, const LoneQuery *q, ptrdiff_t first, ptrdiff_t n) {
    const T *query = (const T *)q->scratch;
    const ptrdiff_t size = NAME(size_of)(storage), whole = q->depth & -W;
    const char *rows[W];
    V sums[W];
    UNROLL for (int i = 0; i < W; i++) rows[i] = q->key.data + (first + MIN(i, n - 1)) * q->key.down, sums[i] = (V){0};
    if (whole < q->depth) {
        UNROLL for (int i = 0; i < W; i++)
            sums[i] = vload(query + whole) * NAME(fetch_part)(storage, rows[i] + whole * size, size, q->depth - whole);
    }
    for (ptrdiff_t k = 0; k < whole; k += W) {
        UNROLL for (int i = 0; i < W; i++) sums[i] = vfma(vload(query + k), vread(storage, rows[i] + k * size, W), sums[i]);
    }
    UNROLL for (int half = W / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++) sums[i] = ZIP_LOW(sums[i], sums[i + half]) + ZIP_HIGH(sums[i], sums[i + half]);
    }
    return sums[0];
}

/* Multiplies `vectors` vectors of sums by `decay`, and adds the weighted values. The last vector has `n` lanes. */
INLINE void NAME(mix)(const int storage, T *sums, V decay, const T *weights, ptrdiff_t count, const char *values,
                      ptrdiff_t down, const int vectors, ptrdiff_t n) {
    const ptrdiff_t step = W * NAME(size_of)(storage);
    V held[8];
    UNROLL for (int i = 0; i < vectors; i++) held[i] = vload(sums + i * W) * decay;
    for (ptrdiff_t j = 0; j < count; j++, values += down) {
        UNROLL for (int i = 0; i < vectors; i++)
            held[i] = vfma(splat(weights[j]), vread(storage, values + i * step, n), held[i]);
    }
    UNROLL for (int i = 0; i < vectors; i++) vstore(sums + i * W, held[i]);
}

INLINE void NAME(ask_for)(const char *rows, ptrdiff_t down, ptrdiff_t bytes) {
    for (int i = 0; i < W; i++, rows += down)
        for (ptrdiff_t line = 0; line < bytes; line += 64) __builtin_prefetch(rows + line, 0, 2);
}

/* One query would leave most lanes of a block empty, so here the lanes are keys. */
INLINE void NAME(alone)(const int storage, const LoneQuery *q) {
    const ptrdiff_t size = NAME(size_of)(storage), width = q->value_depth, down = q->value.down;
    T weights[KEY_BLOCK], *sums = (T *)q->scratch + ((q->depth + W - 1) & -W);
    V largest = splat(-INFINITY), total = {0};
    NAME(read_rows)(q->scratch, 0, q->query, 1, q->depth);
    for (ptrdiff_t k = 0; k < width; k += W) vstore(sums + k, (V){0});
    for (ptrdiff_t first = 0; first < q->keys; first += KEY_BLOCK) {
        const ptrdiff_t count = MIN(q->keys - first, KEY_BLOCK);
        const char *values = q->value.data + first * down;
        const V before = largest;
        for (ptrdiff_t j = 0; j < count; j += W) {
            NAME(ask_for)(q->key.data + (first + j + 2 * W) * q->key.down, q->key.down, q->depth * size);
            NAME(ask_for)(values + j * down, down, width * size);
            V score = NAME(dots)(storage, q, first + j, count - j) * (T)q->scale;
            if (q->mask.data) score += NAME(fetch)(&q->mask, 0, first + j, count - j);
            score = vselect(vfirst(MIN(count - j, W)), score, splat(-INFINITY));
            largest = vmax(score, largest);
            vstore(weights + j, score);
        }
        largest = splat(vlargest(largest));
        const V shift = NAME(finite)(largest), decay = NAME(decay)(before - shift);
        total *= decay;
        for (ptrdiff_t j = 0; j < count; j += W) {
            const V weight = NAME(decay)(vload(weights + j) - shift);
            total += weight;
            vstore(weights + j, weight);
        }
        ptrdiff_t k = 0;
        for (; k + 8 * W <= width; k += 8 * W) NAME(mix)(storage, sums + k, decay, weights, count, values + k * size, down, 8, W);
        for (; k + 2 * W <= width; k += 2 * W) NAME(mix)(storage, sums + k, decay, weights, count, values + k * size, down, 2, W);
        for (; k < width; k += W) NAME(mix)(storage, sums + k, decay, weights, count, values + k * size, down, 1, width - k);
    }
    const T sum = vsum(total), scale = sum == 0 ? 0 : 1 / sum;
    for (ptrdiff_t k = 0; k < width; k += W) NAME(put)(&q->result, 0, k, vload(sums + k) * scale, width - k);
}

KERNEL void NAME(attend_alone)(const LoneQuery *given) {
    const LoneQuery q = *given;
    if (BITS == 64 || q.key.storage == NATIVE) NAME(alone)(NATIVE, &q);
    else if (q.key.storage == FLOAT16) NAME(alone)(FLOAT16, &q);
    else NAME(alone)(BFLOAT16, &q);
}

static const AttentionKernels NAME(kernels) = {
    NAME(begin), NAME(weigh), NAME(end), NAME(dot), NAME(differentiate), NAME(attend_alone),
    NAME(read_rows), NAME(read_turned), NAME(write_turned), NAME(write_sums)};
#endif
