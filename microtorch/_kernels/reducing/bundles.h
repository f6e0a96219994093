/* Writing a kernel once, for lines that lie either way in memory.
 *
 * A bundle is four vectors wide, which hides the latency of arithmetic. It holds consecutive positions of one line or,
 * `across`, one position of many lines, and it steps along them. What is known of its lines is an array of four vectors
 * too: each lane has the value for the line that the lane is in.
 *
 * The macros expect the block in `block`. They name the bundle `b`, its step `i`, the vector `k`, and `n` the number of
 * that vector's lanes that are in use. */
#ifndef BUNDLE_TYPES
#define BUNDLE_TYPES
typedef struct {
    ptrdiff_t first, lines; /* of the block's */
    ptrdiff_t whole, steps; /* the first `whole` steps fill all four vectors */
    ptrdiff_t left;         /* the others fill this many lanes */
    int across;
} Bundle;

typedef struct { /* where one operand's part of a bundle lies */
    char *data;
    ptrdiff_t stride;
} Strip;

enum { STEPS_IN_A_RUN = 32 }; /* terms that add up in T, before their total joins one in double */
#endif

#include "simd/elementary.h"

#define Doubles NAME(Doubles)
typedef double Doubles __attribute__((vector_size(W * sizeof(double))));
#define LANES (4 * W)
#define SMALLEST_NORMAL BY_WIDTH(FLT_MIN, DBL_MIN)
/* Below this, a mean of squares may have lost terms that would have counted. */
#define LEAST_MEAN_SQUARE BY_WIDTH(FLT_MIN / FLT_EPSILON, DBL_MIN / DBL_EPSILON)

/* A vector's lanes in double, as parts that each fit a register. */
#define PARTS (64 / BITS)
#define EACH_PART UNROLL for (int h = 0; h < PARTS; h++)
#define WideLanes NAME(WideLanes)
typedef double NAME(Part) __attribute__((vector_size(VECTOR_BYTES)));
typedef struct {
    NAME(Part) part[PARTS];
} WideLanes;

INLINE WideLanes NAME(in_double)(V v) {
#if BITS == 64
    return (WideLanes){{v}};
#elif VECTOR_BYTES == 32 /* compilers take the general form through memory */
    return (WideLanes){{_mm256_cvtps_pd(_mm256_castps256_ps128(v)), _mm256_cvtps_pd(_mm256_extractf128_ps(v, 1))}};
#else
    return (union { Doubles whole; WideLanes parts; }){__builtin_convertvector(v, Doubles)}.parts;
#endif
}

INLINE V NAME(from_double)(WideLanes v) {
#if BITS == 64
    return v.part[0];
#elif VECTOR_BYTES == 32
    return _mm256_set_m128(_mm256_cvtpd_ps(v.part[1]), _mm256_cvtpd_ps(v.part[0]));
#else
    return __builtin_convertvector((union { WideLanes parts; Doubles whole; }){v}.whole, V);
#endif
}

INLINE Bundle NAME(bundle_at)(const LineBlock *block, ptrdiff_t first, int across) {
    const ptrdiff_t length = block->length, lines = MIN(block->lines - first, LANES);
    if (across) return (Bundle){first, lines, lines == LANES ? length : 0, length, lines, 1};
    return (Bundle){first, 1, (size_t)length / LANES, (size_t)(length + LANES - 1) / LANES, (size_t)length % LANES, 0};
}

#define EACH_BUNDLE_LYING(across) \
    for (Bundle b = NAME(bundle_at)(block, 0, across); b.first < block->lines; \
         b = NAME(bundle_at)(block, b.first + b.lines, across))
#define EACH_BUNDLE EACH_BUNDLE_LYING(block->across)
#define EACH_OF_FOUR UNROLL for (int k = 0; k < 4; k++)

#define LINE_OF(operand, line) (block->planes[operand].data + (line) * block->planes[operand].pitch)
#define STRIP(operand) ((Strip){LINE_OF(operand, b.first), b.across ? block->planes[operand].step : 4 * VECTOR_BYTES})
#define AT(strip) ((strip).data + i * (strip).stride + k * VECTOR_BYTES)
#define LOAD(strip) vload_n(AT(strip), n)
#define STORE(strip, value) vstore_n(AT(strip), value, n)
#define PADDED(value, filling) (n >= W ? (value) : vselect(vfirst(n), value, filling))
/* From a row of T that all lines share. */
#define BY_POSITION(row) (b.across ? splat(((const T *)(row))[i]) : vload_n((const T *)(row) + i * LANES + k * W, n))

#define EACH_VECTOR_BETWEEN(start, stop, ...) { \
        ptrdiff_t i = start; \
        for (; i < MIN(stop, b.whole); i++) EACH_OF_FOUR { \
            enum { n = W }; \
            __VA_ARGS__; \
        } \
        for (; i < MIN(stop, b.steps); i++) EACH_OF_FOUR { \
            const ptrdiff_t n = b.left - k * W; \
            if (n > 0) { __VA_ARGS__; } \
        } \
    }
#define EACH_VECTOR(...) EACH_VECTOR_BETWEEN(0, b.steps, __VA_ARGS__)

/* Declares `name`, with a value for each line. Where the bundle is one line, that is computed once. */
#define FOR_LINES(name, value) \
    V name[4]; \
    EACH_OF_FOUR name[k] = k == 0 || (b.across && k * W < b.lines) ? (value) : name[0]
/* An operand whose lines have one position. */
#define LOAD_FOR_LINES(name, operand) \
    FOR_LINES(name, b.across ? vload_n(LINE_OF(operand, b.first) + k * VECTOR_BYTES, b.lines - k * W) \
                             : splat(*(const T *)LINE_OF(operand, b.first)))
#define STORE_FOR_LINES(operand, values) \
    if (!b.across) *(T *)LINE_OF(operand, b.first) = values[0][0]; \
    else EACH_OF_FOUR if (k * W < b.lines) \
        vstore_n(LINE_OF(operand, b.first) + k * VECTOR_BYTES, values[k], b.lines - k * W)

/* Turns a result for each lane into one for each line, with an operation that is commutative. */
#define JOIN_LANES(values, operation) \
    if (!b.across) { \
        V joined = operation(operation(values[0], values[1]), operation(values[2], values[3])); \
        JOIN_PARTNERS(joined, operation, 8) JOIN_PARTNERS(joined, operation, 4) \
        JOIN_PARTNERS(joined, operation, 2) JOIN_PARTNERS(joined, operation, 1) \
        EACH_OF_FOUR values[k] = joined; \
    }
/* Joins each lane with the one whose number differs in this bit. */
#define JOIN_PARTNERS(v, operation, bit) if (bit < W) v = operation(v, SHUFFLE(v, v, EACH_PAIR(EVEN_##bit, ODD_##bit)));
#define EVEN_1(i) ODD_LANE(i)
#define ODD_1(i) EVEN_LANE(i)
#define EVEN_2(i) ((EVEN_LANE(i) ^ 2) % W)
#define ODD_2(i) ((ODD_LANE(i) ^ 2) % W)
#define EVEN_4(i) ((EVEN_LANE(i) ^ 4) % W)
#define ODD_4(i) ((ODD_LANE(i) ^ 4) % W)
#define EVEN_8(i) ((EVEN_LANE(i) ^ 8) % W)
#define ODD_8(i) ((ODD_LANE(i) ^ 8) % W)
#define PLUS(a, b) ((a) + (b))

INLINE void NAME(carry_over)(WideLanes totals[4], V run[4]) {
    EACH_OF_FOUR {
        const WideLanes more = NAME(in_double)(run[k]);
        EACH_PART totals[k].part[h] += more.part[h];
        run[k] = NAME(from_double)(totals[k]);
    }
}

/* Declares two sums for each line, which the statements add to. One that is not used costs nothing. */
#define TWO_SUMS(first, second, ...) \
    V first[4], second[4]; \
    { \
        WideLanes first_totals[4], second_totals[4]; \
        EACH_OF_FOUR first_totals[k] = second_totals[k] = NAME(in_double)(splat(0)); \
        ptrdiff_t start = 0; \
        do { \
            EACH_OF_FOUR first[k] = second[k] = splat(0); \
            EACH_VECTOR_BETWEEN(start, start + STEPS_IN_A_RUN, __VA_ARGS__) \
            if (b.steps <= STEPS_IN_A_RUN) break; \
            NAME(carry_over)(first_totals, first), NAME(carry_over)(second_totals, second); \
        } while ((start += STEPS_IN_A_RUN) < b.steps); \
    } \
    JOIN_LANES(first, PLUS) JOIN_LANES(second, PLUS)
#define SUM(total, ...) TWO_SUMS(total, total##_unused, __VA_ARGS__)

/* The sums of the deviations from a centre, and of their squares, give a mean and a variance. They lose at most a bit
 * if the centre is within a standard deviation of the mean. Zero often is, and else the first sum finds one. */
#define DEVIATIONS(x, centre, plain, squares) \
    TWO_SUMS(plain, squares, const V d = PADDED(LOAD(x) - (centre), splat(0)); \
             plain[k] += d, squares[k] = vfma(d, d, squares[k]))
#define IS_WELL_CENTRED(plain, squares) \
    (((plain) * ((plain) * (T)(2.0 / block->length)) <= (squares)) & ((squares) < (T)INFINITY))
