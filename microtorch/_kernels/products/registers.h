/* The work in registers that gemm.h and thin.h share. Each includes this file once for each variant. */

/* `vfma`, in place. In an unrolled loop GCC otherwise passes the sums from register to register, and spills them. */
INLINE V NAME(add_product)(V sum, V a, V b) {
#if REAL && VECTOR_BYTES > 16 && BITS == 32
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#elif REAL && VECTOR_BYTES > 16
    __asm__ volatile("vfmadd231pd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return vfma(a, b, sum);
#endif
}

#undef STRIP
#define STRIP (REAL && VECTOR_BYTES == 32 ? W / 2 : W) /* the steps that are read at once */

/* Sets steps[k][j] to element k of from + lanes[j], for k < min(depth, STRIP). */
INLINE void NAME(turn_strip)(V steps[W], const char *from, const ptrdiff_t *lanes, ptrdiff_t depth) {
#if REAL && VECTOR_BYTES == 32 /* AVX2 is slow to shuffle between a vector's halves, so the loads do that part */
#define HALF(j) (depth >= STRIP ? _mm_loadu_ps((const float *)(from + lanes[j])) \
                                : _mm_maskload_ps((const float *)(from + lanes[j]), mask))
    const __m128i mask = _mm256_castsi256_si128((__m256i)vfirst(depth));
    __m256 x[STRIP];
    UNROLL for (int j = 0; j < STRIP; j++)
        x[j] = _mm256_insertf128_ps(_mm256_castps128_ps256(HALF(j)), HALF(j + STRIP), 1);
#if BITS == 32
    const __m256 low[2] = {_mm256_unpacklo_ps(x[0], x[1]), _mm256_unpacklo_ps(x[2], x[3])};
    const __m256 high[2] = {_mm256_unpackhi_ps(x[0], x[1]), _mm256_unpackhi_ps(x[2], x[3])};
    steps[2] = (V)_mm256_unpacklo_pd((__m256d)high[0], (__m256d)high[1]);
    steps[3] = (V)_mm256_unpackhi_pd((__m256d)high[0], (__m256d)high[1]);
    x[0] = low[0], x[1] = low[1];
#endif
    steps[0] = (V)_mm256_unpacklo_pd((__m256d)x[0], (__m256d)x[1]);
    steps[1] = (V)_mm256_unpackhi_pd((__m256d)x[0], (__m256d)x[1]);
#else
    UNROLL for (int j = 0; j < W; j++) steps[j] = vload_n(from + lanes[j], depth);
    vtranspose(steps);
#endif
}

/* Stores the `vsum` of each of eight vectors, with the shuffles shared among them. */
INLINE void NAME(add_lanes)(T *sums, const V *eight) {
    UNROLL for (int first = 0; first < 8; first += W) {
        V v[MIN(W, 8)];
        UNROLL for (int i = 0; i < MIN(W, 8); i++) v[i] = eight[first + i];
#if REAL && VECTOR_BYTES == 32 /* only the last round crosses between the halves */
#define NEIGHBOURS(a, b) (X86(shuffle)(a, b, BITS == 32 ? 0x88 : 0) + X86(shuffle)(a, b, BITS == 32 ? 0xdd : 0xf))
        UNROLL for (int i = 0; i < W / 2; i++) v[i] = NEIGHBOURS(v[2 * i], v[2 * i + 1]);
        if (W == 8) UNROLL for (int i = 0; i < 2; i++) v[i] = NEIGHBOURS(v[2 * i], v[2 * i + 1]);
        v[0] = X86(permute2f128)(v[0], v[1], 0x21) + X86(blend)(v[0], v[1], BITS == 32 ? 0xf0 : 0xc);
#else
#define ZIP_AND_ADD(half) \
    UNROLL for (int i = 0; i < half; i++) v[i] = ZIP_LOW(v[i], v[i + half]) + ZIP_HIGH(v[i], v[i + half])
        if (W >= 8) ZIP_AND_ADD(MIN(W / 2, 4));
        if (W >= 4) ZIP_AND_ADD(MIN(W / 2, 2));
        ZIP_AND_ADD(1);
#endif
        if (W <= 8) vstore(sums + first, v[0]);
        else UNROLL for (int i = 0; i < 8; i++) sums[i] = v[0][i] + v[0][i + W / 2];
    }
}
