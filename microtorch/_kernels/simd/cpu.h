/* What the processor offers, and its floating-point control register. */
#include <stdint.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#define BASELINE_NAME "sse2"
#define FLUSH_DENORMALS 0x8040u /* flush results to zero, and read denormal inputs as zero */
static inline uint64_t get_float_control(void) { return _mm_getcsr() & ~0x3fu; }
static inline void set_float_control(uint64_t bits) { _mm_setcsr((unsigned)bits); }

/* How many of the instruction sets in variants.h run here. Every processor with AVX2 and FMA has F16C too. */
static inline int count_instruction_sets(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
    return 2 + (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"));
}
#elif defined(__aarch64__)
#define BASELINE_NAME "neon"
#define FLUSH_DENORMALS (1u << 24)
static inline uint64_t get_float_control(void) {
    uint64_t bits;
    __asm__ volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
}
static inline void set_float_control(uint64_t bits) { __asm__ volatile("msr fpcr, %0" : : "r"(bits)); }
static inline int count_instruction_sets(void) { return 1; }
#else
#define BASELINE_NAME "generic"
#define FLUSH_DENORMALS 0u
static inline uint64_t get_float_control(void) { return 0; }
static inline void set_float_control(uint64_t bits) {}
static inline int count_instruction_sets(void) { return 1; }
#endif

static inline long level2_cache_bytes(void) {
#ifdef _SC_LEVEL2_CACHE_SIZE
    long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (bytes > 0) return bytes;
#endif
    return 512 * 1024;
}
