"""The LU and LDL factorisations, and the solutions, inverses and determinants that come of them."""

import math
from collections import namedtuple
from collections.abc import Sequence

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.linalg.checks import SINGULAR, check_info, check_matrices, check_system, identity, precise_op
from microtorch.linalg.triangular import left_divide, minus_outer, right_divide
from microtorch.ops.arguments import check_index, check_tensors
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.moving.arranging import adjoint
from microtorch.ops.moving.joining import cat
from microtorch.ops.recomputation import Optionals

__all__ = [
    "det", "inv", "inv_ex", "ldl_factor", "ldl_factor_ex", "ldl_solve", "lu", "lu_factor", "lu_factor_ex", "lu_solve",
    "slogdet", "solve", "solve_ex", "tensorinv", "tensorsolve",
]  # fmt: skip

LuFactors = namedtuple("LuFactors", "LU pivots")
LuResult = namedtuple("LuResult", "LU pivots info")
LuParts = namedtuple("LuParts", "P L U")
LdlFactors = namedtuple("LdlFactors", "LD pivots")
LdlResult = namedtuple("LdlResult", "LD pivots info")
SolveResult = namedtuple("SolveResult", "result info")
InverseResult = namedtuple("InverseResult", "inverse info")
SignAndLog = namedtuple("SignAndLog", "sign logabsdet")


def _signed_diagonal(backend: Backend, lu: Array, pivots: Array) -> Array:
    """Numbers whose product is the determinant. Each swap of rows changes its sign."""
    diagonal = lu.diagonal(0, -2, -1)
    return backend.xp.where(pivots == backend.xp.arange(1, lu.shape[-1] + 1), diagonal, -diagonal)


def _determinant(backend: Backend, a: Array, lu: Array, pivots: Array) -> Array:
    return backend.xp.asarray(_signed_diagonal(backend, lu, pivots).prod(-1) + 0)  # adding turns -0 into 0


def _sign_and_log(backend: Backend, a: Array, lu: Array, pivots: Array) -> tuple[Array, Array]:
    xp, factors = backend.xp, _signed_diagonal(backend, lu, pivots)
    sizes = abs(factors)
    signs = xp.sign(factors) if a.dtype.kind != "c" else factors / xp.where(sizes == 0, 1, sizes)
    return xp.asarray(signs.prod(-1) + 0), xp.asarray(xp.log(sizes).sum(-1))


_lu = Primitive("LuFactor", "lu_factor(a)")
_swap: Primitive = Primitive(
    "SwapRows", "swap_rows(b, pivots, undo)", inspects=True, b=lambda grad, pivots, undo: _swap(grad, pivots, not undo)
)
# These three compute from the factors of `a`, as constants. They take `a` itself only to give it its gradient.
_solve = Primitive("Solve", lambda backend, a, lu, pivots, b, adjoined: backend.lu_solve(lu, pivots, b, adjoined))
_det = Primitive("Det", _determinant)
_slogdet = Primitive("Slogdet", _sign_and_log, outputs=2)
_ldl = Primitive("LdlFactor", "ldl_factor(a, hermitian)")
_ldl_solve = Primitive("LdlSolve", "ldl_solve(packed, pivots, b, hermitian)", inspects=True)


@_lu.gradient("a")
def _(grad: Tensor, result: tuple[Tensor, ...]) -> Tensor:
    """The leading square is eliminated. Any rows below it are all of L, and any columns beside it all of U."""
    packed, k = adjoint(result[0]), min(grad._shape[-2:])
    square, below, beside = packed[..., :k, :k], grad[..., k:, :k], grad[..., :k, k:]
    of_square = grad[..., :k, :k]
    of_lower = of_square.tril(-1) + square.triu(1) @ of_square.tril(-1) - beside @ packed[..., k:, :k]
    of_upper = of_square.triu() @ square.tril() - packed[..., :k, k:] @ below
    inner = right_divide(of_lower.tril(-1) + of_upper.triu(), square, False)
    found = left_divide(square, cat([inner, beside], -1), True, True)
    found = cat([found, right_divide(below, square, False)], -2) if below._shape[-2] else found
    return _swap(found, result[1], True)


@_solve.gradient("a", "b")
def _(
    grad: Tensor, a: Tensor, lu: Tensor, pivots: Tensor, adjoined: bool, result: Tensor, needs: list[bool]
) -> Optionals:
    of_b = _solve(a, lu, pivots, grad, not adjoined)
    first, second = (result, of_b) if adjoined else (of_b, result)
    return minus_outer(first, second, a._shape) if needs[0] else None, of_b


def _inverse_adjoint(scale: Tensor, a: Tensor, lu: Tensor, pivots: Tensor) -> Tensor:
    return _solve(a, lu, pivots, identity(a._shape[-1], a), True) * scale[..., None, None]


@_det.gradient("a")
def _(grad: Tensor, a: Tensor, lu: Tensor, pivots: Tensor) -> Tensor:
    """The cofactors are continuous, so a singular matrix takes those of one that is a rounding error away."""
    if lu.numel():
        size = lu.triu().abs().amax((-2, -1))[..., None]
        nudge = where(size == 0, 1, size) * dtypes.finfo(size.dtype).eps
        lu = lu + where(lu.diagonal(0, -2, -1) == 0, nudge, 0).diag_embed()
    return _inverse_adjoint(grad * _det(a, lu, pivots).conj(), a, lu, pivots)


@_slogdet.gradient("a")
def _(grad: Optionals, a: Tensor, lu: Tensor, pivots: Tensor, result: tuple[Tensor, Tensor]) -> Tensor:
    scale = result[1].new_zeros(()) if grad[1] is None else grad[1]
    if grad[0] is not None and a.dtype.is_complex:
        scale = scale + 1j * (grad[0] * result[0].conj()).imag
    return _inverse_adjoint(scale, a, lu, pivots)


def factored(op: str, A: Tensor, pivot: bool, checked: bool) -> LuResult:
    check_matrices(op, A, square=False)
    if not pivot:
        raise NotImplementedError(f"{op}: not implemented without pivoting")
    result = LuResult(*_lu(A))
    if checked:
        check_info(result.info, op, SINGULAR)
    return result


def check_pivots(op: str, factors: Tensor, pivots: Tensor) -> None:
    check_index(op, pivots)
    if pivots._shape != (*factors._shape[:-2], min(factors._shape[-2:])):
        raise RuntimeError(f"{op}: {describe(pivots)} cannot be the pivots of {describe(factors)}")


def triangles(packed: Tensor) -> tuple[Tensor, Tensor]:
    k = min(packed._shape[-2:])
    lower = packed[..., :k].tril(-1)
    lower.diagonal(0, -2, -1).fill_(1)
    return lower, packed[..., :k, :].triu()


def permutation(packed: Tensor, pivots: Tensor) -> Tensor:
    return _swap(identity(packed._shape[-2], packed), pivots, True)


@precise_op()
def lu_factor(A: Tensor, *, pivot: bool = True) -> LuFactors:
    """Return `L` and `U` of `lu` in one matrix, and for each row the one that it was swapped with, counted from 1."""
    return LuFactors(*factored("linalg.lu_factor", A, pivot, True)[:2])


@precise_op()
def lu_factor_ex(A: Tensor, *, pivot: bool = True, check_errors: bool = False) -> LuResult:
    """Return `lu_factor`, and in place of an error the place of the first zero on the diagonal of `U`, or 0."""
    return factored("linalg.lu_factor_ex", A, pivot, check_errors)


@precise_op()
def lu(A: Tensor, *, pivot: bool = True) -> LuParts:
    """Return a permutation, a lower triangle with ones on its diagonal, and an upper one, whose product is `A`."""
    packed, pivots, _ = factored("linalg.lu", A, pivot, False)
    return LuParts(permutation(packed, pivots), *triangles(packed))


@precise_op()
def lu_solve(LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    """Return `solve(A, B)`, or with `adjoint` `solve(A.mH, B)`, from the result of `lu_factor(A)`."""
    check_system("linalg.lu_solve", LU, B, left)
    check_pivots("linalg.lu_solve", LU, pivots)
    packed, b = LU.conj() if adjoint else LU, B if left else B.mT
    if bool(adjoint) == bool(left):  # the system is that of the transpose
        x = _swap(left_divide(packed.mT, left_divide(packed.mT, b, False), True, True), pivots, True)
    else:
        x = left_divide(packed, left_divide(packed, _swap(b, pivots, False), False, True), True)
    return x if left else x.mT


def holds_vectors(op: str, A: Tensor, B: Tensor) -> bool:
    """Whether `B` is one vector, or has one for each matrix."""
    check_tensors(op, B=B)
    return B.ndim == 1 or B._shape == A._shape[:-1]


def _solution(op: str, A: Tensor, B: Tensor, left: bool, checked: bool) -> SolveResult:
    is_vectors = holds_vectors(op, A, B) and left
    B = B.unsqueeze(-1) if is_vectors else B
    check_system(op, A, B, left)
    packed, pivots, info = factored(op, A.detach(), True, checked)
    x = _solve(A, packed, pivots, B, False) if left else adjoint(_solve(A, packed, pivots, adjoint(B), True))
    return SolveResult(x.squeeze(-1) if is_vectors else x, info)


@precise_op()
def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """Solve `A @ X = B`, or without `left` `X @ A = B`. A `B` that is 1-D, or of shape `A.shape[:-1]`, is vectors."""
    return _solution("linalg.solve", A, B, left, True).result


@precise_op()
def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> SolveResult:
    """Return `solve`, and in place of an error the `info` of `lu_factor_ex`."""
    return _solution("linalg.solve_ex", A, B, left, check_errors)


def _inverse(op: str, A: Tensor, checked: bool) -> InverseResult:
    check_matrices(op, A)
    packed, pivots, info = factored(op, A.detach(), True, checked)
    return InverseResult(_solve(A, packed, pivots, identity(A._shape[-1], A), False), info)


@precise_op()
def inv(A: Tensor) -> Tensor:
    """Return the inverse of each matrix."""
    return _inverse("linalg.inv", A, True).inverse


@precise_op()
def inv_ex(A: Tensor, *, check_errors: bool = False) -> InverseResult:
    """Return `inv`, and in place of an error the `info` of `lu_factor_ex`."""
    return _inverse("linalg.inv_ex", A, check_errors)


@precise_op(is_method=True)
def det(A: Tensor) -> Tensor:
    """Return the determinant of each matrix."""
    check_matrices("linalg.det", A)
    return _det(A, *_lu(A.detach())[:2])


@precise_op(is_method=True)
def slogdet(A: Tensor) -> SignAndLog:
    """Return the sign of each determinant, and the logarithm of its magnitude."""
    check_matrices("linalg.slogdet", A)
    return SignAndLog(*_slogdet(A, *_lu(A.detach())[:2]))


def _as_square(op: str, A: Tensor, ind: int) -> Tensor:
    if (rows := math.prod(A._shape[:ind])) != math.prod(A._shape[ind:]):
        raise RuntimeError(f"{op}: the first {ind} dimensions of {describe(A)} must hold as much as the others")
    return A.reshape(rows, rows)


@precise_op()
def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """Return the inverse of `A` for `tensordot` over `ind` dimensions."""
    if ind < 1:
        raise RuntimeError(f"linalg.tensorinv: ind must be positive, not {ind}")
    return inv(_as_square("linalg.tensorinv", A, ind)).reshape(A._shape[ind:] + A._shape[:ind])


@precise_op()
def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """Solve `tensordot(A, X, X.ndim) = B`, after moving any `dims` of `A` to its end."""
    check_tensors("linalg.tensorsolve", B=B)
    A = A.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else A
    return solve(_as_square("linalg.tensorsolve", A, B.ndim), B.reshape(-1)).reshape(A._shape[B.ndim :])


@precise_op()
def ldl_factor_ex(A: Tensor, *, hermitian: bool = False, check_errors: bool = False) -> LdlResult:
    """Return `ldl_factor`, and in place of an error the place of the first zero on the diagonal of `D`, or 0."""
    check_matrices("linalg.ldl_factor", A)
    result = LdlResult(*_ldl(A, bool(hermitian)))
    if check_errors:
        check_info(result.info, "linalg.ldl_factor", SINGULAR)
    return result


@precise_op()
def ldl_factor(A: Tensor, *, hermitian: bool = False) -> LdlFactors:
    """Factor a symmetric or Hermitian matrix, which may be indefinite, in the form of LAPACK's `sytrf`."""
    return LdlFactors(*ldl_factor_ex(A, hermitian=hermitian, check_errors=True)[:2])


@precise_op()
def ldl_solve(LD: Tensor, pivots: Tensor, B: Tensor, *, hermitian: bool = False) -> Tensor:
    """Solve `A @ X = B` from the result of `ldl_factor(A)`. Neither function has a gradient."""
    check_system("linalg.ldl_solve", LD, B)
    check_pivots("linalg.ldl_solve", LD, pivots)
    return _ldl_solve(LD, pivots, B, bool(hermitian))


def _refuse() -> None:
    raise NotImplementedError("the LDL factorisation has no gradient; use linalg.solve")


_ldl.gradient("a")(_refuse)
_ldl_solve.gradient("packed", "b")(_refuse)
