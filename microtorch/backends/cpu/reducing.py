"""Reductions, scans, order and normalisation on the CPU. Those that take several passes are several jobs in a row."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job
from microtorch._kernels.reducing import distances as pairs, folds, normalization, ranking, scans, softmax as classes
from microtorch.backends.common.arrays import FLOAT32, Array, Shape
from microtorch.backends.common.reducing import Grouping, channel_shape
from microtorch.backends.cpu import CPU, elementwise
from microtorch.formulas import Formula
from microtorch.formulas.normalization import standardized, standardized_slope
from microtorch.formulas.statistics import pull_weight

INT64 = np.dtype(np.int64)
FEW_ROWS = 8  # fill no vector of the distance kernel, which then takes the other operand's rows for its lanes
LEAST_MULTIPLIED = 16  # features: with fewer, products save little, and many pairs lie too close for them
MOST_CANCELLED = 16  # a row's norm over its distance from another, up to which a gradient may come from products

extreme, gradient_sums, norm = folds.extreme, folds.gradient_sums, folds.norm
reduce, variance = folds.reduce, folds.variance
cumprod_backward, prod_backward, scan = scans.cumprod_backward, scans.prod_backward, scans.scan
logsumexp, logsumexp_backward = classes.logsumexp, classes.logsumexp_backward
softmax, softmax_backward, select, top = classes.softmax, classes.softmax_backward, ranking.select, ranking.top


class _Declined(Exception):
    pass


class _Jobs:
    """Jobs that will run in order. Each method adds any that it needs, and returns the arrays that they will fill."""

    first: Job | None = None

    def add(self, job: Job | None) -> Any:
        if job is None:
            raise _Declined
        self.first = job if self.first is None else self.first.then(job)
        return job.result

    def dense(self, x: Array, dtype: np.dtype) -> Array:
        """The array, if there is one, in C order and this dtype."""
        if x is None or (x.dtype == dtype and x.flags.c_contiguous):
            return x
        self.add(elementwise.assign(out := np.empty(x.shape, dtype), x))
        return out

    def rows(self, x: Array, length: int) -> Array:
        """The array with its last axes made one of this length."""
        return x if x.shape[-1] == length else self.dense(x, x.dtype).reshape(-1, length)

    def total(self, x: Array) -> Array:
        """The sums along axis 0."""
        return x[0] if len(x) == 1 else self.add(elementwise.sum(x, (0,), False))

    def evaluate(self, formula: Formula, x: Array, *operands: Array, keeps_layout: bool = True) -> Array:
        """A formula's values, in the shape and dtype of its first operand."""
        out = np.empty_like(x) if keeps_layout and 0 not in x.strides else np.empty(x.shape, x.dtype)
        chain = elementwise.chain_of(formula)
        return self.add(None if chain is None else chain(x, *operands, out=out))


def _as_one_job(function: Callable[..., Any]) -> Callable[..., Job | None]:
    """Decorate a function that adds jobs to its first argument and returns their result."""

    def prepare(*arguments: Any) -> Job | None:
        jobs = _Jobs()
        try:
            result = function(jobs, *arguments)
        except _Declined:
            return None
        assert jobs.first is not None
        jobs.first.result = result
        return jobs.first

    return prepare


def _working(x: Array) -> np.dtype:
    return x.dtype if x.itemsize == 8 else FLOAT32


def _cell_axes(x: Array, grouping: Grouping) -> Shape:
    return (0, *range(2, x.ndim)) if grouping.across else tuple(range(2, x.ndim))


def _cell_shape(x: Array, grouping: Grouping) -> Shape:
    return channel_shape(x.shape) if grouping.across else (len(x), *channel_shape(x.shape)[1:])


def _group_size(grouping: Grouping) -> int:
    samples, _, planes, run = grouping.shape
    return run * (samples if grouping.across else planes)


@_as_one_job
def normalize(jobs: _Jobs, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, ...]:
    working, (_, _, planes, run), eps = _working(x), grouping.shape, grouping.eps
    weight, bias = jobs.dense(weight, working), jobs.dense(bias, working)
    if not x.size:
        raise _Declined
    if not grouping.by_channel:
        result = jobs.add(normalization.normalize_lines(jobs.rows(x, run), weight, bias, eps, grouping.centred))
        return (result.reshape(x.shape),)
    if planes > 1 and x.strides[1] == x.itemsize:  # vectors then lie across channels, which are measured one by one
        spread, mean, rest = jobs.add(variance(x, _cell_axes(x, grouping), True, run, False))
        spread, mean, rest = jobs.add(normalization.pool(spread, mean, rest, planes))
    else:
        split, axes = x.reshape(*grouping.shape[:3], *x.shape[2:]), (*_cell_axes(x, grouping), x.ndim)
        spread, mean, rest = jobs.add(variance(split, axes, False, _group_size(grouping), False))
        spread, mean, rest = spread.ravel(), mean.ravel(), rest.ravel()
    job = normalization.coefficients(spread, mean, rest, weight, bias, _cell_shape(x, grouping), planes, eps)
    centre, factor, shift, _ = jobs.add(job)
    return jobs.evaluate(standardized, x, centre, factor, shift, keeps_layout=False), spread, mean, rest


@_as_one_job
def normalize_backward(
    jobs: _Jobs, grad: Array, x: Array, weight: Array, grouping: Grouping, *groups: Array
) -> tuple[Array, Array, Array]:
    (_, _, planes, run), eps, weight = grouping.shape, grouping.eps, jobs.dense(weight, _working(x))
    if not x.size:
        raise _Declined
    if not grouping.by_channel:
        rows = jobs.rows(grad, run), jobs.rows(x, run)
        result, parts = jobs.add(normalization.normalize_lines_backward(*rows, weight, eps, grouping.centred))
        return result.reshape(x.shape), jobs.total(parts[:, 0]), jobs.total(parts[:, 1])
    shape, count, (spread, mean, rest) = _cell_shape(x, grouping), _group_size(grouping), groups
    centre, factor, _, scale = jobs.add(
        normalization.coefficients(spread, mean, rest, weight, None, shape, planes, eps)
    )
    sums, products = jobs.add(gradient_sums(grad, x, centre, _cell_axes(x, grouping)))
    slope, shift, parts = jobs.add(normalization.slopes(sums, products, factor, scale, rest, planes, count))
    result = jobs.evaluate(standardized_slope, x, grad, centre, factor, slope, shift)
    return result, jobs.total(parts).ravel(), jobs.total(sums).ravel()


@_as_one_job
def normalize_by(
    jobs: _Jobs, x: Array, mean: Array, variance: Array, weight: Array, bias: Array, eps: float
) -> tuple[Array, Array, Array]:
    mean, variance, weight, bias = [jobs.dense(each, _working(x)) for each in (mean, variance, weight, bias)]
    job = normalization.coefficients(variance, mean, None, weight, bias, channel_shape(x.shape), 1, eps)
    centre, factor, shift, scale = jobs.add(job)
    return jobs.evaluate(standardized, x, centre, factor, shift), centre, scale


def _with_labels(kernel: Callable[..., Job | None]) -> Callable[..., Job | None]:
    @_as_one_job
    def converting(jobs: _Jobs, scores: Array, labels: Array, weight: Array, *settings: Any) -> Any:
        return jobs.add(kernel(scores, jobs.dense(labels, INT64), jobs.dense(weight, _working(scores)), *settings))

    return lambda *arguments: kernel(*arguments) or converting(*arguments)


cross_entropy, nll_loss = _with_labels(classes.cross_entropy), _with_labels(classes.nll_loss)


@_as_one_job
def distances(jobs: _Jobs, a: Array, b: Array, order: float) -> Array:
    if a.shape[1] > b.shape[1] < FEW_ROWS:
        turned = jobs.add(pairs.distances(jobs.dense(b, b.dtype), a, order))
        return jobs.dense(turned.swapaxes(1, 2), a.dtype)
    return jobs.add(pairs.distances(jobs.dense(a, a.dtype), b, order))


@_as_one_job
def _pulls_by_differences(
    jobs: _Jobs, grad: Array, a: Array, b: Array, result: Array, order: float, needs: Sequence[bool]
) -> tuple[Array, Array]:
    def pulls(grad: Array, own: Array, others: Array, result: Array) -> Array:
        return jobs.add(pairs.distances_backward(grad, own, jobs.dense(others, others.dtype), result, order))

    return (
        pulls(grad, a, b, result) if needs[0] else None,
        pulls(grad.swapaxes(1, 2), b, a, result.swapaxes(1, 2)) if needs[1] else None,
    )


def distances_backward(
    grad: Array, a: Array, b: Array, result: Array, order: float, may_multiply: bool, needs: Sequence[bool]
) -> Any:
    """Whether products would lose digits depends on the values, so this may run jobs and return their results."""
    if may_multiply and order == 2 and min(*result.shape[1:], a.shape[2]) >= LEAST_MULTIPLIED:
        weights = CPU.elementwise(pull_weight)(grad, result, CPU.div(CPU.norm(a, (2,), True, 2), MOST_CANCELLED))
        totals = CPU.sum(weights, (2,), True)
        if np.isfinite(totals).all():
            return (
                CPU.sub(CPU.mul(a, totals), CPU.matmul(weights, b)) if needs[0] else None,
                CPU.sub(CPU.mul(b, CPU.sum(weights, (1,), False)[..., None]), CPU.matmul(weights, a, True))
                if needs[1]
                else None,
            )
    return _pulls_by_differences(grad, a, b, result, order, needs)


def _searchable(x: Array) -> np.dtype:
    """Float32 holds every number of the narrower types."""
    return x.dtype if x.itemsize >= 4 else FLOAT32


@_as_one_job
def _search_copies(jobs: _Jobs, rows: Array, values: Array, right: bool) -> Array:
    return jobs.add(ranking.search(jobs.dense(rows, _searchable(rows)), jobs.dense(values, _searchable(values)), right))


def search(rows: Array, values: Array, right: bool) -> Job | None:
    return ranking.search(rows, values, right) or _search_copies(rows, values, right)


@_as_one_job
def isin(jobs: _Jobs, values: Array, among: Array) -> Array:
    ordered, _ = jobs.add(top(jobs.dense(among, _searchable(among)).ravel(), 0, among.size, False))
    return jobs.add(ranking.search(ordered, jobs.dense(values, _searchable(values)), False, True))


@_as_one_job
def tally(jobs: _Jobs, labels: Array, weights: Array, size: int) -> Array:
    weights = None if weights is None else jobs.dense(weights, weights.dtype)
    return jobs.add(ranking.tally(jobs.dense(labels, INT64), weights, size))


runs = ranking.runs
