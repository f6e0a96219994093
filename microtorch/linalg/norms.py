"""Norms and condition numbers."""

import math

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe
from microtorch.linalg.checks import check_matrices, precise_op
from microtorch.linalg.elimination import inv_ex
from microtorch.linalg.spectra import svdvals
from microtorch.ops.arguments import Dims, axis_of, integers_of
from microtorch.ops.binding import op
from microtorch.ops.reducing.statistics import nuclear_norm, vector_norm

__all__ = ["cond", "matrix_norm", "norm", "vector_norm"]


@op(is_method=False, remembered=True)
def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Dims = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Return the Frobenius or nuclear norm, or an extreme: of the singular values (order ±2), or of the 1-norms of the
    columns (order ±1) or the rows (order ±inf)."""
    axes = [axis_of("matrix_norm", each, A.ndim) for each in integers_of("matrix_norm", (dim,))]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise RuntimeError(f"matrix_norm: expected two dimensions of {describe(A)}, got {dim}")
    if ord == "fro":
        return vector_norm(A, 2, axes, keepdim, dtype=dtype)
    if ord == "nuc":
        return nuclear_norm(A.to(dtype), axes, keepdim)
    if isinstance(ord, str) or abs(ord) not in (1, 2, math.inf):
        raise NotImplementedError(f"matrix_norm: the order must be 'fro', 'nuc', ±1, ±2 or ±inf, not {ord!r}")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    if abs(ord) == 2:
        sizes = svdvals(A.to(dtype).movedim(axes, (-2, -1))).unsqueeze(-2).movedim((-2, -1), (summed, compared))
    else:
        sizes = vector_norm(A, 1, summed, True, dtype=dtype)
    if ord > 0:
        result = sizes.amax(compared, True) if sizes._shape[compared] else sizes.sum(compared, True)
    else:
        result = sizes.amin(compared, True)
    return result if keepdim else result.squeeze(axes)


@op(is_method=False, remembered=True)
def norm(
    input: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Return `vector_norm` along one dimension, or `matrix_norm` along two. By default, the 2-norm of everything."""
    dims = range(input.ndim) if dim is None else integers_of("linalg.norm", (dim,))
    if ord is None or (len(dims) == 1 and not isinstance(ord, str)):
        return vector_norm(input, 2 if ord is None else ord, dims, keepdim, dtype=dtype)
    return matrix_norm(input, ord, dims, keepdim, dtype=dtype)


@precise_op()
def cond(A: Tensor, p: float | str | None = None) -> Tensor:
    """Return the `matrix_norm` of `A` times that of its inverse. Orders ±2 take any shape, and 2 is the default."""
    check_matrices("linalg.cond", A, square=p not in (None, 2, -2))
    if not A.numel():
        return A.real.sum((-2, -1))
    if p in (None, 2, -2):
        values = svdvals(A)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, info = inv_ex(A)
    return (matrix_norm(A, p) * matrix_norm(inverse, p)).masked_fill(info != 0, math.inf)
