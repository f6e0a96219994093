/* The loops that fill a new array. Only their instances for double are used. */
#ifndef T
#include <stddef.h>

enum { PATTERN = 64 }; /* bytes that repeat: a cache line, and a whole number of elements and of vectors */

typedef void (*RampKernel)(char *out, ptrdiff_t first, ptrdiff_t last, double start, double step);
typedef struct {
    void (*repeat)(char *out, ptrdiff_t bytes, const char *pattern);
    RampKernel ramp[4]; /* for float, double, int32 and int64 */
} FillingKernels;

#define TEMPLATE "making/filling.h"
#include "simd/variants.h"
static const FillingKernels *const filling_kernels[][2] = VARIANTS(&kernels);

#elif BITS == 32
static const FillingKernels NAME(kernels);

#else
KERNEL void NAME(repeat)(char *out, ptrdiff_t bytes, const char *pattern) {
    const V v = vload(pattern);
    for (; bytes >= 2 * PATTERN; bytes -= 2 * PATTERN, out += 2 * PATTERN) {
        UNROLL for (int i = 0; i < 2 * PATTERN; i += VECTOR_BYTES) vstore(out + i, v);
    }
    for (; bytes > 0; bytes -= PATTERN, out += PATTERN) memcpy(out, pattern, MIN(bytes, PATTERN));
}

/* Sets out[i] to start + step * i for i from `first` up to `last`. That is computed in double. */
#define DEFINE_RAMP(name, Element, prepared) \
    KERNEL void NAME(name)(char *out, ptrdiff_t first, ptrdiff_t last, double start, double step) { \
        typedef Element Elements __attribute__((vector_size(W * sizeof(Element)))); \
        const V lanes = {EACH_PAIR(EVEN_LANE, ODD_LANE)}; \
        for (V at = splat(first); first + 2 * W <= last; first += 2 * W, at += 2 * W) { \
            UNROLL for (int i = 0; i < 2 * W; i += W) { \
                const V wide = start + step * (at + (lanes + (T)i)); \
                const Elements values = __builtin_convertvector(prepared(wide), Elements); \
                memcpy((Element *)out + first + i, &values, sizeof values); \
            } \
        } \
        for (; first < last; first++) ((Element *)out)[first] = start + step * first; \
    }
/* Adding ROUNDER leaves a whole number below 2**51 in the low bits, which most processors could not convert to. */
#define AS_INTEGERS(v) ((VI)((v) + ROUNDER) - (VI)splat(ROUNDER))
DEFINE_RAMP(floats, float, )
DEFINE_RAMP(doubles, double, )
DEFINE_RAMP(ints, int32_t, )
DEFINE_RAMP(longs, int64_t, AS_INTEGERS)

static const FillingKernels NAME(kernels) = {NAME(repeat), {NAME(floats), NAME(doubles), NAME(ints), NAME(longs)}};
#endif
