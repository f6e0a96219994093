"""Distributions that are made from others: regrouped, mixed, or passed through transforms."""

import math
from collections.abc import Sequence
from functools import reduce
from math import inf
from operator import sub
from typing import Any

from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor, type_name
from microtorch.distributions import constraints, transforms as maps
from microtorch.distributions.classes import Categorical, Classes
from microtorch.distributions.constraints import positive, real
from microtorch.distributions.continuous import Cauchy, Normal
from microtorch.distributions.distribution import SCALAR, Distribution, Shape, Value, alias, closed_form, constant
from microtorch.distributions.gammas import Gamma
from microtorch.distributions.trials import Chances
from microtorch.distributions.utils import _sum_rightmost
from microtorch.formulas.activations import logsigmoid
from microtorch.formulas.arithmetic import where
from microtorch.formulas.elementary import exp, expm1, log, square
from microtorch.formulas.special import digamma, lgamma
from microtorch.ops import broadcast_shapes

__all__ = [
    "HalfCauchy", "HalfNormal", "Independent", "InverseGamma", "LogNormal", "LogisticNormal", "MixtureSameFamily",
    "RelaxedBernoulli", "RelaxedOneHotCategorical", "TransformedDistribution",
]  # fmt: skip


class Independent(Distribution):
    """Another distribution, with the last dimensions of its batch counted as one event. `log_prob` sums over them."""

    arg_constraints: Any = {}
    _parts = ("base_dist",)
    has_rsample, mean, mode, variance = (alias(f"base_dist.{x}") for x in ("has_rsample", "mean", "mode", "variance"))
    has_enumerate_support = property(
        lambda self: self.base_dist.has_enumerate_support and not self.reinterpreted_batch_ndims
    )
    support = property(lambda self: constraints.independent(self.base_dist.support, self.reinterpreted_batch_ndims))

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int, validate_args: bool | None = None
    ) -> None:
        batch, count = base_distribution.batch_shape, reinterpreted_batch_ndims
        if not 0 <= count <= len(batch):
            raise ValueError(f"Independent: cannot take {count} dimensions from the batch shape {tuple(batch)}")
        self.base_dist, self.reinterpreted_batch_ndims, kept = base_distribution, count, len(batch) - count
        super().__init__(batch[:kept], (*batch[kept:], *base_distribution.event_shape), validate_args)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumerate_support()")
        return self.base_dist.enumerate_support(expand)


class MixtureSameFamily(Distribution):
    """Draws from the component that a `Categorical` picks, along the last dimension of the components' batch."""

    arg_constraints: Any = {}
    _parts = ("mixture_distribution", "component_distribution")
    support = property(lambda self: constraints.MixtureSameFamilyConstraint(self.component_distribution.support))

    def __init__(
        self, mixture_distribution: Categorical, component_distribution: Distribution, validate_args: bool | None = None
    ) -> None:
        picker, components = mixture_distribution, component_distribution
        if not (isinstance(picker, Categorical) and isinstance(components, Distribution)):
            got = f"{type_name(picker)} and {type_name(components)}"
            raise ValueError(f"MixtureSameFamily: expected a Categorical and a Distribution, got {got}")
        weights, batch = picker._param._shape, tuple(components.batch_shape)
        if weights[-1:] != batch[-1:] or any(1 != m != n != 1 for m, n in zip(weights[::-1], batch[::-1])):
            raise ValueError(
                f"MixtureSameFamily: weights of {weights} do not fit components of the batch shape {batch}"
            )
        whole = batch if weights == batch else broadcast_shapes(weights, batch)
        self.mixture_distribution = picker
        self.component_distribution = components if whole == batch else components.expand(whole)
        super().__init__(whole[:-1], components.event_shape, validate_args)

    def _rest_of(self, part: Distribution) -> Shape:
        return () if part is self.mixture_distribution else part.batch_shape[-1:]

    def _beside_each(self, x: Tensor) -> Tensor:
        return x.unsqueeze(-1 - len(self._event_shape))

    def _averaged(self, x: Tensor) -> Tensor:
        probs, rank = self.mixture_distribution.probs, len(self._event_shape)
        return (x * probs.reshape(*probs._shape, *[1] * rank)).sum(-1 - rank)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        components = self.component_distribution
        return self._averaged(components.variance + (components.mean - self._beside_each(self.mean)).square())

    def cdf(self, value: Tensor) -> Tensor:
        return self._averaged(self.component_distribution.cdf(self._beside_each(value)))

    def log_prob(self, value: Tensor) -> Tensor:
        logs = self.component_distribution.log_prob(self._beside_each(self._checked(value)))
        return (logs + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        picked = Categorical(
            self.mixture_distribution.probs.expand(*self._batch_shape, -1), validate_args=False
        ).sample(sample_shape)
        rank, dim = len(self._event_shape), picked.ndim
        index = picked.reshape((*picked._shape, *[1] * (1 + rank))).expand(*picked._shape, 1, *self._event_shape)
        return self.component_distribution.sample(sample_shape).gather(dim, index).squeeze(dim)


class TransformedDistribution(Distribution):
    """Another distribution's samples, passed through transforms in turn."""

    arg_constraints: Any = {}
    _parts = ("base_dist",)
    has_rsample = alias("base_dist.has_rsample")

    def __init__(
        self, base_distribution: Distribution, transforms: maps.Transform | Sequence[maps.Transform],
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        self.transforms: list[Any] = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
        if wrong := [each for each in self.transforms if not isinstance(each, maps.Transform)]:
            raise ValueError(
                f"{type(self).__name__}: expected a Transform or a list of them, got {type_name(wrong[0])}"
            )
        base, whole = base_distribution, maps.ComposeTransform(self.transforms)
        given, rank = (*base.batch_shape, *base.event_shape), len(base.event_shape)
        if len(given) < whole.domain.event_dim:
            needed = f"{whole.domain.event_dim} dimensions"
            raise ValueError(f"{type(self).__name__}: the transforms need {needed}, but the base has shape {given}")
        shape = whole.forward_shape(given)
        if (needed_shape := tuple(whole.inverse_shape(shape))) != given:
            base = base.expand(needed_shape[: len(needed_shape) - rank])
        self.base_dist: Any = (
            Independent(base, whole.domain.event_dim - rank) if whole.domain.event_dim > rank else base
        )
        cut = len(shape) - len(self.base_dist.event_shape) - maps.rank_change(whole)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    @property
    def support(self) -> constraints.Constraint:
        last = self.transforms[-1].codomain if self.transforms else self.base_dist.support
        return maps.with_event_dim(last, len(self._event_shape))

    def _forward(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        with no_grad():
            return self._forward(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._forward(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        y, rank, stretches = self._checked(value), len(self._event_shape), []
        for transform in reversed(self.transforms):
            x, rank = transform.inv(y), rank - maps.rank_change(transform)
            stretches.append(_sum_rightmost(transform.log_abs_det_jacobian(x, y), rank - transform.domain.event_dim))
            y = x
        return reduce(sub, stretches, self.base_dist.log_prob(y))

    def _upright(self, share: Tensor) -> Tensor:
        """A falling map swaps what lies below a value with what lies above."""
        sign = math.prod(transform.sign for transform in self.transforms)
        return share if isinstance(sign, int) and sign == 1 else sign * (share - 0.5) + 0.5

    def cdf(self, value: Tensor) -> Tensor:
        return self._upright(self.base_dist.cdf(maps.ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return self._forward(self.base_dist.icdf(self._upright(value)))


class LogNormal(TransformedDistribution):
    """The exponential of a `Normal` of this `loc` and `scale`."""

    arg_constraints, support = Normal.arg_constraints, positive
    loc, scale = alias("base_dist.loc"), alias("base_dist.scale")
    mean = closed_form(lambda loc, scale: exp(loc + square(scale) / 2))
    mode = closed_form(lambda loc, scale: exp(loc - square(scale)))
    variance = closed_form(lambda loc, scale: expm1(square(scale)) * exp(2 * loc + square(scale)))

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, False), maps.ExpTransform(), validate_args)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class LogisticNormal(TransformedDistribution):
    """Vectors of probabilities, from `Normal` ones of this `loc` and `scale`, by `StickBreakingTransform`."""

    arg_constraints, support = Normal.arg_constraints, constraints.simplex
    loc, scale = alias("base_dist.base_dist.loc"), alias("base_dist.base_dist.scale")

    def __init__(self, loc: Value, scale: Value, validate_args: bool | None = None) -> None:
        base = Normal(loc, scale, False)
        base = base if base.batch_shape else base.expand([1])
        super().__init__(base, maps.StickBreakingTransform(), validate_args)


class _Folded(TransformedDistribution):
    """The size of a number whose distribution is symmetric about zero."""

    arg_constraints, support = {"scale": positive}, constraints.nonnegative
    scale, mode = alias("base_dist.scale"), constant(0, "scale")
    _unfolded: Any

    def __init__(self, scale: Value, validate_args: bool | None = None) -> None:
        super().__init__(self._unfolded(0, scale, False), maps.AbsTransform(), validate_args)

    def log_prob(self, value: Tensor) -> Tensor:
        return (self.base_dist.log_prob(self._checked(value)) + math.log(2)).masked_fill(value < 0, -inf)

    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(self._checked(value)) - 1

    def icdf(self, value: Tensor) -> Tensor:
        return self.base_dist.icdf((value + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The size of a `Normal` around zero."""

    _unfolded = Normal
    mean = closed_form(lambda scale: scale * math.sqrt(2 / math.pi))
    variance = closed_form(lambda scale: square(scale) * (1 - 2 / math.pi))


class HalfCauchy(_Folded):
    """The size of a `Cauchy` around zero."""

    _unfolded = Cauchy
    mean = variance = constant(inf, "scale")


class InverseGamma(TransformedDistribution):
    """The reciprocal of a `Gamma`."""

    arg_constraints, support = Gamma.arg_constraints, positive
    concentration = _a = alias("base_dist.concentration")
    rate = alias("base_dist.rate")
    mean = closed_form(lambda _a, rate: where(_a > 1, rate / (_a - 1), inf))
    mode = closed_form(lambda _a, rate: rate / (_a + 1))
    variance = closed_form(lambda _a, rate: where(_a > 2, square(rate / (_a - 1)) / (_a - 2), inf))
    entropy = closed_form(lambda _a, rate: _a + log(rate) + lgamma(_a) - (1 + _a) * digamma(_a))

    def __init__(self, concentration: Value, rate: Value, validate_args: bool | None = None) -> None:
        base = Gamma(concentration, rate, False)
        super().__init__(base, maps.PowerTransform(base.rate.new_full((), -1)), validate_args)


class LogitRelaxedBernoulli(Chances):
    """The log-odds of a `RelaxedBernoulli`, whose density is safer from rounding."""

    support, has_rsample = real, True
    log_prob = closed_form(
        lambda value, logits, temperature: (
            log(temperature) + logsigmoid(z := logits - temperature * value) + logsigmoid(-z)
        )
    )

    def __init__(
        self, temperature: Value, probs: Value | None = None, logits: Value | None = None,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return (self.logits + self._uniform(sample_shape, self.logits).logit().to(self.logits.dtype)) / self.temperature


class ExpRelaxedCategorical(Classes):
    """The logarithm of a `RelaxedOneHotCategorical`, whose density is safer from rounding."""

    support, has_rsample = constraints.real_vector, True

    def __init__(
        self, temperature: Value, probs: Tensor | None = None, logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(probs, logits, validate_args)
        self.temperature = temperature if isinstance(temperature, Tensor) else self._param.new_full((), temperature)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        noise = (-self._uniform(sample_shape, self.logits).log()).log().to(self.logits.dtype)
        return ((self.logits - noise) / self.temperature).log_softmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        scores, count = (self.logits - self._checked(value) * self.temperature).log_softmax(-1), self._num_events
        return (scores + self.temperature.log() * (1 - 1 / count)).sum(-1) + math.lgamma(count)


class _Relaxed(TransformedDistribution):
    temperature, probs, logits = (alias(f"base_dist.{name}") for name in ("temperature", "probs", "logits"))
    _base: Any
    _transform: Any

    def __init__(
        self, temperature: Value, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        super().__init__(self._base(temperature, probs, logits, validate_args), self._transform(), False)
        self._validate_args = self.base_dist._validate_args  # which has checked the parameters


class RelaxedBernoulli(_Relaxed):
    """Numbers in (0, 1) that tend to a `Bernoulli` as the temperature falls (Maddison, Mnih and Teh, 2017)."""

    arg_constraints, support = Chances.arg_constraints, constraints.unit_interval
    _base, _transform = LogitRelaxedBernoulli, maps.SigmoidTransform


class RelaxedOneHotCategorical(_Relaxed):
    """Probabilities that tend to a `OneHotCategorical` as the temperature falls: the Gumbel softmax."""

    arg_constraints, support = Classes.arg_constraints, constraints.simplex
    _base, _transform = ExpRelaxedCategorical, maps.ExpTransform
