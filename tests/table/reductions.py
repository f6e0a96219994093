import numpy as np
from scipy import special

from table.row import COMPLEX, FLOATS, NUMBERS, REALS, Row, call, positive, x

ONE_DIM = [call(x(2, 3)), call(x()), call(x(2, 3, 4), 1), call(x(2, 3), -1, True), call(x(3, 2), dim=0, keepdim=True)]
SEVERAL_DIMS = [*ONE_DIM, call(x(2, 3, 2), (0, 2)), call(x(2, 3, 2), (2, 1), True)]
OUT_OF_RANGE = [(call(x(2, 3), 2), IndexError, "-2 to 1, got 2")]
ROWS_OF_SCORES = [call(x(3, 5), 1), call(x(2, 3, 2), 1), call(x(4), -1), call(x(2, 19), dim=-1), call(x(0, 3), 1)]


def along(function):
    return lambda a, dim=None, keepdim=False: function(a, axis=dim, keepdims=keepdim)


def sum_to_size(a, *size):
    padded = (1,) * (a.ndim - len(size)) + size
    return a.sum(tuple(axis for axis, n in enumerate(padded) if n == 1)).reshape(size)


def variance(a, dim=None, unbiased=True, keepdim=False, correction=None):
    dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
    return np.var(a, dim, ddof=int(unbiased) if correction is None else correction, keepdims=keepdim)


def with_mean(spread):
    return lambda a, dim=None: (spread(a, dim, ddof=1), a.mean(dim))


def vector_norm(a, p=2, dim=None, keepdim=False):
    return np.linalg.vector_norm(a, ord=2 if p == "fro" else p, axis=dim, keepdims=keepdim)


def extreme(name):
    def reference(a, dim=None, keepdim=False):
        if isinstance(dim, np.ndarray):
            return getattr(np, f"{name}imum")(a, dim)
        values = along(getattr(np, name))(a, dim, keepdim)
        return values if dim is None else (values, along(getattr(np, f"arg{name}"))(a, dim, keepdim))

    return reference


VARIANCES = [
    call(x(2, 3)), call(x(5), False), call(x(2, 3, 4), 1), call(x(3, 4), -1, False, True),
    call(x(2, 3, 2), (0, 2), correction=2, keepdim=True),
]  # fmt: skip
NORMS = [
    call(x(2, 3)),
    *(call(x(2, 3, 2), p, dim, p == 1) for p in (2, 1, 0, 3, np.inf, -np.inf) for dim in (None, 1, (0, 2))),
    *(call(positive(2, 3), p, 1) for p in (0.5, -1.5)),
]
WITH_NAN = np.array([[1, np.nan, 2], [3, 4, 5]])
SCANS = [call(x(5), 0), call(x(2, 3, 2), 1), call(x(2, 0), -1), call(x(3, 2), dim=-2)]
MATRIX, IMAGES = x(600, 900), x(16, 40, 28, 28)
BOTH_WAYS = [call(MATRIX, 0), call(MATRIX, 1)]
ANY_WAY = [call(MATRIX), *BOTH_WAYS]
LARGE = {
    **dict.fromkeys(["var", "amax", "nansum", "any"], (*ANY_WAY, call(IMAGES, (0, 2, 3)))),
    **dict.fromkeys(["std", "max", "argmin", "prod"], ANY_WAY),
    **dict.fromkeys(["cumsum", "cumprod", "logsumexp"], (*BOTH_WAYS, call(x(500_000), 0))),
    **dict.fromkeys(["softmax", "log_softmax"], (*BOTH_WAYS, call(IMAGES, 1), call(x(4, 3, 200, 200), 1))),
    "norm": [call(MATRIX), call(MATRIX, 2, 0), *(call(MATRIX, p, 1) for p in (2, 1, np.inf, 3))],
    "cdist": [call(x(500, 64), x(700, 64)), call(x(8, 300, 3), x(8, 200, 3)), call(x(300, 40), x(400, 40), 1)],
}

ROWS = [
    Row("var", variance, VARIANCES, FLOATS + COMPLEX, [*OUT_OF_RANGE, (call(np.arange(3)), RuntimeError, "int64")]),
    Row("std", lambda *args, **kwargs: np.sqrt(variance(*args, **kwargs)), VARIANCES, FLOATS + COMPLEX, OUT_OF_RANGE),
    Row("var_mean", with_mean(np.var), [call(x(5)), call(x(2, 3), 1)]),
    Row("std_mean", with_mean(np.std), [call(x(5)), call(x(2, 3), 1)]),
    Row("norm", vector_norm, [*NORMS, call(x(2, 3), "fro")], bad=[(call(np.arange(3)), RuntimeError, "int64")]),
    Row("norm", vector_norm, NORMS[:2], COMPLEX, variant="complex"),
    Row(
        "norm",
        lambda a, p, dim=None, keepdim=False: np.linalg.norm(a, p, dim, keepdim),
        [call(x(3, 2), "nuc"), call(x(2, 2, 3), "nuc", (2, 0), True)],
        ("float64", "float32"),
        variant="nuclear",
    ),
    Row("linalg.vector_norm", vector_norm, NORMS[:7]),
    Row(
        "linalg.matrix_norm",
        lambda a, p="fro": np.linalg.matrix_norm(a, ord=p),
        [call(x(2, 3, 2)), *(call(x(2, 3), p) for p in (1, -1, np.inf, -np.inf))],
    ),
    Row(
        "linalg.norm",
        np.linalg.norm,
        [call(x(2, 3, 2)), call(x(3), 1), call(x(2, 3), 1), call(x(2, 3), 3, 0, True), call(x(2, 3), "fro", (1, 0))],
    ),
    Row(
        "cdist",
        lambda a, b, p=2: vector_norm(a[..., None, :] - b[..., None, :, :], p, -1),
        [call(x(3, 2), x(4, 2)), call(x(2, 1, 3), x(2, 3), 1)],
    ),
    *(Row(name, along(getattr(np, name)), [*ONE_DIM, call(WITH_NAN, 1)]) for name in ("nansum", "nanmean")),
    Row("dist", lambda a, b, p=2: vector_norm(a - b, p), [call(x(2, 3), x(3)), call(x(3), x(3), 1)]),
    Row("logsumexp", along(special.logsumexp), SEVERAL_DIMS[2:], REALS, OUT_OF_RANGE),
    *(
        Row(name, along(getattr(np, name)), SEVERAL_DIMS, REALS, [*OUT_OF_RANGE, (call(x(0), 0), IndexError, "empty")])
        for name in ("amax", "amin")
    ),
    *(
        Row(name, extreme(name), [*ONE_DIM, call(x(2, 3), x(3))], REALS, [(call(x(0)), RuntimeError, "empty")])
        for name in ("max", "min")
    ),
    Row("prod", along(np.prod), [*ONE_DIM, call(x(0, 2), 0)], NUMBERS, OUT_OF_RANGE),
    Row("cumsum", lambda a, dim: a.cumsum(dim), SCANS, NUMBERS, OUT_OF_RANGE),
    Row("cumprod", lambda a, dim: a.cumprod(dim), SCANS, NUMBERS, OUT_OF_RANGE),
    Row("diff", np.diff, [call(x(5)), call(x(4, 2), 2, 0), call(x(2, 3), prepend=x(2, 1), append=x(2, 2))], NUMBERS),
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
for row in ROWS:
    row.large = LARGE.get(str(row), ())
