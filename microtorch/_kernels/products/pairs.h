/* Products of bfloat16 by the AVX-512 instruction vdpbf16ps, which takes two steps of K at once.
 *
 * Both factors are packed into 32-bit words that hold an even step in their low half and the next in their high half.
 * The tiles of gemm.h then treat a word as they would an element. Only `add_pairs` knows the instruction, and it has an
 * emulation, so that everything else can be tested on any processor. gemm.h includes this file for each variant. */
#ifndef PAIRS_DECLARED
#define PAIRS_DECLARED
enum { STEPS_AT_ONCE = 32 }; /* that are widened before they are paired: 8 KiB of the widest panel. It must be even */

/* Whether the instruction is there and is worth using. Intel's processors are slower with it than with float32. */
static inline int has_quick_pairs(void) {
#if defined(__x86_64__)
    unsigned features, unused;
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 5 & 1;
#else
    return 0;
#endif
}

static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

static inline float upper_half(uint32_t word) {
    float x;
    word &= 0xffff0000u;
    memcpy(&x, &word, sizeof x);
    return flushed(x);
}
#endif

#if REAL && BITS == 32
/* What Intel's manual says of the instruction: two fused multiply-adds, the high halves' first, each rounded to nearest
 * even, with denormal inputs read as zero and denormal results flushed to zero. */
KERNEL __attribute__((noinline)) V NAME(emulate_pairs)(V sum, V a, V b) {
    for (int i = 0; i < W; i++)
        for (int shift = 0; shift <= 16; shift += 16) {
            const float x = upper_half(((VU)a)[i] << shift), y = upper_half(((VU)b)[i] << shift);
            sum[i] = flushed(fmaf(x, y, flushed(sum[i])));
        }
    return sum;
}

INLINE V NAME(add_pairs)(V sum, V a, V b, const int kind) {
#if VECTOR_BYTES == 64
    if (kind == PAIRS) {
        __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
        return sum;
    }
#endif
    return NAME(emulate_pairs)(sum, a, b);
}

/* A PackKernel whose panels have (depth + 1) / 2 steps of words. It leaves the reading to the kernels in `pack`. */
KERNEL void NAME(pack_pairs)(const PackKernel *pack, int storage, char *panels, const char *from, const ptrdiff_t *lanes,
                             ptrdiff_t count, const ptrdiff_t *steps, ptrdiff_t depth, ptrdiff_t width) {
    const ptrdiff_t pairs = (depth + 1) / 2;
    if (storage == BFLOAT16 && depth % 2 == 0 && is_run(steps, depth, 2)) { /* the words lie in memory already */
        ptrdiff_t words[pairs + 1];
        for (ptrdiff_t k = 0; k < pairs; k++) words[k] = steps[2 * k];
        pack[NATIVE](panels, from, lanes, count, words, pairs, width);
        return;
    }
    T wide[STEPS_AT_ONCE * VECTORS * W];
    for (ptrdiff_t step = 0; step < depth; step += STEPS_AT_ONCE)
        for (ptrdiff_t first = 0; first < count; first += width) {
            const ptrdiff_t n = MIN(count - first, width), rest = MIN(depth - step, STEPS_AT_ONCE);
            T *to = (T *)panels + first * pairs + step / 2 * width;
            pack[storage]((char *)wide, from, lanes + first, n, steps + step, rest, width);
            for (ptrdiff_t k = 0; k < rest; k += 2, to += width)
                for (ptrdiff_t j = 0; j < n; j += W) {
                    V low = vload(wide + k * width + j);
                    V high = k + 1 < rest ? vload(wide + (k + 1) * width + j) : splat(0);
                    if (storage != BFLOAT16) {
                        low = vwiden(BFLOAT16, vnarrow(BFLOAT16, low));
                        high = vwiden(BFLOAT16, vnarrow(BFLOAT16, high));
                    }
                    vstore(to + j, (V)((VU)low >> 16 | (VU)high));
                }
        }
}
#endif
