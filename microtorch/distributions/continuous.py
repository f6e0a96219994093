"""Distributions over real numbers that are sampled from normal or uniform ones."""

import math
from math import inf, nan, pi
from typing import Any

from microtorch.core.tensor import Tensor
from microtorch.distributions import constraints
from microtorch.distributions.constraints import positive, real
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
from microtorch.distributions.utils import inside_unit_interval
from microtorch.formulas.arithmetic import clamp, where
from microtorch.formulas.elementary import atan, cos, erfinv, exp, expm1, log, log1p, normal_cdf, square, tan, xlogy
from microtorch.formulas.special import digamma, i0e, i1e, lgamma
from microtorch.ops.arguments import check_floating
from microtorch.ops.making.distributions import drawn
from microtorch.ops.making.sampling import follows_pytorch

__all__ = [
    "Cauchy", "Exponential", "GeneralizedPareto", "Gumbel", "Kumaraswamy", "Laplace", "Normal", "Pareto", "Uniform",
    "VonMises", "Weibull",
]  # fmt: skip

EULER = 0.5772156649015329
LOG_ROOT_2PI = math.log(2 * pi) / 2


class _Centred(Distribution):
    """A standard distribution over the whole line, with its peak moved to `loc`, and stretched by `scale`."""

    arg_constraints = {"loc": real, "scale": positive}
    support = real
    mean = mode = alias("loc")
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, loc=loc, scale=scale)


class Normal(_Centred, ExponentialFamily):
    """The bell curve of mean `loc` and standard deviation `scale`."""

    has_rsample = True
    stddev = alias("scale")
    variance = closed_form(lambda scale: square(scale))
    entropy = closed_form(lambda scale: log(scale) + (0.5 + LOG_ROOT_2PI))
    log_prob = closed_form(lambda value, loc, scale: -0.5 * square((value - loc) / scale) - log(scale) - LOG_ROOT_2PI)
    cdf = closed_form(lambda value, loc, scale: normal_cdf((value - loc) / scale))
    icdf = closed_form(lambda value, loc, scale: loc + scale * erfinv(2 * value - 1) * math.sqrt(2))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.loc.addcmul(self._normal(sample_shape, self.loc), self.scale)


class Laplace(_Centred, Invertible):
    """The density `exp(-|x - loc| / scale) / (2 scale)`."""

    variance = closed_form(lambda scale: 2 * square(scale))
    entropy = closed_form(lambda scale: 1 + log(2 * scale))
    log_prob = closed_form(lambda value, loc, scale: -abs(value - loc) / scale - log(2 * scale))
    cdf = closed_form(lambda value, loc, scale: where((z := (value - loc) / scale) < 0, exp(z) / 2, 1 - exp(-z) / 2))
    icdf = closed_form(lambda value, loc, scale: loc + scale * where(value < 0.5, log(2 * value), -log(2 - 2 * value)))


class Cauchy(_Centred, Invertible):
    """The ratio of two normal numbers. It has no mean, and half of it lies within `scale` of `loc`."""

    _pytorch_draws_doubles = True
    mean, variance = constant(nan, "loc"), constant(inf, "loc")
    entropy = closed_form(lambda scale: log(4 * pi * scale))
    log_prob = closed_form(lambda value, loc, scale: -log(pi * scale) - log1p(square((value - loc) / scale)))
    cdf = closed_form(lambda value, loc, scale: atan((value - loc) / scale) / pi + 0.5)
    icdf = closed_form(lambda value, loc, scale: loc + scale * tan(pi * (value - 0.5)))


class Gumbel(_Centred, Invertible):
    """The limit of the largest of many numbers with exponential tails."""

    mean = closed_form(lambda loc, scale: loc + EULER * scale)
    variance = closed_form(lambda scale: square(scale) * (pi**2 / 6))
    entropy = closed_form(lambda scale: log(scale) + (1 + EULER))
    log_prob = closed_form(lambda value, loc, scale: (z := (loc - value) / scale) - exp(z) - log(scale))
    cdf = closed_form(lambda value, loc, scale: exp(-exp((loc - value) / scale)))
    icdf = closed_form(lambda value, loc, scale: loc - scale * log(-log(value)))


class Uniform(Invertible):
    """Even over [low, high)."""

    arg_constraints = property(
        lambda self: {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}
    )
    support = property(lambda self: constraints.interval(self.low, self.high))
    mean, mode = closed_form(lambda low, high: (low + high) / 2), constant(nan, "low")
    variance = closed_form(lambda low, high: square(high - low) / 12)
    entropy = closed_form(lambda low, high: log(high - low))
    log_prob = closed_form(lambda value, low, high: where((value >= low) & (value < high), 0, -inf) - log(high - low))
    cdf = closed_form(lambda value, low, high: clamp((value - low) / (high - low), 0, 1))
    icdf = closed_form(lambda value, low, high: low + value * (high - low))

    def __init__(self, low: Value, high: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, low=low, high=high)


class Exponential(Invertible, ExponentialFamily):
    """The wait for an event that comes at this rate."""

    arg_constraints = {"rate": positive}
    support, _pytorch_draws_doubles = constraints.nonnegative, True
    mean, mode = closed_form(lambda rate: 1 / rate), constant(0, "rate")
    variance = closed_form(lambda rate: 1 / square(rate))
    entropy = closed_form(lambda rate: 1 - log(rate))
    log_prob = closed_form(lambda value, rate: log(rate) - rate * value)
    cdf = closed_form(lambda value, rate: -expm1(-rate * value))
    icdf = closed_form(lambda value, rate: -log1p(-value) / rate)

    def __init__(self, rate: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, rate=rate)


def _weibull_log_prob(value: Any, scale: Any, concentration: Any) -> Any:
    return log(concentration / scale) + xlogy(concentration - 1, value / scale) - (value / scale) ** concentration


class Weibull(Invertible):
    """A lifetime that passes `x` with probability `exp(-(x / scale) ** concentration)`."""

    arg_constraints = {"scale": positive, "concentration": positive}
    support, _pytorch_draws_doubles = positive, True
    mean = closed_form(lambda scale, concentration: scale * exp(lgamma(1 + 1 / concentration)))
    mode = closed_form(lambda scale, concentration: where((r := 1 / concentration) < 1, scale * (1 - r) ** r, 0))
    variance = closed_form(
        lambda scale, concentration: (
            square(scale) * (exp(lgamma(1 + 2 / concentration)) - exp(2 * lgamma(1 + 1 / concentration)))
        )
    )
    entropy = closed_form(lambda scale, concentration: EULER * (1 - 1 / concentration) + log(scale / concentration) + 1)
    log_prob = closed_form(_weibull_log_prob)
    cdf = closed_form(lambda value, scale, concentration: -expm1(-((value / scale) ** concentration)))
    icdf = closed_form(lambda value, scale, concentration: scale * (-log1p(-value)) ** (1 / concentration))

    def __init__(self, scale: Value, concentration: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, scale=scale, concentration=concentration)


class Pareto(Invertible):
    """A power law from `scale` up, which passes `x` with probability `(scale / x) ** alpha`."""

    arg_constraints = {"alpha": positive, "scale": positive}
    support = property(lambda self: constraints.greater_than_eq(self.scale))
    _pytorch_draws_doubles = True
    mean, mode = closed_form(lambda scale, alpha: where(alpha > 1, scale * alpha / (alpha - 1), inf)), alias("scale")
    variance = closed_form(
        lambda scale, alpha: where(alpha > 2, square(scale / (alpha - 1)) * alpha / (alpha - 2), inf)
    )
    entropy = closed_form(lambda scale, alpha: log(scale / alpha) + 1 + 1 / alpha)
    log_prob = closed_form(lambda value, scale, alpha: log(alpha / value) + alpha * log(scale / value))
    cdf = closed_form(lambda value, scale, alpha: -expm1(alpha * log(scale / value)))
    icdf = closed_form(lambda value, scale, alpha: scale * exp(-log1p(-value) / alpha))

    def __init__(self, scale: Value, alpha: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, scale=scale, alpha=alpha)


def _log_survival(value: Any, loc: Any, scale: Any, concentration: Any) -> Any:
    z, c = (value - loc) / scale, concentration
    return where(c == 0, c * z * z / 2 - z, -log1p(c * z) / c)  # the zero term carries a gradient


def _excess(value: Any, loc: Any, scale: Any, concentration: Any) -> Any:
    wait = -log1p(-value)
    return loc + scale * where(
        concentration == 0, wait + concentration * wait * wait / 2, expm1(concentration * wait) / concentration
    )


class GeneralizedPareto(Invertible):
    """The excess over a threshold, `loc`. Its tail is heavy if `concentration` is positive, and ends if negative."""

    arg_constraints = {"loc": real, "scale": positive, "concentration": real}
    support = property(lambda self: constraints.interval(self.loc, self._end()))
    _end = closed_form(lambda loc, scale, concentration: where(concentration < 0, loc - scale / concentration, inf))
    mean = closed_form(
        lambda loc, scale, concentration: where(concentration < 1, loc + scale / (1 - concentration), nan)
    )
    mode = alias("loc")
    variance = closed_form(
        lambda scale, concentration: where((c := concentration) < 0.5, square(scale / (1 - c)) / (1 - 2 * c), nan)
    )
    entropy = closed_form(lambda scale, concentration: log(scale) + concentration + 1)
    log_survival_function = closed_form(_log_survival)
    icdf = closed_form(_excess)
    scale: Tensor
    concentration: Tensor

    def __init__(self, loc: Value, scale: Value, concentration: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, loc=loc, scale=scale, concentration=concentration)

    def log_prob(self, value: Tensor) -> Tensor:
        log_survival = self.log_survival_function(value)
        is_flat = (self.concentration == -1) & log_survival.isinf()  # at the end of a uniform density
        return (1 + self.concentration) * log_survival.masked_fill(is_flat, 0) - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def log_cdf(self, value: Tensor) -> Tensor:
        """Return the logarithm of `cdf`."""
        return self.cdf(value).log()


def _kumaraswamy_moment(a: Any, b: Any, order: int) -> Any:
    return exp(lgamma(1 + order / a) + lgamma(1 + b) - lgamma(1 + order / a + b))


class Kumaraswamy(Invertible):
    """Like `Beta`, but with the simple `cdf` `1 - (1 - x ** concentration1) ** concentration0`."""

    arg_constraints = {"concentration1": positive, "concentration0": positive}
    support = constraints.unit_interval
    _a, _b = alias("concentration1"), alias("concentration0")
    mean = closed_form(lambda _a, _b: _kumaraswamy_moment(_a, _b, 1))
    mode = closed_form(lambda _a, _b: where((_a < 1) | (_b < 1), nan, ((_a - 1) / (_a * _b - 1)) ** (1 / _a)))
    variance = closed_form(lambda _a, _b: _kumaraswamy_moment(_a, _b, 2) - square(_kumaraswamy_moment(_a, _b, 1)))
    entropy = closed_form(lambda _a, _b: 1 - 1 / _b + (1 - 1 / _a) * (digamma(_b + 1) + EULER) - log(_a * _b))
    log_prob = closed_form(
        lambda value, _a, _b: log(_a * _b) + xlogy(_a - 1, value) + xlogy(_b - 1, -expm1(_a * log(value)))
    )
    cdf = closed_form(lambda value, _a, _b: -expm1(_b * log1p(-(value**_a))))
    icdf = closed_form(lambda value, _a, _b: (-expm1(log1p(-value) / _b)) ** (1 / _a))

    def __init__(self, concentration1: Value, concentration0: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, concentration1=concentration1, concentration0=concentration0)

    def _uniform(self, sample_shape: Shape, like: Tensor) -> Tensor:
        shares = super()._uniform(sample_shape, like)
        return inside_unit_interval(1 - shares) if follows_pytorch() else shares  # PyTorch counts from the top


class VonMises(Distribution):
    """Angles in radians around `loc`, with a density in proportion to `exp(concentration * cos(x - loc))`.

    Its `mean` and `variance` are the circular ones.
    """

    arg_constraints = {"loc": real, "concentration": positive}
    support = real
    mean = mode = alias("loc")
    variance = closed_form(lambda concentration: 1 - i1e(concentration) / i0e(concentration))
    log_prob = closed_form(
        lambda value, loc, concentration: concentration * (cos(value - loc) - 1) - log(2 * pi * i0e(concentration))
    )
    loc: Tensor
    concentration: Tensor

    def __init__(self, loc: Value, concentration: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, loc=loc, concentration=concentration)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        check_floating("sample", self.loc)
        return drawn(
            "vonmises", self.loc.dtype, self.loc.expand(self._extended_shape(sample_shape)), self.concentration
        )
