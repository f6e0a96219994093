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

ROWS = [
    *(
        Row(f"nn.functional.{name}", reference, [*UNARY, *more], bad=OF_INTEGERS)
        for name, (reference, more) in REFERENCES.items()
    ),
    *(
        Row(f"nn.functional.{name}", REFERENCES[name][0], UNARY, function=in_place(name), variant="inplace")
        for name in ("silu", "leaky_relu", "elu")
    ),
]
