/* Builds the header named by TEMPLATE once for each instruction set and element type.
 *
 * A family of kernels is one header in two halves. The first half declares its types, defines TEMPLATE as its own
 * name and includes this file, which includes the second half (the one under `#ifdef T`) again and again.
 * VARIANTS(name) then lists the instances as a [instruction set][element type] table.
 * A Cython module includes one family. */
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JOIN_(name, isa, type) name##_##isa##_##type
#define JOIN(name, isa, type) JOIN_(name, isa, type)
#define NAME(name) JOIN(name, ISA, TYPE)
#define KERNEL static TARGET __attribute__((unused))
#define INLINE static inline TARGET __attribute__((always_inline, unused))
#ifdef __clang__ /* it acts on a count before inlining has made the bounds constant, which leaves a tile in memory */
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif
#define MIN(a, b) ((a) < (b) ? (a) : (b))

#include "instruction_sets.h" /* the build writes it, to say whether one set is wanted alone */

#if !defined(ONLY_AVX2) && !defined(ONLY_AVX512)
#define ISA baseline
#define TARGET
#define VECTOR_BYTES 16
#include "each_type.h"
#endif

#if defined(__x86_64__) /* AVX-512 shares a few of these. The compiler drops whatever no table leads to */
#define ISA avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define VECTOR_BYTES 32
#include "each_type.h"
#endif

#if defined(__x86_64__) && !defined(ONLY_AVX2)
#define ISA avx512
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512dq,avx512bw,avx512vl")))
#define VECTOR_BYTES 64
#include "each_type.h"
#endif

#if defined(ONLY_AVX2)
#define VARIANTS(name) {TYPES(name, avx2), TYPES(name, avx2), TYPES(name, avx2)}
#elif defined(ONLY_AVX512)
#define VARIANTS(name) {TYPES(name, avx512), TYPES(name, avx512), TYPES(name, avx512)}
#elif defined(__x86_64__)
#define VARIANTS(name) {TYPES(name, baseline), TYPES(name, avx2), TYPES(name, avx512)}
#else
#define VARIANTS(name) {TYPES(name, baseline)}
#endif

#ifdef WITH_INTEGERS
#define TYPES(name, isa) {name##_##isa##_f32, name##_##isa##_f64, name##_##isa##_i32, name##_##isa##_i64}
#else
#define TYPES(name, isa) {name##_##isa##_f32, name##_##isa##_f64}
#endif
