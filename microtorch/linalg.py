"""Norms, under the names that they have in `torch.linalg`."""

import math

from microtorch._missing import publish
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, axis_of, integers_of
from microtorch.ops.binding import op
from microtorch.ops.reducing.statistics import nuclear_norm, vector_norm

__all__ = ["matrix_norm", "norm", "vector_norm"]

publish(__name__)


@op(is_method=False, remembered=True)
def matrix_norm(
    A: Tensor,
    ord: float | str = "fro",
    dim: Dims = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: dtypes.dtype | None = None,
) -> Tensor:
    """Return the Frobenius or nuclear norm, or the extreme 1-norm of a column (order ±1) or a row (order ±inf)."""
    axes = [axis_of("matrix_norm", each, A.ndim) for each in integers_of("matrix_norm", (dim,))]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise RuntimeError(f"matrix_norm: expected two dimensions of {describe(A)}, got {dim}")
    if ord == "fro":
        return vector_norm(A, 2, axes, keepdim, dtype=dtype)
    if ord == "nuc":
        return nuclear_norm(A.to(dtype), axes, keepdim)
    if isinstance(ord, str) or abs(ord) not in (1, math.inf):
        raise NotImplementedError(f"matrix_norm: the order must be 'fro', 'nuc', ±1 or ±inf, not {ord!r}")
    summed, compared = axes if abs(ord) == 1 else axes[::-1]
    sums = vector_norm(A, 1, summed, True, dtype=dtype)
    result = sums.amax(compared, True) if ord > 0 else sums.amin(compared, True)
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
