"""Eigenvalues and singular values, and the ranks, pseudo-inverses and least squares that come of them."""

import math
from collections import namedtuple
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.linalg.checks import check_matrices, check_system, identity, precise_op, report
from microtorch.linalg.elimination import holds_vectors, solve_ex
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.moving.arranging import adjoint
from microtorch.ops.moving.mutation import is_differentiated

__all__ = ["eig", "eigh", "eigvals", "eigvalsh", "lstsq", "matrix_rank", "pinv", "svd", "svdvals"]

Eigensystem = namedtuple("Eigensystem", "eigenvalues eigenvectors")
SvdParts = namedtuple("SvdParts", "U S Vh")
LeastSquares = namedtuple("LeastSquares", "solution residuals rank singular_values")
Tolerance = float | Tensor | None


def _iterated(backend: Backend, method: Any, a: Array, op: str, *settings: bool) -> tuple[Array, ...]:
    """LAPACK may never return from a matrix that is not finite."""
    report(backend, ~backend.xp.isfinite(a).all((-2, -1)), op, "holds an infinity or NaN")
    *parts, info = method(a, *settings)
    report(backend, info, op, "is one on which the iteration did not converge")
    return tuple(parts)


def _hermitian_eigensystem(backend: Backend, a: Array, op: str, vectors: bool) -> tuple[Array, ...]:
    return _iterated(backend, backend.eigh, backend.triangle(a, 0, True), op, vectors)


def _eigensystem(backend: Backend, a: Array, op: str, vectors: bool) -> tuple[Array, ...]:
    return _iterated(backend, backend.eig, a, op, vectors)


def _singular_system(backend: Backend, a: Array, op: str, complete: bool, vectors: bool) -> tuple[Array, ...]:
    if a.size:
        return _iterated(backend, backend.svd, a, op, complete, vectors)
    xp, (*batch, m, n) = backend.xp, a.shape
    sides = (m, m if complete else min(m, n)), (n if complete else min(m, n), n)
    u, vh = (xp.broadcast_to(xp.eye(*side, dtype=a.dtype), (*batch, *side)).copy() for side in sides)
    return u, xp.empty((*batch, min(m, n)), a.real.dtype), vh


def _no_turning(backend: Backend, turning: Array, scale: Array) -> None:
    if (abs(turning) > 1e-2 * (1 + scale)).any():
        raise RuntimeError(
            "complex eigenvectors and singular vectors have arbitrary phases, on which this loss depends"
        )


_eigh = Primitive("Eigh", _hermitian_eigensystem, outputs=2, inspects=True)
_eig = Primitive("Eig", _eigensystem, outputs=2, inspects=True)
_svd = Primitive("Svd", _singular_system, outputs=3, inspects=True)
_check_turning = Primitive("CheckPhases", _no_turning, inspects=True)
_pinv = Primitive("Pinv", lambda backend, a, value: backend.copy(value))  # `a` is there to take the gradient


def _check_phases(overlaps: Tensor) -> None:
    """Refuse a gradient that would turn a vector's phase. `overlaps` is the vectors' adjoint times their gradient."""
    if overlaps.dtype.is_complex and overlaps.numel():
        _check_turning(overlaps.diagonal(0, -2, -1).imag, overlaps.abs().amax(-2))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """Each element over its column's value less its row's, and zeros on the diagonal."""
    apart = identity(values._shape[-1], values) == 0
    return where(apart, x, 0) / where(apart, values[..., None, :] - values[..., None], 1)


def _plus_diagonal(x: Tensor, diagonal: Tensor | None) -> Tensor:
    return x if diagonal is None else x + diagonal.diag_embed()


@_eigh.gradient("a")
def _(grad: tuple[Any, Any], result: tuple[Tensor, Tensor]) -> Tensor:
    values, v = result
    if grad[1] is None:
        return v * grad[0][..., None, :] @ adjoint(v)
    _check_phases(overlaps := adjoint(v) @ grad[1])
    return v @ _plus_diagonal(_over_gaps((overlaps - adjoint(overlaps)) / 2, values), grad[0]) @ adjoint(v)


@_eig.gradient("a")
def _(grad: tuple[Any, Any], result: tuple[Tensor, Tensor]) -> Tensor:
    values, v = result
    if grad[1] is None:
        return solve_ex(adjoint(v), grad[0][..., None] * adjoint(v)).result
    _check_phases(overlaps := adjoint(v) @ grad[1])
    overlaps = overlaps - adjoint(v) @ v * overlaps.diagonal(0, -2, -1).real[..., None, :]  # the vectors keep length 1
    return solve_ex(adjoint(v), _plus_diagonal(_over_gaps(overlaps, values.conj()), grad[0]) @ adjoint(v)).result


@_svd.gradient("a")
def _(grad: tuple[Any, ...], result: tuple[Tensor, ...]) -> Tensor:
    """The vectors past the last singular value are arbitrary, and take no part."""
    s, k = result[1], result[1]._shape[-1]
    u, v = result[0][..., :k], adjoint(result[2][..., :k, :])
    if grad[0] is None and grad[2] is None:
        return u * grad[1][..., None, :] @ adjoint(v)
    of_u = u.new_zeros(u._shape) if grad[0] is None else grad[0][..., :k]
    of_v = v.new_zeros(v._shape) if grad[2] is None else adjoint(grad[2][..., :k, :])
    left, right, row = adjoint(u) @ of_u, adjoint(v) @ of_v, s[..., None, :]
    _check_phases(left + right)
    inner = _over_gaps((left - adjoint(left)) * row + row.mT * (right - adjoint(right)), s * s)
    if u.dtype.is_complex:
        inner = _plus_diagonal(inner, 0.5j * (left - right).diagonal(0, -2, -1).imag / s)
    found = u @ _plus_diagonal(inner, grad[1])
    if u._shape[-2] > k and grad[0] is not None:  # the part of a gradient that leads out of the vectors' span
        found = found + (of_u - u @ left) / row
    found = found @ adjoint(v)
    return found + u @ adjoint((of_v - v @ right) / row) if v._shape[-2] > k and grad[2] is not None else found


@_pinv.gradient("a")
def _(grad: Tensor, a: Tensor, result: Tensor) -> Tensor:
    """It holds while the rank stays the same, even where singular values repeat."""
    if is_wide := a._shape[-2] < a._shape[-1]:  # so that no product is larger than `a`
        grad, a, result = grad.mT, a.mT, result.mT
    x, outward, inward = adjoint(result), adjoint(grad) @ (result @ adjoint(result)), result @ adjoint(grad)
    found = outward - a @ (result @ outward) + x @ (inward - inward @ (result @ a) - grad @ x)
    return found.mT if is_wide else found


def _hermitian(op: str, A: Tensor, UPLO: str, vectors: bool) -> Eigensystem:
    check_matrices(op, A)
    if UPLO not in ("L", "l", "U", "u"):
        raise RuntimeError(f"{op}: UPLO must be 'L' or 'U', not {UPLO!r}")
    return Eigensystem(*_eigh(A if UPLO in "Ll" else adjoint(A), op, vectors))


@precise_op()
def eigh(A: Tensor, UPLO: str = "L") -> Eigensystem:
    """Return a Hermitian matrix's ascending eigenvalues, and its eigenvectors as columns. One triangle is read."""
    return _hermitian("linalg.eigh", A, UPLO, True)


@precise_op()
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """Return the eigenvalues of `eigh`. Their gradient is finite even where they repeat."""
    return _hermitian("linalg.eigvalsh", A, UPLO, is_differentiated(A)).eigenvalues


@precise_op()
def eig(A: Tensor) -> Eigensystem:
    """Return the eigenvalues, and eigenvectors of length 1 as columns. Both are complex."""
    check_matrices("linalg.eig", A)
    return Eigensystem(*_eig(A, "linalg.eig", True))


@precise_op()
def eigvals(A: Tensor) -> Tensor:
    """Return the eigenvalues of `eig`."""
    check_matrices("linalg.eigvals", A)
    return _eig(A, "linalg.eigvals", is_differentiated(A))[0]


def _singular(op: str, A: Tensor, complete: bool, vectors: bool, driver: str | None = None) -> SvdParts:
    check_matrices(op, A, square=False)
    if driver is not None and (A.is_cpu or driver not in ("gesvd", "gesvdj", "gesvda")):
        raise RuntimeError(f"{op}: there is no driver {driver!r} on {A.device}")
    return SvdParts(*_svd(A, op, complete, vectors))


@precise_op()
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SvdParts:
    """Return `U`, the descending singular values `S`, and `Vh`. With `full_matrices`, `U` and `Vh` are square."""
    return _singular("linalg.svd", A, bool(full_matrices), True, driver)


@precise_op()
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """Return the singular values of `svd`. Their gradient is finite even where they repeat."""
    return _singular("linalg.svdvals", A, False, is_differentiated(A), driver).S


def _significant(A: Tensor, values: Tensor, atol: Tolerance, rtol: Tolerance) -> Tensor:
    """Which singular values or eigenvalues count as more than zero."""
    sizes = values.abs()
    floor, share = (x.detach()[..., None] if isinstance(x, Tensor) else x for x in (atol, rtol))
    floor = 0 if floor is None else floor
    if share is None:
        share = (floor <= 0) * (dtypes.finfo(sizes.dtype).eps * max(A._shape[-2:]))
    return (sizes > floor) & (sizes > share * sizes.amax(-1, True)) if sizes.numel() else sizes > 0


def _pseudo_inverse(op: str, A: Tensor, atol: Tolerance, rtol: Tolerance, hermitian: bool) -> tuple[Tensor, ...]:
    """With it come the singular values, and which of them were kept."""
    if hermitian:
        values, u = _hermitian(op, A.detach(), "L", True)
    else:
        u, values, vh = _singular(op, A.detach(), False, True)
    kept = _significant(A, values, atol, rtol)
    found = (u if hermitian else adjoint(vh)) / where(kept, values, math.inf)[..., None, :] @ adjoint(u)
    return _pinv(A, found), values, kept


@precise_op()
def pinv(
    A: Tensor, rcond: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """Return the pseudo-inverse, with the singular values that `matrix_rank` counts. `rcond` is `rtol`'s older name."""
    if rcond is not None and (atol is not None or rtol is not None):
        raise TypeError("linalg.pinv: give rcond, or atol and rtol, not both")
    return _pseudo_inverse("linalg.pinv", A, atol, rtol if rcond is None else rcond, hermitian)[0]


@precise_op()
def matrix_rank(
    A: Tensor, tol: Tolerance = None, hermitian: bool = False, *, atol: Tolerance = None, rtol: Tolerance = None
) -> Tensor:
    """Count the singular values above both `atol` and `rtol` times the largest. `tol` is an `atol` with `rtol=0`.

    Unless `atol` is positive, `rtol` is by default the dtype's `eps` times the longer side.
    """
    op, A = "linalg.matrix_rank", A.detach()
    if tol is not None and (atol is not None or rtol is not None):
        raise TypeError(f"{op}: give tol, or atol and rtol, not both")
    values = _hermitian(op, A, "L", False).eigenvalues if hermitian else _singular(op, A, False, False).S
    return _significant(A, values, *((atol, rtol) if tol is None else (tol, 0))).sum(-1)


@precise_op()
def lstsq(A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None) -> LeastSquares:
    """Return the shortest `X` that minimises the norm of `A @ X - B`.

    `driver` decides which other parts are not empty: "gelsy" gives the rank, "gels" gives a tall system's squared
    residuals and takes no `rcond`, and "gelsd" and "gelss" give both, and the singular values.
    """
    op, driver = "linalg.lstsq", (driver or ("gelsy" if A.is_cpu else "gels")).lower()
    if driver not in ("gels", "gelsy", "gelsd", "gelss"):
        raise RuntimeError(f"{op}: driver must be 'gels', 'gelsy', 'gelsd' or 'gelss', not {driver!r}")
    is_vectors = holds_vectors(op, A, B)
    B = B.unsqueeze(-1) if is_vectors else B
    check_system(op, A, B, square=False)
    if driver == "gels" or (rcond or 0) < 0:  # these drop only the singular values that are lost in rounding
        rcond = dtypes.finfo(A.dtype.to_real()).eps
    inverse, values, kept = _pseudo_inverse(op, A, None, rcond, False)
    x, nothing, has_values = inverse @ B, values.new_empty(0), driver in ("gelsd", "gelss")
    has_residuals = A._shape[-2] > A._shape[-1] and (driver == "gels" or (has_values and bool(kept.all())))
    return LeastSquares(
        x.squeeze(-1) if is_vectors else x,
        (A @ x - B).abs().square().sum(-2) if has_residuals else x.real.flatten()[:0].clone(),
        nothing.long() if driver == "gels" else kept.sum(-1).expand(x._shape[:-2]).clone(),
        values.expand(*x._shape[:-2], -1).clone() if has_values else nothing,
    )
