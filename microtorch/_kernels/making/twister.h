/* Matsumoto and Nishimura's Mersenne Twister, whose 32-bit words become numbers as they do in PyTorch on the CPU. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum { KEY_WORDS = 624, KEY_LAG = 397, TWISTED_BLOCK = 1024 };

typedef struct {
    uint32_t key[KEY_WORDS];
    int place;     /* of the next word. At the key's end, it is time to twist */
    int has_spare; /* normal numbers come in pairs, and this says that one is waiting */
    double spare;
} Mersenne;

typedef uint32_t KeyWords __attribute__((vector_size(16), aligned(4)));
#define TWISTED(word, next, far) \
    ((far) ^ (((word) & 0x80000000) | ((next) & 0x7FFFFFFF)) >> 1 ^ (-((next) & 1) & 0x9908B0DF))
#define TEMPER(x) (x ^= x >> 11, x ^= x << 7 & 0x9D2C5680, x ^= x << 15 & 0xEFC60000, x ^= x >> 18)

/* Renews the words from `i` up to `end`. Each needs the next word, and the one that is `lag` places on. */
static inline void twist_run(uint32_t *key, int i, int end, int lag) {
    for (; i + 4 <= end; i += 4) {
        const KeyWords word = *(KeyWords *)(key + i), next = *(KeyWords *)(key + i + 1);
        *(KeyWords *)(key + i) = TWISTED(word, next, *(KeyWords *)(key + i + lag));
    }
    for (; i < end; i++) key[i] = TWISTED(key[i], key[i + 1], key[i + lag]);
}

static void twisted_words(Mersenne *g, uint32_t *out, ptrdiff_t count) {
    int place = g->place;
    while (count > 0) {
        if (place == KEY_WORDS) {
            twist_run(g->key, 0, KEY_WORDS - KEY_LAG, KEY_LAG);
            twist_run(g->key, KEY_WORDS - KEY_LAG, KEY_WORDS - 1, KEY_LAG - KEY_WORDS);
            g->key[KEY_WORDS - 1] = TWISTED(g->key[KEY_WORDS - 1], g->key[0], g->key[KEY_LAG - 1]);
            place = 0;
        }
        const int end = count < KEY_WORDS - place ? place + count : KEY_WORDS;
        count -= end - place;
        for (; place + 4 <= end; place += 4, out += 4) {
            KeyWords words = *(KeyWords *)(g->key + place);
            *(KeyWords *)out = TEMPER(words);
        }
        for (; place < end; place++) {
            uint32_t word = g->key[place];
            *out++ = TEMPER(word);
        }
    }
    g->place = place;
}

/* The functions below make up to TWISTED_BLOCK numbers. A float is the low 24 bits of a word, and is rounded once. */
static inline void twisted_floats(Mersenne *g, float *out, ptrdiff_t count, float scale, float shift) {
    typedef int32_t Whole __attribute__((vector_size(16), aligned(4)));
    typedef float Floats __attribute__((vector_size(16), aligned(4)));
    typedef double Doubles __attribute__((vector_size(32)));
    uint32_t words[TWISTED_BLOCK];
    const double unit = scale * 0x1p-24;
    ptrdiff_t i = 0;
    twisted_words(g, words, count);
    for (; i + 4 <= count; i += 4) {
        const Doubles wide = __builtin_convertvector(*(Whole *)(words + i) & 0xFFFFFF, Doubles);
        *(Floats *)(out + i) = __builtin_convertvector(wide * unit + (double)shift, Floats);
    }
    for (; i < count; i++) out[i] = (words[i] & 0xFFFFFF) * unit + shift;
}

static inline uint64_t joined_words(const uint32_t *pair) { return (uint64_t)pair[0] << 32 | pair[1]; }

/* A double is the low 53 bits of two words. */
static inline void twisted_doubles(Mersenne *g, double *out, ptrdiff_t count, double scale, double shift) {
    uint32_t words[2 * TWISTED_BLOCK];
    twisted_words(g, words, 2 * count);
    for (ptrdiff_t i = 0; i < count; i++)
        out[i] = (int64_t)(joined_words(words + 2 * i) & ((1ull << 53) - 1)) * 0x1p-53 * scale + shift;
}

/* From `low` to `low + span`: a remainder of one word, or for a wide range of two. */
static inline void twisted_integers(Mersenne *g, uint64_t *out, ptrdiff_t count, uint64_t low, uint64_t span) {
    uint32_t words[2 * TWISTED_BLOCK];
    const int is_wide = span >= (1 << 28) - 1;
    twisted_words(g, words, count << is_wide);
    for (ptrdiff_t i = 0; i < count; i++) {
        if (!is_wide) out[i] = low + words[i] % (uint32_t)(span + 1);
        else out[i] = span == UINT64_MAX ? joined_words(words + 2 * i) : low + joined_words(words + 2 * i) % (span + 1);
    }
}

/* Fisher and Yates's shuffle of the numbers below `count`, from the first place up. */
static inline void twisted_permutation(Mersenne *g, int64_t *out, ptrdiff_t count) {
    uint32_t words[TWISTED_BLOCK];
    for (ptrdiff_t i = 0; i < count; i++) out[i] = i;
    for (ptrdiff_t i = 0; i < count - 1; i++) {
        const ptrdiff_t left = count - 1 - i;
        if (i % TWISTED_BLOCK == 0) twisted_words(g, words, left < TWISTED_BLOCK ? left : TWISTED_BLOCK);
        const ptrdiff_t partner = i + words[i % TWISTED_BLOCK] % (uint32_t)(count - i);
        const int64_t held = out[i];
        out[i] = out[partner], out[partner] = held;
    }
}
