"""Variances, norms and `logsumexp`."""

import math
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Shape, axes_of, check_tensors, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.complex_parts import view_as_complex, view_as_real
from microtorch.ops.moving.broadcasting import broadcast_shapes
from microtorch.ops.moving.joining import cat
from microtorch.ops.moving.mutation import is_recorded
from microtorch.ops.recomputation import Optionals, composed_gradients
from microtorch.ops.reducing.reductions import _mean, spread

__all__ = ["cdist", "dist", "logsumexp", "nanmean", "nansum", "norm", "std", "std_mean", "var", "var_mean"]

DIFFERENCES_AT_ONCE = 1 << 20


def _away_from_zero(norm: Tensor) -> Tensor:
    """A divisor for a norm's gradient. At zero, where a norm has a corner, the gradient is taken to be zero."""
    return where(norm == 0, math.inf, norm)


def _euclidean(backend: Backend, x: Array, axes: Shape, keepdim: bool) -> Array:
    factor, _, _, squares = backend.deviations(x, axes, None)
    norm = backend.div(backend.sqrt(squares), factor)
    return norm if keepdim else norm.squeeze(axes)


def _euclidean_gradient(grad: Tensor, x: Tensor, result: Tensor, axes: Shape) -> Tensor:
    return x / spread(_away_from_zero(result), axes, x._shape) * spread(grad, axes, x._shape)


def _measured(backend: Backend, x: Array, axes: Shape, centred: Shape, count: float, root: bool) -> tuple[Array, Array]:
    """The squared deviations from the mean along `centred`, summed along `axes` and over `count`, and that mean."""
    factor, mean, _, squares = backend.deviations(x, axes, centred)
    variance = backend.div(squares, count)
    scaled = backend.sqrt(variance) if root else backend.div(variance, factor)
    return backend.div(scaled, factor), backend.div(mean, factor)


_euclidean_norm = Primitive("Norm", _euclidean, x=_euclidean_gradient)
_variance_and_mean = Primitive("Variance", _measured, outputs=2)
_root = Primitive(
    "Root",
    lambda backend, x, p: backend.pow(x, 1 / p),
    x=lambda grad, result, p: grad / (p * (_away_from_zero(result) if p > 1 else result) ** (p - 1)),
)


@_variance_and_mean.gradient("x")
def _(grad: Optionals, x: Tensor, result: tuple[Tensor, Tensor], centred: Shape, count: float, root: bool) -> Tensor:
    (of_variance, of_mean), (variance, mean) = grad, result
    slopes = [] if of_mean is None else [spread(of_mean / math.prod(x._shape[i] for i in centred), centred, x._shape)]
    if of_variance is None:
        return slopes[0]
    deviation = x - mean.detach()
    deviation = deviation / _away_from_zero(variance) if root else deviation
    deviation = deviation - _mean(deviation, centred, True)  # takes away the mean's rounding error too
    return sum(slopes, deviation * (of_variance * (1 if root else 2) / count))


def _check_inexact(op: str, input: Tensor) -> None:
    if input.dtype._category < dtypes.FLOATING:
        raise RuntimeError(f"{op}: expected a floating-point or complex tensor, got {describe(input)}")


def _as_real(x: Tensor, axes: Shape) -> tuple[Tensor, Shape]:
    """A complex tensor as pairs of real numbers, and the axes to reduce with that of the pairs among them."""
    return (view_as_real(x), (*axes, x.ndim)) if x.dtype.is_complex else (x, axes)


def _reduced_shape(shape: Shape, axes: Shape, keepdim: bool) -> Shape:
    return tuple(1 if axis in axes else n for axis, n in enumerate(shape) if keepdim or axis not in axes)


def _moments(
    op: str, input: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Tensor, Tensor]:
    """The variance, or for "std" ops its root, and the mean."""
    _check_inexact(op, input)
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None else int(unbiased)
    elif unbiased is not None:
        raise TypeError(f"{op}: give unbiased or correction, not both")
    axes = axes_of(op, dim, input.ndim)
    count, shape = math.prod(input._shape[axis] for axis in axes), _reduced_shape(input._shape, axes, keepdim)
    parts = _as_real(widened(input), axes)
    variance, mean = _variance_and_mean(*parts, axes, max(count - correction, 0), op.startswith("std"))
    mean = view_as_complex(mean.contiguous()) if input.dtype.is_complex else mean
    return variance.view(shape).to(input.dtype.to_real()), mean.view(shape).to(input.dtype)


@op()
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


@op()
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


@op(is_method=False)
def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `var` and `mean`."""
    return _moments("var_mean", input, dim, unbiased, keepdim, correction)


@op(is_method=False)
def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `std` and `mean`."""
    return _moments("std_mean", input, dim, unbiased, keepdim, correction)


def _norm_of_order(sizes: Tensor, order: float, axes: Shape, keepdim: bool) -> Tensor:
    """In units of the element with the largest power, the powers neither overflow nor all vanish."""
    unit = sizes.new_ones(())
    if sizes.numel():
        unit = sizes.detach().amax(axes, True) if order > 0 else sizes.detach().amin(axes, True)
        unit = where((unit > 0) & (unit < math.inf), unit, 1)
    zero = sizes == 0
    powers = where(zero, 0 if order > 0 else math.inf, where(zero, 1, sizes / unit) ** order)
    return (_root(powers.sum(axes, True), order) * unit).view(_reduced_shape(sizes._shape, axes, keepdim))


@op(is_method=False)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Return `sum(abs(x) ** ord) ** (1 / ord)` along `dim`, or over everything. Order 0 counts what is not zero."""
    if dtype is not None and not dtypes.can_cast(x.dtype, dtype):
        raise RuntimeError(f"norm: {describe(x)} can't be cast to {dtype}")
    x = x if dtype is None else x.to(dtype)
    _check_inexact("norm", x)
    wide, axes = widened(x), axes_of("norm", dim, x.ndim)
    if (ord < 0 or ord == math.inf) and not all(x._shape[axis] for axis in axes):
        raise RuntimeError(f"norm: order {ord} has no value on an empty dimension of {describe(x)}")
    if ord == 2:
        result = _euclidean_norm(*_as_real(wide, axes), keepdim)
        result = result.squeeze(-1) if keepdim and x.dtype.is_complex else result
    elif ord in (0, 1):
        result = (wide.abs() if ord else wide.abs().sign() + wide.isnan()).sum(axes, keepdim)
    elif math.isinf(ord):
        result = wide.abs().amax(axes, keepdim) if ord > 0 else wide.abs().amin(axes, keepdim)
    else:
        result = _norm_of_order(wide.abs(), ord, axes, keepdim)
    return result.to(x.dtype.to_real())


def _polar_factor(x: Tensor) -> Tensor:
    """`U @ Vh` of the singular value decomposition, by Newton-Schulz steps, which need nothing but products."""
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


def _nuclear_gradient(grad: Tensor, x: Tensor) -> Tensor:
    return grad[..., None, None] * _polar_factor(x)


_nuclear = Primitive("NuclearNorm", lambda backend, x, value: value.copy(), x=_nuclear_gradient)


def nuclear_norm(input: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """The sum of the singular values."""
    _check_inexact("norm", input)
    if len(axes := axes_of("norm", dim, input.ndim)) != 2:
        raise RuntimeError(f"norm: 'nuc' needs two dimensions, got dim={dim} of {describe(input)}")
    x = input.movedim(axes, (-2, -1)).to(dtypes.promote_types(input.dtype, dtypes.float64))
    value = (_polar_factor(x.detach()).conj() * x.detach()).real.sum((-2, -1))
    result = _nuclear(x, value).to(input.dtype.to_real())
    return result.unsqueeze(axes[0]).unsqueeze(axes[1]) if keepdim else result


@op()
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


@op()
def nansum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """`sum`, leaving out NaN."""
    return input.masked_fill(input.isnan(), 0).sum(dim, keepdim, dtype=dtype)


@op()
def nanmean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """`mean`, leaving out NaN."""
    _check_inexact("nanmean", input)
    total = nansum(widened(input), dim, keepdim, dtype=dtype)
    return (total / (~input.isnan()).sum(dim, keepdim)).to(dtype or input.dtype)


def _distances(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


# This gives distances a history that keeps the rows, and not their far larger differences.
_cdist = Primitive("Cdist", lambda backend, x1, x2, p, distances: distances)


@_cdist.gradient("x1", "x2")
def _(grad: Tensor, x1: Tensor, x2: Tensor, p: float, needs: list[bool]) -> Optionals:
    return composed_gradients(lambda a, b: [_distances(a, b, p)], (x1, x2), [grad], needs)


@op(is_method=False)
@composite("cdist")
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """Return the distance from each row of `x1` to each row of `x2`, always from their differences."""
    check_tensors("cdist", x2=x2)
    if min(x1.ndim, x2.ndim) < 2 or x1._shape[-1] != x2._shape[-1] or p < 0:
        raise RuntimeError(f"cdist: expected rows of one length and p >= 0, got {describe(x1)}, {describe(x2)} and {p}")
    each_row = math.prod(broadcast_shapes(x1._shape[:-2], x2._shape[:-2]) + x2._shape[-2:])
    blocks = x1.split(max(DIFFERENCES_AT_ONCE // max(each_row, 1), 1), -2)
    if not is_recorded(x1, x2):
        return cat([_distances(block, x2, p) for block in blocks], -2)
    return cat([_cdist(block, x2, p, _distances(block.detach(), x2.detach(), p)) for block in blocks], -2)


@op()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """Return `log(sum(exp(input)))` along `dim`, without overflow."""
    (input,) = promote("logsumexp", input, floating=True)
    x, axes = widened(input), axes_of("logsumexp", dim, input.ndim)
    if not x.numel():
        return input.exp().sum(axes, keepdim).log()
    shift = x.detach().real.amax(axes, True).nan_to_num(0, 0, 0)
    total = (x - shift).exp().sum(axes, keepdim)
    return narrowed(total.log() + shift.view(total._shape), input)
