/* A row of a product of sparse matrices, where so many columns have an entry that it pays to add the terms into a
 * dense row, and then to scan all of that for the columns that were touched.
 *
 * An untouched sum is minus zero. A touched one never is, because plus zero is added along with each term.
 * Only AVX-512 has a kernel, since it alone can scatter a vector and close the gaps in one. */
#ifndef T
#include "sparse_operands.h"

/* Writes the columns and values of row i of A @ B, and returns their count. `sums` is left as it was found. */
typedef ptrdiff_t (*CrowdedKernel)(const Csr *a, ptrdiff_t i, const Csr *b, char *sums, int32_t *columns, char *out);

#define TEMPLATE "sparse/crowded.h"
#include "simd/variants.h"
static const CrowdedKernel *const crowded_kernels[][2] = VARIANTS(&kernel);

#elif VECTOR_BYTES < 64
static const CrowdedKernel NAME(kernel) = NULL;

#else
KERNEL ptrdiff_t NAME(row)(const Csr *left, ptrdiff_t i, const Csr *right, char *dense, int32_t *columns, char *out) {
    const Csr a = *left, b = *right;
    T *sums = (T *)dense;
    for (ptrdiff_t p = a.pointers[i], last = a.pointers[i + 1]; p < last; p++) {
        /* Ask now for the row of B that will be needed four entries on. */
        const ptrdiff_t ahead = b.pointers[a.indices[MIN(p + 4, a.entries - 1)]];
        __builtin_prefetch(b.indices + ahead), __builtin_prefetch((const T *)b.values + ahead);
        const T factor = ((const T *)a.values)[p];
        for (ptrdiff_t q = b.pointers[a.indices[p]], end = b.pointers[a.indices[p] + 1]; q < end; q += W) {
            const ptrdiff_t n = MIN(end - q, W);
            const V terms = factor * vload_n((const T *)b.values + q, n);
            const __m512i at = _mm512_maskz_loadu_epi32(LANE_MASK(n), b.indices + q);
#if BITS == 32
            const V before = _mm512_mask_i32gather_ps(terms, LANE_MASK(n), at, sums, sizeof(T));
            _mm512_mask_i32scatter_ps(sums, LANE_MASK(n), at, before + terms + 0, sizeof(T));
#else
            const V before = _mm512_mask_i32gather_pd(terms, LANE_MASK(n), _mm512_castsi512_si256(at), sums, sizeof(T));
            _mm512_mask_i32scatter_pd(sums, LANE_MASK(n), _mm512_castsi512_si256(at), before + terms + 0, sizeof(T));
#endif
        }
    }
    const V untouched = splat(-0.0);
    __m512i at = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    ptrdiff_t count = 0;
    for (ptrdiff_t j = 0; j < b.width; j += W, at = _mm512_add_epi32(at, _mm512_set1_epi32(W))) {
        const V values = vload(sums + j);
#if BITS == 32
        const unsigned touched = _mm512_cmpneq_epi32_mask((__m512i)values, (__m512i)untouched);
#else
        const unsigned touched = _mm512_cmpneq_epi64_mask((__m512i)values, (__m512i)untouched);
#endif
        const int n = __builtin_popcount(touched);
        _mm512_mask_storeu_epi32(columns + count, LANE_MASK(n), _mm512_mask_compress_epi32(at, touched, at));
        X86(mask_storeu)((T *)out + count, LANE_MASK(n), X86(mask_compress)(values, touched, values));
        vstore(sums + j, untouched);
        count += n;
    }
    return count;
}

static const CrowdedKernel NAME(kernel) = NAME(row);
#endif
