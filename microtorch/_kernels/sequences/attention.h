/* The vector maths of attention. A block of scores has a row for each key and a column for each query, so that
 * a query's largest score and its sums are lanes of a vector, and nothing is reduced across lanes. */
#ifndef T
#include <stdint.h>

#include "matrices.h"

enum { KEY_BLOCK = 96 }; /* keys at once. Their scores take 24 KiB with the widest panel, to fit the level 1 cache */
enum { TOGETHER = 4 };   /* exponentials that are computed step by step together, since each step waits on the last */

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

enum { FEW_QUERIES = 8 }; /* the most that `attend_few` takes: half the lanes of the widest vector */

typedef struct { /* a few queries, and the rows that belong to them. Keys and values have adjacent columns */
    StoredMatrix query, key, value, mask, result;
    ptrdiff_t queries, keys, depth, value_depth;
    double scale;
    char *scratch; /* for each query and then for its sums, each in whole vectors */
} FewQueries;

typedef struct {
    void (*begin)(const Scores *);
    void (*weigh)(const Scores *, char *sums, ptrdiff_t rows);
    void (*end)(const Scores *, char *sums, ptrdiff_t rows);
    void (*dot)(const Scores *, const char *result, const char *grad, ptrdiff_t rows);
    void (*differentiate)(const Scores *);
    void (*attend_few)(const FewQueries *);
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
#define EACH_KEY(j) for (ptrdiff_t j = 0; j < s->keys; j += TOGETHER)
#define EACH(k) UNROLL for (int k = 0; k < TOGETHER; k++)
/* Works on a local copy, or the compiler would read the fields again after every store to the scratch space. */
#define OWN(s) const Scores copy = *s; s = &copy

/* Replaces each x <= 0 with exp(x), as 2**n * exp(r * ln(2)) for a whole n and |r| <= 1 / 2.
 * This takes fewer steps than `vexp`, because an error need only be small beside the largest weight, which is one. */
INLINE void NAME(exponentiate)(V *x, const int count) {
    enum { DEGREE = BITS == 32 ? 6 : 12, BIAS = BITS == 32 ? 127 : 1023, FRACTION = BITS == 32 ? 23 : 52 };
    const double ln2 = 0.6931471805599453;
    V biased[TOGETHER], r[TOGETHER];
    UNROLL for (int k = 0; k < count; k++) x[k] = vmax(splat(-BIAS * ln2), x[k]); /* where 2**n has the bits of zero */
    UNROLL for (int k = 0; k < count; k++) biased[k] = vfma(x[k], splat(1 / ln2), splat(ROUNDER + BIAS));
    UNROLL for (int k = 0; k < count; k++) r[k] = vfma(x[k], splat(1 / ln2), (ROUNDER + BIAS) - biased[k]);
    UNROLL for (int i = DEGREE; i >= 0; i--) {
        const V term = splat(inverse_factorial[i] * __builtin_powi(ln2, i));
        UNROLL for (int k = 0; k < count; k++) x[k] = i == DEGREE ? term : vfma(x[k], r[k], term);
    }
    UNROLL for (int k = 0; k < count; k++) x[k] *= (V)((VI)biased[k] << FRACTION);
}

INLINE V NAME(decay)(V x) {
    NAME(exponentiate)(&x, 1);
    return x;
}

/* Sets to minus infinity the scores that the causal mask hides from a vector of queries, and those that pad the keys
 * to a multiple of TOGETHER. */
INLINE void NAME(hide)(const Scores *s, ptrdiff_t i) {
    for (ptrdiff_t j = i < s->diagonal ? 0 : i - s->diagonal + 1; j < s->keys; j++) {
        const VI hidden = vfirst(MIN(j + s->diagonal - i, W));
        vstore(AT(s->scores, j, i), vselect(hidden, splat(-INFINITY), vload(AT(s->scores, j, i))));
    }
    for (ptrdiff_t j = s->keys; j % TOGETHER; j++) vstore(AT(s->scores, j, i), splat(-INFINITY));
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
        V x[TOGETHER], total = {0};
        NAME(hide)(s, i);
        EACH(k) x[k] = before;
        EACH_KEY(j) EACH(k) x[k] = vmax(vload(AT(s->scores, j + k, i)), x[k]);
        const V largest = vmax(vmax(x[0], x[1]), vmax(x[2], x[3]));
        const V shift = NAME(finite)(largest), decay = NAME(decay)(before - shift);
        EACH_KEY(j) {
            EACH(k) x[k] = vload(AT(s->scores, j + k, i)) - shift;
            NAME(exponentiate)(x, TOGETHER);
            total += (x[0] + x[1]) + (x[2] + x[3]);
            if (s->seeds) EACH(k) x[k] *= NAME(survival)(s, j + k, i);
            EACH(k) vstore(AT(s->scores, j + k, i), x[k]);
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
        NAME(hide)(s, i);
        EACH_KEY(j) {
            V x[TOGETHER];
            EACH(k) x[k] = vload(AT(s->scores, j + k, i)) - shift;
            NAME(exponentiate)(x, TOGETHER);
            EACH(k) {
                V weight = x[k] * scale, slope = vload(AT(s->slopes, j + k, i));
                if (s->seeds) {
                    const V survival = NAME(survival)(s, j + k, i);
                    slope = weight * vfma(slope, survival, -delta), weight *= survival;
                } else {
                    slope = weight * (slope - delta);
                }
                vstore(AT(s->scores, j + k, i), weight), vstore(AT(s->slopes, j + k, i), slope);
            }
        }
    }
}

/* The dot products of a query with the n <= W keys from `first` on, as the lanes of a vector. */
INLINE V NAME(dots)(const int storage, const FewQueries *q, const T *query, ptrdiff_t first, ptrdiff_t n) {
    const ptrdiff_t size = NAME(size_of)(storage), whole = q->depth & -W;
    const char *rows[W];
    V sums[W];
    UNROLL for (int i = 0; i < W; i++) rows[i] = q->key.data + (first + MIN(i, n - 1)) * q->key.down, sums[i] = (V){0};
    if (whole < q->depth) {
        UNROLL for (int i = 0; i < W; i++)
            sums[i] = vload(query + whole) * NAME(fetch_part)(storage, rows[i] + whole * size, size, q->depth - whole);
    }
    for (ptrdiff_t k = 0; k < whole; k += W) {
        UNROLL for (int i = 0; i < W; i++)
            sums[i] = vfma(vload(query + k), vread(storage, rows[i] + k * size, W), sums[i]);
    }
    UNROLL for (int half = W / 2; half; half /= 2) {
        UNROLL for (int i = 0; i < half; i++)
            sums[i] = ZIP_LOW(sums[i], sums[i + half]) + ZIP_HIGH(sums[i], sums[i + half]);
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

/* So few queries would leave most lanes of a block empty, so here the lanes are keys. The queries take turns with a
 * run of keys and values that is short enough to stay in the level 1 cache. */
INLINE void NAME(few)(const int storage, const FewQueries *q) {
    const ptrdiff_t size = NAME(size_of)(storage), width = q->value_depth, down = q->value.down;
    const ptrdiff_t padded = (q->depth + W - 1) & -W, pitch = padded + ((width + W - 1) & -W);
    const ptrdiff_t run = q->queries > 1 ? KEY_BLOCK / 3 : KEY_BLOCK;
    T weights[KEY_BLOCK];
    V largests[FEW_QUERIES], totals[FEW_QUERIES];
    memset(q->scratch, 0, q->queries * pitch * sizeof(T));
    NAME(read_rows)(q->scratch, pitch * sizeof(T), q->query, q->queries, q->depth);
    for (int i = 0; i < q->queries; i++) largests[i] = splat(-INFINITY), totals[i] = (V){0};
    for (ptrdiff_t first = 0; first < q->keys; first += run)
        for (int i = 0; i < q->queries; i++) {
            const ptrdiff_t count = MIN(q->keys - first, run);
            const char *values = q->value.data + first * down;
            T *query = (T *)q->scratch + i * pitch, *sums = query + padded;
            V largest = largests[i];
            for (ptrdiff_t j = 0; j < count; j += W) {
                if (i == 0) {
                    NAME(ask_for)(q->key.data + (first + j + 2 * W) * q->key.down, q->key.down, q->depth * size);
                    NAME(ask_for)(values + j * down, down, width * size);
                }
                V score = NAME(dots)(storage, q, query, first + j, count - j) * (T)q->scale;
                if (q->mask.data) score += NAME(fetch)(&q->mask, i, first + j, count - j);
                score = vselect(vfirst(MIN(count - j, W)), score, splat(-INFINITY));
                largest = vmax(score, largest);
                vstore(weights + j, score);
            }
            largest = splat(vlargest(largest));
            const V shift = NAME(finite)(largest), decay = NAME(decay)(largests[i] - shift);
            largests[i] = largest, totals[i] *= decay;
            for (ptrdiff_t j = 0; j < count; j += W) {
                const V weight = NAME(decay)(vload(weights + j) - shift);
                totals[i] += weight;
                vstore(weights + j, weight);
            }
#define MIX(vectors, n) NAME(mix)(storage, sums + k, decay, weights, count, values + k * size, down, vectors, n)
            ptrdiff_t k = 0;
            for (; k + 8 * W <= width; k += 8 * W) MIX(8, W);
            for (; k + 2 * W <= width; k += 2 * W) MIX(2, W);
            for (; k < width; k += W) MIX(1, width - k);
        }
    for (int i = 0; i < q->queries; i++) {
        const T *sums = (T *)q->scratch + i * pitch + padded, total = vsum(totals[i]), scale = total ? 1 / total : 0;
        for (ptrdiff_t k = 0; k < width; k += W) NAME(put)(&q->result, i, k, vload(sums + k) * scale, width - k);
    }
}

KERNEL void NAME(attend_few)(const FewQueries *given) {
    const FewQueries q = *given;
    if (BITS == 64 || q.key.storage == NATIVE) NAME(few)(NATIVE, &q);
    else if (q.key.storage == FLOAT16) NAME(few)(FLOAT16, &q);
    else NAME(few)(BFLOAT16, &q);
}

static const AttentionKernels NAME(kernels) = {
    NAME(begin), NAME(weigh), NAME(end), NAME(dot), NAME(differentiate), NAME(attend_few),
    NAME(read_rows), NAME(read_turned), NAME(write_turned), NAME(write_sums)};
#endif
