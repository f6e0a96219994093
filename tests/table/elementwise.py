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
    Row("div", divide, QUOTIENTS, NUMBERS, MISMATCH),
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
            call(positive(3), 0.5),
            call(positive(2, 3), x(3)),
            call(2, x(3)),
        ],
        FLOATS + COMPLEX,
    ),
    Row("pow", lambda a, b: np.trunc(1.0 * a) ** b // 1, [call(positive(9), x(9))], INTEGERS, variant="integers"),
    Row("neg", np.negative, UNARY, NUMBERS),
    Row("abs", np.abs, UNARY, NUMBERS),
    Row("sgn", np.sign, UNARY, NUMBERS),
    Row("conj", np.conj, UNARY, NUMBERS),
    Row("real", np.real, UNARY, NUMBERS),
    Row("imag", np.imag, UNARY, COMPLEX),
    Row("exp", np.exp, UNARY, NUMBERS),
    Row("log", np.log, POSITIVE, NUMBERS),
    Row("sqrt", np.sqrt, POSITIVE, NUMBERS),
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
