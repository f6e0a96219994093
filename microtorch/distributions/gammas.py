"""The gamma distribution, and those that are sampled through it."""

import math
from math import inf, nan
from typing import Any

import numpy as np

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.distributions import constraints
from microtorch.distributions.constraints import positive, real
from microtorch.distributions.distribution import (
    SCALAR,
    Distribution,
    ExponentialFamily,
    Shape,
    Value,
    alias,
    closed_form,
)
from microtorch.distributions.utils import inside_unit_interval
from microtorch.formulas.arithmetic import maximum, where
from microtorch.formulas.elementary import exp, expm1, log, log1p, sqrt, square, xlogy
from microtorch.formulas.special import digamma, gammainc, lgamma
from microtorch.ops import empty_like, stack
from microtorch.ops.arguments import check_floating, widened
from microtorch.ops.elementwise.pointwise import pointwise
from microtorch.ops.making.distributions import by_numpy
from microtorch.ops.making.sampling import follows_pytorch, source_of
from microtorch.ops.moving.gathering import one_hot

__all__ = ["Beta", "Chi2", "Dirichlet", "FisherSnedecor", "Gamma", "StudentT"]


NODES = 16  # of the quadrature below, which is then good to about six digits
DEPTH = 20  # it ends where its integrand has fallen by this power of e


def _slope(shape: Any, x: Any) -> Any:
    """How a sample moves with the shape while its quantile stays: the implicit gradient (Figurnov and others, 2018).

    That is the integral of `(log(t) - digamma(shape)) * density(t) / density(x)` from `x` to either end of the range.
    It is taken over `s = log(t / x)`, towards the nearer end. Leftwards a small shape would fall off too slowly, so
    the recurrence `slope(a) = x / a * (digamma(a + 1) - log(x) + slope(a + 1))` first raises it by two.
    """
    goes_left = x < maximum(shape, 1)
    a = where(goes_left, shape + 2, shape)
    gap, b = log(x) - digamma(a), DEPTH / 2 - (a - x)
    left = (b + sqrt(b * b + 2 * DEPTH * a)) / a  # each is a little past where the exponent reaches -DEPTH
    right = log1p((DEPTH + a * 2 * DEPTH / (x - a + sqrt(square(x - a) + 2 * DEPTH * x))) / x)
    end, total = where(goes_left, -left, right), 0
    for node, weight in zip(*(each.tolist() for each in np.polynomial.legendre.leggauss(NODES))):
        s = end * ((node + 1) / 2)
        total = total + weight / 2 * (gap + s) * exp(a * s - x * expm1(s))
    slope = x * end * total
    lowered = x / shape * (x / (shape + 1) * (slope - gap) - gap - 1 / (shape + 1))
    return where(goes_left, lowered, slope)


_gamma_slope = pointwise("standard_gamma_slope", _slope)
_standard_gamma = Primitive(
    "StandardGamma",
    lambda backend, shape, source: by_numpy(backend, shape.dtype, source, "standard_gamma", shape),
    draws=True,
    shape=lambda grad, shape, result: grad * _gamma_slope(shape.double(), _above_zero(result).double()).to(grad.dtype),
)


def standard_gamma(shape: Tensor) -> Tensor:
    """A sample of rate 1 for each element, in 32 bits or more. None is zero."""
    check_floating("sample", shape)
    return _above_zero(_standard_gamma(widened(shape), source_of(None)))


def log_standard_gamma(shape: Tensor) -> Tensor:
    """The logarithm of one, even where a small shape would make the sample itself underflow."""
    shape = widened(shape)
    if follows_pytorch():
        return standard_gamma(shape.double()).log()
    return standard_gamma(shape + 1).log() - empty_like(shape).exponential_() / shape


def _above_zero(x: Tensor) -> Tensor:
    return x.clamp(min=dtypes.finfo(x.dtype).tiny)


def log_beta(a: Any, b: Any) -> Any:
    return lgamma(a) + lgamma(b) - lgamma(a + b)


class Gamma(ExponentialFamily):
    """The wait for `concentration` events that come at this rate."""

    arg_constraints = {"concentration": positive, "rate": positive}
    support, has_rsample = constraints.nonnegative, True
    _a = alias("concentration")
    mean, mode = closed_form(lambda _a, rate: _a / rate), closed_form(lambda _a, rate: maximum(_a - 1, 0) / rate)
    variance = closed_form(lambda _a, rate: _a / square(rate))
    entropy = closed_form(lambda _a, rate: _a - log(rate) + lgamma(_a) + (1 - _a) * digamma(_a))
    log_prob = closed_form(lambda value, _a, rate: _a * log(rate) + xlogy(_a - 1, value) - rate * value - lgamma(_a))
    cdf = closed_form(lambda value, _a, rate: gammainc(_a, rate * value))
    concentration: Tensor
    rate: Tensor

    def __init__(self, concentration: Value, rate: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, concentration=concentration, rate=rate)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        waits = standard_gamma(self.concentration.expand(self._extended_shape(sample_shape))) / self.rate
        return _above_zero(waits.to(self.concentration.dtype))


class Chi2(Gamma):
    """The sum of the squares of `df` standard normal numbers."""

    arg_constraints = {"df": positive}
    df = property(lambda self: 2 * self.concentration)

    def __init__(self, df: Value, validate_args: bool | None = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)


def _beta_entropy(_a: Any, _b: Any) -> Any:
    return log_beta(_a, _b) - (_a - 1) * digamma(_a) - (_b - 1) * digamma(_b) + (_a + _b - 2) * digamma(_a + _b)


def _beta_mode(_a: Any, _b: Any) -> Any:
    """With a peak at each end, it is the higher."""
    up, down = maximum(_a - 1, 0), maximum(_b - 1, 0)
    return where((_a < 1) & (_b < 1), where(_a >= _b, 1, 0), up / (up + down))


class Beta(ExponentialFamily):
    """The first one's share, of two gamma numbers of these concentrations."""

    arg_constraints = {"concentration1": positive, "concentration0": positive}
    support, has_rsample = constraints.unit_interval, True
    _a, _b = alias("concentration1"), alias("concentration0")
    mean, mode = closed_form(lambda _a, _b: _a / (_a + _b)), closed_form(_beta_mode)
    variance = closed_form(lambda _a, _b: _a * _b / (square(_a + _b) * (_a + _b + 1)))
    entropy = closed_form(_beta_entropy)
    log_prob = closed_form(lambda value, _a, _b: xlogy(_a - 1, value) + xlogy(_b - 1, 1 - value) - log_beta(_a, _b))

    def __init__(self, concentration1: Value, concentration0: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, concentration1=concentration1, concentration0=concentration0)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        pair = [x.expand(self._extended_shape(sample_shape)) for x in (self._a, self._b)]
        first, second = (
            log_standard_gamma(stack(pair, -1)).unbind(-1) if follows_pytorch() else map(log_standard_gamma, pair)
        )
        return inside_unit_interval((first - second).sigmoid().to(self._a.dtype))


class Dirichlet(ExponentialFamily):
    """Vectors of probabilities: the shares of gamma numbers of these concentrations."""

    arg_constraints = {"concentration": constraints.independent(positive, 1)}
    support, has_rsample = constraints.simplex, True
    _total = property(lambda self: self.concentration.sum(-1, True))
    mean = property(lambda self: self.concentration / self._total)
    variance = closed_form(lambda mean, _total: mean * (1 - mean) / (_total + 1))

    def __init__(self, concentration: Tensor, validate_args: bool | None = None) -> None:
        if concentration.ndim < 1:
            raise ValueError(f"Dirichlet: concentration needs a dimension, got {describe(concentration)}")
        self.concentration = concentration
        super().__init__(concentration._shape[:-1], concentration._shape[-1:], validate_args)

    @property
    def mode(self) -> Tensor:
        excess, is_hollow = (self.concentration - 1).clamp(min=0), (self.concentration < 1).all(-1, True)
        corner = one_hot(self.concentration.argmax(-1), self._event_shape[0]).to(excess.dtype)
        return corner.where(is_hollow, excess / excess.sum(-1, True))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        logs = log_standard_gamma(self.concentration.expand(self._extended_shape(sample_shape)))
        return inside_unit_interval(logs.softmax(-1).to(self.concentration.dtype))

    def _log_scale(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.concentration - 1).xlogy(self._checked(value)).sum(-1) - self._log_scale()

    def _expected_log_prob(self, other: "Dirichlet") -> Tensor:
        logs = self.concentration.digamma() - self._total.digamma()
        return ((other.concentration - 1) * logs).sum(-1) - other._log_scale()

    def entropy(self) -> Tensor:
        return -self._expected_log_prob(self)


def _student_log_scale(df: Any, scale: Any) -> Any:
    return log(scale) + log(df * math.pi) / 2 + lgamma(df / 2) - lgamma(df / 2 + 0.5)


class StudentT(Distribution):
    """A normal number whose variance is estimated from `df` others, which gives it heavy tails."""

    arg_constraints = {"df": positive, "loc": real, "scale": positive}
    support, has_rsample = real, True
    mean, mode = closed_form(lambda df, loc: where(df > 1, loc, nan)), alias("loc")
    variance = closed_form(lambda df, scale: where(df > 2, square(scale) * df / (df - 2), where(df > 1, inf, nan)))
    entropy = closed_form(
        lambda df, scale: _student_log_scale(df, scale) + (df + 1) / 2 * (digamma(df / 2 + 0.5) - digamma(df / 2))
    )
    log_prob = closed_form(
        lambda value, df, loc, scale: (
            -(df + 1) / 2 * log1p(square((value - loc) / scale) / df) - _student_log_scale(df, scale)
        )
    )
    df: Tensor
    loc: Tensor
    scale: Tensor

    def __init__(self, df: Value, loc: Value = 0.0, scale: Value = 1.0, validate_args: bool | None = None) -> None:
        self._start(validate_args, df=df, loc=loc, scale=scale)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        normal = self._normal(sample_shape, self.df)
        spread = _mean_square(self.df, self._extended_shape(sample_shape)).rsqrt().to(self.df.dtype)
        return self.loc.addcmul(normal, self.scale * spread)


def _mean_square(df: Tensor, shape: Shape) -> Tensor:
    """That of `df` standard normal numbers."""
    return standard_gamma((df / 2).expand(shape)) / (df / 2)


def _fisher_log_prob(value: Any, df1: Any, df2: Any) -> Any:
    a, b = df1 / 2, df2 / 2
    return a * log(a / b) + (a - 1) * log(value) - (a + b) * log1p(a / b * value) - log_beta(a, b)


class FisherSnedecor(Distribution):
    """The F distribution: the ratio of the mean squares of `df1` and of `df2` standard normal numbers."""

    arg_constraints = {"df1": positive, "df2": positive}
    support, has_rsample = positive, True
    mean = closed_form(lambda df2: where(df2 > 2, df2 / (df2 - 2), nan))
    mode = closed_form(lambda df1, df2: where(df1 > 2, (df1 - 2) / df1 * df2 / (df2 + 2), nan))
    variance = closed_form(
        lambda df1, df2, mean: where(df2 > 4, 2 * square(mean) * (df1 + df2 - 2) / (df1 * (df2 - 4)), nan)
    )
    log_prob = closed_form(_fisher_log_prob)
    df1: Tensor
    df2: Tensor

    def __init__(self, df1: Value, df2: Value, validate_args: bool | None = None) -> None:
        self._start(validate_args, df1=df1, df2=df2)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        above, below = (_mean_square(df, self._extended_shape(sample_shape)) for df in (self.df1, self.df2))
        return _above_zero((above / below).to(self.df1.dtype))
