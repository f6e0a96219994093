"""Distributions of trials that succeed or fail, given by `probs` or by `logits`, their log-odds; and of counts."""

import math
from math import inf, nan
from typing import Any

from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor
from microtorch.distributions import constraints
from microtorch.distributions.constraints import nonnegative, nonnegative_integer, real, unit_interval
from microtorch.distributions.distribution import (
    SCALAR,
    Distribution,
    ExponentialFamily,
    Invertible,
    Shape,
    Value,
    alias,
    closed_form,
    constant,
)
from microtorch.distributions.gammas import standard_gamma
from microtorch.distributions.utils import lazy_property, logits_to_probs, probs_to_logits
from microtorch.formulas import Formula
from microtorch.formulas.activations import logsigmoid
from microtorch.formulas.arithmetic import clamp, floor, maximum, minimum, where
from microtorch.formulas.elementary import exp, expm1, log, log1p, sigmoid, square, tanh, xlogy
from microtorch.formulas.special import lgamma
from microtorch.ops import arange
from microtorch.ops.elementwise.activations import softplus
from microtorch.ops.elementwise.primitives import sum_of
from microtorch.ops.making.distributions import binomial, poisson

__all__ = ["Bernoulli", "Binomial", "ContinuousBernoulli", "Geometric", "NegativeBinomial", "Poisson"]

_SURPRISE = Formula("surprise", ["x"], lambda x: where(x == -inf, 0, -exp(x) * x))


class Chances(Distribution):
    """A distribution that is given either `probs` or `logits`, and works out the other when it is asked for."""

    arg_constraints: Any = {"probs": unit_interval, "logits": real}
    _is_binary = True
    probs: Any = lazy_property(lambda self: logits_to_probs(self.logits, self._is_binary))
    logits: Any = lazy_property(lambda self: probs_to_logits(self.probs, self._is_binary))
    _param = property(lambda self: getattr(self, self._given))
    param_shape = property(lambda self: self._param.shape, doc="The shape of `probs` and of `logits`.")

    def _one_of(self, probs: Any, logits: Any) -> dict[str, Any]:
        if (probs is None) == (logits is None):
            raise ValueError(f"{type(self).__name__}: expected either probs or logits, but not both")
        self._given = "logits" if probs is None else "probs"
        return {self._given: logits if probs is None else probs}

    def __init__(
        self, probs: Value | None = None, logits: Value | None = None, validate_args: bool | None = None
    ) -> None:
        self._start(validate_args, **self._one_of(probs, logits))

    def _counting(self, stop: int) -> Tensor:
        return arange(stop, dtype=self._param.dtype, device=self._param.device)


def times_log(weight: Any, logarithm: Any) -> Any:
    """In a formula. What never happens adds nothing, though its logarithm is infinite."""
    return where((weight == 0) & (logarithm == -inf), 0, weight * logarithm)


def _log_chance(successes: Any, failures: Any, logits: Any) -> Any:
    return times_log(successes, logsigmoid(logits)) + times_log(failures, logsigmoid(-logits))


def _binary_entropy(logits: Any) -> Any:
    return where(abs(logits) == inf, 0, -_log_chance(sigmoid(logits), sigmoid(-logits), logits))


class Bernoulli(Chances, ExponentialFamily):
    """One trial: 1 with probability `probs`, and otherwise 0."""

    support, has_enumerate_support = constraints.boolean, True
    mean, mode = alias("probs"), closed_form(lambda probs: where(probs == 0.5, nan, where(probs > 0.5, 1, 0)))
    variance = closed_form(lambda probs: probs * (1 - probs))
    entropy = closed_form(_binary_entropy)
    log_prob = closed_form(lambda value, logits: _log_chance(value, 1 - value, logits))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.probs.detach().expand(self._extended_shape(sample_shape)).bernoulli()

    def _all_values(self) -> Tensor:
        return self._counting(2)


def _binomial_log_prob(value: Any, total_count: Any, logits: Any) -> Any:
    ways = lgamma(total_count + 1) - lgamma(value + 1) - lgamma(total_count - value + 1)
    return ways + _log_chance(value, total_count - value, logits)


class _Counted(Chances):
    total_count: Tensor

    def __init__(
        self, total_count: Value, probs: Value | None = None, logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        self._start(validate_args, total_count=total_count, **self._one_of(probs, logits))
        self.total_count = self.total_count.to(self._param.dtype)


class Binomial(_Counted):
    """The number of successes in `total_count` trials."""

    arg_constraints = {"total_count": nonnegative_integer, **Chances.arg_constraints}
    support, has_enumerate_support = property(lambda self: constraints.integer_interval(0, self.total_count)), True
    mean = closed_form(lambda total_count, probs: total_count * probs)
    mode = closed_form(lambda total_count, probs: minimum(floor((total_count + 1) * probs), total_count))
    variance = closed_form(lambda total_count, probs: total_count * probs * (1 - probs))
    log_prob = closed_form(_binomial_log_prob)

    def __init__(
        self, total_count: Value = 1, probs: Value | None = None, logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(total_count, probs, logits, validate_args)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return binomial(self.total_count.expand(self._extended_shape(sample_shape)), self.probs)

    def _all_values(self) -> Tensor:
        if (most := int(self.total_count.max())) != self.total_count.min():
            raise self._lacks("enumerate_support() or entropy() where total_count varies")
        return self._counting(most + 1)

    def entropy(self) -> Tensor:
        return entropy_of(self.log_prob(self.enumerate_support(False)), 0)


def entropy_of(logs: Tensor, dim: int) -> Tensor:
    """From the logarithms of all the probabilities, in one pass."""
    return sum_of(_SURPRISE)((dim % logs.ndim,), False, 1, logs)


def _negative_binomial_log_prob(value: Any, total_count: Any, logits: Any) -> Any:
    ways = lgamma(total_count + value) - lgamma(value + 1) - lgamma(total_count)
    return where(total_count + value == 0, 0, ways) + _log_chance(value, total_count, logits)


class NegativeBinomial(_Counted):
    """The number of successes before `total_count` failures."""

    arg_constraints = {"total_count": nonnegative, "probs": constraints.half_open_interval(0.0, 1.0), "logits": real}
    support = nonnegative_integer
    mean = closed_form(lambda total_count, logits: total_count * exp(logits))
    mode = closed_form(lambda total_count, logits: maximum(floor((total_count - 1) * exp(logits)), 0))
    variance = closed_form(lambda mean, logits: mean / sigmoid(-logits))
    log_prob = closed_form(_negative_binomial_log_prob)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        with no_grad():
            rates = standard_gamma(self.total_count.expand(self._extended_shape(sample_shape))) * self.logits.exp()
        return poisson(rates).to(self.total_count.dtype)


class Geometric(Chances):
    """The number of failures before the first success."""

    support = nonnegative_integer
    mean, mode = closed_form(lambda probs: 1 / probs - 1), constant(0, "_param")
    variance = closed_form(lambda probs: (1 / probs - 1) / probs)
    entropy = closed_form(lambda probs, logits: _binary_entropy(logits) / probs)
    _log_failure = property(lambda self: (-self.probs).log1p() if self._given == "probs" else -softplus(self.logits))
    log_prob = closed_form(lambda value, probs, _log_failure: times_log(value, _log_failure) + log(probs))

    def __init__(
        self, probs: Value | None = None, logits: Value | None = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._enforce("probs", self.probs, constraints.positive)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        with no_grad():
            return (self._uniform(sample_shape, self._param).log() / self._log_failure).floor().to(self._param.dtype)


class Poisson(ExponentialFamily):
    """The number of events that come in one unit of time, at this rate."""

    arg_constraints = {"rate": nonnegative}
    support = nonnegative_integer
    mean = variance = alias("rate")
    mode = closed_form(lambda rate: floor(rate))
    log_prob = closed_form(lambda value, rate: xlogy(value, rate) - rate - lgamma(value + 1))
    rate: Tensor

    def __init__(self, rate: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, rate=rate)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return poisson(self.rate.expand(self._extended_shape(sample_shape)))


# The series of log(sinh(t / 2) / (t / 2)), by the powers 2, 4, 6 and so on of t.
SERIES = (1 / 24, -1 / 2880, 1 / 181440, -1 / 9676800, 1 / 479001600)


def _near_or_far(t: Any, order: int, offset: Any, far: Any) -> Any:
    """A derivative of `log((exp(t) - 1) / t)`. Near zero its closed form, `far`, cancels, so the series serves."""
    total = 0
    for power in range(2 * len(SERIES), 0, -2):
        total = total * square(t) + SERIES[power // 2 - 1] * math.perm(power, order)
    return where(abs(t) < 0.25, offset + total * (square(t), t, 1)[order], far)


def _log_scale(t: Any) -> Any:
    return _near_or_far(t, 0, t / 2, maximum(t, 0) + log(-expm1(-abs(t)) / abs(t)))


def _tilted_mean(logits: Any) -> Any:
    return _near_or_far(logits, 1, 0.5, 0.5 + 0.5 / tanh(logits / 2) - 1 / logits)


def _tilted_cdf(value: Any, logits: Any) -> Any:
    x, t = clamp(value, 0, 1), logits
    far = exp(maximum(t, 0) * (x - 1)) * expm1(-abs(t) * x) / expm1(-abs(t))
    return where(abs(t) < 1e-3, x + t * x * (x - 1) * (0.5 + t * (2 * x - 1) / 12), far)


def _tilted_icdf(value: Any, logits: Any) -> Any:
    u, t = value, logits
    far = where(t < 0, log1p(u * expm1(t)) / t, 1 + log1p((1 - u) * expm1(-t)) / t)
    return clamp(where(abs(t) < 1e-3, u + t * u * (1 - u) * (0.5 + t * (1 - 2 * u) / 6), far), 0, 1)


class ContinuousBernoulli(Chances, Invertible, ExponentialFamily):
    """A density over [0, 1] in proportion to `exp(logits * x)` (Loaiza-Ganem and Cunningham, 2019).

    It is accurate on both sides of a probability of one half, so `lims` changes nothing.
    """

    support = unit_interval
    mean = closed_form(_tilted_mean)
    variance = closed_form(
        lambda logits: _near_or_far(logits, 2, 0, 1 / square(logits) - exp(-abs(logits)) / square(expm1(-abs(logits))))
    )
    entropy = closed_form(lambda logits: _log_scale(logits) - logits * _tilted_mean(logits))
    log_prob = closed_form(lambda value, logits: value * logits - _log_scale(logits))
    cdf, icdf = closed_form(_tilted_cdf), closed_form(_tilted_icdf)

    def __init__(
        self, probs: Value | None = None, logits: Value | None = None, lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(probs, logits, validate_args)
