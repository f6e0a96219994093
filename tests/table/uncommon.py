"""The rarer elementwise functions and products."""

import numpy as np

from table.row import COMPLEX, FLOATS, INTEGERS, NUMBERS, REALS, Row, call, positive, x

ONE, TWO = [call(x()), call(x(2, 3)), call(x(0, 2))], [call(x(2, 3), x(2, 3)), call(x(3, 1), x(4)), call(x(), x(0))]
EDGES = np.array([0.0, -0.0, 1, -3, np.inf, -np.inf, np.nan])
EVERY_PAIR = call(np.tile(EDGES, (7, 1)).T, EDGES)
NO_NUMBER = [(call(x(2), 1.0), TypeError, "float"), (call(x(2), x(3)), RuntimeError, r"\(2,\).*\(3,\)")]
WIDE = ("float64", "float32")


def quietly(function):
    return np.errstate(all="ignore")(lambda *args: function(*args))


ROWS = [
    Row("copysign", np.copysign, [*TWO, call(x(3), -0.0)], FLOATS),
    *(Row(name, getattr(np, name), TWO, REALS, NO_NUMBER) for name in ("fmax", "fmin")),
    *(Row(name, getattr(np, name), TWO, FLOATS, NO_NUMBER) for name in ("hypot", "logaddexp2")),
    *(
        Row(name, quietly(getattr(np, name)), [EVERY_PAIR], ["float64"], order=0, variant="edges")
        for name in ("fmax", "fmin", "hypot", "logaddexp2", "copysign")
    ),
    Row(
        "nextafter",
        lambda a, b: np.sign(b - a),
        TWO,
        FLOATS,
        order=0,
        function=lambda t, a, b: (t.nextafter(a, b).double() - a.double()).sign(),
    ),
    *(
        Row(name, getattr(np, name), TWO, INTEGERS, [(call(x(2), x(2)), NotImplementedError, "float64")], order=0)
        for name in ("gcd", "lcm")
    ),
    Row("heaviside", np.heaviside, [*TWO, call(EDGES[:6], EDGES[:6] + 2)], REALS, order=0),
    Row("frexp", np.frexp, [call(x(2, 3)), call(x())], FLOATS),
    Row("ldexp", lambda a, b: a * 2.0**b, [*TWO, call(x(3), np.array([2, 0, 1]))], FLOATS),
    Row("float_power", np.float_power, [call(positive(2, 3), x(3)), call(x(3), 2), call(2, x(3))], (*WIDE, *COMPLEX)),
    *(Row(name, getattr(np, name), ONE, REALS) for name in ("deg2rad", "rad2deg")),
    Row("signbit", np.signbit, [*ONE, call(EDGES[:6])], REALS, order=0),
    Row("isreal", np.isreal, [*ONE, call(np.array([1j, 2]))], NUMBERS, order=0),
    Row("rsub", lambda a, b, alpha=1: b - alpha * a, [*TWO, call(x(3), 2, alpha=3)], NUMBERS),
    *(Row(name, np.positive, ONE, NUMBERS) for name in ("positive", "resolve_conj", "resolve_neg")),
    Row("conj_physical", np.conj, ONE, NUMBERS),
    Row("vdot", np.vdot, [call(x(4), x(4)), call(x(0), x(0))], NUMBERS, [(call(x(2), x(3)), RuntimeError, r"\(3,\)")]),
    Row(
        "inner",
        np.inner,
        [call(x(3), x(3)), call(x(2, 3), x(2, 2, 3)), call(x(), x(2)), call(x(2, 0), x(0))],
        NUMBERS,
        [(call(x(2), x(3)), RuntimeError, r"\(3,\)")],
    ),
    Row("kron", np.kron, [call(x(2, 3), x(2, 2)), call(x(2), x(2, 1, 3)), call(x(), x(2))], NUMBERS),
    Row(
        "addr",
        lambda c, a, b, beta=1, alpha=1: beta * c + alpha * np.outer(a, b),
        [call(x(2, 3), x(2), x(3)), call(x(3), x(2), x(3), beta=2, alpha=-3), call(x(), x(2), x(1), beta=0)],
        NUMBERS,
        [(call(x(4, 2, 3), x(2), x(3)), RuntimeError, r"\(4, 2, 3\)")],
    ),
]
