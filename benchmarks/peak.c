/* This machine's limits, on all its cores: float32 operations a second, then bytes read a second from each size of
 * working set given. report.py builds it for this processor alone, which the package never does. */
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
enum { BYTES = 64 };
#elif defined(__AVX__)
enum { BYTES = 32 };
#else
enum { BYTES = 16 };
#endif
enum { SUMS = 12, TRIALS = 15 };
typedef float Vector __attribute__((vector_size(BYTES)));
#define UNROLL _Pragma("GCC unroll 12")

volatile float seed = 1e-3f, sink;

static double multiply_and_add(void) {
    const long steps = 4000000;
    const Vector factor = seed - (Vector){0};
    Vector sums[SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = factor * (float)i;
    for (long step = 0; step < steps; step++) UNROLL for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + factor;
    UNROLL for (int i = 1; i < SUMS; i++) sums[0] += sums[i];
    sink = sums[0][0] + sums[0][BYTES / 4 - 1];
    return 2.0 * steps * SUMS * BYTES / 4;
}

/* Four streams at once, which memory serves faster than one. */
static double read_through(const Vector *data, long count) {
    const long passes = 1 + (64 << 20) / (count * BYTES), quarter = count / 4;
    Vector sums[4] = {{0}};
    for (long pass = 0; pass < passes; pass++)
        for (long i = 0; i < quarter; i++) UNROLL for (int j = 0; j < 4; j++) sums[j] += data[j * quarter + i];
    sums[0] += sums[1] + sums[2] + sums[3];
    sink = sums[0][0] + sums[0][BYTES / 4 - 1];
    return (double)passes * count * BYTES;
}

static double best_rate(long bytes) {
    double best = 0, amount = 0, start = 0;
#pragma omp parallel
    {
        const long count = 4 + bytes / BYTES / omp_get_num_threads();
        Vector *data = memset(aligned_alloc(BYTES, count * BYTES), 1, count * BYTES);
        for (int trial = 0; trial < TRIALS; trial++) {
#pragma omp single
            amount = 0, start = omp_get_wtime();
            const double own = bytes ? read_through(data, count) : multiply_and_add();
#pragma omp atomic
            amount += own;
#pragma omp barrier
#pragma omp single
            if (amount / (omp_get_wtime() - start) > best) best = amount / (omp_get_wtime() - start);
        }
        free(data);
    }
    return best;
}

int main(int count, char **sizes) {
    printf("%g\n", best_rate(0));
    for (int i = 1; i < count; i++) printf("%g\n", best_rate(atol(sizes[i])));
}
