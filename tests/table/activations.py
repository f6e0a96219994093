import numpy as np
from scipy import special

from table.elementwise import UNARY
from table.row import Row, call, x

OF_INTEGERS = [(call(np.arange(2)), NotImplementedError, "int64")]


def softplus(a, beta=1, threshold=20):
    return np.where(a * beta > threshold, a, np.logaddexp(0, a * beta) / beta)


def in_place(name):
    return lambda t, a: getattr(t.nn.functional, name)(a * 1, inplace=True)


REFERENCES = {
    "silu": (lambda a: a * special.expit(a), []),
    "leaky_relu": (lambda a, slope=0.01: np.where(a > 0, a, a * slope), [call(x(9), 0.3)]),
    "elu": (lambda a, alpha=1: np.where(a > 0, a, alpha * np.expm1(a)), [call(x(9), 0.3)]),
    "softplus": (softplus, [call(x(9), 3, 2), call(x(9, low=-90, high=90))]),
    "logsigmoid": (special.log_expit, [call(x(9, low=-90, high=90))]),
}

WIDE = [*UNARY, call(x(40, low=-8, high=8))]
COMPOSED = {
    "hardtanh": lambda a: np.clip(a, -1, 1),
    "relu6": lambda a: np.clip(a, 0, 6),
    "hardsigmoid": lambda a: np.clip(a / 6 + 0.5, 0, 1),
    "hardswish": lambda a: a * np.clip(a / 6 + 0.5, 0, 1),
    "mish": lambda a: a * np.tanh(np.logaddexp(0, a)),
    "selu": lambda a: 1.0507009873554805 * np.where(a > 0, a, 1.6732632423543772 * np.expm1(a)),
}


def prelu(a, weight):
    return np.where(a > 0, a, (a.T * weight.reshape(-1, 1)).T if a.ndim > 1 else a * weight.item())


def glu(a, dim=-1):
    values, gates = np.split(a, 2, dim)
    return values * special.expit(gates)


ROWS = [
    *(
        Row(f"nn.functional.{name}", reference, WIDE, in_pytorch=name != "hardsigmoid")  # whose 1/6 is always a float32
        for name, reference in COMPOSED.items()
    ),
    *(
        Row(f"nn.functional.{name}", reference, WIDE[-1:], ["float32"], function=in_place(name), variant="inplace")
        for name, reference in COMPOSED.items()
    ),
    Row(
        "nn.functional.hardtanh",
        np.clip,
        [call(x(9), -0.5, 1.5)],
        bad=[(call(x(2), 2, 1), ValueError, "min_val, 2")],
        variant="bounds",
    ),
    Row(
        "nn.functional.prelu",
        prelu,
        [call(x(), x(1)), call(x(4), x()), call(x(2, 3), x(3)), call(x(2, 3, 4), x(3)), call(x(2, 3, 2), x(1))],
        bad=[(call(x(2, 3), x(2)), RuntimeError, r"\(2, 3\).*\(2,\)")],
    ),
    Row(
        "nn.functional.glu",
        glu,
        [call(x(3, 4)), call(x(2, 3), 0), call(x(0, 2))],
        bad=[(call(x(2, 3)), RuntimeError, r"\(2, 3\).*even"), (call(x(2), 1), IndexError, "got 1")],
    ),
    *(
        Row(f"nn.functional.{name}", reference, [*UNARY, *more], bad=OF_INTEGERS)
        for name, (reference, more) in REFERENCES.items()
    ),
    *(
        Row(f"nn.functional.{name}", REFERENCES[name][0], UNARY, function=in_place(name), variant="inplace")
        for name in ("silu", "leaky_relu", "elu")
    ),
]
