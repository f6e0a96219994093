"""The rarer statistics of a sample: ranges, modes, medians among NaN, covariances and histograms."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import widen
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import axis_of, check_floating, check_one_dtype, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.complex_parts import complex
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.broadcasting import atleast_2d
from microtorch.ops.reducing.extrema import ValuesAndIndices
from microtorch.ops.reducing.ordering import quantiles, searchsorted
from microtorch.ops.reducing.statistics import vector_norm

__all__ = [
    "aminmax", "corrcoef", "cov", "histc", "histogram", "histogramdd", "mode", "msort", "nanmedian", "nanquantile",
    "renorm",
]  # fmt: skip


class Extremes(NamedTuple):
    min: Tensor
    max: Tensor


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Any


@op()
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Extremes:
    """Return `amin` and `amax`."""
    return Extremes(input.amin(dim, keepdim), input.amax(dim, keepdim))


@op(remembered=True)
def msort(input: Tensor) -> Tensor:
    """Return the values sorted along the first dimension."""
    return input.sort(0).values


def _by_rank(op: str, input: Tensor, dim: int, keepdim: bool, rank_in: Callable[[Tensor], Tensor]) -> ValuesAndIndices:
    """The element of each line whose rank a function of the sorted lines gives."""
    axis = axis_of(op, dim, input.ndim)
    lines = input.movedim(axis, -1) if input.ndim else input.view(1)
    if not lines._shape[-1]:
        raise IndexError(f"{op}: cannot reduce an empty dimension of {describe(input)}")
    ordered, order = lines.detach().sort()
    index = order.gather(-1, rank_in(ordered))
    found = [part.squeeze(-1) for part in (lines.gather(-1, index), index)]
    return ValuesAndIndices(*[part.unsqueeze(axis) if keepdim and input.ndim else part for part in found])


def _end_of_longest_run(ordered: Tensor) -> Tensor:
    starts = searchsorted(ordered, ordered)
    return (arange(ordered._shape[-1], device=ordered.device) - starts).argmax(-1, True)


@op()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
    """Return the least of the commonest values along `dim`, and the last place that has it."""
    return _by_rank("mode", input, dim, keepdim, _end_of_longest_run)


@op()
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median`, leaving out NaN unless there is nothing else."""
    if not input.dtype.is_floating_point or not input.numel():
        return input.median(dim, keepdim)
    if dim is not None:
        return _by_rank("nanmedian", input, dim, keepdim, lambda x: ((x == x).sum(-1, True) - 1).clamp_min(0) // 2)
    middle = nanmedian(input.detach().flatten(), 0).values
    return input.masked_fill((input != middle) & (middle == middle), -math.inf).amax()  # ties share the gradient


@op()
@composite("nanquantile")
def nanquantile(
    input: Tensor, q: float | Tensor, dim: int | None = None, keepdim: bool = False, *, interpolation: str = "linear"
) -> Tensor:
    """`quantile`, leaving out NaN unless there is nothing else."""
    return quantiles("nanquantile", input, q, dim, keepdim, interpolation)


@op(in_place=True, remembered=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scale down each slice along `dim` whose `p`-norm is above `maxnorm`."""
    if input.ndim < 2 or not p > 0 or not maxnorm >= 0:
        raise RuntimeError(f"renorm: cannot limit the {p}-norms of slices of {describe(input)} to {maxnorm}")
    axis, wide = axis_of("renorm", dim, input.ndim), widened(input)
    norms = vector_norm(wide, p, [d for d in range(input.ndim) if d != axis], True)
    return narrowed(wide * (maxnorm / (norms + 1e-7)).where(norms > maxnorm, 1), input)


def _check_weights(backend: Backend, weights: Array) -> None:
    if weights.size and ((weights < 0).any() or not weights.any()):
        raise ValueError(f"weights must not be negative, nor all zero, but the least is {weights.min()}")


_weights_check = Primitive("check_weights", _check_weights, name="cov", inspects=True)


@op()
def cov(
    input: Tensor, *, correction: int = 1, fweights: Tensor | None = None, aweights: Tensor | None = None
) -> Tensor:
    """Return the covariances between the rows. `fweights` count each column, and `aweights` say how much it matters."""
    if input.ndim > 2 or input.dtype is dtypes.bool_:
        raise RuntimeError(f"cov: expected a vector or a matrix of numbers, got {describe(input)}")
    rows = atleast_2d(input if input.dtype._category >= dtypes.FLOATING else input / 1)
    weights = rows.real.new_ones(rows._shape[1])
    for given, category in ((fweights, dtypes.INTEGER), (aweights, dtypes.FLOATING)):
        if given is not None:
            if given.ndim > 1 or given.numel() != len(weights) or given.dtype._category != category:
                raise RuntimeError(f"cov: {describe(given)} cannot weigh the columns of {describe(input)}")
            _weights_check(given)
            weights = weights * given
    total = widened(weights).sum()
    centred = rows - ((rows * weights).sum(1, True) / total)
    freedom = total - correction * (1 if aweights is None else (weights * aweights).sum() / total)
    return ((centred * weights) @ centred.T.conj() / freedom.clamp_min(0)).squeeze()


@op()
def corrcoef(input: Tensor) -> Tensor:
    """Return Pearson's correlation coefficients between the rows."""
    covariances = cov(input)
    if not covariances.ndim:
        return covariances / covariances
    deviations = covariances.diagonal().real.sqrt()
    ratios = covariances / deviations.unsqueeze(1) / deviations
    return complex(ratios.real.clamp(-1, 1), ratios.imag.clamp(-1, 1)) if ratios.is_complex() else ratios.clamp(-1, 1)


def _even_edges(backend: Backend, x: Array, bins: int, low: float | None, high: float, margin: float) -> Array:
    """Without limits, they are those of the values. If the two are equal, each moves out by the margin."""
    if low is None:
        low, high = (float(widen(x).min()), float(widen(x).max())) if x.size else (0, 1)
    if bins < 1 or not (low <= high and math.isfinite(high - low)):
        raise ValueError(f"cannot make {bins} bins from {low} to {high}")
    low, high = (low - margin, high + margin) if low == high else (low, high)
    return backend.ramp(x.dtype, low, (high - low) / bins, bins + 1, high)


_edges = Primitive("histogram", _even_edges, labelled=True, inspects=True)


def _counted(points: Tensor, edges: Sequence[Tensor], weight: Tensor | None, density: bool) -> Tensor:
    """The histogram of the rows of a matrix. The last bin includes its upper edge."""
    if weight is not None and weight.numel() != len(points):
        raise RuntimeError(f"histogram: expected a weight for each of {len(points)} points, got {describe(weight)}")
    weights = points.new_ones((), dtype=dtypes.int64) if weight is None else weight.detach().double().flatten()
    cells, volumes = points.new_zeros(len(points), dtype=dtypes.int64), points.new_ones(())
    for x, limits in zip(points.detach().unbind(1), edges):
        check_one_dtype("histogram", x, limits)
        if limits.ndim != 1 or len(limits) < 2:
            raise RuntimeError(f"histogram: expected a vector of 2 or more edges, got {describe(limits)}")
        cells = cells * (len(limits) - 1) + searchsorted(limits[1:-1], x, right=True)
        weights = weights.where((x >= limits[0]) & (x <= limits[-1]), 0)
        volumes = volumes.unsqueeze(-1) * limits.detach().diff()
    counts = weights.new_zeros(volumes.numel()).index_add(0, cells, weights).view(volumes._shape)
    return (counts.double() / counts.sum() / volumes if density else counts).to(points.dtype)


@op()
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """Count the elements in equal bins from `min` to `max` or, if those are equal, over all that there are."""
    check_floating("histc", input)
    x = widened(input.detach().flatten())
    edges = _edges("histc", x, bins, None if min == max else min, max, 1)
    low, high = edges[0], edges[-1]
    cells = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return cells.new_zeros(bins).index_add(0, cells, ((x >= low) & (x <= high)).long()).to(input.dtype)


@op(is_method=False)
def histogramdd(
    input: Tensor,
    bins: Any,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """`histogram`, for points whose coordinates are the last dimension. `bins` and `range` list each one's in turn."""
    check_floating("histogramdd", input)
    count = input._shape[-1] if input.ndim > 1 else 0
    bins = bins if isinstance(bins, Sequence) else [bins] * count
    if not count or len(bins) != count or (range is not None and len(range) != 2 * count):
        raise RuntimeError(f"histogramdd: the bins or the range {range} do not suit the points {describe(input)}")
    if range is not None and any(isinstance(n, Tensor) for n in bins):
        raise TypeError("histogram: give the edges or a range, not both")
    points, limits = input.reshape(-1, count), itertools.repeat(None) if range is None else iter(range)
    edges = tuple(
        n if isinstance(n, Tensor) else _edges("histogram", x, n, low, high, 0.5)
        for x, n, low, high in zip(points.unbind(1), bins, limits, limits)
    )
    return Histogram(_counted(points, edges, weight, density), edges)


@op()
def histogram(
    input: Tensor,
    bins: int | Tensor = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """Count or weigh the elements in bins: between the edges given, or so many equal ones over `range` or over all.

    With `density`, the histogram's integral is 1. It has no gradient.
    """
    counts, edges = histogramdd(input.reshape(input.numel(), 1), [bins], range=range, weight=weight, density=density)
    return Histogram(counts, edges[0])
