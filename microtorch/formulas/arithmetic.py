"""Arithmetic, rounding, comparisons and choices."""

import math
from typing import Any

from microtorch.formulas.formula import Formula, define, opcode

copy = opcode("copy", "x", lambda xp, x: x.copy(order="K"), "{}", x=lambda grad: grad)
neg = opcode("neg", "x", "negative", "-{}", x=lambda grad: -grad)
add = opcode("add", "a b", "add", "{} + {}", a=lambda grad: grad, b=lambda grad: grad)
sub = opcode("sub", "a b", "subtract", "{} - {}", a=lambda grad: grad, b=lambda grad: -grad)
mul = opcode("mul", "a b", "multiply", "{} * {}", a=lambda grad, b: grad * b, b=lambda grad, a: grad * a)
div = opcode(
    "div", "a b", "true_divide", "{} / {}", cost=2, a=lambda grad, b: grad / b, b=lambda grad, a, b: -grad * (a / b / b)
)
conj = opcode("conj", "x", "conjugate", None)


def _comparison(name: str, numpy: str, symbol: str) -> Formula:
    return opcode(name, "a b", numpy, f"{{}} {symbol} {{}}", is_truth=True)


eq, ne = _comparison("eq", "equal", "=="), _comparison("ne", "not_equal", "!=")
lt, le = _comparison("lt", "less", "<"), _comparison("le", "less_equal", "<=")
gt, ge = _comparison("gt", "greater", ">"), _comparison("ge", "greater_equal", ">=")
both = opcode("both", "a b", "logical_and", "{} & {}", conditions=2, is_truth=True)
either = opcode("either", "a b", "logical_or", "{} | {}", conditions=2, is_truth=True)
isfinite = define("isfinite", lambda x: abs(x) < math.inf, numpy="isfinite", is_truth=True)
isinf = define("isinf", lambda x: abs(x) == math.inf, is_truth=True)
is_close = Formula(
    "is_close",
    ["a", "b", "rtol", "atol"],
    lambda a, b, rtol, atol: (a == b) | ((abs(a - b) < math.inf) & (abs(a - b) <= atol + rtol * abs(b))),
    is_truth=True,
)
where: Formula = opcode(
    "where", "condition a b", "where", "vselect({}, {}, {})", "{} ? {} : {}", conditions=1,
    a=lambda grad, condition: where(condition, grad, 0),
    b=lambda grad, condition: where(condition, 0, grad),
)  # fmt: skip

# These take integers and booleans only, for which the CPU uses NumPy's loops.
bitwise_not = opcode("bitwise_not", "x", "invert", None)
bitwise_and = opcode("bitwise_and", "a b", "bitwise_and", None)
bitwise_or = opcode("bitwise_or", "a b", "bitwise_or", None)
bitwise_xor = opcode("bitwise_xor", "a b", "bitwise_xor", None)
bitwise_left_shift = opcode("bitwise_left_shift", "a b", "left_shift", None)
bitwise_right_shift = opcode("bitwise_right_shift", "a b", "right_shift", None)

sgn = define(
    "sgn",
    lambda x: where(x > 0, 1, where(x < 0, -1, 0)),
    numpy=lambda xp, x: xp.where(x == x, xp.sign(x), 0),
    x=None,
)
absolute = opcode("abs", "x", "absolute", "vabs({})", "fabs({})", x=lambda grad, x: grad * sgn(x))
copysign = opcode(
    "copysign", "a b", "copysign", "vcopysign({}, {})", "copysign({}, {})",
    a=lambda grad, a, result: grad * sgn(a) * sgn(result),
)  # fmt: skip
real_angle = define("angle", lambda x: where(x < 0, math.pi, where(x == x, 0, x)), x=None)

round_ = opcode("round", "x", "rint", "vround({})", "rint({})", cost=2, x=None)
floor = opcode("floor", "x", "floor", "vfloor({})", "floor({})", cost=2, x=None)
ceil = opcode("ceil", "x", "ceil", "vceil({})", "ceil({})", cost=2, x=None)
trunc = opcode("trunc", "x", "trunc", "vtrunc({})", "trunc({})", cost=2, x=None)
frac = define("frac", lambda x: x - trunc(x))
fmod = opcode(
    "fmod", "a b", "fmod", "vfmod({}, {})", "fmod({}, {})", cost=6,
    a=lambda grad: grad,
    b=lambda grad, a, b: -grad * trunc(a / b),
)  # fmt: skip


def _overshoots(a: Any, b: Any) -> Any:
    """Whether the quotient that `fmod` takes, which is rounded towards zero, lies above the true one."""
    return ((fmod(a, b) < 0) & (b > 0)) | ((fmod(a, b) > 0) & (b < 0))


def _floor_divide(a: Any, b: Any) -> Any:
    """From the exact remainder, since `floor(1 / 0.1)` is 10 where the true quotient is just short of it."""
    whole = round_((a - fmod(a, b)) / b - where(_overshoots(a, b), 1, 0))
    return where(b == 0, a / b, copysign(whole, a / b))


floor_divide = define("floor_divide", _floor_divide, numpy="floor_divide", a=None, b=None)
remainder = define(
    "remainder",
    lambda a, b: copysign(where(_overshoots(a, b), fmod(a, b) + b, fmod(a, b)), b),
    numpy="remainder",
    a=lambda grad: grad,
    b=lambda grad, a, b: -grad * floor_divide(a, b),
)


def _share(grad: Any, loses: Any, ties: Any) -> Any:
    return where(loses, 0, where(ties, grad * 0.5, grad))


maximum = opcode(
    "maximum", "a b", "maximum", "vmaximum({}, {})", "maximum({}, {})",
    a=lambda grad, a, b: _share(grad, a < b, a == b),
    b=lambda grad, a, b: _share(grad, a > b, a == b),
)  # fmt: skip
minimum = opcode(
    "minimum", "a b", "minimum", "vminimum({}, {})", "minimum({}, {})",
    a=lambda grad, a, b: _share(grad, a > b, a == b),
    b=lambda grad, a, b: _share(grad, a < b, a == b),
)  # fmt: skip
clamp = define(
    "clamp",
    lambda x, low, high: minimum(high, maximum(low, x)),  # in this order, a constant bound needs no test for NaN
    x=lambda grad, x, low, high: where((x >= low) & (x <= high), grad, 0),
    low=lambda grad, x, low, high: where((x < low) & (low < high), grad, 0),
    high=lambda grad, x, low, high: where((x > high) | (high < low), grad, 0),
)
clamp_min = Formula("clamp_min", ["x", "low"], lambda x, low: clamp(x, low, math.inf))
clamp_max = Formula("clamp_max", ["x", "high"], lambda x, high: clamp(x, -math.inf, high))
nan_to_num = define(
    "nan_to_num",
    lambda x, *, nan, above, below: where(x != x, nan, where(x == math.inf, above, where(x == -math.inf, below, x))),
)

add_product = define("add_product", lambda a, b, c: a + b * c)
sub_product = define("sub_product", lambda a, b, c: a - b * c)
addcmul = define("addcmul", lambda x, a, b, value: x + value * a * b)
addcdiv = define("addcdiv", lambda x, a, b, value: x + value * a / b)
lerp = define(
    "lerp",  # from the nearer end, so that both ends are exact
    lambda start, end, share: where(abs(share) < 0.5, start + share * (end - start), end - (1 - share) * (end - start)),
    start=lambda grad, share: grad * (1 - share),
    end=lambda grad, share: grad * share,
    share=lambda grad, start, end: grad * (end - start),
)
