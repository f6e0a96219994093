"""Variances, norms and `logsumexp`, composed from sums."""

import math
from typing import Any

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, axes_of, check_real, check_tensors, widened
from microtorch.ops.binding import op
from microtorch.ops.comparison import where

__all__ = ["dist", "logaddexp", "logsumexp", "norm", "std", "std_mean", "var", "var_mean"]

# At zero, where a norm has a corner, its gradient is taken to be zero.
_root = Primitive(
    "Root",
    lambda backend, x, p: backend.sqrt(x) if p == 2 else backend.pow(x, 1 / p),
    x=lambda grad, result, p: grad / (p * where(result == 0, math.inf if p > 1 else 0, result) ** (p - 1)),
)


def _check_inexact(op: str, input: Tensor) -> None:
    if input.dtype._category < dtypes.FLOATING:
        raise RuntimeError(f"{op}: expected a floating-point or complex tensor, got {describe(input)}")


def _squares(x: Tensor) -> Tensor:
    return x.real**2 + x.imag**2 if x.dtype.is_complex else x**2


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
    x, axes = widened(input), axes_of(op, dim, input.ndim)
    mean = x.mean(axes, True)
    spread = _squares(x - mean).sum(axes, keepdim) / max(math.prod(x._shape[axis] for axis in axes) - correction, 0)
    spread = _root(spread, 2) if op.startswith("std") else spread
    return spread.to(input.dtype.to_real()), mean.view(spread._shape).to(input.dtype)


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


@op(is_method=False)
def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Return `sum(abs(x) ** ord) ** (1 / ord)` along `dim`, or over everything. Order 0 counts what is not zero."""
    x = x if dtype is None else x.to(dtype)
    _check_inexact("norm", x)
    wide, axes = widened(x), axes_of("norm", dim, x.ndim)
    if (ord < 0 or ord == math.inf) and not all(x._shape[axis] for axis in axes):
        raise RuntimeError(f"norm: order {ord} has no value on an empty dimension of {describe(x)}")
    if ord == 2:
        result = _root(_squares(wide).sum(axes, keepdim), 2)
    elif ord in (0, 1):
        result = (wide.abs() if ord else wide.abs().sign()).sum(axes, keepdim)
    elif math.isinf(ord):
        result = wide.abs().amax(axes, keepdim) if ord > 0 else wide.abs().amin(axes, keepdim)
    else:
        zero = wide == 0
        powers = where(zero, 0 if ord > 0 else math.inf, where(zero, 1, wide.abs()) ** ord)
        result = _root(powers.sum(axes, keepdim), ord)
    return result.to(x.dtype.to_real())


@op()
def norm(
    input: Tensor, p: Any = "fro", dim: Dims = None, keepdim: bool = False, *, dtype: dtypes.dtype | None = None
) -> Tensor:
    """Return the vector norm of order `p` along `dim`, or over everything. "fro" is order 2."""
    if isinstance(p, str) and p != "fro":
        raise NotImplementedError(f"norm: p must be a number or 'fro', not {p!r}")
    return vector_norm(input, 2 if p in ("fro", None) else p, dim, keepdim, dtype=dtype)


@op()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """Return the norm of `input - other`."""
    return vector_norm(input - other, p)


@op()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """Return `log(sum(exp(input)))` along `dim`, without overflow."""
    (input,) = promote("logsumexp", input, floating=True)
    x, axes = widened(input), axes_of("logsumexp", dim, input.ndim)
    if not x.numel():
        return input.exp().sum(axes, keepdim).log()
    shift = x.detach().real.amax(axes, True).nan_to_num(0, 0, 0)
    total = (x - shift).exp().sum(axes, keepdim)
    return (total.log() + shift.view(total._shape)).to(input.dtype)


@op()
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """Return `log(exp(input) + exp(other))`, without overflow."""
    check_tensors("logaddexp", other=other)
    check_real("logaddexp", input, other)
    first = input >= other
    high, low = where(first, input, other), where(first, other, input)
    return high + where((high == low) & ~high.isfinite(), 0, low - high).exp().log1p()
