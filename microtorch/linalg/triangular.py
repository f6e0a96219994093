"""Triangular systems, and the Cholesky factorisation."""

from collections import namedtuple

from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.linalg.checks import check_info, check_matrices, check_system, precise_op
from microtorch.ops.arguments import Shape
from microtorch.ops.moving.arranging import adjoint
from microtorch.ops.multiplying import MATMUL

__all__ = ["cholesky", "cholesky_ex", "solve_triangular"]

CholeskyResult = namedtuple("CholeskyResult", "L info")
INDEFINITE = "is not positive definite: its leading minor of order {} is not positive"

_cholesky = Primitive("Cholesky", "cholesky(a)")
_solve = Primitive("SolveTriangular", "solve_triangular(a, b, upper, unit)")


def left_divide(a: Tensor, b: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """`inv(a) @ b`, for a triangle of `a`."""
    return _solve(a, b, bool(upper), bool(unit))


def right_divide(b: Tensor, a: Tensor, upper: bool, unit: bool = False) -> Tensor:
    """`b @ inv(a)`, for a triangle of `a`."""
    return left_divide(a.mT, b.mT, not upper, unit).mT


def minus_outer(x: Tensor, y: Tensor, shape: Shape) -> Tensor:
    """`-x @ y.mH`, summed within the product down to this shape."""
    return MATMUL(x, y.conj(), None, -1, 1, False, True, shape[:-2])


@_solve.gradient("a", "b")
def _(grad: Tensor, a: Tensor, result: Tensor, upper: bool, unit: bool, needs: list[bool]) -> list[Tensor | None]:
    of_b = _solve(adjoint(a), grad, not upper, unit)
    if not needs[0]:
        return [None, of_b]
    of_a = minus_outer(of_b, result, a._shape)
    return [of_a.triu(int(unit)) if upper else of_a.tril(-int(unit)), of_b]


@_cholesky.gradient("a")
def _(grad: Tensor, result: tuple[Tensor, Tensor]) -> Tensor:
    """That among Hermitian matrices, so it is Hermitian too."""
    upper = adjoint(result[0])
    half = (upper @ grad).tril()
    half.diagonal(0, -2, -1).mul_(0.5)
    half = left_divide(upper, right_divide(half, result[0], False), True)
    return adjoint(half).lerp(half, 0.5)


@precise_op()
def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    """Solve `A @ X = B`, or without `left` `X @ A = B`, reading only the triangle of `A` that `upper` names.

    With `unitriangular` the diagonal is taken as ones. A zero on it gives infinities or NaN, and no error.
    """
    check_system("linalg.solve_triangular", A, B, left)
    return left_divide(A, B, upper, unitriangular) if left else right_divide(B, A, upper, unitriangular)


def _factored(op: str, A: Tensor, upper: bool, checked: bool) -> CholeskyResult:
    check_matrices(op, A)
    factor, info = _cholesky(A.mT if upper else A)
    if checked:
        check_info(info, op, INDEFINITE)
    return CholeskyResult(factor.mT if upper else factor, info)


@precise_op()
def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """Return the lower triangular `L` with `L @ L.mH == A`, or with `upper` its adjoint. Only that triangle is read."""
    return _factored("linalg.cholesky", A, upper, True).L


@precise_op()
def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CholeskyResult:
    """Return `cholesky`, and in place of an error the order of the first leading minor that is not positive, or 0."""
    return _factored("linalg.cholesky_ex", A, upper, check_errors)
