/* A kernel for each formula in microtorch/formulas, from the list that the build writes. */
#ifndef T
#include "formula_list.h"
#include "plane.h"
#include "products/contract.h"

#ifdef __clang__ /* which would remark, for each formula, that it left the loop over a tail's operands rolled */
#pragma clang diagnostic ignored "-Wpass-failed"
#endif

#define TEMPLATE "elementwise/formulas.h"
#include "simd/variants.h"
static const CompiledFormula *const compiled_formulas[][2] = VARIANTS(formulas);

#else
#include "simd/convert.h"
#include "simd/elementary.h"
#include "simd/gaussian.h"

/* Several vectors at once: a costly formula otherwise waits for its own results, and a cheap one for the loop. That
 * multiplies the code, and so is kept for float32 on the wider instruction sets. */
#define AT_ONCE(cost) (BITS == 32 && VECTOR_BYTES > 16 ? (cost <= 2 ? 4 : 2) : 0)

/* An operand that repeats along a row is read from one vector of copies. The last, short vector of a row is copied
 * there too, and goes round the same loop as the others, which halves what there is to compile. */
#define DEFINE_FORMULA(name, arity, cost, ...) \
    INLINE V NAME(name##_of)(const V *x) { __VA_ARGS__ } \
    KERNEL void NAME(name##_kernel)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes) { \
        for (ptrdiff_t row = 0; row < rows; row++) { \
            V held[arity], x[arity], last; \
            const char *from[arity]; \
            ptrdiff_t advance[arity]; \
            char *to = planes[arity].data + row * planes[arity].pitch; \
            char *const tail = to + (columns & -W) * sizeof(T), *end = tail; \
            UNROLL for (int i = 0; i < arity; i++) { \
                from[i] = planes[i].data + row * planes[i].pitch, advance[i] = planes[i].step * W; \
                if (!advance[i]) held[i] = splat(*(const T *)from[i]), from[i] = (const char *)&held[i]; \
            } \
            for (; AT_ONCE(cost) && end - to >= AT_ONCE(cost) * VECTOR_BYTES; to += AT_ONCE(cost) * VECTOR_BYTES) { \
                V y[4]; \
                UNROLL for (int j = 0; j < AT_ONCE(cost); j++) { \
                    UNROLL for (int i = 0; i < arity; i++) x[i] = vload(from[i] + j * advance[i]); \
                    y[j] = NAME(name##_of)(x); \
                } \
                UNROLL for (int i = 0; i < arity; i++) from[i] += AT_ONCE(cost) * advance[i]; \
                UNROLL for (int j = 0; j < AT_ONCE(cost); j++) vstore(to + j * VECTOR_BYTES, y[j]); \
            } \
            for (;;) { \
                for (; to != end; to += VECTOR_BYTES) { \
                    UNROLL for (int i = 0; i < arity; i++) x[i] = vload(from[i]), from[i] += advance[i]; \
                    vstore(to, NAME(name##_of)(x)); \
                } \
                if (end != tail || !(columns & (W - 1))) break; \
                UNROLL for (int i = 0; i < arity; i++) \
                    if (advance[i]) held[i] = NAME(load_tail)(from[i], columns), from[i] = (const char *)&held[i]; \
                to = (char *)&last, end = (char *)(&last + 1); \
            } \
            if (end != tail) NAME(store_tail)(tail, last, columns); \
        } \
    }

/* Without masked loads and stores these are long, so they are not inlined. */
#undef TAIL
#if VECTOR_BYTES == 16
#define TAIL KERNEL __attribute__((noinline))
#else
#define TAIL INLINE
#endif
TAIL V NAME(load_tail)(const char *from, ptrdiff_t n) { return vload_n(from, n & (W - 1)); }
TAIL void NAME(store_tail)(char *to, V v, ptrdiff_t n) { vstore_n(to, v, n & (W - 1)); }

EACH_FORMULA(DEFINE_FORMULA)

#if BITS == 32 && VECTOR_BYTES == 32
/* A vector of 16-bit floats is two of float32. For bfloat16 those are its even and its odd lanes, which need no shuffle. */
typedef union { VB whole; VH half[2]; } NAME(Halves);

INLINE V NAME(widen_part)(int storage, VB stored, int part) {
    return storage == BFLOAT16 ? (V)(part ? stored & 0xffff0000 : stored << 16)
                               : vwiden(FLOAT16, (NAME(Halves)){stored}.half[part]);
}

INLINE VB NAME(narrow_parts)(int storage, V first, V second) {
    if (storage == BFLOAT16) return NAME(rounded_to_bfloat16)(first) >> 16 | (NAME(rounded_to_bfloat16)(second) & 0xffff0000);
    return (NAME(Halves)){.half = {vnarrow(FLOAT16, first), vnarrow(FLOAT16, second)}}.whole;
}

/* As DEFINE_FORMULA's kernel. Those that the table does not list are never compiled. */
#define DEFINE_ON_HALVES(name, arity, cost, ...) \
    KERNEL void NAME(name##_on_halves)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes, int storage, unsigned wide) { \
        const size_t spare = (columns & (2 * W - 1)) * 2; \
        for (ptrdiff_t row = 0; row < rows; row++) { \
            VB held[arity], last; \
            V x[2][arity] = {0}; \
            const char *from[arity]; \
            ptrdiff_t advance[arity]; \
            char *to = planes[arity].data + row * planes[arity].pitch; \
            char *const tail = to + columns * 2 - spare, *end = tail; \
            UNROLL for (int i = 0; i < arity; i++) { \
                from[i] = planes[i].data + row * planes[i].pitch, advance[i] = planes[i].step * 2 * W; \
                if (wide >> i & 1) x[0][i] = x[1][i] = splat(*(const T *)from[i]); \
                else if (!advance[i]) held[i] = (VB){0} + *(const uint16_t *)from[i] * 0x10001u, from[i] = (const char *)&held[i]; \
            } \
            for (;;) { \
                for (; to != end; to += VECTOR_BYTES) { \
                    UNROLL for (int i = 0; i < arity; i++) { \
                        if (wide >> i & 1) continue; \
                        UNROLL for (int j = 0; j < 2; j++) x[j][i] = NAME(widen_part)(storage, (VB)vload(from[i]), j); \
                        from[i] += advance[i]; \
                    } \
                    vstore(to, (V)NAME(narrow_parts)(storage, NAME(name##_of)(x[0]), NAME(name##_of)(x[1]))); \
                } \
                if (end != tail || !spare) break; \
                UNROLL for (int i = 0; i < arity; i++) \
                    if (advance[i]) held[i] = (VB){0}, from[i] = memcpy(&held[i], from[i], spare); \
                to = (char *)&last, end = (char *)(&last + 1); \
            } \
            if (spare) memcpy(tail, &last, spare); \
        } \
    }
EACH_FORMULA(DEFINE_ON_HALVES)
#endif

/* Memory bounds these, so AVX-512 shares AVX2's, which saves compiling them twice. */
#undef ON_HALVES
#if BITS == 32 && VECTOR_BYTES > 16
#define ON_HALVES(name, cost) cost <= 2 ? JOIN(name##_on_halves, avx2, f32) : NULL
#else
#define ON_HALVES(name, cost) NULL
#endif

#define LIST_FORMULA(name, arity, cost, ...) {#name, arity, cost, NAME(name##_kernel), ON_HALVES(name, cost)},
static const CompiledFormula NAME(formulas)[] = {EACH_FORMULA(LIST_FORMULA){NULL}};
#endif
