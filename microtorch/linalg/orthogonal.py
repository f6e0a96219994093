"""The QR factorisation, and products of Householder reflections."""

from collections import namedtuple

from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.linalg.checks import check_matrices, identity, precise_op
from microtorch.linalg.triangular import left_divide, right_divide
from microtorch.ops.arguments import check_one_dtype
from microtorch.ops.moving.arranging import adjoint
from microtorch.ops.moving.joining import cat
from microtorch.ops.moving.mutation import is_differentiated
from microtorch.ops.recomputation import Optionals

__all__ = ["householder_product", "qr"]

QrParts = namedtuple("QrParts", "Q R")

_qr = Primitive("Qr", "qr(a, complete)", outputs=2)
reflectors = Primitive("Geqrf", "reflectors(a)", outputs=2)


@reflectors.gradient("a")
def _() -> None:
    raise NotImplementedError("geqrf has no gradient; use linalg.qr")


@_qr.gradient("a")
def _(grad: Optionals, result: tuple[Tensor, Tensor]) -> Tensor:
    """`Q` depends only on the leading columns of a wide matrix, and the others are `Q` times those of `R`."""
    (q, r), k = result, result[0]._shape[-1]
    if k > r._shape[-1]:
        raise RuntimeError("linalg.qr: the complete factors of a tall matrix are not unique, and have no gradient")
    of_q, of_r = (x.new_zeros(x._shape) if each is None else each for each, x in zip(grad, result))
    is_wide = k < r._shape[-1]
    of_q = of_q + q @ (r[..., k:] @ adjoint(of_r[..., k:])) if is_wide else of_q
    inner = r[..., :k] @ adjoint(of_r[..., :k]) - adjoint(of_q) @ q
    inner = inner.tril(-1) + adjoint(inner.tril(-1)) + inner.diagonal(0, -2, -1).real.diag_embed()
    leading = right_divide(of_q + q @ inner, adjoint(r[..., :k]), False)
    return cat([leading, q @ of_r[..., k:]], -1) if is_wide else leading


@precise_op()
def qr(A: Tensor, mode: str = "reduced") -> QrParts:
    """Return `Q` with orthonormal columns and an upper triangular `R`, whose product is `A`.

    `Q` is square in mode "complete", and empty in mode "r".
    """
    check_matrices("linalg.qr", A, square=False)
    if mode not in ("reduced", "complete", "r"):
        raise RuntimeError(f"linalg.qr: mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    if mode != "r":
        return QrParts(*_qr(A, mode == "complete"))
    r = _qr(A, False)[1] if is_differentiated(A) else reflectors(A)[0][..., : A._shape[-1], :].triu()
    return QrParts(A.new_empty(0), r)


def reflected(op: str, packed: Tensor, tau: Tensor, x: Tensor | None, adjoined: bool = False) -> Tensor:
    """`Q @ x` or `Q.mH @ x`, where `Q` is the product of the reflections. Without `x`, the leading columns of `Q`.

    With their vectors as the columns of `V`, that product is `1 - V @ T @ V.mH` for a small triangle `T`.
    """
    check_matrices(op, packed, square=False)
    check_one_dtype(op, packed, tau)
    m, n = packed._shape[-2:]
    if tau._shape[:-1] != packed._shape[:-2] or not tau.ndim or tau._shape[-1] > min(m, n) or (x is None and n > m):
        raise RuntimeError(f"{op}: {describe(packed)} and {describe(tau)} do not describe reflections")
    x = identity(m, packed, n) if x is None else x
    v = packed[..., : tau._shape[-1]].tril(-1) + identity(m, packed, tau._shape[-1])
    scaled = (tau.conj() if adjoined else tau)[..., None] * adjoint(v)
    return x - v @ left_divide(scaled @ v, scaled @ x, not adjoined, True)


@precise_op()
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """Return the leading columns of the product of the reflections that `geqrf` describes."""
    return reflected("linalg.householder_product", A, tau, None)
