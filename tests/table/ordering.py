import numpy as np

from table.row import Row, call, x

EXACT = ("float64", "float32", "int64")  # 16-bit floats round to ties, whose gradient goes elsewhere
TIES, WITH_NAN = np.array([[2, 0, 2, 1], [1, 1, 0, 1]]), np.array([[1, np.nan, -2, 0.5], [3, 1, 2, -np.inf]])
SORTS = [
    call(x(6)),
    call(x(3, 4), 0),
    call(x(2, 5), -1, True),
    call(TIES, descending=True, stable=True),
    call(WITH_NAN),
]
EDGES = np.array([[0.0, 1, 1, 2, 5], [-1, 0, 0, 0, 1]])


def argsort(a, dim=-1, descending=False, stable=True):
    return np.argsort(-a if descending else a, dim, stable=True)


def ranked(a, ranks, dim, descending=False):
    indices = argsort(a, dim, descending).take(ranks, dim)
    return np.take_along_axis(a, argsort(a, dim, descending), dim).take(ranks, dim), indices


def median(a, dim=None):
    return np.quantile(a, 0.5, method="lower") if dim is None else ranked(a, (a.shape[dim] - 1) // 2, dim)


def searchsorted(rows, values, right=False):
    if rows.ndim > 1:
        return np.stack([searchsorted(*pair, right) for pair in zip(rows, values)])
    return np.searchsorted(rows, values, "right" if right else "left")


def unique(a, dim=None, **returned):
    return np.unique(a, axis=dim, **returned)


def unique_consecutive(a, return_counts):
    starts = np.flatnonzero(np.diff(a.ravel(), prepend=-1))
    return a.ravel()[starts], np.diff(starts, append=a.size)


MATRIX, SORTED = x(300, 900), np.linspace(-2, 2, 900, dtype="float32")
LABELS = np.random.default_rng(0).integers(1000, size=300_000)
LARGE = {
    "sort": [call(MATRIX), call(MATRIX, 0), call(x(200_000)), call(x(20_000, 12))],
    "topk": [call(MATRIX, 5), call(MATRIX, 100), call(MATRIX, 3, 0), call(x(4, 50_000), 50)],
    "median": [call(MATRIX), call(MATRIX, 0), call(MATRIX, 1)],
    "searchsorted": [call(SORTED, MATRIX), call(np.tile(SORTED, (300, 1)), MATRIX)],
    "bucketize": [call(MATRIX, SORTED[::100])],
    "bincount": [call(LABELS), call(LABELS, x(300_000))],
    "isin": [call(LABELS, LABELS[:3]), call(LABELS, LABELS[:500])],
    "unique": [call(LABELS), call(MATRIX, return_inverse=True), call(LABELS.reshape(-1, 30)[:5000, :3], dim=0)],
}

ROWS = [
    Row("argsort", argsort, SORTS, EXACT, [(call(x(2), 1), IndexError, "got 1")], order=0),
    Row(
        "sort",
        lambda a, dim=-1, descending=False, stable=True: ranked(a, range(a.shape[dim]), dim, descending),
        SORTS,
        EXACT,
    ),
    Row(
        "topk",
        lambda a, k, dim=-1, largest=True: ranked(a, range(k), dim, largest),
        [call(x(2, 5), 2), call(x(4, 2), 4, 0, False), call(x(40), 3), call(x(40, 1), 2, 0, False), call(x(3), 0)],
        EXACT[:2],
        [(call(x(3), 4), RuntimeError, "k=4")],
    ),
    Row("kthvalue", lambda a, k, dim=-1: ranked(a, k - 1, dim), [call(x(2, 5), 2), call(x(3, 2), 3, 0)], EXACT[:2]),
    Row("median", median, [call(x(2, 3)), call(x(2, 4), 1), call(x(5, 2), 0), call(WITH_NAN)], EXACT[:2]),
    Row(
        "quantile",
        lambda a, q, dim=None, interpolation="linear": np.quantile(a, q, dim, method=interpolation),
        [
            call(x(2, 3), 0.3),
            call(x(2, 6), np.array([0.25, 0.75]), 1),
            call(WITH_NAN[:1], 0.1, 1),
            *(call(x(6), 0.35, interpolation=how) for how in ("lower", "higher", "nearest", "midpoint")),
        ],
        ("float64",),
        [(call(x(3), 2), RuntimeError, "shares")],
    ),
    Row(
        "searchsorted",
        searchsorted,
        [
            call(edges, values, right=right)
            for edges in (EDGES, EDGES[0])
            for values in (x(2, 9), TIES, TIES[:, :1])
            for right in (False, True)
        ],
        EXACT,
        [(call(EDGES, x(3, 2)), RuntimeError, r"\(3, 2\)")],
        order=0,
    ),
    Row("bucketize", lambda a, edges: np.searchsorted(edges, a), [call(x(2, 3), EDGES[0])], EXACT, order=0),
    *(Row(name, np.argwhere, [call(TIES), call(x()), call(x(0, 2))], order=0) for name in ("nonzero", "argwhere")),
    Row("count_nonzero", np.count_nonzero, [call(TIES), call(TIES, 1), call(WITH_NAN, (0, 1))], order=0),
    Row(
        "bincount",
        np.bincount,
        [call(TIES[0]), call(TIES[0], minlength=5), call(TIES[1], x(4)), call(TIES[0, :0])],
        EXACT,
        [(call(-TIES[0]), RuntimeError, "negative"), (call(TIES), RuntimeError, r"\(2, 4\)")],
        order=0,
    ),
    Row("isin", np.isin, [call(TIES, x(3)), call(x(9), 1, invert=True)], ("int64",), order=0),
    Row(
        "unique",
        unique,
        [
            call(x(9)),
            call(x(0)),
            call(TIES, return_inverse=True, return_counts=True),
            call(np.tile(TIES, 2), dim=1, return_counts=True),
        ],
        EXACT,
        order=0,
    ),
    Row("unique_consecutive", unique_consecutive, [call(TIES, return_counts=True)], order=0),
]
for row in ROWS:
    row.large = LARGE.get(str(row), ())
