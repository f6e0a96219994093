/* Reading and writing vectors whose elements are stored as T, or as 16-bit floats when T is float. */
#define vwiden NAME(vwiden)
#define vnarrow NAME(vnarrow)
#define vread NAME(vread)
#define vwrite NAME(vwrite)
#define vgather NAME(vgather)
#define vscatter NAME(vscatter)

#if REAL && BITS == 32
#define VU NAME(Words)
#define VH NAME(VH)
typedef uint16_t VH __attribute__((vector_size(VECTOR_BYTES / 2)));

INLINE V vwiden(int storage, VH stored) {
#if VECTOR_BYTES == 64 /* GCC would convert each half apart */
    VU bits = (VU)_mm512_cvtepu16_epi32((__m256i)stored);
#elif VECTOR_BYTES == 32
    VU bits = (VU)_mm256_cvtepu16_epi32((__m128i)stored);
#else
    VU bits = __builtin_convertvector(stored, VU);
#endif
    if (storage == BFLOAT16) return (V)(bits << 16);
#if VECTOR_BYTES == 64
    return _mm512_cvtph_ps((__m256i)stored);
#elif VECTOR_BYTES == 32
    return _mm256_cvtph_ps((__m128i)stored);
#else
    VU size = bits & 0x7fff, moved = size << 13;
    V value = vselect(size >= 0x7c00, (V)(moved | 0x7f800000), (V)(moved + ((127 - 15) << 23)));
    value = vselect(size < 0x400, __builtin_convertvector((VI)size, V) * 0x1p-24f, value);
    return (V)((VU)value | (bits & 0x8000) << 16);
#endif
}

/* The bfloat16 is in the upper half of each lane. */
INLINE VU NAME(rounded_to_bfloat16)(V value) {
    const VU bits = (VU)value;
    return (VU)vselect(value != value, (V)((VU){0} + 0x7fc00000), (V)(bits + 0x7fff + (bits >> 16 & 1)));
}

/* Rounds to nearest, ties to even. */
INLINE VH vnarrow(int storage, V value) {
    if (storage == BFLOAT16) {
        const VU rounded = NAME(rounded_to_bfloat16)(value) >> 16;
#if VECTOR_BYTES == 32
        const __m256i both = (__m256i)rounded;
        return (VH)_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
#else
        return __builtin_convertvector(rounded, VH);
#endif
    }
#if VECTOR_BYTES == 64
    return (VH)_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif VECTOR_BYTES == 32
    return (VH)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#else
    VU bits = (VU)value, size = bits & 0x7fffffff, half = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    half = (VU)vselect((V)size < 0x1p-14f, (V)((VU)((V)size + 0.5f) & 0x7ff), (V)half);
    half = (VU)vselect((V)size >= 65536.f, (V)((VU){0} + 0x7c00), (V)half);
    half = (VU)vselect(value != value, (V)((VU){0} + 0x7e00), (V)half);
    return __builtin_convertvector(half | (bits >> 16 & 0x8000), VH);
#endif
}
#endif

/* min(n, W) adjacent elements, then zeros. */
INLINE V vread(int storage, const char *from, ptrdiff_t n) {
#if REAL && BITS == 32
    if (storage != NATIVE) {
        VH stored = {0};
        if (n >= W) memcpy(&stored, from, sizeof stored);
        else memcpy(&stored, from, 2 * n);
        return vwiden(storage, stored);
    }
#endif
    return vload_n(from, n);
}

/* Stores the first min(n, W) lanes side by side: the inverse of `vread`. */
INLINE void vwrite(int storage, char *to, V v, ptrdiff_t n) {
#if REAL && BITS == 32
    if (storage != NATIVE) {
        const VH stored = vnarrow(storage, v);
        if (n >= W) memcpy(to, &stored, sizeof stored);
        else memcpy(to, &stored, 2 * n);
        return;
    }
#endif
    vstore_n(to, v, n);
}

/* min(n, W) elements at the given byte offsets, then zeros. */
INLINE V vgather(int storage, const char *from, const ptrdiff_t *offsets, ptrdiff_t n) {
#if REAL && BITS == 32
    if (storage != NATIVE) {
        VH stored = {0};
        for (int i = 0; i < MIN(n, W); i++) stored[i] = *(const uint16_t *)(from + offsets[i]);
        return vwiden(storage, stored);
    }
#endif
    V v = {0};
    UNROLL for (int i = 0; i < W; i++) if (i < n) v[i] = *(const T *)(from + offsets[i]);
    return v;
}

INLINE void vscatter(int storage, char *to, const ptrdiff_t *offsets, V v, ptrdiff_t n) {
#if REAL && BITS == 32
    if (storage != NATIVE) {
        VH narrow = vnarrow(storage, v);
        for (int i = 0; i < MIN(n, W); i++) *(uint16_t *)(to + offsets[i]) = narrow[i];
        return;
    }
#endif
    for (int i = 0; i < MIN(n, W); i++) *(T *)(to + offsets[i]) = v[i];
}
