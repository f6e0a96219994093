/* `vturn` transposes a square of vectors, as `vtranspose` does. With AVX2, whose shuffles are slow to cross between the
 * halves of a vector, it takes half as many. */
#define vturn NAME(vturn)

INLINE void vturn(V rows[W]) {
#if VECTOR_BYTES == 32 && BITS == 32
    V pairs[8], fours[8];
    UNROLL for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(rows[i], rows[i + 1]);
    }
    UNROLL for (int i = 0; i < 8; i += 2) {
        const int from = (i & 4) + (i >> 1 & 1);
        fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    UNROLL for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        rows[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
#else
    vtranspose(rows);
#endif
}

/* Stores the first min(n, W) lanes side by side: the inverse of `vread`. */
#define vwrite NAME(vwrite)
INLINE void vwrite(int storage, char *to, V v, ptrdiff_t n) {
#if BITS == 32
    if (storage != NATIVE) {
        const VH stored = vnarrow(storage, v);
        if (n >= W) memcpy(to, &stored, sizeof stored);
        else memcpy(to, &stored, 2 * n);
        return;
    }
#endif
    vstore_n(to, v, n);
}
