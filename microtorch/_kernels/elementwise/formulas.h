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

#define LIST_FORMULA(name, arity, cost, ...) {#name, arity, cost, NAME(name##_kernel)},
static const CompiledFormula NAME(formulas)[] = {EACH_FORMULA(LIST_FORMULA){NULL}};
#endif
