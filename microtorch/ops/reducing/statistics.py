"""Variances, norms and distances."""

import math
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.formulas import statistics
from microtorch.ops.arguments import Dims, Shape, axes_of, check_tensors, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.complex_parts import view_as_complex, view_as_real
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.moving.broadcasting import broadcast_shapes
from microtorch.ops.recomputation import Optionals, composed_gradients
from microtorch.ops.reducing.extrema import shared_among_ties
from microtorch.ops.reducing.reductions import check_inexact, kept, spread

__all__ = ["cdist", "dist", "norm", "std", "std_mean", "var", "var_mean"]

LOST_SQUARE = 2.0**-48  # of the largest: such a singular value is below float32's rounding
COMPUTE_MODES = (None, "use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")

# Their results are in float32 at least.
_variance = Primitive("Variance", "variance(x, axes, keepdim, divisor, root)", outputs=2)
_norm = Primitive("Norm", "norm(x, axes, keepdim, order)")


def _away_from_zero(norm: Tensor) -> Tensor:
    """A divisor for a norm's gradient. At zero, where a norm has a corner, the gradient is taken to be zero."""
    return where(norm == 0, math.inf, norm)


@_variance.gradient("x")
def _(grad: Optionals, x: Tensor, result: tuple[Tensor, ...], axes: Shape, divisor: float, root: bool) -> Tensor:
    (of_spread, of_mean), shape = grad, x._shape
    slopes = [] if of_mean is None else [spread(of_mean / math.prod(shape[i] for i in axes), axes, shape)]
    if of_spread is not None:
        factor, mean, rest = (kept(each, axes, shape) for each in (of_spread / (divisor / (2 - root)), *result[1:]))
        if root:
            deviation = kept(_away_from_zero(result[0]), axes, shape)
            slopes.append(primitive_of(statistics.deviation_slope)(x, mean, rest, deviation, factor))
        else:
            slopes.append(primitive_of(statistics.variance_slope)(x, mean, rest, factor))
    return sum(slopes[1:], slopes[0])


@_norm.gradient("x")
def _(grad: Tensor, x: Tensor, result: Tensor, axes: Shape, order: float) -> Tensor:
    if math.isinf(order):
        return shared_among_ties(grad, x.abs(), axes, result) * x.sgn()
    if order in (0, 1):
        return x.sgn() * kept(grad * order, axes, x._shape).to(x.dtype)
    if order == 2:
        norm, grad = kept(_away_from_zero(result), axes, x._shape), kept(grad, axes, x._shape)
        return primitive_of(statistics.euclidean_slope)(x, norm, grad)
    norm, grad = (kept(where(result == 0, flat, each), axes, x._shape) for flat, each in ((1, result), (0, grad)))
    return primitive_of(statistics.power_slope)(x, norm, grad, order - 1)


def _moments(
    op: str, input: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Tensor, Tensor]:
    """The variance, or for "std" ops its root, and the mean. Only the first is narrowed to a 16-bit input's dtype."""
    check_inexact(op, input)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise TypeError(f"{op}: give unbiased or correction, not both")
    shape, root = input._shape, op[0] == "s"
    axes = axes_of(op, dim, len(shape))
    divisor = max(math.prod([shape[axis] for axis in axes]) - correction, 0)
    if not input.dtype.is_complex:
        variance, mean, _ = _variance(input, axes, keepdim, divisor, root)
        return narrowed(variance, input), mean
    parts, mean, _ = _variance(view_as_real(input), axes, keepdim, divisor, root)
    return vector_norm(parts, 2, -1) if root else parts.sum(-1), view_as_complex(mean.contiguous())


@op(remembered=True)
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the summed squared deviations from the mean, over their count less `correction` (1 by default)."""
    return _moments("var", input, dim, unbiased, keepdim, correction)[0]


@op(remembered=True)
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Return the square root of `var`."""
    return _moments("std", input, dim, unbiased, keepdim, correction)[0]


@op(is_method=False, remembered=True)
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `var` and `mean`."""
    variance, mean = _moments("var_mean", input, dim, unbiased, keepdim, correction)
    return variance, narrowed(mean, input)


@op(is_method=False, remembered=True)
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `std` and `mean`."""
    deviation, mean = _moments("std_mean", input, dim, unbiased, keepdim, correction)
    return deviation, narrowed(mean, input)


def wide_norm(x: Tensor, order: float, dim: Dims, keepdim: bool) -> Tensor:
    """`vector_norm`, in float32 at least."""
    shape = x._shape
    axes = axes_of("norm", dim, len(shape))
    if 0 in shape and (order < 0 or order == math.inf) and not all(shape[axis] for axis in axes):
        raise RuntimeError(f"norm: order {order} has no value on an empty dimension of {describe(x)}")
    if x.dtype.is_floating_point:
        is_sparse_sum = order == 1 and x.layout is not layout.strided
        return widened(x).abs().sum(axes, keepdim) if is_sparse_sum else _norm(x, axes, keepdim, order)
    check_inexact("norm", x)
    if order != 2:
        return _norm(x.abs(), axes, keepdim, order)
    result = _norm(view_as_real(x), (*axes, len(shape)), keepdim, 2)
    return result.squeeze(-1) if keepdim else result


@op(is_method=False, remembered=True)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Return `sum(abs(x) ** ord) ** (1 / ord)` along `dim`, or over everything. Order 0 counts what is not zero."""
    if dtype is not None:
        if not dtypes.can_cast(x.dtype, dtype):
            raise RuntimeError(f"norm: {describe(x)} can't be cast to {dtype}")
        x = x.to(dtype)
    result = wide_norm(x, float(ord), dim, keepdim)
    return result.to(x.dtype) if x.dtype.itemsize == 2 else result


def _polar_factor(x: Tensor) -> Tensor:
    """`U @ Vh` of the singular value decomposition, by Newton-Schulz steps, whose products have gradients."""
    if x._shape[-2] < x._shape[-1]:  # keeps `x.mT @ x` small
        return _polar_factor(x.mT).mT
    for order in (1, 2):  # the first keeps the second's squares in range
        x = x / vector_norm(x.detach(), order, (-2, -1), True).clamp(min=1e-300)
    for _ in range(100):  # each multiplies a small singular value by 1.5
        step = (x - x @ (x.mT.conj() @ x)) / 2
        x = x + step
        if not (step.abs() > 1e-15).any():
            break
    return x


def _decomposed(backend: Backend, x: Array, factors: bool, is_narrow: bool) -> Array:
    """Each matrix's sum of singular values or, with `factors`, its `U @ Vh`. One that is not finite gives NaN.

    The matrices are in double precision. `is_narrow` says that they were not, so half their digits can be spent on
    taking the eigenvalues of `x.H @ x` instead, which is several times quicker. The products are the array library's
    too, since its threads and ours would spin against each other.
    """
    xp = backend.xp
    if x.shape[-2] < x.shape[-1]:
        found = _decomposed(backend, x.swapaxes(-1, -2), factors, is_narrow)
        return found.swapaxes(-1, -2) if factors else found
    is_finite = xp.isfinite(x).all((-2, -1), keepdims=factors)
    x = x if is_finite.all() else xp.nan_to_num(x, posinf=0, neginf=0)
    if is_narrow:
        gram = x.swapaxes(-1, -2).conj() @ x
        squares, right = xp.linalg.eigh(gram) if factors else (xp.linalg.eigvalsh(gram), None)
        values = xp.sqrt(xp.where(squares > squares[..., -1:] * LOST_SQUARE, squares, 0))
        if right is not None:
            inverses = xp.where(values > 0, 1 / values, 0)[..., None, :]
            return xp.where(is_finite, x @ (right * inverses @ right.swapaxes(-1, -2).conj()), math.nan)
    elif factors:
        left, values, right = xp.linalg.svd(x, False)
        return xp.where(is_finite, left * (values > 0)[..., None, :] @ right, math.nan)
    else:
        values = xp.linalg.svd(x, False, False)
    return xp.where(is_finite, values.sum(-1), math.nan)


_polar = Primitive("NuclearNormBackward", _decomposed)
_nuclear = Primitive(
    "NuclearNorm",
    _decomposed,
    x=lambda grad, x, is_narrow: (
        grad[..., None, None] * (_polar_factor(x) if is_grad_enabled() else _polar(x, True, is_narrow))
    ),
)


def nuclear_norm(input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """The sum of the singular values."""
    check_inexact("norm", input)
    if len(axes := axes_of("norm", dim, input.ndim)) != 2:
        raise RuntimeError(f"norm: 'nuc' needs two dimensions, got dim={dim} of {describe(input)}")
    x = input if axes[0] == input.ndim - 2 else input.movedim(axes, (-2, -1))
    wide = dtypes.promote_types(input.dtype, dtypes.float64)
    result = _nuclear(x.to(wide), False, wide is not input.dtype).to(input.dtype.to_real())
    return result.unsqueeze(axes[0]).unsqueeze(axes[1]) if keepdim else result


@op(remembered=True)
def norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Return the vector norm of order `p` along `dim`, or of all. "fro" is order 2; "nuc" sums singular values."""
    if p == "nuc":
        return nuclear_norm(input.to(dtype), dim, keepdim)
    if isinstance(p, str) and p != "fro":
        raise RuntimeError(f"norm: p must be a number, 'fro' or 'nuc', not {p!r}")
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@op()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """Return the norm of `input - other`."""
    return vector_norm(input - other, p)


def _stacked(x: Array) -> Array:
    return x if x.ndim == 3 else x[None]


def _distances(backend: Backend, x1: Array, x2: Array, p: float, may_multiply: bool) -> Array:
    result = backend.distances(_stacked(x1), _stacked(x2), p)
    return result if 3 in (x1.ndim, x2.ndim) else result[0]


def _pulls(backend: Backend, grad: Array, x1: Array, x2: Array, result: Array, *settings: Any) -> tuple[Array, ...]:
    found = backend.distances_backward(*map(_stacked, (grad, x1, x2, result)), *settings)
    return tuple(each if each is None or result.ndim == 3 else each[0] for each in found)


_cdist = Primitive("Cdist", _distances)  # of matrices, or of batches with one axis
_cdist_backward = Primitive("CdistBackward", _pulls)


@_cdist.gradient("x1", "x2")
def _(
    grad: Tensor, x1: Tensor, x2: Tensor, result: Tensor, p: float, may_multiply: bool, needs: list[bool]
) -> Optionals:
    if is_grad_enabled():
        return composed_gradients(lambda a, b: [_from_differences(a, b, p)], (x1, x2), [grad], needs)
    return _cdist_backward(grad, x1, x2, result, p, may_multiply, tuple(needs))


def _from_differences(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@op(is_method=False, remembered=True)
@composite("cdist")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """Return the distance from each row of `x1` to each row of `x2`.

    It always comes from their differences, which lose no digits. Unless `compute_mode` forbids it, the gradient comes
    from matrix products if no two rows are so close that this would lose more than a few bits.
    """
    check_tensors("cdist", x2=x2)
    if min(x1.ndim, x2.ndim) < 2 or x1._shape[-1] != x2._shape[-1] or p < 0:
        raise RuntimeError(f"cdist: expected rows of one length and p >= 0, got {describe(x1)}, {describe(x2)} and {p}")
    if compute_mode not in COMPUTE_MODES:
        raise ValueError(f"cdist: compute_mode must be one of {COMPUTE_MODES}, not {compute_mode!r}")
    if x1.dtype is not x2.dtype:
        x1, x2 = promote("cdist", x1, x2)
    if not x1.dtype.is_floating_point:
        return _from_differences(x1, x2, p)
    settings = float(p), compute_mode != "donot_use_mm_for_euclid_dist"
    if x1.ndim == x2.ndim == 2:
        return narrowed(_cdist(widened(x1), widened(x2), *settings), x1)
    batch = broadcast_shapes(x1._shape[:-2], x2._shape[:-2])
    stacks = [
        x if x.ndim == 2 else x.expand(*batch, -1, -1).reshape(math.prod(batch), *x._shape[-2:])
        for x in (widened(x1), widened(x2))
    ]
    return narrowed(_cdist(*stacks, *settings).view(*batch, x1._shape[-2], x2._shape[-2]), x1)
