/* What a fold learns from the lines of one tile, and how two such sets of totals become one: see folds.pyx. */
#ifndef T
#include "lines.h"

enum { MOST_FOLDED = 512 }; /* lines in a tile: their totals stay in the level 1 cache */
typedef enum {
    EXTREME, NONZEROS, NONZERO_BYTES, NUMBER_SUM, MAGNITUDE_SUM, SQUARE_SUM, POWER_SUM, PRODUCT, SPREAD, GRADIENT_SUMS,
    INTEGER_EXTREME, INTEGER_NONZEROS, INTEGER_SUM, INTEGER_PRODUCT, FOLD_KINDS
} FoldKind;

/* Up to three for each line. The integer kinds keep the bits of an int64 in place of the first.
 *
 * EXTREME has the value, negated for a minimum, and its position. SPREAD has a centre, and its DEVIATIONS. */
typedef struct {
    double of[3][MOST_FOLDED];
} FoldTotals;

typedef struct {
    FoldKind kind;
    int smallest, of_magnitudes, locates; /* for the extremes */
    double order;                         /* for POWER_SUM */
    double first_position, position_step; /* of the tile */
    FoldTotals *totals;
} FoldSettings;

typedef struct {
    LineKernel fold[FOLD_KINDS];
    /* Takes in `more`, which cover `more_terms` terms that follow. Only the float64 instance has this. */
    void (*merge)(FoldKind, FoldTotals *, double terms, const FoldTotals *more, double more_terms, ptrdiff_t lines);
} FoldKernels;

#define TEMPLATE "reducing/folds.h"
#include "simd/variants.h"
static const FoldKernels *const fold_kernels[][2] = VARIANTS(&kernels);

#else
#include "bundles.h"

/* Lines that lie across are read from many places at once, more than the processor looks ahead for by itself. */
#undef LOAD
#define LOAD(strip) (k * VECTOR_BYTES % 64 ? (void)0 : __builtin_prefetch(AT(strip) + 256), vload_n(AT(strip), n))
#define SETTINGS ((const FoldSettings *)block->settings)

INLINE void NAME(put)(const LineBlock *block, Bundle b, int which, const V values[4]) {
    double *to = SETTINGS->totals->of[which] + b.first;
    if (!b.across) memcpy(to, &(double){values[0][0]}, sizeof *to);
    else EACH_OF_FOUR {
        const WideLanes wide = NAME(in_double)(values[k]);
        EACH_PART vstore(to + k * W + h * W / PARTS, (V)wide.part[h]);
    }
}
#define PUT(which, values) NAME(put)(block, b, which, values)

/* Puts the first position of each line where `is_hit` holds. A tile is short enough for T to count its positions. */
#define PUT_POSITIONS(is_hit) { \
        V found[4], position[4]; \
        const V lane = __builtin_convertvector((VI){EACH_PAIR(EVEN_LANE, ODD_LANE)}, V); \
        const V step = splat(b.across ? 1 : LANES); \
        EACH_OF_FOUR found[k] = splat(block->length - 1), position[k] = b.across ? splat(0) : lane + (T)(k * W); \
        /* A miss sets every bit, which makes a NaN that vmin passes over. */ \
        EACH_VECTOR(found[k] = vmin((V)((VI)position[k] | ~(is_hit)), found[k]), position[k] += step) \
        JOIN_LANES(found, vmin) \
        PUT(1, found); \
        double *places = SETTINGS->totals->of[1] + b.first; \
        for (ptrdiff_t j = 0; j < b.lines; j++) \
            places[j] = SETTINGS->first_position + places[j] * SETTINGS->position_step; \
    }

KERNEL int NAME(extreme)(const LineBlock *block) {
    const VI kept = SETTINGS->of_magnitudes ? ~SIGN_BIT : ~(VI){0}, flipped = SETTINGS->smallest ? SIGN_BIT : (VI){0};
#define RANKED PADDED((V)(((VI)LOAD(x) & kept) ^ flipped), splat(-INFINITY))
    EACH_BUNDLE {
        const Strip x = STRIP(0);
        V best[4];
        VI missing[4] = {{0}};
        EACH_OF_FOUR best[k] = splat(-INFINITY);
        EACH_VECTOR(const V v = RANKED; best[k] = vmax(v, best[k]), missing[k] |= v != v)
        EACH_OF_FOUR best[k] = vselect(missing[k], splat(NAN), best[k]);
        JOIN_LANES(best, vmaximum)
        PUT(0, best);
        if (SETTINGS->locates) PUT_POSITIONS(({ const V v = RANKED; (v == best[k]) | (v != v); }))
    }
    return 1;
}

#define SUMMING(name, term) \
    KERNEL int NAME(name)(const LineBlock *block) { \
        EACH_BUNDLE { \
            const Strip x = STRIP(0); \
            SUM(total, const V v = LOAD(x); total[k] += term) \
            PUT(0, total); \
        } \
        return 1; \
    }
SUMMING(nonzeros, vselect(v != 0, splat(1), splat(0)))
SUMMING(number_sum, vselect(v == v, v, splat(0)))
SUMMING(magnitude_sum, vabs(v))

/* For lines of adjacent bytes. */
KERNEL int NAME(nonzero_bytes)(const LineBlock *block) {
    typedef uint8_t Tallies __attribute__((vector_size(VECTOR_BYTES)));
    typedef uint64_t Eights __attribute__((vector_size(VECTOR_BYTES)));
    for (ptrdiff_t j = 0; j < block->lines; j++) {
        const char *x = LINE_OF(0, j);
        ptrdiff_t i = 0, zeros = 0;
        while (i + VECTOR_BYTES <= block->length) {
            Tallies tallies = {0};
            for (int step = 0; step < 255 && i + VECTOR_BYTES <= block->length; step++, i += VECTOR_BYTES)
                tallies -= (Tallies)((Tallies)vload(x + i) == 0);
            const Eights pairs = ((Eights)tallies & 0x00ff00ff00ff00ff) + ((Eights)tallies >> 8 & 0x00ff00ff00ff00ff);
            uint64_t fours = 0;
            UNROLL for (int lane = 0; lane < VECTOR_BYTES / 8; lane++) fours += pairs[lane];
            zeros += fours * 0x0001000100010001 >> 48; /* the product's top 16 bits are the sum of the four */
        }
        for (; i < block->length; i++) zeros += !x[i];
        SETTINGS->totals->of[0][j] = block->length - zeros;
    }
    return 1;
}

/* A sum of powers must be zero only if each element is at its centre. One that has underflowed is left tiny instead. */
KERNEL void NAME(mark_underflow)(Bundle b, Strip x, const V centre[4], V sums[4]) {
    V marks[4] = {{0}};
    EACH_VECTOR(marks[k] = vselect(PADDED(LOAD(x), centre[k]) != centre[k], splat(SMALLEST_NORMAL), marks[k]))
    JOIN_LANES(marks, vmax)
    EACH_OF_FOUR sums[k] = vmax(marks[k], sums[k]);
}

INLINE void NAME(put_powers)(const LineBlock *block, Bundle b, int which, const V centre[4], const V sums[4]) {
    if (vany((sums[0] == 0) | (sums[1] == 0) | (sums[2] == 0) | (sums[3] == 0))) {
        V centres[4], marked[4]; /* copies, so that the callers' sums can stay in registers */
        EACH_OF_FOUR centres[k] = centre[k], marked[k] = sums[k];
        NAME(mark_underflow)(b, STRIP(0), centres, marked);
        PUT(which, marked);
    } else PUT(which, sums);
}

KERNEL int NAME(square_sum)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0);
        SUM(squares, const V v = LOAD(x); squares[k] = vfma(v, v, squares[k]))
        NAME(put_powers)(block, b, 0, (V[4]){{0}}, squares);
    }
    return 1;
}

/* For a small whole order, multiplying is many times quicker, and the root takes back what it loses to rounding. */
INLINE V NAME(power)(V size, double order) {
    if (!(order > 0 && order <= 8 && order == (int)order)) return vpow(size, splat(order));
    V power = size;
    for (int i = 1; i < (int)order; i++) power *= size;
    return power;
}

KERNEL int NAME(power_sum)(const LineBlock *block) {
    const double order = SETTINGS->order;
    EACH_BUNDLE {
        const Strip x = STRIP(0);
        SUM(total, total[k] += PADDED(NAME(power)(vabs(LOAD(x)), order), splat(0)))
        NAME(put_powers)(block, b, 0, (V[4]){{0}}, total);
    }
    return 1;
}

KERNEL int NAME(spread)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0);
        const V origin[4] = {{0}};
        VI is_far = {0};
        DEVIATIONS(x, 0, total, total_of_squares)
        EACH_OF_FOUR is_far |= ~IS_WELL_CENTRED(total[k], total_of_squares[k]);
        if (!vany(is_far)) {
            PUT(0, origin), PUT(1, total), NAME(put_powers)(block, b, 2, origin, total_of_squares);
            continue;
        }
        FOR_LINES(rough, total[k] / (T)block->length);
        DEVIATIONS(x, rough[k], plain, squares)
        PUT(0, rough), PUT(1, plain), NAME(put_powers)(block, b, 2, rough, squares);
    }
    return 1;
}

/* Of operand 1, and of its products with the deviations of operand 0 from each line's operand 2. */
KERNEL int NAME(gradient_sums)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0), grad = STRIP(1);
        LOAD_FOR_LINES(centre, 2);
        TWO_SUMS(plain, products, const V g = LOAD(grad);
                 plain[k] += g, products[k] = vfma(g, LOAD(x) - centre[k], products[k]))
        PUT(0, plain), PUT(1, products);
    }
    return 1;
}

/* In double, where a product of float32 numbers has room to come back from beyond their range. */
KERNEL int NAME(product)(const LineBlock *block) {
    EACH_BUNDLE {
        const Strip x = STRIP(0);
        WideLanes products[4];
        EACH_OF_FOUR products[k] = NAME(in_double)(splat(1));
        EACH_VECTOR(const WideLanes v = NAME(in_double)(PADDED(LOAD(x), splat(1)));
                    EACH_PART products[k].part[h] *= v.part[h])
        double *to = SETTINGS->totals->of[0] + b.first;
        if (b.across) EACH_OF_FOUR EACH_PART vstore(to + k * W + h * W / PARTS, (V)products[k].part[h]);
        else {
            *to = 1;
            EACH_PART {
                const NAME(Part) all =
                    products[0].part[h] * products[1].part[h] * (products[2].part[h] * products[3].part[h]);
                UNROLL for (int lane = 0; lane < W / PARTS; lane++) *to *= all[lane];
            }
        }
    }
    return 1;
}

#if BITS == 64 /* the vectors here hold the bits of int64 numbers, whose sums and products wrap round */
typedef uint64_t NAME(Unsigned) __attribute__((vector_size(VECTOR_BYTES)));
#define WHOLE(number) ((V)((VI){0} + (number)))
INLINE V NAME(whole_max)(V a, V b) { return vselect((VI)a > (VI)b, a, b); }
INLINE V NAME(whole_add)(V a, V b) { return (V)((NAME(Unsigned))a + (NAME(Unsigned))b); }
INLINE V NAME(whole_mul)(V a, V b) { return (V)((NAME(Unsigned))a * (NAME(Unsigned))b); }

#define FOLD_INTEGERS(total, operation, identity, term) \
    const Strip x = STRIP(0); \
    V total[4]; \
    EACH_OF_FOUR total[k] = WHOLE(identity); \
    EACH_VECTOR(total[k] = operation(total[k], PADDED(term, WHOLE(identity)))) \
    JOIN_LANES(total, operation) \
    PUT(0, total);

KERNEL int NAME(integer_extreme)(const LineBlock *block) {
    const int64_t flipped = -SETTINGS->smallest;
    EACH_BUNDLE {
        FOLD_INTEGERS(best, NAME(whole_max), INT64_MIN, (V)((VI)LOAD(x) ^ flipped))
        if (SETTINGS->locates) PUT_POSITIONS(((VI)LOAD(x) ^ flipped) == (VI)best[k])
    }
    return 1;
}

SUMMING(integer_nonzeros, vselect((VI)v != 0, splat(1), splat(0)))

KERNEL int NAME(integer_sum)(const LineBlock *block) {
    EACH_BUNDLE { FOLD_INTEGERS(total, NAME(whole_add), 0, LOAD(x)) }
    return 1;
}

KERNEL int NAME(integer_product)(const LineBlock *block) {
    EACH_BUNDLE { FOLD_INTEGERS(total, NAME(whole_mul), 1, LOAD(x)) }
    return 1;
}

KERNEL void NAME(merge)(FoldKind kind, FoldTotals *totals, double terms, const FoldTotals *more, double more_terms,
                        ptrdiff_t lines) {
#define OLD(which) vload(totals->of[which] + j)
#define NEW(which) vload(more->of[which] + j)
#define SET(which, value) vstore(totals->of[which] + j, value)
    const double share = more_terms / (terms + more_terms);
    for (ptrdiff_t j = 0; j < lines; j += W) {
        const V a = OLD(0), b = NEW(0);
        if (kind == EXTREME || kind == INTEGER_EXTREME) {
            const VI above = kind == EXTREME ? (b > a) | ((b != b) & (a == a)) : (VI)b > (VI)a;
            const VI level = kind == EXTREME ? (b == a) | ((b != b) & (a != a)) : (VI)b == (VI)a;
            SET(0, vselect(above, b, a));
            SET(1, vselect(above | (level & (NEW(1) < OLD(1))), NEW(1), OLD(1)));
        } else if (kind == SPREAD) { /* both move to a centre between theirs */
            const V centre = a + (b - a) * share, from_a = a - centre, from_b = b - centre;
            const V plain_a = OLD(1) + terms * from_a, plain_b = NEW(1) + more_terms * from_b;
            const V squares = OLD(2) + from_a * (OLD(1) + plain_a) + (NEW(2) + from_b * (NEW(1) + plain_b));
            SET(0, centre), SET(1, plain_a + plain_b), SET(2, vselect(a != b, vmax(splat(DBL_MIN), squares), squares));
        } else if (kind == PRODUCT) SET(0, a * b);
        else if (kind == INTEGER_PRODUCT) SET(0, NAME(whole_mul)(a, b));
        else if (kind == INTEGER_SUM) SET(0, NAME(whole_add)(a, b));
        else SET(0, a + b);
        if (kind == GRADIENT_SUMS) SET(1, OLD(1) + NEW(1));
    }
}
#endif

#undef LOAD

static const FoldKernels NAME(kernels) = {
    {NAME(extreme), NAME(nonzeros), NAME(nonzero_bytes), NAME(number_sum), NAME(magnitude_sum), NAME(square_sum),
     NAME(power_sum), NAME(product), NAME(spread), NAME(gradient_sums),
#if BITS == 64
     NAME(integer_extreme), NAME(integer_nonzeros), NAME(integer_sum), NAME(integer_product)}, NAME(merge)
#else
    }
#endif
};
#endif
