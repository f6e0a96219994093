"""The rarer reductions: running extremes, calculus on samples, and descriptive statistics."""

import numpy as np
from scipy import integrate, stats

from table.row import COMPLEX, FLOATS, Row, call, positive, x

EXACT = ("float64", "float32", "int64")  # 16-bit floats round to ties, whose gradient goes elsewhere
WIDE = ("float64", "float32")
TIES = np.array([[2, 0, 2, 1, 0], [1, 1, 0, 1, 3]])
WITH_NAN = np.array([[1, np.nan, -2, 0.5, np.nan], [3, 1, 2, -4, 7]])
POINTS, EDGES = np.array([0, 0.5, 2, 2.25]), np.array([-2, -0.5, 0, 1.0])
LINES = [call(x(5), 0), call(x(3, 4), 0), call(x(2, 3), -1), call(x(0, 2), 0)]


def running(combine):
    def reference(a, dim):
        values = combine.accumulate(a, dim)
        return values, np.maximum.accumulate(((a == values) | (a != a)) * np.indices(a.shape)[dim], dim)

    return reference


def mode(a, dim=-1):
    values = stats.mode(a, dim, keepdims=True).mode
    return values.squeeze(dim), ((a == values) * np.indices(a.shape)[dim]).max(dim)


def nanmedian(a, dim=None):
    values = np.nanquantile(a, 0.5, dim, method="lower", keepdims=True)
    return values.squeeze() if dim is None else (values.squeeze(dim), (a == values).argmax(dim))


def gradient(a, spacing=(), dim=None, edge_order=1):
    return np.gradient(a, *([spacing] if np.isscalar(spacing) else spacing), axis=dim, edge_order=edge_order)


def renorm(a, p, dim, maxnorm):
    norms = (abs(a) ** p).sum(tuple({*range(a.ndim)} - {dim}), keepdims=True) ** (1 / p)
    return a * np.where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


def histogram(a, bins, range=None, weight=None, density=False):
    return np.histogram(a, bins, range, density, weight)


def flat_histogramdd(library, *args, **kwargs):
    counts, edges = library.histogramdd(*args, **kwargs)
    return counts, *edges


INTEGRALS = [call(x(2, 4)), call(x(4, 2), dx=0.5, dim=0), call(x(4, 2), x(4), dim=0), call(x(2, 3), x(2, 3))]
UNEVEN = [(call(x(2, 3), x(2)), RuntimeError, r"\(2, 3\).*\(2,\)")]

ROWS = [
    *(
        Row(name, running(combine), [*LINES, call(TIES, 1), call(WITH_NAN, 1)], EXACT)
        for name, combine in [("cummax", np.maximum), ("cummin", np.minimum)]
    ),
    Row("logcumsumexp", np.logaddexp.accumulate, LINES, FLOATS, [(call(x(2), 1), IndexError, "got 1")]),
    Row("trapezoid", lambda y, x=None, dx=1, dim=-1: np.trapezoid(y, x, dx, dim), INTEGRALS, (*WIDE, *COMPLEX), UNEVEN),
    Row(
        "cumulative_trapezoid",
        lambda y, x=None, dx=1, dim=-1: integrate.cumulative_trapezoid(y, x, dx, dim),
        INTEGRALS,
        (*WIDE, *COMPLEX),
        UNEVEN,
    ),
    Row(
        "gradient",
        gradient,
        [
            call(x(2, 4)),
            call(x(3, 4), spacing=0.5, edge_order=2),
            call(x(4, 4), spacing=[POINTS, POINTS], edge_order=2),
        ],
        ("float64", "complex128"),
        [(call(x(2), edge_order=2), RuntimeError, "2 samples"), (call(x(4), edge_order=3), RuntimeError, "3")],
    ),
    Row("aminmax", lambda a, dim=None: (a.min(dim), a.max(dim)), [call(x(2, 3)), call(x(2, 3), dim=1)], EXACT),
    Row("msort", lambda a: np.sort(a, 0), [call(x(4, 2))], EXACT),
    Row("mode", mode, [call(TIES), call(TIES, 0)], ["int64"], [(call(x(0)), IndexError, "empty")], order=0),
    Row("mode", mode, [call(x(3, 4)), call(x(3, 2), 0)], WIDE, variant="distinct"),
    Row("nanmedian", nanmedian, [call(x(2, 3)), call(x(4, 2), 0), call(WITH_NAN), call(WITH_NAN, 1)], WIDE),
    Row(
        "nanquantile",
        np.nanquantile,
        [call(x(2, 4), 0.3), call(x(4, 2), 0.6, 0), call(WITH_NAN, np.array([0, 0.4, 1]), 1)],
        WIDE,
        [(call(x(2), 1.5), RuntimeError, "1.5")],
    ),
    Row(
        "renorm",
        renorm,
        [call(x(3, 4), 2, 0, 2.5), call(x(2, 3, 2), 1, 1, 4)],
        FLOATS,
        [(call(x(2), 2, 0, 1), RuntimeError, r"\(2,\)")],
    ),
    Row(
        "cov",
        lambda a, correction=1, **weights: np.cov(a, ddof=correction, **weights),
        [call(x(5)), call(x(3, 5), correction=0, fweights=TIES[0]), call(x(2, 4), aweights=POINTS)],
        (*WIDE, "complex128"),
        [
            (call(x(2, 4), aweights=EDGES), RuntimeError, "-2"),
            (call(x(2, 3), fweights=TIES[0]), RuntimeError, r"\(5,\)"),
        ],
    ),
    Row("corrcoef", np.corrcoef, [call(x(3, 5)), call(x(4))], (*WIDE, "complex128")),
    Row(
        "histc",
        lambda a, bins, *limits: np.histogram(a, bins, limits or None)[0],
        [call(x(4, 9), 5), call(x(30), 4, -1, 1), call(WITH_NAN, 3, 0, 3)],
        WIDE,
        [(call(x(3), 2, 1, 0), RuntimeError, "from 1 to 0"), (call(WITH_NAN, 2), RuntimeError, "nan")],
        order=0,
    ),
    Row(
        "histogram",
        histogram,
        [call(x(4, 9), 5), call(x(30), 4, range=(-1, 1), weight=positive(30), density=True), call(POINTS, EDGES)],
        WIDE,
        [(call(x(3), 0), RuntimeError, "0 bins")],
        order=0,
    ),
    Row(
        "histogramdd",
        lambda a, bins, **options: ((found := np.histogramdd(a, bins, **options))[0], *found[1]),
        [call(x(30, 2), [2, 3]), call(x(20, 3), 2, density=True)],
        WIDE,
        order=0,
        function=flat_histogramdd,
    ),
]
