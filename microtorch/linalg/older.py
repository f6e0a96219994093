"""The spellings that came before `linalg`, which are functions of `microtorch` and methods of Tensor."""

import math
from collections import namedtuple

from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.linalg import elimination, orthogonal, products, spectra, triangular
from microtorch.linalg.checks import (
    SINGULAR,
    check_info,
    check_matrices,
    check_system,
    identity,
    precise_op,
)
from microtorch.linalg.elimination import LuParts, det, slogdet
from microtorch.linalg.orthogonal import QrParts
from microtorch.linalg.products import matrix_exp, matrix_power
from microtorch.linalg.triangular import left_divide
from microtorch.ops.arguments import check_one_dtype
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.sampling import randn
from microtorch.ops.moving.arranging import adjoint

__all__ = [
    "chain_matmul", "cholesky", "cholesky_inverse", "cholesky_solve", "cross", "det", "geqrf", "inverse", "logdet",
    "lu", "lu_solve", "lu_unpack", "matrix_exp", "matrix_power", "orgqr", "ormqr", "pca_lowrank", "pinverse", "qr",
    "slogdet", "svd", "svd_lowrank",
]  # fmt: skip

Reflections = namedtuple("Reflections", "a tau")
SvdWithV = namedtuple("SvdWithV", "U S V")

_first_zero = Primitive("FirstZero", lambda backend, x: backend.first_true(x == 0))


@op()
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """Return `linalg.cholesky`."""
    return triangular.cholesky(input, upper=upper)


@precise_op(is_method=True)
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """Solve `A @ X = input`, where `input2` is the Cholesky factor of `A`."""
    check_system("cholesky_solve", input2, input)
    first, second = (adjoint(input2), input2) if upper else (input2, adjoint(input2))
    return left_divide(second, left_divide(first, input, False), True)


@precise_op(is_method=True)
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """Return the inverse of the matrix whose Cholesky factor this is."""
    check_matrices("cholesky_inverse", input)
    check_info(_first_zero(input.diagonal(0, -2, -1)), "cholesky_inverse", SINGULAR)
    root = left_divide(adjoint(input) if upper else input, identity(input._shape[-1], input), False)
    return adjoint(root) @ root


@op()
def inverse(input: Tensor) -> Tensor:
    """Return `linalg.inv`."""
    return elimination.inv(input)


@op()
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """Return `linalg.pinv`."""
    return spectra.pinv(input, rcond)


@op()
def logdet(input: Tensor) -> Tensor:
    """Return the logarithm of each determinant, which is NaN for a negative real one."""
    sign, size = slogdet(input)
    return sign.log() + size if input.dtype.is_complex else where(sign < 0, math.nan, size)


@precise_op(is_method=True)
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """Return `linalg.lu_factor`, or with `get_infos` `linalg.lu_factor_ex`."""
    return elimination.factored("lu", A, pivot, not get_infos)[: 3 if get_infos else 2]


@op()
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """Return `linalg.lu_solve(LU_data, LU_pivots, input)`."""
    return elimination.lu_solve(LU_data, LU_pivots, input)


@precise_op()
def lu_unpack(LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True) -> LuParts:
    """Return `linalg.lu` from the result of `linalg.lu_factor`. A part that is not asked for is empty."""
    check_matrices("lu_unpack", LU_data, square=False)
    if unpack_pivots:
        elimination.check_pivots("lu_unpack", LU_data, LU_pivots)
    order = elimination.permutation(LU_data, LU_pivots) if unpack_pivots else LU_data.new_empty(0)
    return LuParts(order, *(elimination.triangles(LU_data) if unpack_data else LU_data.new_empty(2, 0)))


@op()
def qr(input: Tensor, some: bool = True) -> QrParts:
    """Return `linalg.qr`, reduced or else complete."""
    return orthogonal.qr(input, "reduced" if some else "complete")


@precise_op(is_method=True)
def geqrf(input: Tensor) -> Reflections:
    """Return `R` of `qr` with the vectors of Householder reflections below its diagonal, and their scales."""
    check_matrices("geqrf", input, square=False)
    return Reflections(*orthogonal.reflectors(input))


@op()
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """Return `linalg.householder_product`."""
    return orthogonal.householder_product(input, input2)


@precise_op(is_method=True)
def ormqr(input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False) -> Tensor:
    """Multiply `input3` by the `Q` that a result of `geqrf` describes, or with `transpose` by its adjoint."""
    check_one_dtype("ormqr", input, input3)
    x = orthogonal.reflected("ormqr", input, input2, input3 if left else adjoint(input3), bool(transpose) == bool(left))
    return x if left else adjoint(x)


@op()
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SvdWithV:
    """Return `linalg.svd`, but with `V` for `Vh`. Without `compute_uv`, `U` and `V` are squares of zeros."""
    if compute_uv:
        u, s, vh = spectra.svd(input, not some)
        return SvdWithV(u, s, adjoint(vh))
    s = spectra.svdvals(input)
    u, v = (input.new_zeros(*input._shape[:-2], side, side) for side in input._shape[-2:])
    return SvdWithV(u, s, v)


@precise_op()
def svd_lowrank(A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None) -> tuple[Tensor, ...]:
    """Approximate the leading `q` parts of `svd(A - M)` by `niter` steps from random vectors. `A` may be sparse."""
    if A.ndim < 2:
        raise RuntimeError(f"svd_lowrank: expected a matrix or a batch of them, got {describe(A)}")
    shift = M if M is None or M._shape[-2:] == (1, A._shape[-1]) else M.expand(A._shape)

    def times(x: Tensor, adjoined: bool = False) -> Tensor:
        product = (A.transpose(-2, -1).conj() if adjoined else A) @ x
        if shift is None:
            return product
        x = x.sum(-2, True) if adjoined and shift._shape[-2] == 1 else x  # one row stands for all
        return product - (adjoint(shift) if adjoined else shift) @ x

    count = min(6 if q is None else q, *A._shape[-2:])
    basis = orthogonal.qr(times(randn(A._shape[-1], count, dtype=A.dtype, device=A.device))).Q
    for _ in range(2 if niter is None else niter):
        basis = orthogonal.qr(times(orthogonal.qr(times(basis, True)).Q)).Q
    v, s, uh = spectra.svd(times(basis, True), False)
    return basis @ adjoint(uh), s, v


@precise_op()
def pca_lowrank(A: Tensor, q: int | None = None, center: bool = True, niter: int = 2) -> tuple[Tensor, ...]:
    """Return `svd_lowrank` of rows from which their mean is taken. The columns of `V` are the principal directions."""
    if A.ndim < 2 or not 0 <= (q or 0) <= min(A._shape[-2:]) or niter < 0:
        raise ValueError(f"pca_lowrank: q={q} and niter={niter} do not suit {describe(A)}")
    mean = (A.transpose(-2, -1) @ A.new_ones(A._shape[-2], 1)).mT / A._shape[-2] if center else None
    return svd_lowrank(A, q, niter, mean)


@op(is_method=False)
def chain_matmul(*matrices: Tensor) -> Tensor:
    """Return `linalg.multi_dot` of the arguments."""
    return matrices[0].clone() if len(matrices) == 1 else products.multi_dot(matrices)


@op()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """Return `linalg.cross`, by default along the first dimension of size 3."""
    first = input._shape.index(3) if 3 in input._shape else -1
    return products.cross(input, other, dim=first if dim is None else dim)
