/* Random numbers that equal those of NumPy's Generator(SFC64), and leave its state as it would be left.
 *
 * SFC64 cannot skip ahead, so a stream belongs to one thread. Speed comes from making a block of words in one tight
 * loop and converting them in another. Every number takes at least one word, so a block that has no more words than
 * there are numbers still to make never takes the generator too far. */
#include <math.h>
#include <numpy/random/bitgen.h>
#include <string.h>

enum { DRAW_BLOCK = 1024 }; /* numbers at once: their words and their values stay in the level 1 cache */

typedef struct { /* laid out as NumPy's own state is */
    uint64_t a, b, c, counter;
    int has_half; /* 32-bit words are the halves of 64-bit ones, and this says that the upper one is waiting */
    uint32_t half;
} Sfc64;

static inline uint64_t next_word(Sfc64 *g) {
    const uint64_t word = g->a + g->b + g->counter++;
    g->a = g->b ^ g->b >> 11, g->b = g->c + (g->c << 3), g->c = (g->c << 24 | g->c >> 40) + word;
    return word;
}

static void make_words(Sfc64 *generator, void *to, ptrdiff_t count) {
    Sfc64 g = *generator; /* a copy stays in registers */
    _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < count; i++) {
        const uint64_t word = next_word(&g);
        memcpy((char *)to + 8 * i, &word, 8);
    }
    *generator = g;
}

/* Makes one or more 32-bit words, and may write one past them. */
static void make_halves(Sfc64 *g, uint32_t *to, ptrdiff_t count) {
    if (g->has_half) *to++ = g->half, count--;
    make_words(g, to, (count + 1) / 2);
    if (count) g->half = to[(count - 1) | 1];
    g->has_half = count & 1;
}

static inline double as_double(uint64_t word) { return (int64_t)(word >> 11) * 0x1p-53; }

typedef uint32_t FourWords __attribute__((vector_size(16), aligned(4)));
typedef int32_t FourIntegers __attribute__((vector_size(16)));
typedef float FourFloats __attribute__((vector_size(16), aligned(4)));
#ifdef __clang__
#define PICK(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define PICK(a, b, ...) __builtin_shuffle(a, b, (FourIntegers){__VA_ARGS__})
#endif

/* The functions below make from 1 to DRAW_BLOCK numbers. This one keeps the top `digits` bits of each word. */
static void uniform_floats(Sfc64 *g, float *out, ptrdiff_t count, int digits, float scale, float shift) {
    uint32_t words[DRAW_BLOCK + 1];
    const float unit = 1.f / (1 << digits);
    ptrdiff_t i = 0;
    make_halves(g, words, count);
    for (; i + 4 <= count; i += 4) {
        const FourIntegers kept = (FourIntegers)(*(FourWords *)(words + i) >> (32 - digits));
        *(FourFloats *)(out + i) = __builtin_convertvector(kept, FourFloats) * unit * scale + shift;
    }
    for (; i < count; i++) out[i] = (words[i] >> (32 - digits)) * unit * scale + shift;
}

static void uniform_doubles(Sfc64 *generator, double *out, ptrdiff_t count, double scale, double shift) {
    Sfc64 g = *generator;
    for (ptrdiff_t i = 0; i < count; i++) out[i] = as_double(next_word(&g)) * scale + shift;
    *generator = g;
}

/* A uniform number that has rounded up to the end of the range is taken for its start. */
#define DEFINE_KEEP_BELOW(name, Real) \
    static void name(Real *out, ptrdiff_t count, Real start, Real end) { \
        typedef Real Reals __attribute__((vector_size(16), aligned(sizeof(Real)))); \
        const ptrdiff_t lanes = 16 / sizeof(Real); \
        FourIntegers reached = {0}; \
        ptrdiff_t i = 0; \
        _Pragma("GCC unroll 4") for (; i + lanes <= count; i += lanes) reached |= (FourIntegers)(*(Reals *)(out + i) >= end); \
        if (reached[0] | reached[1] | reached[2] | reached[3]) i = 0; /* which is rare */ \
        for (; i < count; i++) out[i] = out[i] < end ? out[i] : start; \
    }
DEFINE_KEEP_BELOW(keep_floats_below, float)
DEFINE_KEEP_BELOW(keep_doubles_below, double)

/* Normal numbers come from Marsaglia and Tsang's ziggurat. The low 9 bits of a word choose a layer and a sign, and the
 * bits above them a position. Nearly always that is short of the layer's limit, and the number is the position times
 * the layer's width. The rest are handed to NumPy, which reads the words that are left through a `Backlog`. */
static struct { float width; uint32_t limit; } float_layers[512];
static struct { double width; uint64_t limit; } double_layers[512];

typedef struct {
    Sfc64 *generator; /* null while the layers are being measured */
    const char *next, *end;
} Backlog;

/* With no generator, every further word reads as one half, on which each of NumPy's loops ends. */
static uint32_t backlog_half(void *state) {
    Backlog *b = state;
    uint32_t words[2] = {1u << 31};
    if (b->next < b->end) memcpy(words, b->next, 4);
    else if (b->generator) make_halves(b->generator, words, 1);
    b->next += 4;
    return words[0];
}

static uint64_t backlog_word(void *state) {
    Backlog *b = state;
    uint64_t word = 1ull << 63;
    if (b->next < b->end) memcpy(&word, b->next, 8);
    else if (b->generator) word = next_word(b->generator);
    b->next += 8;
    return word;
}

static double backlog_double(void *state) { return as_double(backlog_word(state)); }

static float (*numpy_normal_float)(bitgen_t *); /* these two are found in the installed NumPy */
static double (*numpy_normal_double)(bitgen_t *);

static double normal_by_numpy(Backlog *backlog, int is_float) {
    bitgen_t source = {backlog, backlog_word, backlog_half, backlog_double, backlog_word};
    return is_float ? numpy_normal_float(&source) : numpy_normal_double(&source);
}

/* NumPy does not export its tables. Position 1 shows a layer's width, and its limit is the first position for which
 * NumPy wants a second word. */
static void measure_layers(size_t float_function, size_t double_function) {
    numpy_normal_float = (float (*)(bitgen_t *))float_function;
    numpy_normal_double = (double (*)(bitgen_t *))double_function;
    for (int is_float = 0; is_float < 2; is_float++)
        for (int layer = 0; layer < 256; layer++) {
            uint64_t word = 1 << 9 | layer, low = 0, high = 1ull << (is_float ? 23 : 52);
            const Backlog fresh = {NULL, (char *)&word, (char *)&word + (is_float ? 4 : 8)};
            Backlog backlog = fresh;
            const double width = normal_by_numpy(&backlog, is_float);
            while (low < high) {
                const uint64_t middle = (low + high) / 2;
                word = middle << 9 | layer, backlog = fresh;
                normal_by_numpy(&backlog, is_float);
                if (backlog.next == backlog.end) low = middle + 1;
                else high = middle;
            }
            for (int at = layer, sign = 1; at < 512; at += 256, sign = -1) {
                if (is_float) float_layers[at].width = sign * width, float_layers[at].limit = low;
                else double_layers[at].width = sign * width, double_layers[at].limit = low;
            }
        }
}

/* Makes floats four at a time, for as long as all are short of their limits, and returns how many. */
static inline ptrdiff_t easy_floats(const uint32_t *words, ptrdiff_t count, float *out, float scale, float shift) {
    typedef uint64_t Pairs __attribute__((vector_size(16)));
    ptrdiff_t i = 0;
    for (; i + 4 <= count; i += 4) {
        uint64_t layers[4];
        _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++) memcpy(layers + k, float_layers + (words[i + k] & 511), 8);
        const FourFloats low = (FourFloats)(Pairs){layers[0], layers[1]};
        const FourFloats high = (FourFloats)(Pairs){layers[2], layers[3]};
        const FourFloats widths = PICK(low, high, 0, 2, 4, 6), limits = PICK(low, high, 1, 3, 5, 7);
        const FourIntegers positions = (FourIntegers)(*(const FourWords *)(words + i) >> 9);
        const Pairs easy = (Pairs)(positions < (FourIntegers)limits);
        *(FourFloats *)(out + i) = __builtin_convertvector(positions, FourFloats) * widths * scale + shift;
        if (~(easy[0] & easy[1])) return i + (easy[0] & 1) + (easy[0] == UINT64_MAX) * (1 + (easy[1] & 1));
    }
    return i;
}

#define DEFINE_NORMAL(name, Real, Word, make, layers, position_bits) \
    static void name(Sfc64 *g, Real *out, ptrdiff_t count, Real scale, Real shift) { \
        Word words[DRAW_BLOCK + 1]; \
        for (Real *const last = out + count; out < last;) { \
            const Word *next = words, *const end = words + (last - out); \
            make(g, words, last - out); \
            while (next < end) { \
                if (sizeof(Real) == 4) { \
                    const ptrdiff_t easy = easy_floats((const void *)next, end - next, (void *)out, scale, shift); \
                    next += easy, out += easy; \
                    if (next == end) break; \
                } \
                const Word layer = *next & 511, position = *next >> 9 & (((Word)1 << position_bits) - 1); \
                Real x = (int64_t)position * layers[layer].width; \
                if (__builtin_expect(position < layers[layer].limit, 1)) { \
                    next++; \
                } else { \
                    Backlog backlog = {g, (const char *)next, (const char *)end}; \
                    x = normal_by_numpy(&backlog, sizeof x == 4), next = (const Word *)backlog.next; \
                } \
                *out++ = x * scale + shift; \
            } \
        } \
    }
DEFINE_NORMAL(normal_floats, float, uint32_t, make_halves, float_layers, 23)
DEFINE_NORMAL(normal_doubles, double, uint64_t, make_words, double_layers, 52)

/* Lemire's method, for `low` to `low + span`: the upper half of a product, unless the lower half would bias it. */
static void bounded_integers(Sfc64 *g, uint64_t *out, ptrdiff_t count, uint64_t low, uint64_t span) {
    uint32_t words[DRAW_BLOCK + 1];
    ptrdiff_t made = 0;
    if (span == 0 || span == UINT64_MAX) {
        for (; made < count; made++) out[made] = low + (span ? next_word(g) : 0);
    } else if (span > UINT32_MAX) {
        for (const uint64_t least = ~span % (span + 1); made < count;) {
            const __uint128_t product = (__uint128_t)next_word(g) * (span + 1);
            out[made] = low + (uint64_t)(product >> 64), made += (uint64_t)product >= least;
        }
    }
    while (made < count) {
        const uint32_t least = (UINT32_MAX - span) % (span + 1);
        const ptrdiff_t n = count - made;
        make_halves(g, words, n);
        for (ptrdiff_t i = 0; i < n; i++) {
            const uint64_t product = words[i] * (span + 1);
            out[made] = low + (product >> 32), made += (uint32_t)product >= least;
        }
    }
}

/* Writes `value` for each uniform float that reaches `p`, and zero for the others. */
static void float_mask(Sfc64 *g, float *out, ptrdiff_t count, float p, float value) {
    uint32_t words[DRAW_BLOCK + 1];
    const int32_t least = ceilf(p * 0x1p24f);
    const FourIntegers values = (FourIntegers)(value - (FourFloats){0});
    ptrdiff_t i = 0;
    make_halves(g, words, count);
    for (; i + 4 <= count; i += 4)
        *(FourFloats *)(out + i) = (FourFloats)(((FourIntegers)(*(FourWords *)(words + i) >> 8) >= least) & values);
    for (; i < count; i++) out[i] = (int32_t)(words[i] >> 8) >= least ? value : 0;
}

/* Fisher and Yates's shuffle of the numbers below `count`, which is at most 2**32. From the last place down, each
 * swaps with one no later: a word cut to that many bits, and drawn again while it is too large. */
static void shuffled_integers(Sfc64 *g, int64_t *out, ptrdiff_t count) {
    uint32_t words[DRAW_BLOCK + 1], partners[DRAW_BLOCK];
    for (ptrdiff_t i = 0; i < count; i++) out[i] = i;
    for (ptrdiff_t place = count - 1; place > 0;) {
        const uint32_t mask = UINT32_MAX >> __builtin_clz(place);
        const ptrdiff_t with_mask = place - mask / 2, n = with_mask < DRAW_BLOCK ? with_mask : DRAW_BLOCK;
        ptrdiff_t left = place; /* the next place that has no partner */
        make_halves(g, words, n);
        for (ptrdiff_t i = 0; i < n; i++) {
            const ptrdiff_t partner = words[i] & mask;
            partners[place - left] = partner, left -= partner <= left;
        }
        for (const uint32_t *partner = partners; place > left; place--, partner++) {
            const int64_t held = out[place];
            out[place] = out[*partner], out[*partner] = held;
        }
    }
}
