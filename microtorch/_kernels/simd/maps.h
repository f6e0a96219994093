/* Elementwise kernels. Each has a twin of the same name in backends/reference/formulas.py, which it replaces. */
#ifndef T
#include <stddef.h>

/* name, operands, relative cost, value */
#define EACH_MAP(MAP) \
    MAP(copy, 1, 1, a) \
    MAP(neg, 1, 1, -a) \
    MAP(add, 2, 1, a + b) \
    MAP(sub, 2, 1, a - b) \
    MAP(mul, 2, 1, a * b) \
    MAP(div, 2, 2, a / b) \
    MAP(add_product, 3, 1, a + b * c) \
    MAP(sqrt, 1, 2, vsqrt(a)) \
    MAP(rsqrt, 1, 3, 1 / vsqrt(a)) \
    MAP(exp, 1, 3, vexp(a)) \
    MAP(log, 1, 4, vlog(a)) \
    MAP(sin, 1, 5, vsine(a, 0)) \
    MAP(cos, 1, 5, vsine(a, 1)) \
    MAP(erf, 1, 7, verf(a)) \
    MAP(abs, 1, 1, vabs(a)) \
    MAP(sgn, 1, 1, vselect(a > 0, splat(1), vselect(a < 0, splat(-1), splat(0)))) \
    MAP(maximum, 2, 1, vmaximum(a, b)) \
    MAP(minimum, 2, 1, vminimum(a, b)) \
    MAP(clamp, 3, 1, vminimum(vmaximum(a, b), c)) \
    MAP(choose, 3, 1, vselect(c != 0, a, b)) \
    MAP(relu, 1, 1, vmax(splat(0), a)) \
    MAP(relu_backward, 2, 1, vselect(b <= 0, splat(0), a)) \
    MAP(tanh, 1, 4, vtanh(a)) \
    MAP(tanh_backward, 2, 1, a * vfma(-b, b, splat(1))) \
    MAP(sigmoid, 1, 4, vsigmoid(a)) \
    MAP(sigmoid_backward, 2, 1, a * (1 - b) * b) \
    MAP(silu, 1, 4, a / (1 + vexp(-a))) \
    MAP(silu_backward, 2, 4, a * NAME(silu_slope)(b)) \
    MAP(leaky_relu, 2, 1, vselect(a > 0, a, a * b)) \
    MAP(leaky_relu_backward, 3, 1, vselect(b > 0, a, a * c)) \
    MAP(elu, 2, 4, vselect(a > 0, a, b * vexpm1_below_zero(a))) \
    MAP(elu_backward, 3, 4, vselect(b > 0, a, a * c * vexp(b))) \
    MAP(gelu, 1, 6, a * vnormal(a, &c)) \
    MAP(gelu_backward, 2, 6, NAME(gelu_slope)(b) * a)

/* Operand i advances steps[i] bytes a vector: a vector's size, or zero to repeat one vector. */
typedef void (*MapKernel)(ptrdiff_t count, char *out, const char **operands, const ptrdiff_t *steps);
typedef struct {
    const char *name;
    int operands, cost;
    MapKernel run;
} Map;

#define TEMPLATE "maps.h"
#include "variants.h"
static const Map *const map_kernels[][2] = VARIANTS(maps);

#else
#include "elementary.h"

INLINE V NAME(silu_slope)(V x) {
    V s = vsigmoid(x);
    return s * vfma(x, 1 - s, splat(1));
}

INLINE V NAME(gelu_slope)(V x) {
    V density, below = vnormal(x, &density);
    return vfma(x, density, below);
}

#define MAP_STEP(operands, value, n) { \
        V a = vload_n(x, n), b = operands > 1 ? vload_n(y, n) : a, c = operands > 2 ? vload_n(z, n) : a; \
        (void)b, (void)c; \
        vstore_n(out, value, n); \
    }
#define DEFINE_MAP(name, operands, cost, value) \
    KERNEL void NAME(map_##name)(ptrdiff_t count, char *out, const char **in, const ptrdiff_t *steps) { \
        const char *x = in[0], *y = in[operands > 1], *z = in[operands - 1]; \
        const ptrdiff_t dx = steps[0], dy = steps[operands > 1], dz = steps[operands - 1]; \
        for (; count >= W; count -= W, out += VECTOR_BYTES, x += dx, y += dy, z += dz) MAP_STEP(operands, value, W) \
        if (count) MAP_STEP(operands, value, count) \
    }
EACH_MAP(DEFINE_MAP)

#define LIST_MAP(name, operands, cost, value) {#name, operands, cost, NAME(map_##name)},
static const Map NAME(maps)[] = {EACH_MAP(LIST_MAP){NULL}};
#endif
