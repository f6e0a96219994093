import numpy as np
from scipy import special

from table.row import COMPLEX, FLOATS, NUMBERS, REALS, Row, call, x

ONE_DIM = [call(x(2, 3)), call(x()), call(x(2, 3, 4), 1), call(x(2, 3), -1, True), call(x(3, 2), dim=0, keepdim=True)]
SEVERAL_DIMS = [*ONE_DIM, call(x(2, 3, 2), (0, 2)), call(x(2, 3, 2), (2, 1), True)]
OUT_OF_RANGE = [(call(x(2, 3), 2), IndexError, "-2 to 1, got 2")]
ROWS_OF_SCORES = [call(x(3, 5), 1), call(x(2, 3, 2), 1), call(x(4), -1), call(x(2, 19), dim=-1), call(x(0, 3), 1)]


def along(function):
    return lambda a, dim=None, keepdim=False: function(a, axis=dim, keepdims=keepdim)


def sum_to_size(a, *size):
    padded = (1,) * (a.ndim - len(size)) + size
    return a.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(size)


ROWS = [
    Row(
        "sum",
        along(np.sum),
        [*SEVERAL_DIMS, call(x(0, 3), 0)],
        NUMBERS,
        [*OUT_OF_RANGE, (call(x(2, 3), (0, 0)), RuntimeError, "more than once")],
    ),
    Row(
        "mean",
        along(np.mean),
        SEVERAL_DIMS,
        FLOATS + COMPLEX,
        [*OUT_OF_RANGE, (call(np.arange(3)), RuntimeError, "int64")],
    ),
    Row("Tensor.sum_to_size", sum_to_size, [call(x(2, 3, 4), 3, 1), call(x(2, 3), 1, 3), call(x(2, 3), 3)]),
    Row("any", along(np.any), SEVERAL_DIMS, REALS, OUT_OF_RANGE, order=0),
    Row("all", along(np.all), SEVERAL_DIMS, REALS, OUT_OF_RANGE, order=0),
    Row("argmax", along(np.argmax), ONE_DIM, REALS, [*OUT_OF_RANGE, (call(x(0)), IndexError, "empty")], order=0),
    Row("argmin", along(np.argmin), ONE_DIM, REALS, OUT_OF_RANGE, order=0),
    *(
        Row(prefix + name, lambda a, dim, name=name: getattr(special, name)(a, dim), ROWS_OF_SCORES, bad=OUT_OF_RANGE)
        for name in ("softmax", "log_softmax")
        for prefix in ("", "nn.functional.")
    ),
]
