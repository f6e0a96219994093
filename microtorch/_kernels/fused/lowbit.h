/* Products with weights of 8 or 4 bits.
 *
 * Weights are packed into panels one tile wide. A panel is a run of records, one for each group of K. A record is a
 * few rows of 32-bit words, a word to a column: the codes, several steps of K to a word, then the scales, then
 * if need be the zero points and the sums. Integer codes are stored unsigned, with their zero points moved to suit.
 * The source is laid out in records too. To the driver, a record is one step of K. */
#ifndef T
#include <stdint.h>

#include "products/contract.h"

enum { INTEGERS, MINIFLOATS, TABLE }; /* how codes become floats. AVX-512 looks 4-bit ones up in a TABLE */

typedef struct {
    ptrdiff_t group, words, rows; /* steps of K in a record, its rows of codes, and all its rows */
    ptrdiff_t zero_row, sum_row;  /* 0 where there is none. A sum is of (code - zero point) over the group */
    int bits, kind, exact;        /* exact: sums stay int32, and scales are not read */
    int32_t zero;                 /* the zero point, where there is no row of them */
    int32_t mantissa, finite;     /* minifloats: how many magnitudes are finite, and what the next one means */
    float least_binade, overflow;
    float table[16];
} RecordLayout;

/* What comes before the codes in a record of the source, which are signed and `field_bits` wide. The sum of the codes and
 * their zero point are stored negated, so that the tiles can correct for zero points by adding alone. */
typedef struct {
    int32_t minus_sum, minus_zero;
    float scale;
    int32_t start; /* minus_sum times the weights' one zero point */
} SourceHeader;

typedef struct {
    GemmKernels integer[2];  /* by 4 or 8 bits */
    GemmKernels real[2][3];  /* and by kind: a few rows of floats, with codes decoded in registers */
    int field_bits[2];       /* of the factors that one instruction multiplies: 8 or 16 */
    void (*interleave)(uint32_t *words, const uint8_t *rows, ptrdiff_t pitch, uint32_t flip);
    void (*arrange)(char *record, const RecordLayout *, int field_bits);
    /* Both write a group's codes, zeros up to `padded` and no more than a vector beyond, and return the codes' sum. */
    int32_t (*copy_codes)(char *to, const char *from, ptrdiff_t count, ptrdiff_t padded, int field_bits, int flip);
    int32_t (*round_codes)(char *to, const float *from, ptrdiff_t count, ptrdiff_t padded, int field_bits, float *scale);
    void (*dequantise)(float *to, ptrdiff_t width, const char *panel, const RecordLayout *, ptrdiff_t step, ptrdiff_t depth);
    void (*find_range)(float ends[2], const float *from, ptrdiff_t count); /* takes in 0, and passes over NaN */
    void (*round_bytes)(uint8_t *to, const float *from, ptrdiff_t count, float scale, float zero);
} LowBitKernels;

#if defined(__x86_64__)
#define VECTOR_REGISTER "v"
#elif defined(__aarch64__)
#define VECTOR_REGISTER "w"
#else
#define VECTOR_REGISTER "m"
#endif

#define TEMPLATE "fused/lowbit.h"
#include "simd/variants.h"
static const LowBitKernels *const lowbit_kernels[][2] = VARIANTS(&kernels);
static const LowBitKernels *const lowbit_vnni_kernels[][2] = VARIANTS(&vnni_kernels);

static inline const LowBitKernels *choose_lowbit_kernels(int instruction_set) {
#if defined(__x86_64__)
    if (instruction_set == 2 && __builtin_cpu_supports("avx512vnni")) return lowbit_vnni_kernels[2][0];
#endif
    return lowbit_kernels[instruction_set][0];
}

#elif BITS == 64
static const LowBitKernels NAME(kernels), NAME(vnni_kernels);

#else
#include "products/registers.h"

#define WORDS NAME(Words)
typedef uint16_t NAME(Halves) __attribute__((vector_size(VECTOR_BYTES)));

#undef VECTORS
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
/* Without VNNI, x86 multiplies bytes into saturating 16-bit sums. That is safe for 4-bit codes, 16 products at a time,
 * since 16 * 15 * 128 < 2**15. Codes of 8 bits are widened. */
#define FIELD_BITS(bits, vnni) ((vnni) || (VECTOR_BYTES > 16 && (bits) == 4) ? 8 : 16)
#define SHORT_RUN 4 /* words of 4-bit codes that give each half of a lane 16 products */
#define ROW_BYTES (VECTORS * VECTOR_BYTES)
#define EACH_VECTOR UNROLL for (int j = 0; j < VECTORS; j++)
#define EACH_ROW UNROLL for (int i = 0; i < rows; i++)
#define READ_WORDS(row) ((WORDS)vload((row) + j * VECTOR_BYTES))
/* A product with few rows waits on memory, and the processor's own prefetching stops at the end of each 4 KiB page. So
 * the weights are requested half a page ahead. */
#define FETCH_DISTANCE 2048
#define FETCH_AHEAD(row) \
    UNROLL for (int line = 0; line < ROW_BYTES; line += 64) __builtin_prefetch((row) + FETCH_DISTANCE + line)

/* Adds to each lane the products of its fields: unsigned ones in `codes`, signed ones in `source`. Bytes without
 * VNNI give a sum in each half of the lane. */
INLINE WORDS NAME(dot)(WORDS sum, WORDS codes, WORDS source, const int field_bits, const int vnni) {
#if VECTOR_BYTES > 16 /* spelled out, or the compiler would regroup the sums and run out of registers */
#define MULTIPLY_ADD(instructions) __asm__(instructions : "+v"(sum), "=v"(product) : "v"(codes), "v"(source))
    WORDS product;
    if (vnni) __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(source));
    else if (field_bits == 8) MULTIPLY_ADD("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0");
    else MULTIPLY_ADD("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0");
    return sum;
#elif defined(__x86_64__)
    return sum + (WORDS)_mm_madd_epi16((__m128i)codes, (__m128i)source);
#elif defined(__aarch64__) /* 255 * -128 fits in 16 bits */
    return (WORDS)vpadalq_s16((int32x4_t)sum, vmulq_s16((int16x8_t)codes, (int16x8_t)source));
#else
    return sum + (codes & 0xffff) * (WORDS)((VI)(source << 16) >> 16) + (codes >> 16) * (WORDS)((VI)source >> 16);
#endif
}

/* Sums the products of a record's rows of codes from `first` up to `stop`, of which there is at least one. */
INLINE void NAME(sum_products)(WORDS sum[][VECTORS], const SourceHeader *const *a, const char *record, ptrdiff_t first,
                               ptrdiff_t stop, const int rows, const int bits, const int vnni) {
    const int field_bits = FIELD_BITS(bits, vnni), parts = field_bits / bits;
    const uint16_t mask = ((1u << bits) - 1) * (field_bits == 8 ? 0x0101 : 1);
    const char *b = record + first * ROW_BYTES;
    ptrdiff_t w = first * parts;
    EACH_ROW EACH_VECTOR sum[i][j] = (WORDS){0};
    do {
        if (rows <= 2) FETCH_AHEAD(b);
        UNROLL for (int p = 0; p < parts; p++) {
            WORDS codes[VECTORS];
            __asm__("" : "+r"(b)); /* read the codes again, since no register is free to keep them in */
            EACH_VECTOR {
                NAME(Halves) shifted = (NAME(Halves))READ_WORDS(b) >> p * bits;
                codes[j] = (WORDS)((p + 1) * bits == 16 ? shifted : shifted & mask);
            }
            EACH_ROW {
                WORDS source = (WORDS){0} + ((const uint32_t *)(a[i] + 1))[w + p];
                EACH_VECTOR sum[i][j] = NAME(dot)(sum[i][j], codes[j], source, field_bits, vnni);
            }
        }
        w += parts, b += ROW_BYTES;
    } while (w < stop * parts);
}

/* Sums all the products of a record, for which sums of 16 bits are widened after each short run. */
INLINE void NAME(sum_record)(WORDS sum[][VECTORS], const SourceHeader *const *a, const char *record, ptrdiff_t words,
                             const int rows, const int bits, const int vnni) {
#if VECTOR_BYTES > 16
    volatile WORDS earlier[TILE_ROWS][VECTORS]; /* in memory, to leave the registers to the run */
    for (ptrdiff_t w = 0; bits == 4 && !vnni; w += SHORT_RUN) {
        NAME(sum_products)(sum, a, record, w, MIN(w + SHORT_RUN, words), rows, bits, vnni);
        EACH_ROW EACH_VECTOR __asm__("vpmaddwd %1, %0, %0" : "+v"(sum[i][j]) : "v"((WORDS){0} + 0x00010001));
        if (w) EACH_ROW EACH_VECTOR sum[i][j] += earlier[i][j];
        if (w + SHORT_RUN >= words) return;
        EACH_ROW EACH_VECTOR earlier[i][j] = sum[i][j];
    }
#endif
    NAME(sum_products)(sum, a, record, 0, words, rows, bits, vnni);
}

INLINE void NAME(start_sums)(const Tile *t, const int rows) {
    if (!t->addend) EACH_ROW EACH_VECTOR vstore(t->c + t->c_rows[i] + j * VECTOR_BYTES, splat(0));
}

/* sum((a - za) * (b - zb)) = sum(a * b) - zb * sum(a) - za * sum(b - zb). Terms may wrap: the total is known to fit. */
INLINE void NAME(integer_tile)(const Tile *t, const int rows, const int bits, const int vnni) {
    const RecordLayout *layout = t->context;
    const char *record = t->b;
    NAME(start_sums)(t, rows);
    for (ptrdiff_t g = 0; g < t->depth; g++, record += layout->rows * ROW_BYTES) {
        const SourceHeader *a[TILE_ROWS];
        WORDS sum[TILE_ROWS][VECTORS];
        EACH_ROW a[i] = (const SourceHeader *)(t->a + t->a_rows[i] + t->a_steps[g]);
        NAME(sum_record)(sum, a, record, layout->words, rows, bits, vnni);

        const char *zeros = record + layout->zero_row * ROW_BYTES, *sums = record + layout->sum_row * ROW_BYTES;
        if (layout->zero_row) EACH_ROW EACH_VECTOR sum[i][j] += READ_WORDS(zeros) * (uint32_t)a[i]->minus_sum;
        else EACH_ROW EACH_VECTOR sum[i][j] += (uint32_t)a[i]->start;
        if (layout->sum_row) EACH_ROW EACH_VECTOR sum[i][j] += READ_WORDS(sums) * (uint32_t)a[i]->minus_zero;
        if (layout->exact) {
            EACH_ROW {
                char *c = t->c + t->c_rows[i];
                EACH_VECTOR vstore(c + j * VECTOR_BYTES, (V)(READ_WORDS(c) + sum[i][j]));
            }
            continue;
        }
        const char *scales = record + layout->words * ROW_BYTES;
        if (rows <= 2) FETCH_AHEAD(scales);
        EACH_ROW { /* not fused, so that every instruction set gives the same bits */
            char *c = t->c + t->c_rows[i];
            const V scale = splat(a[i]->scale);
            EACH_VECTOR {
                V scaled = __builtin_convertvector((VI)sum[i][j], V) * (scale * (V)READ_WORDS(scales));
                vstore(c + j * VECTOR_BYTES, (V)READ_WORDS(c) + scaled);
            }
        }
    }
}

/* The float whose last place is the lowest bit of a word's code `p`, counted within each half. A code written there is
 * added to that float. So subtracting the float and the zero point converts the code and centres it, with no shift. */
#define PLACE(p) ((p) * bits % 16)
#define RAISED(p) ((float)(1 << (23 - PLACE(p))))

INLINE void NAME(raise_zeros)(V raised[4], const RecordLayout *layout, const char *record, int j, const int bits) {
    WORDS zero = layout->zero_row ? READ_WORDS(record + layout->zero_row * ROW_BYTES) : (WORDS){0} + (uint32_t)layout->zero;
    UNROLL for (int p = 0; p < 16 / bits; p++) raised[p] = __builtin_convertvector((VI)zero, V) + RAISED(p);
}

/* The value of each lane's code `p`, less its zero point. */
INLINE V NAME(decode)(const RecordLayout *layout, WORDS word, const int p, const V raised_zeros[4], const int bits,
                      const int kind) {
    if (kind == INTEGERS) {
        WORDS half = word >> (p * bits - PLACE(p)) | 0xffff0000; /* from these ones, the mask picks an exponent */
        __asm__("" : "+" VECTOR_REGISTER(half));                 /* or the compiler would merge the two constants */
        return (V)(half & ((WORDS)splat(RAISED(p)) | ((1u << bits) - 1) << PLACE(p))) - raised_zeros[PLACE(p) / bits];
    }
    const WORDS codes = word >> p * bits;
#if VECTOR_BYTES == 64
    if (kind == TABLE) return _mm512_permutexvar_ps((__m512i)codes, vload(layout->table));
#endif
    const VI size = (VI)(codes & ((1 << (bits - 1)) - 1));
    const V least = splat(layout->least_binade);
    V value = (V)((size << (23 - layout->mantissa)) + ((VI)least - (1 << 23)));
    value = vmin(value, value + value - least); /* the second is less for subnormals alone, and is their value */
    if (bits == 8) {
        value = vselect(size == layout->finite, splat(layout->overflow), value);
        value = (V)((VI)value | (size > layout->finite));
    }
    return (V)((WORDS)value | (codes << (32 - bits) & (WORDS)SIGN_BIT));
}

/* A row or two have too few sums to hide their latency, so alternate steps go to sums of their own. */
INLINE void NAME(real_tile)(const Tile *t, const int rows, const int bits, const int kind) {
    const RecordLayout layout = *(const RecordLayout *)t->context;
    const int turns = rows * VECTORS <= 4 ? 2 : 1;
    const char *record = t->b;
    NAME(start_sums)(t, rows);
    for (ptrdiff_t g = 0; g < t->depth; g++, record += layout.rows * ROW_BYTES) {
        const float *a[4];
        V sum[4][VECTORS], zeros[VECTORS][4];
        EACH_ROW a[i] = (const float *)(t->a + t->a_rows[i] + t->a_steps[g]);
        UNROLL for (int i = 0; i < rows * turns; i++) EACH_VECTOR sum[i][j] = splat(0);
        if (kind == INTEGERS) EACH_VECTOR NAME(raise_zeros)(zeros[j], &layout, record, j, bits);
        const char *b = record;
        for (ptrdiff_t k = 0; k < layout.words * (32 / bits); k += 32 / bits, b += ROW_BYTES) {
            FETCH_AHEAD(b);
            UNROLL for (int p = 0; p < 32 / bits; p++) {
                V weights[VECTORS];
                EACH_VECTOR weights[j] = NAME(decode)(&layout, READ_WORDS(b), p, zeros[j], bits, kind);
                EACH_ROW {
                    V *sums = sum[p % turns * rows + i], source = splat(a[i][k + p]);
                    EACH_VECTOR sums[j] = NAME(add_product)(sums[j], source, weights[j]);
                }
            }
        }
        FETCH_AHEAD(b);
        EACH_ROW EACH_VECTOR {
            char *c = t->c + t->c_rows[i];
            const V total = turns > 1 ? sum[i][j] + sum[rows + i][j] : sum[i][j];
            vstore(c + j * VECTOR_BYTES, vfma(total, (V)READ_WORDS(b), (V)READ_WORDS(c)));
        }
    }
}

#define DEFINE_INTEGER_TILE(name, rows, bits, vnni) \
    KERNEL void NAME(name##_##rows)(const Tile *t) { NAME(integer_tile)(t, rows, bits, vnni); }
#define DEFINE_INTEGER_TILES(name, bits, vnni) \
    DEFINE_INTEGER_TILE(name, 1, bits, vnni) DEFINE_INTEGER_TILE(name, 2, bits, vnni) \
    DEFINE_INTEGER_TILE(name, 3, bits, vnni) DEFINE_INTEGER_TILE(name, 4, bits, vnni) \
    DEFINE_INTEGER_TILE(name, 5, bits, vnni) DEFINE_INTEGER_TILE(name, 6, bits, vnni)
DEFINE_INTEGER_TILES(integer4, 4, 0) DEFINE_INTEGER_TILES(integer8, 8, 0)
#if VECTOR_BYTES == 64
DEFINE_INTEGER_TILES(vnni4, 4, 1) DEFINE_INTEGER_TILES(vnni8, 8, 1)
#endif

/* With more than four rows, the sums would leave too few registers to decode in. */
#define DEFINE_REAL_TILE(name, rows, bits, kind) \
    KERNEL void NAME(name##_##rows)(const Tile *t) { NAME(real_tile)(t, rows, bits, kind); }
#define DEFINE_REAL_TILES(name, ...) \
    DEFINE_REAL_TILE(name, 1, __VA_ARGS__) DEFINE_REAL_TILE(name, 2, __VA_ARGS__) \
    DEFINE_REAL_TILE(name, 3, __VA_ARGS__) DEFINE_REAL_TILE(name, 4, __VA_ARGS__)
DEFINE_REAL_TILES(whole4, 4, INTEGERS) DEFINE_REAL_TILES(mini4, 4, MINIFLOATS)
DEFINE_REAL_TILES(whole8, 8, INTEGERS) DEFINE_REAL_TILES(mini8, 8, MINIFLOATS)
#if VECTOR_BYTES == 64
DEFINE_REAL_TILES(table4, 4, TABLE)
#endif

INLINE void NAME(dequantise_as)(float *to, ptrdiff_t width, const char *panel, const RecordLayout *given, ptrdiff_t step,
                                ptrdiff_t depth, const int bits, const int kind) {
    const RecordLayout layout = *given;
    const int per_word = 32 / bits;
    for (ptrdiff_t g = step / layout.group; g * layout.group < step + depth; g++) {
        const char *record = panel + g * layout.rows * ROW_BYTES;
        const ptrdiff_t start = g * layout.group - step, first = start < 0 ? -start : 0;
        const ptrdiff_t stop = MIN(layout.group, depth - start);
        V scales[VECTORS], zeros[VECTORS][4];
        EACH_VECTOR scales[j] = (V)READ_WORDS(record + layout.words * ROW_BYTES);
        EACH_VECTOR NAME(raise_zeros)(zeros[j], &layout, record, j, bits);
#define WEIGHTS(word, p) (NAME(decode)(&layout, word, p, zeros[j], bits, kind) * scales[j])
        for (size_t k = first; k < (size_t)stop;) {
            const char *row = record + k / per_word * ROW_BYTES;
            float *out = to + (start + k) * width;
            if (width != VECTORS * W || k % per_word || k + per_word > (size_t)stop) {
                EACH_VECTOR if (j * W < width) vstore(out + j * W, WEIGHTS(READ_WORDS(row), k % per_word));
                k++;
                continue;
            }
            for (; k + per_word <= (size_t)stop; k += per_word, row += ROW_BYTES, out += per_word * VECTORS * W) {
                WORDS words[VECTORS];
                FETCH_AHEAD(row);
                EACH_VECTOR words[j] = READ_WORDS(row);
                UNROLL for (int p = 0; p < per_word; p++)
                    EACH_VECTOR vstore(out + (p * VECTORS + j) * W, WEIGHTS(words[j], p));
            }
        }
    }
}

/* Writes `depth` steps from `step` of a panel's first `width` columns, as the float kernels read them. */
KERNEL void NAME(dequantise)(float *to, ptrdiff_t width, const char *panel, const RecordLayout *layout, ptrdiff_t step,
                             ptrdiff_t depth) {
#define DEQUANTISE(as_bits, as_kind) \
    if (layout->bits == as_bits && layout->kind == as_kind) \
        NAME(dequantise_as)(to, width, panel, layout, step, depth, as_bits, as_kind);
    DEQUANTISE(4, INTEGERS) DEQUANTISE(4, MINIFLOATS) DEQUANTISE(8, INTEGERS) DEQUANTISE(8, MINIFLOATS)
#if VECTOR_BYTES == 64
    DEQUANTISE(4, TABLE)
#endif
}

/* Makes a row of words from four rows of bytes. */
KERNEL void NAME(interleave)(uint32_t *words, const uint8_t *rows, ptrdiff_t pitch, uint32_t flip) {
    EACH_VECTOR {
        WORDS word = {0};
        UNROLL for (int i = 0; i < 4; i++) {
            NAME(Bytes) bytes;
            memcpy(&bytes, rows + i * pitch + j * W, W);
            word |= (__builtin_convertvector(__builtin_convertvector(bytes, NAME(Shorts)), WORDS) & 255) << 8 * i;
        }
        vstore(words + j * W, (V)(word ^ flip));
    }
    UNROLL for (int i = 0; i < 4; i++) __builtin_prefetch(rows + (16 + i) * pitch);
}

INLINE WORDS NAME(swap_bits)(WORDS word, uint32_t mask, int distance) {
    WORDS moved = (word ^ word >> distance) & mask;
    return word ^ moved ^ moved << distance;
}

/* Readies a record for the integer tiles. Adds its codes to its sums, and orders those in each word so that a shift
 * and a mask bring out consecutive steps. */
KERNEL void NAME(arrange)(char *record, const RecordLayout *layout, int field_bits) {
    const int bits = layout->bits;
    char *sums = record + layout->sum_row * ROW_BYTES;
    for (char *row = record; row < record + layout->words * ROW_BYTES; row += ROW_BYTES)
        for (int j = 0; j < VECTORS; j++) {
            WORDS word = READ_WORDS(row), sum = bits == 4 ? (word & 0x0f0f0f0f) + (word >> 4 & 0x0f0f0f0f) : word;
            sum = (sum & 0x00ff00ff) + (sum >> 8 & 0x00ff00ff);
            if (layout->sum_row) vstore(sums + j * VECTOR_BYTES, (V)(READ_WORDS(sums) + (sum & 0xffff) + (sum >> 16)));
            if (bits == 4 && field_bits == 16) word = NAME(swap_bits)(word, 0x00f000f0, 4);
            if (bits == 4 || field_bits == 16) word = NAME(swap_bits)(word, 0x0000ff00, 8);
            if (bits == 4 && field_bits == 8) word = NAME(swap_bits)(word, 0x00f000f0, 4);
            vstore(row + j * VECTOR_BYTES, (V)word);
        }
}

INLINE void NAME(store_codes)(char *to, ptrdiff_t k, VI codes, int field_bits) {
    NAME(Shorts) shorts = __builtin_convertvector(codes, NAME(Shorts));
    NAME(Bytes) bytes = __builtin_convertvector(shorts, NAME(Bytes));
    if (field_bits == 8) memcpy(to + k, &bytes, sizeof bytes);
    else memcpy(to + 2 * k, &shorts, sizeof shorts);
}

INLINE int32_t NAME(total)(VI v) {
    UNROLL for (int n = W; n > 1; n /= 2) v = ZIP_LOW(v, v) + ZIP_HIGH(v, v);
    return v[0];
}

KERNEL int32_t NAME(copy_codes)(char *to, const char *from, ptrdiff_t count, ptrdiff_t padded, int field_bits, int flip) {
    typedef int8_t Many __attribute__((vector_size(VECTOR_BYTES)));
    typedef int16_t Widened __attribute__((vector_size(2 * VECTOR_BYTES)));
    VI sum = {0};
    ptrdiff_t k = 0;
    for (; k + VECTOR_BYTES <= count; k += VECTOR_BYTES) {
        const Many bytes = (Many)vload(from + k) ^ (int8_t)flip;
        const Widened shorts = __builtin_convertvector(bytes, Widened);
        if (field_bits == 8) memcpy(to + k, &bytes, sizeof bytes);
        else memcpy(to + 2 * k, &shorts, sizeof shorts);
        UNROLL for (int i = 0; i < 4; i++) sum += (VI)((WORDS)bytes << 8 * i) >> 24;
    }
    for (; k < padded; k += W) {
        NAME(Bytes) bytes = {0};
        if (count - k >= W) memcpy(&bytes, from + k, W);
        else if (count > k) memcpy(&bytes, from + k, count - k);
        VI codes = __builtin_convertvector(__builtin_convertvector(bytes ^ (int8_t)flip, NAME(Shorts)), VI);
        codes &= vfirst(MIN(count - k, W));
        NAME(store_codes)(to, k, codes, field_bits);
        sum += codes;
    }
    return NAME(total)(sum);
}

/* Rounds a group to [-127, 127]. NaN or an infinity makes its scale NaN, and with that its row of the result. */
KERNEL int32_t NAME(round_codes)(char *to, const float *from, ptrdiff_t count, ptrdiff_t padded, int field_bits,
                                 float *scale) {
    V largest = splat(0), poison = splat(0);
    for (ptrdiff_t k = 0; k < count; k += W) {
        V x = vload_n(from + k, count - k);
        largest = vmax(largest, vabs(x)), poison += x * 0;
    }
    const float size = vlargest(largest) / 127;
    *scale = (size >= 0x1p-126f ? size : 1) + vsum(poison);
    const V inverse = splat(1 / *scale);
    VI sum = {0};
    for (ptrdiff_t k = 0; k < padded; k += W) {
        VI codes = {0};
        if (k < count && *scale == *scale) codes = (VI)(vload_n(from + k, count - k) * inverse + ROUNDER) - (VI)splat(ROUNDER);
        NAME(store_codes)(to, k, codes, field_bits);
        sum += codes;
    }
    return NAME(total)(sum);
}

KERNEL void NAME(find_range)(float ends[2], const float *from, ptrdiff_t count) {
    V low = splat(0), high = splat(0);
    for (ptrdiff_t k = 0; k < count; k += W) {
        V x = vload_n(from + k, count - k);
        low = vmin(x, low), high = vmax(x, high);
    }
    ends[0] = -vlargest(-low), ends[1] = vlargest(high);
}

KERNEL void NAME(round_bytes)(uint8_t *to, const float *from, ptrdiff_t count, float scale, float zero) {
    for (ptrdiff_t k = 0; k < count; k += W) {
        V steps = vload_n(from + k, count - k) / scale + ROUNDER - ROUNDER;
        VI codes = __builtin_convertvector(vmin(vmax(steps + zero, splat(0)), splat(255)), VI);
        NAME(Bytes) bytes = __builtin_convertvector(__builtin_convertvector(codes, NAME(Shorts)), NAME(Bytes));
        if (count - k >= W) memcpy(to + k, &bytes, W);
        else memcpy(to + k, &bytes, count - k);
    }
}

/* The driver sees one vector as wide as a tile, so that it pads its sums to whole tiles. */
#define FEW_TILES(name) {NAME(name##_1)}, {NAME(name##_2)}, {NAME(name##_3)}, {NAME(name##_4)}
#define REAL_KERNELS(name) {4, VECTORS * W, 1, {FEW_TILES(name)}}
#define INTEGER_KERNELS(name) {4, VECTORS * W, 1, {FEW_TILES(name), {NAME(name##_5)}, {NAME(name##_6)}}}
#define ALL_KERNELS(integers, vnni, ...) \
    {{INTEGER_KERNELS(integers##4), INTEGER_KERNELS(integers##8)}, \
     {{REAL_KERNELS(whole4), REAL_KERNELS(mini4), __VA_ARGS__}, {REAL_KERNELS(whole8), REAL_KERNELS(mini8)}}, \
     {FIELD_BITS(4, vnni), FIELD_BITS(8, vnni)}, \
     NAME(interleave), NAME(arrange), NAME(copy_codes), NAME(round_codes), NAME(dequantise), NAME(find_range), \
     NAME(round_bytes)}
#if VECTOR_BYTES == 64
static const LowBitKernels NAME(kernels) = ALL_KERNELS(integer, 0, REAL_KERNELS(table4));
static const LowBitKernels NAME(vnni_kernels) = ALL_KERNELS(vnni, 1, REAL_KERNELS(table4));
#else
static const LowBitKernels NAME(kernels) = ALL_KERNELS(integer, 0, {0}), NAME(vnni_kernels);
#endif
#endif
