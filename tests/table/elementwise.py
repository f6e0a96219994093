import operator

import numpy as np
from scipy import special

from table.row import COMPLEX, FLOATS, INTEGERS, NUMBERS, REALS, Row, call, positive, x

UNARY = [call(x()), call(x(5)), call(x(2, 0)), call(x(3, 2, 3))]
POSITIVE = [call(positive()), call(positive(3, 7))]
PAIRS = [call(x(2, 3), x(2, 3)), call(x(3, 1, 2), x(4, 1)), call(x(), x(3)), call(x(0, 2), x(2)), call(x(3), 2)]
QUOTIENTS = [call(x(2, 3), positive(2, 3)), call(x(3, 1), positive(4)), call(x(5), 2), call(x(5), -3)]
MISMATCH = [(call(x(2, 3), x(4)), RuntimeError, r"\(2, 3\).*\(4,\)"), (call(x(2), "two"), TypeError, "str")]
BY_ZERO = [(call(np.array([1]), np.array([0])), RuntimeError, "ZeroDivisionError")]
WITHIN_ONE = [call(x(3, 4, low=-0.8, high=0.8))]
TRIPLES = [call(x(2, 3), x(3), positive(2, 1)), call(x(3), x(3), positive(3), value=-2)]
SPECIAL = np.array([1, np.nan, -np.inf, np.inf, 0])
MASK = np.array([[True, False, True], [False, False, True]])


def divide(a, b, rounding_mode=None):
    return {None: np.asarray, "floor": np.floor, "trunc": np.trunc}[rounding_mode](a / b)


def gelu(a, approximate="none"):
    if approximate == "tanh":
        return a / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (a + 0.044715 * a**3)))
    return a * special.ndtr(a)


ROWS = [
    Row("add", lambda a, b, alpha=1: a + alpha * b, [*PAIRS, call(x(3), x(3), alpha=-2)], NUMBERS, MISMATCH),
    Row("sub", lambda a, b, alpha=1: a - alpha * b, [*PAIRS, call(x(3), x(3), alpha=3)], NUMBERS, MISMATCH),
    Row("mul", operator.mul, PAIRS, NUMBERS, MISMATCH),
    *(Row(name, divide, QUOTIENTS, NUMBERS, MISMATCH) for name in ("div", "true_divide")),
    Row(
        "div",
        divide,
        [call(x(7), positive(7), rounding_mode=mode) for mode in ("floor", "trunc")],
        ("float64", *INTEGERS),
        [(call(x(2), 2, rounding_mode="up"), RuntimeError, "up")],
        variant="rounded",
    ),
    Row("floor_divide", np.floor_divide, QUOTIENTS, ("float64", *INTEGERS), BY_ZERO, order=0),
    Row("remainder", np.remainder, QUOTIENTS, REALS, BY_ZERO),
    Row("fmod", np.fmod, QUOTIENTS, REALS, BY_ZERO),
    Row(
        "pow",
        operator.pow,
        [
            call(x(4), 2),
            call(x(4), 3),
            call(x(2), 0),
            *(call(positive(3), power) for power in (1, 4, -0.5, -1, -2, 1.5)),
            call(positive(3), 0.5),
            call(positive(2, 3), x(3)),
            call(2, x(3)),
        ],
        FLOATS + COMPLEX,
    ),
    Row(
        "pow",
        lambda a, b: np.trunc(1.0 * a) ** b // 1,
        [call(positive(9), x(9))],
        INTEGERS,
        order=0,
        variant="integers",
    ),
    Row("neg", np.negative, UNARY, NUMBERS),
    Row("abs", np.abs, UNARY, NUMBERS),
    Row("sgn", np.sign, UNARY, NUMBERS),
    Row("conj", np.conj, UNARY, NUMBERS),
    Row("real", np.real, UNARY, NUMBERS),
    Row("imag", np.imag, UNARY, COMPLEX),
    Row("exp", np.exp, UNARY, NUMBERS),
    Row("log", np.log, POSITIVE, NUMBERS),
    Row("sqrt", np.sqrt, POSITIVE, NUMBERS),
    *(Row(name, getattr(np, name), UNARY, NUMBERS) for name in ("expm1", "sin", "cos", "sinh", "cosh", "square")),
    *(Row(name, getattr(np, name), POSITIVE, NUMBERS) for name in ("log1p", "log2", "log10")),
    *(Row(name, getattr(np, name), WITHIN_ONE, FLOATS + COMPLEX) for name in ("tan", "asin", "acos", "atan", "atanh")),
    Row("asinh", np.asinh, POSITIVE, NUMBERS),
    Row("acosh", np.acosh, [call(x(5, low=1.2))], NUMBERS),
    Row("atan2", np.atan2, PAIRS[:-1], REALS),
    Row("exp2", np.exp2, UNARY, REALS),
    Row("rsqrt", lambda a: 1 / np.sqrt(a), POSITIVE, NUMBERS),
    Row("reciprocal", lambda a: 1 / a, POSITIVE, NUMBERS),
    *(Row(name, getattr(special, name), UNARY, REALS) for name in ("erf", "erfc")),
    Row("erfinv", special.erfinv, WITHIN_ONE),
    Row(
        "logit",
        lambda a, eps=0: special.logit(a.clip(eps, 1 - eps)),
        [call(x(5, low=0.2, high=0.8)), call(x(9), 0.25)],
    ),
    Row("xlogy", special.xlogy, [call(x(2, 3), positive(3)), call(x(3), 2), call(np.zeros(5), SPECIAL)]),
    *(Row(name, getattr(np, name), UNARY, REALS) for name in ("sign", "trunc", "floor", "ceil")),
    Row(
        "round", np.round, [*UNARY, call(x(9), decimals=1), call(np.arange(4) + 0.5), call(x(9, high=99), decimals=-1)]
    ),
    Row("frac", lambda a: a - np.trunc(a), UNARY),
    Row("addcmul", lambda a, b, c, value=1: a + value * b * c, TRIPLES, NUMBERS),
    Row("addcdiv", lambda a, b, c, value=1: a + value * b / c, TRIPLES, FLOATS + COMPLEX),
    Row("lerp", lambda a, b, w: a + w * (b - a), [call(x(2, 3), x(3), w) for w in (0.25, 0.75, x(2, 3))]),
    *(Row(name, getattr(np, name), PAIRS[:-1], REALS, MISMATCH) for name in ("maximum", "minimum")),
    Row("logaddexp", np.logaddexp, PAIRS[:-1]),
    Row(
        "clamp",
        lambda a, min=None, max=None: np.clip(a, min, max),
        [call(x(9), -1, 1), call(x(9), min=0), call(x(9), max=0.5), call(x(4, 3), x(3), x(4, 1)), call(SPECIAL, 0, 2)],
        REALS,
        [(call(x(2)), RuntimeError, "min and max")],
    ),
    Row("clamp_min", np.maximum, PAIRS, REALS),
    Row("clamp_max", np.minimum, PAIRS, REALS),
    Row(
        "nan_to_num",
        lambda a, *values: np.nan_to_num(a, True, *values),
        [call(x(3)), call(SPECIAL), call(SPECIAL, 1, 2, 3)],
        REALS,
    ),
    Row("tanh", np.tanh, UNARY, NUMBERS),
    Row("sigmoid", lambda a: 1 / (1 + np.exp(-a)), UNARY, NUMBERS),
    Row("relu", lambda a: np.maximum(a, 0), UNARY, REALS),
    Row("nn.functional.relu", lambda a: np.maximum(a, 0), UNARY, REALS),
    Row(
        "nn.functional.gelu",
        gelu,
        [*UNARY, call(x(6), approximate="tanh")],
        bad=[(call(x(2), approximate="fast"), RuntimeError, "fast")],
    ),
    *(
        Row(name, getattr(operator, name), PAIRS, REALS, MISMATCH, order=0)
        for name in ("eq", "ne", "lt", "le", "gt", "ge")
    ),
    *(
        Row(f"bitwise_{name}", getattr(np, f"bitwise_{name}"), PAIRS, INTEGERS, order=0)
        for name in ("and", "or", "xor")
    ),
    *(
        Row(f"bitwise_{name}", getattr(np, name), [call(x(5), 2)], INTEGERS, order=0)
        for name in ("left_shift", "right_shift")
    ),
    *(
        Row(name, getattr(np, name), [call(MASK, x(3)), call(SPECIAL, SPECIAL[::-1].copy())], INTEGERS, order=0)
        for name in ("logical_and", "logical_or", "logical_xor")
    ),
    *(
        Row(name, getattr(np, name), [call(SPECIAL), call(x(3))], REALS, order=0)
        for name in ("logical_not", "isinf", "isposinf", "isneginf")
    ),
    Row("angle", np.angle, UNARY, FLOATS + COMPLEX),
    Row("complex", lambda a, b: a + 1j * b, PAIRS[:-1], ("float64", "float32")),
    Row("polar", lambda a, b: a * np.exp(1j * b), [call(positive(3), x(3))], ("float64", "float32")),
    Row("view_as_real", lambda a: np.stack([a.real, a.imag], -1), [call(x()), call(x(2, 3))], COMPLEX),
    Row(
        "view_as_complex",
        lambda a: a[..., 0] + 1j * a[..., 1],
        [call(x(2)), call(x(3, 2))],
        ("float64", "float32"),
        [(call(x(3)), RuntimeError, r"\(3,\)")],
        function=lambda t, a: t.view_as_complex(a.contiguous()),
    ),
    Row("Tensor.where", lambda a, condition, b: np.where(condition, a, b), [call(x(3), MASK, x(2, 1))]),
    Row("where", np.where, [call(MASK)], order=0, variant="indices"),
    Row("bitwise_not", np.invert, [*UNARY, call(MASK)], INTEGERS, order=0),
    *(Row(name, getattr(np, name), [call(np.array([1, np.nan, -np.inf]))], order=0) for name in ("isnan", "isfinite")),
    *(
        Row(
            name,
            getattr(np, name),
            [call(x(9), x(9), atol=1), call(np.array([np.inf, np.nan]), np.array([np.inf, np.nan]), equal_nan=True)],
            ("float64",),
            order=0,
        )
        for name in ("isclose", "allclose")
    ),
    Row("equal", np.array_equal, [call(MASK, MASK), call(x(2), x(3)), call(x(9), x(9))], order=0),
    Row(
        "where",
        np.where,
        [call(MASK, x(2, 3), x(3)), call(MASK, x(), 0), call(MASK, 1, x(2, 1))],
        NUMBERS,
        [(call(x(2), x(2), x(2)), RuntimeError, "boolean")],
    ),
]
