/* Moving and adding elements between a `whole` array and the `picked` ones that an index names.
 *
 * These loops wait for memory and not for arithmetic, so one build with 16-byte vectors serves every instruction set.
 * Each checks the indices as it reads them, since another thread may change them at any time. */
#include <stdint.h>
#include <string.h>

#include "elementwise/plane.h"

#define ALWAYS static inline __attribute__((always_inline))

enum {
    FETCH,       /* picked = whole */
    STORE,       /* whole = picked */
    ADD_REAL,    /* whole += picked, and so on */
    ADD_COMPLEX,
    ADD_INTEGER,
    ADD_TRUTH,
    MULTIPLY,    /* these three take real floats, and a NaN wins the last two */
    KEEP_LARGER,
    KEEP_SMALLER,
    LOCATE,      /* picked, an integer, becomes the element's offset in whole */
    ADVANCE,     /* that offset is added to picked */
    CHECK        /* only the index is read */
};
enum {
    LISTED = 128,    /* rows whose addresses are found before any is touched: the lists stay in the level 1 cache */
    AHEAD = 6,       /* rows that are prefetched, which about covers the latency of memory */
    PREFETCHED = 256 /* bytes of each, after which the processor's own prefetcher has caught on */
};

/* Element (i, j) of `picked` is paired with element (i, j) of `whole`, moved on by `jump` times index (i, j). */
typedef struct {
    Plane whole, picked, index;
    ptrdiff_t rows, columns, jump;
    uint64_t extent, wrap; /* an index is below `extent`, once `wrap` is added to a negative one */
    uint64_t low, owned;   /* where each row has one index, only the `owned` positions from `low` are touched */
    int wide;              /* the index is int64, and not int32 */
} IndexedTile;

/* It returns false at an index out of range. */
typedef int (*IndexedKernel)(const IndexedTile *tile);

#define ADD_AS(Number, bytes) { \
        typedef Number Lanes __attribute__((vector_size((bytes) < sizeof(Number) ? sizeof(Number) : (bytes)))); \
        Lanes a, b; \
        memcpy(&a, there, sizeof a), memcpy(&b, picked, sizeof b); \
        a += b; \
        memcpy(there, &a, sizeof a); \
    }
#define ADD_ONE(Number) *(Number *)there += *(Number *)picked
/* A comparison of vectors gives a mask of integers, which chooses without a branch. */
#define COMBINE_AS(Number, bytes) { \
        typedef Number Lanes __attribute__((vector_size(16))); \
        Lanes a = {0}, b = {0}; \
        memcpy(&a, there, bytes), memcpy(&b, picked, bytes); \
        const __typeof__(a < b) wins = (action == KEEP_LARGER ? a < b : b < a) | (b != b); \
        a = action == MULTIPLY ? a * b : (Lanes)((wins & (__typeof__(wins))b) | (~wins & (__typeof__(wins))a)); \
        memcpy(there, &a, bytes); \
    }

ALWAYS void act_on_one(int action, int size, char *whole, ptrdiff_t offset, char *picked) {
    if (action == LOCATE || action == ADVANCE) {
        if (size == 8) *(uint64_t *)picked = offset + (action == ADVANCE ? *(uint64_t *)picked : 0);
        else *(uint32_t *)picked = offset + (action == ADVANCE ? *(uint32_t *)picked : 0);
        return;
    }
    char *there = whole + offset;
    if (action == FETCH) memcpy(picked, there, size);
    else if (action == STORE) memcpy(there, picked, size);
    else if (action == ADD_TRUTH) *there |= *picked;
    else if (action >= MULTIPLY && size == 4) COMBINE_AS(float, 4)
    else if (action >= MULTIPLY) COMBINE_AS(double, 8)
    else if (action == ADD_COMPLEX && size == 8) ADD_AS(float, 8)
    else if (action == ADD_COMPLEX) ADD_AS(double, 16)
    else if (action == ADD_REAL && size == 4) ADD_ONE(float);
    else if (action == ADD_REAL) ADD_ONE(double);
    else if (size == 8) ADD_ONE(uint64_t);
    else if (size == 4) ADD_ONE(uint32_t);
    else if (size == 2) ADD_ONE(uint16_t);
    else ADD_ONE(uint8_t);
}

ALWAYS void act_on_16_bytes(int action, int size, char *there, char *picked) {
    if (action == FETCH || action == STORE) act_on_one(action, 16, there, 0, picked);
    else if (action == ADD_TRUTH) for (int i = 0; i < 16; i++) there[i] |= picked[i];
    else if (action >= MULTIPLY && size == 4) COMBINE_AS(float, 16)
    else if (action >= MULTIPLY) COMBINE_AS(double, 16)
    else if (action == ADD_REAL ? size == 4 : action == ADD_COMPLEX && size == 8) ADD_AS(float, 16)
    else if (action != ADD_INTEGER) ADD_AS(double, 16)
    else if (size == 8) ADD_AS(uint64_t, 16)
    else if (size == 4) ADD_AS(uint32_t, 16)
    else if (size == 2) ADD_AS(uint16_t, 16)
    else ADD_AS(uint8_t, 16)
}

ALWAYS void act_on_run(int action, int size, char *there, char *picked, ptrdiff_t bytes) {
    ptrdiff_t at = 0;
    if (action <= STORE && bytes >= 256) { /* long enough to repay a call to the C library's wider vectors */
        memcpy(action == FETCH ? picked : there, action == FETCH ? there : picked, bytes);
        return;
    }
    for (; at + 64 <= bytes; at += 64)
        _Pragma("GCC unroll 4") for (int i = 0; i < 64; i += 16)
            act_on_16_bytes(action, size, there + at + i, picked + at + i);
    for (; at + 16 <= bytes; at += 16) act_on_16_bytes(action, size, there + at, picked + at);
    for (; at < bytes; at += size) act_on_one(action, size, there, at, picked + at);
}

static void add_floats(char *sums, char *terms, ptrdiff_t count) { act_on_run(ADD_REAL, 4, sums, terms, 4 * count); }

ALWAYS uint64_t index_at(const char *place, int wide) { return wide ? *(int64_t *)place : *(int32_t *)place; }

ALWAYS int along_row(const IndexedTile *t, ptrdiff_t i, int action, int size, int wide, ptrdiff_t index_step,
                     ptrdiff_t picked_step, ptrdiff_t step, ptrdiff_t jump) {
    char *const whole = t->whole.data + i * t->whole.pitch, *const picked = t->picked.data + i * t->picked.pitch;
    const char *const index = t->index.data + i * t->index.pitch;
    const uint64_t extent = t->extent;
    const ptrdiff_t columns = t->columns;
    _Pragma("GCC unroll 4") for (ptrdiff_t j = 0; j < columns; j++) {
        uint64_t position = index_at(index + j * index_step, wide);
        if (__builtin_expect(position >= extent, 0) && (position += t->wrap) >= extent) return 0;
        if (action != CHECK)
            act_on_one(action, size, whole, j * step + (ptrdiff_t)position * jump, picked + j * picked_step);
    }
    return 1;
}

/* For a tile with an index for each element. The usual strides are constants, which halves the instructions. */
ALWAYS int by_element(const IndexedTile *t, int action, int size) {
    const ptrdiff_t index_step = t->index.step, picked_step = t->picked.step, step = t->whole.step, jump = t->jump;
    const int usual = t->wide && index_step == 8 && picked_step == size && !step && jump == size;
    for (ptrdiff_t i = 0; i < t->rows; i++)
        if (!(usual     ? along_row(t, i, action, size, 1, 8, size, 0, size)
              : t->wide ? along_row(t, i, action, size, 1, index_step, picked_step, step, jump)
                        : along_row(t, i, action, size, 0, index_step, picked_step, step, jump)))
            return 0;
    return 1;
}

/* List where the owned ones of some rows start in `whole` and in `picked`. Return their number, or -1.
 * Whether a row is owned cannot be predicted, so it decides no branch. */
static ptrdiff_t list_rows(const IndexedTile *tile, ptrdiff_t first, char *(*starts)[2]) {
    const IndexedTile t = *tile;
    ptrdiff_t count = 0;
    for (ptrdiff_t i = first; i < t.rows && i < first + LISTED; i++) {
        uint64_t position = index_at(t.index.data + i * t.index.pitch, t.wide);
        if (position >= t.extent && (position += t.wrap) >= t.extent) return -1;
        starts[count][0] = t.whole.data + i * t.whole.pitch + (ptrdiff_t)position * t.jump;
        starts[count][1] = t.picked.data + i * t.picked.pitch;
        count += position - t.low < t.owned;
    }
    return count;
}

/* Fetches rows of one to two chunks, for which a list would cost more than the copy. */
ALWAYS int fetch_short_rows(IndexedTile t, ptrdiff_t bytes, int chunk) {
    for (ptrdiff_t i = 0; i < t.rows; i++) {
        uint64_t position = index_at(t.index.data + i * t.index.pitch, t.wide);
        if (position >= t.extent && (position += t.wrap) >= t.extent) return 0;
        const char *there = t.whole.data + i * t.whole.pitch + (ptrdiff_t)position * t.jump;
        memcpy(t.picked.data + i * t.picked.pitch, there, chunk);
        memcpy(t.picked.data + i * t.picked.pitch + bytes - chunk, there + bytes - chunk, chunk);
    }
    return 1;
}

static int fetch_short(const IndexedTile *t, ptrdiff_t bytes) {
    if (bytes > 32) return fetch_short_rows(*t, bytes, 32);
    if (bytes > 16) return fetch_short_rows(*t, bytes, 16);
    return bytes > 8 ? fetch_short_rows(*t, bytes, 8) : fetch_short_rows(*t, bytes, 4);
}

/* For a tile with an index for each row. */
ALWAYS int by_row(const IndexedTile *tile, int action, int size) {
    const ptrdiff_t columns = tile->columns, step = tile->whole.step, picked_step = tile->picked.step;
    const ptrdiff_t bytes = columns * size;
    if (action == FETCH && step == size && picked_step == size && 4 <= bytes && bytes <= 64)
        return fetch_short(tile, bytes);
    char *starts[LISTED][2];
    for (ptrdiff_t first = 0; first < tile->rows; first += LISTED) {
        const ptrdiff_t count = list_rows(tile, first, starts);
        if (count < 0) return 0;
        for (ptrdiff_t i = 0; i < count; i++) {
            if (step != size || picked_step != size) {
                char *there = starts[i][0], *picked = starts[i][1], copies[16];
                ptrdiff_t j = 0;
                if (action != FETCH && step == size && !picked_step && bytes >= 64) { /* one value for the whole row */
                    for (int at = 0; at < 16; at += size) memcpy(copies + at, picked, size);
                    _Pragma("GCC unroll 4") for (; j * size + 16 <= bytes; j += 16 / size)
                        act_on_16_bytes(action, size, there + j * size, copies);
                }
                for (; j < columns; j++) act_on_one(action, size, there, j * step, picked + j * picked_step);
                continue;
            }
            if (bytes >= 64 && i + AHEAD < count)
                for (ptrdiff_t at = 0; at < bytes && at < PREFETCHED; at += 64) {
                    __builtin_prefetch(starts[i + AHEAD][0] + at);
                    if (action != FETCH) __builtin_prefetch(starts[i + AHEAD][1] + at);
                }
            act_on_run(action, size, starts[i][0], starts[i][1], bytes);
        }
    }
    return 1;
}

/* For adjacent int64 indices. One is out of range if it lies below either end, which shows in a sign bit. */
static int check_adjacent(const IndexedTile *t) {
    typedef uint64_t Pair __attribute__((vector_size(16)));
    Pair signs = {0}, pair;
    for (ptrdiff_t i = 0; i < t->rows; i++)
        _Pragma("GCC unroll 4") for (ptrdiff_t j = 0; j < t->columns; j += 2) {
            memcpy(&pair, t->index.data + i * t->index.pitch + 8 * (j + 2 > t->columns ? j - 1 : j), sizeof pair);
            signs |= (pair + t->wrap) | (t->extent - 1 - pair);
        }
    return !((signs[0] | signs[1]) >> 63);
}

#define EACH_KERNEL(f) \
    f(FETCH, 1) f(FETCH, 2) f(FETCH, 4) f(FETCH, 8) f(FETCH, 16) f(STORE, 1) f(STORE, 2) f(STORE, 4) f(STORE, 8) \
    f(STORE, 16) f(ADD_REAL, 4) f(ADD_REAL, 8) f(ADD_COMPLEX, 8) f(ADD_COMPLEX, 16) f(ADD_INTEGER, 1) \
    f(ADD_INTEGER, 2) f(ADD_INTEGER, 4) f(ADD_INTEGER, 8) f(ADD_TRUTH, 1) f(LOCATE, 4) f(LOCATE, 8) \
    f(ADVANCE, 4) f(ADVANCE, 8) f(CHECK, 1) f(MULTIPLY, 4) f(MULTIPLY, 8) f(KEEP_LARGER, 4) f(KEEP_LARGER, 8) \
    f(KEEP_SMALLER, 4) f(KEEP_SMALLER, 8)
#define DEFINE_KERNEL(action, size) \
    static int indexed_##action##_##size(const IndexedTile *t) { \
        if (action == CHECK && t->wide && t->index.step == 8 && t->columns > 1) return check_adjacent(t); \
        if (action < LOCATE && t->index.step == 0) return by_row(t, action, size); \
        return by_element(t, action, size); \
    }
#define LIST_KERNEL(action, size) [action][size] = indexed_##action##_##size,

EACH_KERNEL(DEFINE_KERNEL)
static const IndexedKernel indexed_kernels[CHECK + 1][17] = {EACH_KERNEL(LIST_KERNEL)}; /* by action and element size */
