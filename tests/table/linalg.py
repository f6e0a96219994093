"""Rows for `linalg` and its older spellings. Most first make a drawn matrix suit the op, in a differentiable way."""

import numpy as np
import scipy.linalg
from numpy import linalg

from table.row import Row, call, x

DTYPES = ("float64", "float32", "complex128")
SQUARE = [call(x(3, 3)), call(x(2, 2, 2)), call(x(0, 2, 2))]
ANY_SHAPE = [call(x(3, 2)), call(x(2, 2, 3))]
SYSTEMS = [call(x(3, 3), x(3, 2)), call(x(2, 1, 2, 2), x(2, 2, 1))]
NOT_SQUARE = [(call(x(2, 3)), RuntimeError, r"square.*\(2, 3\)"), (call(np.eye(2, dtype=int)), RuntimeError, "int64")]
MISMATCH = [(call(x(3, 3), x(2, 2)), RuntimeError, r"\(3, 3\).*\(2, 2\)")]


def h(a):
    return a.swapaxes(-1, -2).conj()


def eye_like(a):
    ones = np.eye(*a.shape[-2:])
    return ones if isinstance(a, np.ndarray) else a.new_tensor(ones)


def regular(a):
    """Well conditioned, with distinct eigenvalues and singular values."""
    return a / 4 + eye_like(a) * (1 + eye_like(a).sum(-2).cumsum(-1))


def definite(a):
    return regular((a + h(a)) / 2)


def shuffled(a):
    """Regular, but in need of pivoting."""
    return regular(a)[..., list(range(a.shape[-2]))[::-1], :]


def row(name, reference, samples, prepare=regular, finish=None, **options):
    """The op gets `prepare` of the first argument. `finish` leaves of its result only what is unique."""
    finish = finish or (lambda result: result)

    def function(library, a, *args, **kwargs):
        return finish(Row(name, None, ()).bind(library)(prepare(a), *args, **kwargs))

    def expected(a, *args, **kwargs):
        return finish(reference(prepare(a), *args, **kwargs))

    return Row(name, expected, samples, DTYPES, function=function, **options)


def each(function, *stacks):
    """A function of matrices with one result, for batches of one shape."""
    return np.array([function(*(a[i] for a in stacks)) for i in np.ndindex(stacks[0].shape[:-2])]).reshape(
        *stacks[0].shape[:-2], *np.shape(function(*(a[(0,) * (stacks[0].ndim - 2)] for a in stacks)))
    )


def solve(a, b, left=True):
    if b.shape == a.shape[:-1]:
        return linalg.solve(a, b[..., None])[..., 0]
    return linalg.solve(a, b) if left else b @ linalg.inv(a)


def solve_triangular(a, b, upper, left=True, unitriangular=False):
    a = np.triu(a, unitriangular) if upper else np.tril(a, -unitriangular)
    return solve(a + unitriangular * eye_like(a), b, left)


def lu_factor(a):
    return each(lambda m: scipy.linalg.lu_factor(m)[0], a), each(lambda m: scipy.linalg.lu_factor(m)[1] + 1, a)


def lu(a):
    return [each(lambda m, i=i: scipy.linalg.lu(m)[i], a) for i in range(3)]


def geqrf(a):
    packed, tau = linalg.qr(a, "raw")
    return packed.swapaxes(-1, -2), tau


def reflections(a, tau):
    product = np.eye(a.shape[-2])
    for i in range(tau.shape[-1]):
        v = (np.tril(a, -1) + eye_like(a))[..., i, None]
        product = product - product @ v * tau[..., i, None, None] @ h(v)
    return product


def householder_product(a, tau):
    return reflections(a, tau)[..., : a.shape[-1]]


def ormqr(a, tau, other, left=True, transpose=False):
    q = h(reflections(a, tau)) if transpose else reflections(a, tau)
    return q @ other if left else other @ q


def with_info(reference):
    def extended(a, *args):
        result = reference(a, *args)
        return *(result if isinstance(result, tuple) else [result]), np.zeros(a.shape[:-2])

    return extended


def moments(values, vectors):
    """What depends on neither the order nor the phases of eigenvectors."""
    return (values**2).sum(-1), (abs(vectors) ** 2 * values[..., None, :]).sum(-1)


def without_phases(parts):
    u, s, vh = parts
    return s, u[..., : s.shape[-1]] @ vh[..., : s.shape[-1], :], abs(u[..., : s.shape[-1]]) ** 2


def through(name, factor, compose, reference, samples, prepare=shuffled, **options):
    """For an op that takes the result of another. `compose(op, factors, *args)` calls it."""

    def function(library, a, *args, **kwargs):
        first, second = (Row(each, None, ()).bind(library) for each in (factor, name))
        return compose(second, first(prepare(a)), *args, **kwargs)

    return Row(
        name, lambda a, *args, **kw: reference(prepare(a), *args, **kw), samples, DTYPES, function=function, **options
    )


def as_given(a):
    return a


UPPER = [*SQUARE, call(x(3, 3), upper=True)]
REFLECTIONS = [call(x(3, 2), x(2)), call(x(2, 3, 3), x(2, 1))]
POWERS = [call(x(2, 2, 2), n) for n in (-2, 0, 1, 5)]
ROWS = [
    *(row(name, linalg.cholesky, UPPER, definite) for name in ("linalg.cholesky", "cholesky")),
    row("linalg.cholesky_ex", with_info(linalg.cholesky), SQUARE[:1], definite),
    through("cholesky_solve", "linalg.cholesky", lambda op, factor, b: op(b, factor), solve, SYSTEMS, definite),
    through("cholesky_inverse", "linalg.cholesky", lambda op, factor: op(factor), linalg.inv, SQUARE, definite),
    row(
        "linalg.solve_triangular",
        solve_triangular,
        [
            call(x(3, 3), x(3, 1), upper=True),
            call(x(2, 2), x(2, 2, 2), upper=False, unitriangular=True),
            call(x(2, 2, 2), x(1, 2), upper=True, left=False),
        ],
    ),
    row(
        "linalg.solve",
        solve,
        [*SYSTEMS, call(x(2, 2, 2), x(2, 2)), call(x(2, 2), x(3, 2), left=False)],
        shuffled,
        bad=MISMATCH,
    ),
    row("linalg.solve_ex", with_info(solve), SYSTEMS[:1]),
    *(row(name, linalg.inv, SQUARE, shuffled) for name in ("linalg.inv", "inverse")),
    row("linalg.inv_ex", with_info(linalg.inv), SQUARE[:1]),
    Row("linalg.det", linalg.det, SQUARE[:2], DTYPES, NOT_SQUARE),
    row("linalg.slogdet", linalg.slogdet, SQUARE, shuffled),
    row("logdet", lambda a: np.log(linalg.det(a)), SQUARE[:2]),
    *(row(name, lu_factor, ANY_SHAPE, shuffled) for name in ("linalg.lu_factor", "lu")),
    row("linalg.lu_factor_ex", with_info(lu_factor), SQUARE[:1], shuffled),
    row("linalg.lu", lu, ANY_SHAPE, shuffled),
    through("lu_unpack", "linalg.lu_factor", lambda op, factors: op(*factors), lu, SQUARE[:1]),
    through("lu_solve", "linalg.lu_factor", lambda op, factors, b: op(b, *factors), solve, SYSTEMS[:1]),
    through(
        "linalg.lu_solve",
        "linalg.lu_factor",
        lambda op, factors, b, **options: op(*factors, b, **options),
        lambda a, b, left, adjoint: solve(h(a) if adjoint else a, b, left),
        [call(x(2, 2), x(2, 2), left=left, adjoint=adjoint) for left in (True, False) for adjoint in (True, False)],
    ),
    through(
        "linalg.ldl_solve",
        "linalg.ldl_factor",
        lambda op, factors, b: op(*factors, b),
        solve,
        SYSTEMS,
        lambda a: shuffled(a) + shuffled(a).swapaxes(-1, -2),
        in_pytorch=False,  # which crashes on it under autocast
        order=0,
    ),
    row("linalg.tensorinv", lambda a, ind: linalg.tensorinv(a, ind), [call(x(3, 3), 1)]),
    row("linalg.tensorsolve", linalg.tensorsolve, [call(x(4, 4), x(2, 2))], lambda a: regular(a).reshape(2, 2, 4)),
    row("linalg.qr", linalg.qr, [*ANY_SHAPE, call(x(2, 2), "complete")]),
    row("qr", linalg.qr, ANY_SHAPE[:1]),
    row("geqrf", geqrf, ANY_SHAPE, order=0),
    *(Row(name, householder_product, REFLECTIONS, DTYPES) for name in ("linalg.householder_product", "orgqr")),
    Row("ormqr", ormqr, [call(x(3, 2), x(2), x(3, 1)), call(x(2, 2), x(2), x(1, 2), False, True)], DTYPES),
    row("linalg.eigh", linalg.eigh, SQUARE, definite, lambda parts: (parts[0], abs(parts[1]) ** 2)),
    row("linalg.eigvalsh", linalg.eigvalsh, [*SQUARE, call(x(3, 3), "U")], definite),
    row("linalg.eig", linalg.eig, SQUARE, shuffled, lambda parts: moments(*parts)),
    row("linalg.eigvals", linalg.eigvals, SQUARE, as_given, lambda values: (values**3).sum(-1)),
    row("linalg.svd", linalg.svd, [*ANY_SHAPE, call(x(3, 2), False)], finish=without_phases),
    row(
        "svd",
        lambda a: (lambda u, s, vh: (u, s, h(vh)))(*linalg.svd(a, False)),
        ANY_SHAPE[:1],
        finish=lambda parts: without_phases((*parts[:2], h(parts[2]))),
    ),
    row("linalg.svdvals", linalg.svdvals, [*ANY_SHAPE, call(x(0, 2))]),
    *(row(name, linalg.pinv, ANY_SHAPE) for name in ("linalg.pinv", "pinverse")),
    row(
        "linalg.pinv",
        linalg.pinv,
        [call(x(3, 2), 1e-5)],
        lambda a: regular(a)[:, :1] * h(regular(a))[1:],
        variant="singular",
    ),
    row("linalg.matrix_rank", linalg.matrix_rank, [call(x(2, 3, 2), 1e-3)], lambda a: a @ h(a), order=0),
    row(
        "linalg.lstsq",
        lambda a, b, driver: [linalg.lstsq(a, b)[0]],
        [call(x(3, 2), x(3, 2), driver="gels"), call(x(2, 3), x(2), driver="gelsd")],
        finish=lambda parts: parts[0],
    ),
    row("linalg.cond", linalg.cond, [call(x(3, 2)), call(x(2, 2), -2)]),
    row(
        "linalg.cond", linalg.cond, [call(x(2, 2, 2), "fro")], in_pytorch=False, variant="inverting"
    ),  # no gradient there
    row(
        "linalg.matrix_norm",
        lambda a, p: linalg.matrix_norm(a, ord=p),
        [call(x(2, 3), 2), call(x(2, 3, 2), -2)],
        variant="spectral",
    ),
    Row("linalg.matrix_exp", scipy.linalg.expm, [call(x(3, 3)), call(x(2, 2, 2, low=-0.1, high=0.1))], DTYPES),
    row("linalg.matrix_power", linalg.matrix_power, POWERS),
    Row("linalg.multi_dot", linalg.multi_dot, [call([x(2), x(2, 3), x(3, 1), x(1, 2)]), call([x(2, 3), x(3)])], DTYPES),
    Row("chain_matmul", lambda *all: linalg.multi_dot(all), [call(x(2, 3), x(3, 1), x(1, 2))], DTYPES),
    Row(
        "linalg.cross", np.cross, [call(x(2, 3), x(1, 3))], (*DTYPES, "int64"), [(call(x(2), x(2)), RuntimeError, "3")]
    ),
    Row("cross", lambda a, b: np.cross(a, b, axis=0), [call(x(3, 2), x(3, 2))], DTYPES),
    Row("linalg.vecdot", np.vecdot, [call(x(2, 3), x(3))], DTYPES),
    Row("linalg.vander", lambda a, N: np.vander(a, N, True), [call(x(3), N=4)], DTYPES),
    Row("linalg.diagonal", linalg.diagonal, [call(x(2, 2, 3), offset=1)], DTYPES),
]
