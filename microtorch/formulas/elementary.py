"""Powers, logarithms, and the trigonometric, hyperbolic and error functions."""

import math
from typing import Any

from microtorch.formulas.arithmetic import copysign, maximum, minimum, where
from microtorch.formulas.formula import Formula, Function, define, opcode

ERF_SLOPE = 2 / math.sqrt(math.pi)
HUGE = 2.0**60  # from here on, adding 1 changes no float64, and yet a float32 can still be squared


def _native(name: str, cost: int, rule: Function, numpy: str = "") -> Formula:
    """A function of one number that simd/ has as `v<name>`, and CUDA under its own name."""
    return opcode(name, "x", numpy or name, f"v{name}({{}})", f"{name}({{}})", cost=cost, x=rule)


def _composed(name: str, body: Function, rule: Function) -> Formula:
    """A function of one number that NumPy and CUDA have, and that the CPU's kernels compose from others."""
    return define(name, body, numpy=f"arc{name[1:]}" if name[0] == "a" else name, cuda=f"{name}({{}})", x=rule)


sqrt = _native("sqrt", 2, lambda grad, result: grad / (2 * result))
rsqrt = define("rsqrt", lambda x: 1 / sqrt(x), x=lambda grad, result: grad * (result * result * result * -0.5))
exp = _native("exp", 3, lambda grad, result: grad * result)
exp2 = define("exp2", lambda x: 2**x, simd="vexp2({})", cost=3, x=lambda grad, result: grad * result * math.log(2))
expm1 = _native("expm1", 4, lambda grad, result: grad * (result + 1))
sigmoid = define("sigmoid", lambda x: 1 / (1 + exp(-x)), x=lambda grad, result: grad * (1 - result) * result)
log = _native("log", 4, lambda grad, x: grad / x)
log1p = _native("log1p", 6, lambda grad, x: grad / (x + 1))
log1p_of_fraction = define(
    "log1p_of_fraction", lambda x: log1p(x), simd="vlog1p_of_fraction({})", cost=3, x=lambda grad, x: grad / (x + 1)
)
log2 = _native("log2", 4, lambda grad, x: grad / (x * math.log(2)))
log10 = _native("log10", 4, lambda grad, x: grad / (x * math.log(10)))
pow_ = opcode(
    "pow", "a b", "power", "vpow({}, {})", "pow({}, {})", cost=12,
    a=lambda grad, a, b: where(b == 0, 0, grad * (b * a ** (b - 1))),
    b=lambda grad, a, b, result: grad * (result * log(where((a == 0) & (b >= 0), 1, a))),
)  # fmt: skip
square = define("square", lambda x: x * x, x=lambda grad, x: grad * (x + x))
SHORT_POWERS = {  # by exponent: far quicker than the general power
    1: define("first_power", lambda x: x),
    2: square,
    3: define("cube", lambda x: x * x * x, x=lambda grad, x: grad * (3 * x * x)),
    4: define("fourth_power", lambda x: square(x * x), x=lambda grad, x: grad * (4 * x * x * x)),
    0.5: define("half_power", lambda x: sqrt(x), x=lambda grad, x: grad * (0.5 / sqrt(x))),
    -0.5: define("inverse_half_power", lambda x: rsqrt(x)),
    -1: define("inverse", lambda x: 1 / x),
    -2: define("inverse_square", lambda x: 1 / (x * x), x=lambda grad, x: grad * (-2 / x / x / x)),
}
logit = define(
    "logit", lambda x: log(x / (1 - x)), x=lambda grad, x: grad / where(x * (1 - x) < 0, math.nan, x * (1 - x))
)
xlogy = define("xlogy", lambda a, b: a * log(where((a == 0) & ((b <= 0) | (b == math.inf)), 1, b)))


def _gap(a: Any, b: Any) -> Any:
    """`a - b`, which is zero between equal infinities too."""
    return where((a == b) & (abs(a) == math.inf), 0, a - b)


logaddexp = define(
    "logaddexp",
    lambda a, b: maximum(a, b) + log1p_of_fraction(exp(-abs(_gap(a, b)))),
    a=lambda grad, a, b: grad * sigmoid(_gap(a, b)),
    b=lambda grad, a, b: grad * sigmoid(-_gap(a, b)),
)

sin: Formula = opcode("sin", "x", "sin", "vsine({}, 0)", "sin({})", cost=5, x=lambda grad, x: grad * cos(x))
cos: Formula = opcode("cos", "x", "cos", "vsine({}, 1)", "cos({})", cost=5, x=lambda grad, x: grad * -sin(x))
tan = _composed("tan", lambda x: sin(x) / cos(x), lambda grad, result: grad * (1 + result * result))


def _over_radius_squared(grad: Any, a: Any, b: Any) -> Any:
    return grad / where(a * a + b * b == 0, math.inf, a * a + b * b)


atan2 = opcode(
    "atan2", "a b", "arctan2", "vatan2({}, {})", "atan2({}, {})", cost=8,
    a=lambda grad, a, b: _over_radius_squared(grad, a, b) * b,
    b=lambda grad, a, b: -_over_radius_squared(grad, a, b) * a,
)  # fmt: skip
atan = _composed("atan", lambda x: atan2(x, 1), lambda grad, x: grad / (1 + x * x))
asin = _composed("asin", lambda x: atan2(x, sqrt((1 - x) * (1 + x))), lambda grad, x: grad / sqrt(1 - x * x))
acos = _composed("acos", lambda x: atan2(sqrt((1 - x) * (1 + x)), x), lambda grad, x: -grad / sqrt(1 - x * x))


# Both start from the exponential of half the argument, which overflows no sooner than they do.
def _sinh(x: Any) -> Any:
    rise = expm1(abs(x) * 0.5)
    return copysign((rise + minimum(rise, HUGE) / (minimum(rise, HUGE) + 1)) * 0.5 * (rise + 1 + 1 / (rise + 1)), x)


def _cosh(x: Any) -> Any:
    root = exp(abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / (root * root)


def _log_of_sum(size: Any, excess: Any) -> Any:
    """`log(1 + excess)`, where the excess tends to twice the size, and may overflow before it is needed."""
    return log1p(where(size > HUGE, size, excess)) + where(size > HUGE, math.log(2), 0)


sinh: Formula = _composed("sinh", _sinh, lambda grad, x: grad * cosh(x))
cosh: Formula = _composed("cosh", _cosh, lambda grad, x: grad * sinh(x))

# Physics-informed networks differentiate `tanh` three or four times, so each order has a compiled formula.
_tanh_curve: Formula = define(
    "tanh_curve",
    lambda a, b, c: -2 * a * b * c,
    a=lambda grad, b, c: _tanh_curve(grad, b, c),
    b=lambda grad, a, c: _tanh_curve(grad, a, c),
    c=lambda grad, a, b: _tanh_curve(grad, a, b),
)
_tanh_backward: Formula = define(
    "tanh_backward",
    lambda a, y: a * ((1 - y) * (1 + y)),
    a=lambda grad, y: _tanh_backward(grad, y),
    y=lambda grad, a, y: _tanh_curve(grad, a, y),
)
tanh = _native("tanh", 4, lambda grad, result: _tanh_backward(grad, result))
asinh = _composed(
    "asinh",
    lambda x: copysign(_log_of_sum(abs(x), abs(x) + x * x / (1 + sqrt(1 + x * x))), x),
    lambda grad, result: grad / cosh(result),
)
acosh = _composed(
    "acosh", lambda x: _log_of_sum(x, x - 1 + sqrt(x - 1) * sqrt(x + 1)), lambda grad, result: grad / sinh(result)
)
atanh = _composed(
    "atanh", lambda x: copysign(0.5 * log1p(2 * abs(x) / (1 - abs(x))), x), lambda grad, x: grad / (1 - x * x)
)

erf = _native("erf", 7, lambda grad, x: grad * (exp(-x * x) * ERF_SLOPE), "special.erf")
erfc = _native("erfc", 8, lambda grad, x: -grad * (exp(-x * x) * ERF_SLOPE), "special.erfc")
erfinv = opcode(
    "erfinv", "x", "special.erfinv", "verfinv({})", "erfinv({})", cost=8,
    x=lambda grad, result: grad * exp(result * result) / ERF_SLOPE,
)  # fmt: skip
_bell = define(
    "bell", lambda x: exp(x * x * -0.5), simd="vbell({})", cost=2, x=lambda grad, x, result: -grad * x * result
)
normal_density = define("normal_density", lambda x: _bell(x) * (1 / math.sqrt(2 * math.pi)))
normal_cdf = define(
    "normal_cdf",
    lambda x: 0.5 * erfc(x * -math.sqrt(0.5)),
    simd="vnormal({})",
    cost=5,
    x=lambda grad, x: grad * normal_density(x),
)
