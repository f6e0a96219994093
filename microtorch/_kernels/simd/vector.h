/* V is a vector of W elements of type T, and VI the integer vector of the same shape that comparisons give.
 * VB has no sign, for shifting bits.
 *
 * The build turns off automatic contraction, so only vfma fuses. With tails run through the same vector code as
 * whole vectors, an element's result never depends on where a thread's share happens to start. */
#define V NAME(V)
#define VI NAME(VI)
#define VB NAME(VB)
#define W (VECTOR_BYTES * 8 / BITS)
#define splat NAME(splat)
#define vload NAME(vload)
#define vstore NAME(vstore)
#define vload_n NAME(vload_n)
#define vstore_n NAME(vstore_n)
#define vfma NAME(vfma)
#define vselect NAME(vselect)
#define vfirst NAME(vfirst)
#define vmax NAME(vmax)
#define vmin NAME(vmin)
#define vsum NAME(vsum)
#define vlargest NAME(vlargest)
#define vtranspose NAME(vtranspose)

typedef T V __attribute__((vector_size(VECTOR_BYTES)));
#if BITS == 32
typedef int32_t VI __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t VB __attribute__((vector_size(VECTOR_BYTES)));
#else
typedef int64_t VI __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t VB __attribute__((vector_size(VECTOR_BYTES)));
#endif

/* Vectors of W lanes that may be narrower than V's. */
typedef uint32_t NAME(Words) __attribute__((vector_size(4 * W)));
typedef int32_t NAME(Integers) __attribute__((vector_size(4 * W)));
typedef int16_t NAME(Shorts) __attribute__((vector_size(2 * W)));
typedef int8_t NAME(Bytes) __attribute__((vector_size(W)));

#if VECTOR_BYTES == 64 && BITS == 32
#define X86(op) _mm512_##op##_ps
#elif VECTOR_BYTES == 64
#define X86(op) _mm512_##op##_pd
#elif VECTOR_BYTES == 32 && BITS == 32
#define X86(op) _mm256_##op##_ps
#elif VECTOR_BYTES == 32
#define X86(op) _mm256_##op##_pd
#elif defined(__x86_64__) && BITS == 32
#define X86(op) _mm_##op##_ps
#elif defined(__x86_64__)
#define X86(op) _mm_##op##_pd
#endif
#define LANE_MASK(n) ((1u << (n)) - 1)

/* Lists f(i), g(i) for the first W / 2 values of i: the lane numbers of a shuffle. */
#if W == 2
#define EACH_PAIR(f, g) f(0), g(0)
#elif W == 4
#define EACH_PAIR(f, g) f(0), g(0), f(1), g(1)
#elif W == 8
#define EACH_PAIR(f, g) f(0), g(0), f(1), g(1), f(2), g(2), f(3), g(3)
#else
#define EACH_PAIR(f, g) f(0), g(0), f(1), g(1), f(2), g(2), f(3), g(3), f(4), g(4), f(5), g(5), f(6), g(6), f(7), g(7)
#endif
#define EVEN_LANE(i) (2 * (i))
#define ODD_LANE(i) (2 * (i) + 1)
#define LOW_OF_FIRST(i) (i)
#define LOW_OF_SECOND(i) (W + (i))
#define HIGH_OF_FIRST(i) (W / 2 + (i))
#define HIGH_OF_SECOND(i) (W + W / 2 + (i))
#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (VI){__VA_ARGS__})
#endif
#define ZIP_LOW(a, b) SHUFFLE(a, b, EACH_PAIR(LOW_OF_FIRST, LOW_OF_SECOND))
#define ZIP_HIGH(a, b) SHUFFLE(a, b, EACH_PAIR(HIGH_OF_FIRST, HIGH_OF_SECOND))

INLINE V splat(T x) { return x - (V){0}; }

INLINE V vload(const void *from) {
    V v;
    memcpy(&v, from, sizeof v);
    return v;
}

INLINE void vstore(void *to, V v) { memcpy(to, &v, sizeof v); }

/* True in the first n lanes. */
INLINE VI vfirst(int n) { return (VI){EACH_PAIR(EVEN_LANE, ODD_LANE)} < n; }

INLINE V vselect(VI condition, V yes, V no) { return (V)((condition & (VI)yes) | (~condition & (VI)no)); }

/* The first min(n, W) elements, then zeros. Memory past them is not touched. */
INLINE V vload_n(const void *from, ptrdiff_t n) {
    if (n >= W) return vload(from);
#if VECTOR_BYTES == 64
    return (V)X86(maskz_loadu)(LANE_MASK(n), from);
#elif VECTOR_BYTES == 32
    return (V)X86(maskload)(from, (__m256i)vfirst(n));
#else
    V v = {0};
    UNROLL for (int i = 0; i < W - 1; i++) if (i < n) v[i] = ((const T *)from)[i];
    return v;
#endif
}

INLINE void vstore_n(void *to, V v, ptrdiff_t n) {
    if (n >= W) {
        vstore(to, v);
        return;
    }
#if VECTOR_BYTES == 64
    X86(mask_storeu)(to, LANE_MASK(n), (__typeof__(X86(setzero)()))v);
#elif VECTOR_BYTES == 32 /* in halves, quarters and eighths: AMD's processors take many cycles over a masked store */
    const size_t bytes = n > 0 ? n * sizeof(T) : 0;
    __m128 part = _mm256_castps256_ps128((__m256)v);
    if (bytes & 16) _mm_storeu_ps(to, part), part = _mm256_extractf128_ps((__m256)v, 1);
    if (bytes & 8) memcpy((char *)to + (bytes & 16), &part, 8), part = _mm_movehl_ps(part, part);
    if (bytes & 4) memcpy((char *)to + (bytes & 24), &part, 4);
#else
    UNROLL for (int i = 0; i < W - 1; i++) if (i < n) ((T *)to)[i] = v[i];
#endif
}

INLINE V vfma(V a, V b, V c) {
#if REAL && VECTOR_BYTES > 16
    return X86(fmadd)(a, b, c);
#elif REAL && defined(__aarch64__) && BITS == 32
    return vfmaq_f32(c, a, b);
#elif REAL && defined(__aarch64__)
    return vfmaq_f64(c, a, b);
#else
    return a * b + c;
#endif
}

/* Both give b where either is NaN, so put the value that may be NaN second. */
#if REAL && defined(X86)
INLINE V vmax(V a, V b) { return X86(max)(a, b); }
INLINE V vmin(V a, V b) { return X86(min)(a, b); }
#else
INLINE V vmax(V a, V b) { return vselect(a > b, a, b); }
INLINE V vmin(V a, V b) { return vselect(a < b, a, b); }
#endif

INLINE T vsum(V v) {
    UNROLL for (int n = W; n > 1; n /= 2) v = ZIP_LOW(v, v) + ZIP_HIGH(v, v);
    return v[0];
}

INLINE T vlargest(V v) {
    UNROLL for (int n = W; n > 1; n /= 2) v = vmax(ZIP_LOW(v, v), ZIP_HIGH(v, v));
    return v[0];
}

/* Transposes a W by W block, by log2(W) perfect shuffles. AVX2's are slow to cross between the halves of a vector, so
 * there only the last round crosses. */
INLINE void vtranspose(V rows[W]) {
#if VECTOR_BYTES == 32 && BITS == 32
    __m256 pairs[8], fours[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps((__m256)rows[i], (__m256)rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps((__m256)rows[i], (__m256)rows[i + 1]);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
        const int from = (i & 4) + (i >> 1 & 1);
        fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = (V)_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        rows[i + 4] = (V)_mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
#else
    UNROLL for (int n = W; n > 1; n /= 2) {
        V zipped[W];
        UNROLL for (int i = 0; i < W / 2; i++) {
            zipped[2 * i] = ZIP_LOW(rows[i], rows[i + W / 2]);
            zipped[2 * i + 1] = ZIP_HIGH(rows[i], rows[i + W / 2]);
        }
        UNROLL for (int i = 0; i < W; i++) rows[i] = zipped[i];
    }
#endif
}
