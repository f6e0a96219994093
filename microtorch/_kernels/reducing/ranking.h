/* Sorting and selecting, as a kernel for lines.pyx whose operands are x, the values and their indices.
 *
 * Elements become integer keys in the same order, with NaN as the largest. Equal keys keep their order. */
#ifndef T
#include "lines.h"

typedef struct {
    ptrdiff_t first, count; /* the ranks that are wanted: a single one, or those from 0 */
    int descending, is_integer;
    int nan_wins; /* for a single rank: a line's first NaN is chosen, if it has one */
} RankSettings;

enum {
    KEY_PADDING = 64,   /* whole vectors may be read and written this far past the last key */
    MOST_COUNTED = 80,  /* keys, up to which counting those below each beats a radix sort's fixed costs */
    FEWEST_HALVED = 24, /* keys, below which selection goes over to counting */
    LEAST_GROUP = 8     /* keys in a group whose least stands for it: with fewer, selecting among all is as quick */
};

#define TEMPLATE "reducing/ranking.h"
#include "simd/variants.h"
static const LineKernel rank_kernels[][2] = VARIANTS(rank);

#else
#include "bundles.h"

#undef Key
#undef Distance
#undef LAST_KEY
#if BITS == 32
#define Key int32_t
#define Distance uint32_t
#define LAST_KEY INT32_MAX
#else
#define Key int64_t
#define Distance uint64_t
#define LAST_KEY INT64_MAX
#endif
#define KEYS_AT(place) ((VI)vload(place))
#define LANE_NUMBERS ((VI){EACH_PAIR(EVEN_LANE, ODD_LANE)})

/* Returns whether there is a NaN. */
INLINE int NAME(make_keys)(Key *keys, const T *x, ptrdiff_t length, RankSettings s) {
    VI missing = {0};
    for (ptrdiff_t i = 0; i < length; i += W) {
        const V v = vload_n(x + i, length - i);
        VI key = (VI)v;
        if (!s.is_integer) { /* negating the size also makes the two zeros equal */
            const VI negative = key < 0;
            key = (VI)vselect(v != v, (V)((VI){0} + LAST_KEY), (V)(((key & LAST_KEY) ^ negative) - negative));
            missing |= v != v;
        }
        vstore(keys + i, (V)(key ^ -(Key)s.descending));
    }
    for (int i = 0; i < W; i++) keys[length + i] = LAST_KEY;
    return vany(missing);
}

/* The rank of each of the keys from `start`, which is the number of those that come before it. It has no branches. */
INLINE VI NAME(ranks_from)(const Key *keys, ptrdiff_t count, ptrdiff_t start) {
    const VI these = KEYS_AT(keys + start);
    VI ranks = (VI){0} + (Key)start;
    ptrdiff_t j = 0;
    for (; j < start; j++) ranks += keys[j] > these;
    for (; j < MIN(count, start + W); j++)
        ranks -= (keys[j] < these) | ((keys[j] == these) & (LANE_NUMBERS > (Key)(j - start)));
    for (; j < count; j++) ranks -= keys[j] < these;
    return ranks;
}

/* Sorts `places` by their keys, with room for as many of each beside them. Returns where they have ended up. */
KERNEL uint32_t *NAME(sort_places)(Key *keys, uint32_t *places, Key *other_keys, uint32_t *other_places,
                                   ptrdiff_t count) {
    if (count <= MOST_COUNTED) {
        for (ptrdiff_t i = 0; i < count; i += W) {
            const VI ranks = NAME(ranks_from)(keys, count, i);
            for (int lane = 0; lane < MIN(W, count - i); lane++) other_places[ranks[lane]] = places[i + lane];
        }
        return other_places;
    }
    ptrdiff_t in_order = 1; /* times and indices often come sorted, and other keys end this loop at once */
    while (in_order < count && keys[in_order - 1] <= keys[in_order]) in_order++;
    if (in_order == count) return places;
    /* A radix sort, from the lowest byte of each key's distance above the least. It skips bytes that are all alike. */
    Key least = keys[0];
    Distance varies = 0;
    for (ptrdiff_t i = 0; i < count; i++) least = MIN(least, keys[i]);
    for (ptrdiff_t i = 0; i < count; i++) varies |= keys[i] = (Distance)keys[i] - (Distance)least;
    uint32_t starts[BITS / 8][256];
    memset(starts, 0, sizeof starts);
    for (ptrdiff_t i = 0; i < count; i++) {
        const Distance key = keys[i];
        UNROLL for (int byte = 0; byte < BITS / 8; byte++)
            if (varies >> 8 * byte & 255) starts[byte][key >> 8 * byte & 255]++;
    }
    for (int byte = 0; byte < BITS / 8; byte++) {
        if (!(varies >> 8 * byte & 255)) continue;
        uint32_t *const next = starts[byte], *const old_places = places;
        Key *const old_keys = keys;
        for (uint32_t digit = 0, total = 0; digit < 256; digit++)
            total += next[digit], next[digit] = total - next[digit];
        keys = other_keys, places = other_places, other_keys = old_keys, other_places = old_places;
        for (ptrdiff_t i = 0; i < count; i++) {
            const Key key = old_keys[i];
            const uint32_t to = next[(Distance)key >> 8 * byte & 255]++;
            keys[to] = key, places[to] = old_places[i];
        }
    }
    return places;
}

/* The key of this rank. It keeps the side of a pivot that has it, in `spare`, until few are left. */
KERNEL Key NAME(select)(const Key *keys, ptrdiff_t count, ptrdiff_t rank, Key *spare) {
    for (uint64_t random = 1; count >= FEWEST_HALVED; keys = spare) {
        /* Of some keys from all over, the pivot is the one just past the wanted rank, towards the middle. */
        enum { SAMPLES = 16 };
        Key samples[SAMPLES];
        for (int i = 0; i < SAMPLES; i++) {
            random = random * 6364136223846793005u + 1442695040888963407u; /* Knuth's MMIX generator */
            samples[i] = keys[(random >> 32) * count >> 32];
        }
        const Key pivot = NAME(select)(samples, SAMPLES, rank * SAMPLES / count + (2 * rank < count ? 1 : -1), NULL);
        VI less = {0}, more = {0};
        ptrdiff_t i = 0, below = 0, above = 0, kept = 0;
        for (; i + W <= count; i += W) less -= KEYS_AT(keys + i) < pivot, more -= KEYS_AT(keys + i) > pivot;
        for (; i < count; i++) below += keys[i] < pivot, above += keys[i] > pivot;
        for (int lane = 0; lane < W; lane++) below += less[lane], above += more[lane];
        if (rank >= below && rank < count - above) return pivot;
        const Key flip = rank < below ? 0 : -1, bound = pivot ^ flip;
        for (i = 0; i < count; i++) {
            const Key key = keys[i];
            spare[kept] = key, kept += (key ^ flip) < bound;
        }
        rank -= flip ? count - above : 0, count = kept;
    }
    for (ptrdiff_t i = 0;; i += W) {
        const VI ranks = NAME(ranks_from)(keys, count, i);
        for (int lane = 0; lane < MIN(W, count - i); lane++) if (ranks[lane] == rank) return keys[i + lane];
    }
}

/* Where the key of this rank is, among its equals. */
INLINE uint32_t NAME(place_of)(const Key *keys, ptrdiff_t count, ptrdiff_t rank, Key key) {
    VI less = {0};
    for (ptrdiff_t i = 0; i < count; i += W) less -= KEYS_AT(keys + i) < key;
    for (int lane = 0; lane < W; lane++) rank -= less[lane];
    for (ptrdiff_t i = 0;; i += W)
        if (vany(KEYS_AT(keys + i) == key))
            for (int lane = 0; lane < W; lane++) if (keys[i + lane] == key && rank-- <= 0) return i + lane;
}

/* A key that at least `wanted` do not exceed, and seldom many more: that of this rank among the least of groups. */
INLINE Key NAME(bound_of)(const Key *keys, ptrdiff_t count, ptrdiff_t wanted, Key *spare) {
    const ptrdiff_t groups = (2 * wanted + W - 1) / W * W;
    if (groups * LEAST_GROUP > count) return NAME(select)(keys, count, wanted - 1, spare);
    memcpy(spare, keys, groups * sizeof(Key));
    for (ptrdiff_t start = groups; start + 4 * groups <= count; start += 4 * groups)
        for (ptrdiff_t i = 0; i < groups; i += W) {
            VI v[4];
            EACH_OF_FOUR v[k] = KEYS_AT(keys + start + k * groups + i);
#define LESSER(a, b) ((VI)vselect((a) < (b), (V)(a), (V)(b)))
            v[0] = LESSER(v[0], v[1]), v[2] = LESSER(v[2], v[3]), v[0] = LESSER(v[0], v[2]);
            vstore(spare + i, (V)LESSER(v[0], KEYS_AT(spare + i)));
        }
    return NAME(select)(spare, groups, wanted - 1, spare);
}

KERNEL int NAME(rank)(const LineBlock *block) {
    const RankSettings s = *(const RankSettings *)block->settings;
    const ptrdiff_t length = block->length, room = length + KEY_PADDING;
    Key *const keys = (Key *)block->spare, *const other_keys = keys + room;
    uint32_t *const places = (uint32_t *)(other_keys + room), *const other_places = places + room;
    for (ptrdiff_t j = 0; j < block->lines; j++) {
        const T *const x = (const T *)LINE_OF(0, j);
        const int has_nan = NAME(make_keys)(keys, x, length, s);
        const uint32_t *chosen = places;
        if (s.nan_wins && has_nan) places[0] = NAME(place_of)(keys, length, 0, LAST_KEY);
        else if (s.first)
            places[0] = NAME(place_of)(keys, length, s.first, NAME(select)(keys, length, s.first, other_keys));
        else {
            ptrdiff_t count = 0;
            if (length >= FEWEST_HALVED && 2 * s.count <= length) {
                const Key bound = NAME(bound_of)(keys, length, s.count, other_keys);
                for (ptrdiff_t i = 0; i < length; i += W)
                    if (vany(KEYS_AT(keys + i) <= bound))
                        for (ptrdiff_t at = i; at < MIN(i + W, length); at++) {
                            const Key key = keys[at];
                            keys[count] = key, places[count] = at, count += key <= bound;
                        }
            } else for (; count < length; count++) places[count] = count;
            chosen = NAME(sort_places)(keys, places, other_keys, other_places, count);
        }
        Key *const values = (Key *)LINE_OF(1, j);
        int64_t *const indices = (int64_t *)LINE_OF(2, j);
        for (ptrdiff_t i = 0; i < s.count; i++) values[i] = ((const Key *)x)[chosen[i]], indices[i] = chosen[i];
    }
    return 1;
}
#endif
