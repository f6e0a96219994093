"""Kullback-Leibler divergences in closed form.

Most are `-entropy(p) - E[log q(x)]`, where the mean is under `p`. For each `q` that needs only a statistic or two of
`p`, such as its mean and variance, so one rule for each `q` serves many a `p`.
"""

import math
import warnings
from collections.abc import Callable
from functools import cache
from math import inf
from typing import Any, TypeVar

from microtorch.core.tensor import Tensor
from microtorch.distributions.classes import Categorical, OneHotCategorical
from microtorch.distributions.continuous import (
    EULER,
    LOG_ROOT_2PI,
    Cauchy,
    Exponential,
    Gumbel,
    Laplace,
    Normal,
    Pareto,
    Uniform,
    Weibull,
)
from microtorch.distributions.derived import Independent, TransformedDistribution
from microtorch.distributions.distribution import Distribution, ExponentialFamily
from microtorch.distributions.gammas import Beta, Dirichlet, Gamma
from microtorch.distributions.multivariate import Gaussian, Wishart
from microtorch.distributions.trials import Bernoulli, Binomial, ContinuousBernoulli, Geometric, Poisson
from microtorch.distributions.utils import _sum_rightmost
from microtorch.formulas.arithmetic import where
from microtorch.formulas.elementary import log, square
from microtorch.ops import broadcast_shapes
from microtorch.ops.elementwise.activations import logsigmoid
from microtorch.ops.elementwise.pointwise import pointwise, require

__all__ = ["kl_divergence", "register_kl"]

Rule = Callable[[Any, Any], Tensor]
R = TypeVar("R", bound=Rule)
_KL_REGISTRY: dict[tuple[type, type], Rule] = {}


@cache
def _rule_for(p: type, q: type) -> Rule | None:
    pairs = [(a, b) for a, b in _KL_REGISTRY if issubclass(p, a) and issubclass(q, b)]
    if not pairs:
        return None
    # The nearest in both classes, or if there is none, then in the first.
    best = min(pairs, key=lambda pair: (p.__mro__.index(pair[0]), q.__mro__.index(pair[1])))
    other = min(pairs, key=lambda pair: (q.__mro__.index(pair[1]), p.__mro__.index(pair[0])))
    if _KL_REGISTRY[best] is not _KL_REGISTRY[other]:
        message = f"kl_divergence: two rules fit {p.__name__} and {q.__name__}; register one for that pair"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return _KL_REGISTRY[best]


def register_kl(type_p: type, type_q: type) -> Callable[[R], R]:
    """Decorate the function of `p` and `q` that `kl_divergence` is to use for these classes and their subclasses."""
    if not all(isinstance(kind, type) and issubclass(kind, Distribution) for kind in (type_p, type_q)):
        raise TypeError(f"register_kl: expected two subclasses of Distribution, got {type_p!r} and {type_q!r}")

    def register(rule: R) -> R:
        _KL_REGISTRY[type_p, type_q] = rule
        _rule_for.cache_clear()
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """Return the mean under `p` of `p.log_prob(x) - q.log_prob(x)`, for each pair in the two batches."""
    if (rule := _rule_for(type(p), type(q))) is None:  # type: ignore[arg-type]
        raise _unknown(p, q)
    return rule(p, q)


def _unknown(p: Distribution, q: Distribution, reason: str = "see register_kl") -> NotImplementedError:
    return NotImplementedError(f"kl_divergence: no rule for {type(p).__name__} and {type(q).__name__}; {reason}")


def _check_events(p: Distribution, q: Distribution) -> None:
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: the event shapes differ: {tuple(p.event_shape)} and {tuple(q.event_shape)}")


def _infinite(p: Any, q: Any) -> Tensor:
    return p.mean.new_full(broadcast_shapes(p.batch_shape, q.batch_shape), inf)


def _statistic(table: dict[type, Callable[..., Tensor]], p: Any, *arguments: Any) -> Tensor:
    return next(table[kind] for kind in type(p).__mro__ if kind in table)(p, *arguments)


def _mean_log_between(low: Tensor, high: Tensor) -> Tensor:
    return (high.xlogy(high) - low.xlogy(low)) / (high - low) - 1


def _normal_gap(p: Normal, point: Tensor) -> Tensor:
    z = (p.loc - point) / (p.scale * math.sqrt(2))
    return p.scale * math.sqrt(2) * ((-z * z).exp() / math.sqrt(math.pi) + z * z.erf())


MEAN_LOG: dict[type, Callable[..., Tensor]] = {  # E[log x]
    Exponential: lambda p: -EULER - p.rate.log(),
    Gamma: lambda p: p.concentration.digamma() - p.rate.log(),
    Beta: lambda p: p._a.digamma() - (p._a + p._b).digamma(),
    Uniform: lambda p: _mean_log_between(p.low, p.high),
    Pareto: lambda p: p.scale.log() + 1 / p.alpha,
    Weibull: lambda p: p.scale.log() - EULER / p.concentration,
}
MEAN_LOG_OF_REST: dict[type, Callable[..., Tensor]] = {  # E[log(1 - x)]
    Beta: lambda p: p._b.digamma() - (p._a + p._b).digamma(),
    Uniform: lambda p: _mean_log_between(1 - p.high, 1 - p.low),
}
LOG_MEAN_DECAY: dict[type, Callable[..., Tensor]] = {  # log E[exp(-t x)]
    Normal: lambda p, t: (t * p.scale).square() / 2 - t * p.loc,
    Gumbel: lambda p, t: (1 + t * p.scale).lgamma() - t * p.loc,
    Exponential: lambda p, t: -(t / p.rate).log1p(),
    Gamma: lambda p, t: -p.concentration * (t / p.rate).log1p(),
    Uniform: lambda p, t: (-(-(width := t * (p.high - p.low))).expm1() / width).log() - t * p.low,
}
MEAN_GAP: dict[type, Callable[..., Tensor]] = {  # E|x - point|
    Normal: _normal_gap,
    Laplace: lambda p, point: (gap := (p.loc - point).abs()) + p.scale * (-gap / p.scale).exp(),
}


def _under_gamma(p: Any, q: Any) -> Tensor:
    shape, rate = q.concentration, q.rate
    return shape * rate.log() - shape.lgamma() + (shape - 1) * _statistic(MEAN_LOG, p) - rate * p.mean


def _under_beta(p: Any, q: Any) -> Tensor:
    scale = q._a.lgamma() + q._b.lgamma() - (q._a + q._b).lgamma()
    return (q._a - 1) * _statistic(MEAN_LOG, p) + (q._b - 1) * _statistic(MEAN_LOG_OF_REST, p) - scale


def _under_gumbel(p: Any, q: Any) -> Tensor:
    decay = (_statistic(LOG_MEAN_DECAY, p, 1 / q.scale) + q.loc / q.scale).exp()
    return (q.loc - p.mean) / q.scale - decay - q.scale.log()


def _under_weibull(p: Any, q: Any) -> Tensor:
    power = (q.concentration * (p.scale / q.scale).log() + (1 + q.concentration / p.concentration).lgamma()).exp()
    return (q.concentration / q.scale).log() + (q.concentration - 1) * (_statistic(MEAN_LOG, p) - q.scale.log()) - power


def _under_normal(p: Any, q: Any) -> Tensor:
    return -(p.variance + (p.mean - q.loc).square()) / (2 * q.variance) - q.scale.log() - LOG_ROOT_2PI


WHOLE_LINE, FROM_ZERO, UNIT = (Normal, Laplace, Gumbel), (Exponential, Gamma), (Beta, ContinuousBernoulli)
UNBOUNDED = (*WHOLE_LINE, *FROM_ZERO, Pareto)
# For each q: E[log q(x)], the p that it serves, and the p that always reach where q does not.
EXPECTATIONS: dict[type, tuple[Rule, Any, Any]] = {
    Normal: (_under_normal, (*UNBOUNDED, *UNIT, Uniform), ()),
    Laplace: (lambda p, q: -_statistic(MEAN_GAP, p, q.loc) / q.scale - (2 * q.scale).log(), MEAN_GAP, ()),
    Gumbel: (_under_gumbel, LOG_MEAN_DECAY, ()),
    Exponential: (lambda p, q: q.rate.log() - q.rate * p.mean, (*MEAN_LOG, ContinuousBernoulli), WHOLE_LINE),
    Gamma: (_under_gamma, MEAN_LOG, WHOLE_LINE),
    Weibull: (_under_weibull, (Weibull,), WHOLE_LINE),
    Pareto: (
        lambda p, q: q.alpha.log() + q.alpha * q.scale.log() - (q.alpha + 1) * _statistic(MEAN_LOG, p),
        (Pareto, Uniform),
        (*WHOLE_LINE, *FROM_ZERO, *UNIT),
    ),
    Beta: (_under_beta, MEAN_LOG_OF_REST, UNBOUNDED),
    ContinuousBernoulli: (lambda p, q: q.logits * (p.mean - q.mean) - q.entropy(), (*UNIT, Uniform), UNBOUNDED),
    Uniform: (lambda p, q: -q.entropy(), (*UNIT, Uniform), UNBOUNDED),
}


def _by_expectation(expectation: Rule) -> Rule:
    def rule(p: Any, q: Any) -> Tensor:
        result, inner, outer = -p.entropy() - expectation(p, q), p.support, q.support
        below = getattr(inner, "lower_bound", -inf) < getattr(outer, "lower_bound", -inf)
        outside = below | (getattr(inner, "upper_bound", inf) > getattr(outer, "upper_bound", inf))
        return result if outside is False else result.masked_fill(outside, inf)

    return rule


for _q, (_expectation, _served, _too_wide) in EXPECTATIONS.items():
    _KL_REGISTRY.update({(p, _q): _by_expectation(_expectation) for p in _served})
    _KL_REGISTRY.update({(p, _q): _infinite for p in _too_wide})
_KL_REGISTRY[Poisson, Bernoulli] = _KL_REGISTRY[Poisson, Binomial] = _infinite

_between_normals = pointwise("normal_kl", lambda m, s, n, t: (square(s / t) + square((m - n) / t) - 1) / 2 - log(s / t))
_between_cauchys = pointwise("cauchy_kl", lambda m, s, n, t: log((square(s + t) + square(m - n)) / (4 * s * t)))
_log_ratio = pointwise("weighted_log_ratio", lambda p, log_p, log_q: where(p == 0, 0, p * (log_p - log_q)))
_KL_REGISTRY[Normal, Normal] = lambda p, q: _between_normals(p.loc, p.scale, q.loc, q.scale)
_KL_REGISTRY[Cauchy, Cauchy] = lambda p, q: _between_cauchys(p.loc, p.scale, q.loc, q.scale)
_KL_REGISTRY[Poisson, Poisson] = lambda p, q: _log_ratio(p.rate, p.rate.log(), q.rate.log()) - p.rate + q.rate
_KL_REGISTRY[Bernoulli, Poisson] = lambda p, q: q.rate - p.probs.xlogy(q.rate) - p.entropy()


def _unclamped(logs: Tensor, q: Any, impossible: float) -> Tensor:
    """Logits that come from `probs` are finite, but an outcome that `q` rules out makes the divergence infinite."""
    return logs.masked_fill(q.probs == impossible, -inf) if q._given == "probs" else logs


@register_kl(Bernoulli, Bernoulli)
def _between_trials(p: Any, q: Any) -> Tensor:
    rest = 1 - p.probs if p._given == "probs" else (-p.logits).sigmoid()
    successes = _log_ratio(p.probs, logsigmoid(p.logits), _unclamped(logsigmoid(q.logits), q, 0))
    return successes + _log_ratio(rest, logsigmoid(-p.logits), _unclamped(logsigmoid(-q.logits), q, 1))


@register_kl(Geometric, Geometric)
def _(p: Geometric, q: Geometric) -> Tensor:
    return _between_trials(p, q) / p.probs  # for each of the trials, of which it takes this many on average


@register_kl(Binomial, Binomial)
def _(p: Binomial, q: Binomial) -> Tensor:
    require("kl_divergence", p.total_count >= q.total_count, "no Binomial q with more trials than its p")
    return (p.total_count * _between_trials(p, q)).masked_fill(p.total_count > q.total_count, inf)


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _(p: Any, q: Any) -> Tensor:
    if p._num_events != q._num_events:
        raise ValueError(f"kl_divergence: p has {p._num_events} classes, and q has {q._num_events}")
    return _log_ratio(p.probs, p.logits, _unclamped(q.logits, q, 0)).sum(-1)


@register_kl(Dirichlet, Dirichlet)
@register_kl(Wishart, Wishart)
def _(p: Any, q: Any) -> Tensor:
    _check_events(p, q)
    return p._expected_log_prob(p) - p._expected_log_prob(q)


@register_kl(Gaussian, Gaussian)
def _(p: Gaussian, q: Gaussian) -> Tensor:
    _check_events(p, q)
    squares = p._trace_against(q) + q._squared_distance(p.loc) - p.event_shape[0]
    return squares / 2 + q._half_log_det() - p._half_log_det()


@register_kl(Independent, Independent)
def _(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _unknown(p, q, "their reinterpreted_batch_ndims differ")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _unknown(p, q, "their transforms or event shapes differ")
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(ExponentialFamily, ExponentialFamily)
def _(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise _unknown(p, q)
    return p._expected_exponent(p) - p._expected_exponent(q)
