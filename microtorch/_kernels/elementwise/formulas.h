/* A kernel for each formula in microtorch/formulas, from the list that the build writes. */
#ifndef T
#include "formula_list.h"
#include "plane.h"

#define TEMPLATE "elementwise/formulas.h"
#include "simd/variants.h"
static const CompiledFormula *const compiled_formulas[][2] = VARIANTS(formulas);

#else
#include "simd/elementary.h"
#include "simd/gaussian.h"

/* An operand that repeats along a row is read from one vector of copies. The last, short vector of a row runs
 * through the same code as the others, which halves what there is to compile. */
#define DEFINE_FORMULA(name, arity, cost, ...) \
    INLINE V NAME(name##_of)(const V *x) { __VA_ARGS__ } \
    KERNEL void NAME(name##_kernel)(ptrdiff_t rows, ptrdiff_t columns, const Plane *planes) { \
        for (ptrdiff_t row = 0; row < rows; row++) { \
            V repeated[arity], x[arity]; \
            const char *from[arity]; \
            ptrdiff_t advance[arity]; \
            char *to = planes[arity].data + row * planes[arity].pitch; \
            UNROLL for (int i = 0; i < arity; i++) { \
                from[i] = planes[i].data + row * planes[i].pitch, advance[i] = planes[i].step * W; \
                if (!advance[i]) repeated[i] = splat(*(const T *)from[i]), from[i] = (const char *)&repeated[i]; \
            } \
            for (ptrdiff_t left = columns; left > 0; left -= W, to += VECTOR_BYTES) { \
                if (__builtin_expect(left >= W, 1)) { \
                    UNROLL for (int i = 0; i < arity; i++) x[i] = vload(from[i]), from[i] += advance[i]; \
                } else { \
                    UNROLL for (int i = 0; i < arity; i++) x[i] = NAME(load_tail)(from[i], left); \
                } \
                const V y = NAME(name##_of)(x); \
                if (__builtin_expect(left >= W, 1)) vstore(to, y); \
                else NAME(store_tail)(to, y, left); \
            } \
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

#define LIST_FORMULA(name, arity, cost, ...) {#name, arity, cost, NAME(name##_kernel)},
static const CompiledFormula NAME(formulas)[] = {EACH_FORMULA(LIST_FORMULA){NULL}};
#endif
