"""Distributions over classes, whose `probs` or `logits` lie along the last dimension and are normalised."""

import math
from math import nan
from numbers import Integral

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.distributions import constraints
from microtorch.distributions.distribution import SCALAR, Distribution, Shape, alias, closed_form, constant
from microtorch.distributions.trials import Binomial, Chances, entropy_of, times_log
from microtorch.formulas.special import lgamma
from microtorch.ops import arange, broadcast_tensors, eye
from microtorch.ops.elementwise.pointwise import pointwise
from microtorch.ops.making.distributions import drawn
from microtorch.ops.making.sampling import follows_pytorch
from microtorch.ops.moving.gathering import one_hot

__all__ = ["Categorical", "Multinomial", "OneHotCategorical", "OneHotCategoricalStraightThrough"]

_log_share = pointwise("log_share", lambda count, logits: times_log(count, logits) - lgamma(count + 1))


class Classes(Chances):
    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _is_binary = False
    _draws_vectors = True

    def __init__(
        self, probs: Tensor | None = None, logits: Tensor | None = None, validate_args: bool | None = None
    ) -> None:
        ((name, x),) = self._one_of(probs, logits).items()
        if not (isinstance(x, Tensor) and x.ndim):
            got = describe(x) if isinstance(x, Tensor) else type_name(x)
            raise ValueError(f"{type(self).__name__}: {name} must be a tensor with a dimension, got {got}")
        x = x if x.dtype.is_floating_point else x * 1.0
        setattr(self, name, x.log_softmax(-1) if probs is None else x / x.sum(-1, True))
        self._num_events = x._shape[-1]
        Distribution.__init__(self, x._shape[:-1], x._shape[-1:] if self._draws_vectors else SCALAR, validate_args)

    def _chosen(self, sample_shape: Shape) -> Tensor:
        count, shape = math.prod(sample_shape), (*sample_shape, *self._batch_shape)
        if not count:
            return self._param.new_empty(shape, dtype=dtypes.int64)
        chosen = self.probs.detach().reshape(-1, self._num_events).multinomial(count, True)
        return (chosen.T if count > 1 else chosen).reshape(shape)

    def _log_prob_of(self, index: Tensor) -> Tensor:
        logits, index = self.logits, index.long().unsqueeze(-1)
        if index._shape[:-1] != logits._shape[:-1]:
            index, logits = broadcast_tensors(index, logits)
            index = index[..., :1]
        return logits.gather(-1, index).squeeze(-1)

    def _entropy(self) -> Tensor:
        return entropy_of(self.logits, -1) if self._given == "logits" else -(self.probs * self.logits).sum(-1)


class Categorical(Classes):
    """The index of one class."""

    _draws_vectors, has_enumerate_support = False, True
    support = property(lambda self: constraints.integer_interval(0, self._num_events - 1))
    mean = variance = constant(nan, "_param")
    mode = property(lambda self: self._param.argmax(-1))
    entropy = Classes._entropy

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._chosen(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_of(self._checked(value))

    def _all_values(self) -> Tensor:
        return arange(self._num_events, device=self._param.device)


class OneHotCategorical(Classes):
    """A vector that is 1 at one class, and 0 elsewhere."""

    support, has_enumerate_support = constraints.one_hot, True
    mean, mode = alias("probs"), property(lambda self: self._marked(self._param.argmax(-1)))
    variance = closed_form(lambda probs: probs * (1 - probs))
    entropy = Classes._entropy

    def _marked(self, index: Tensor) -> Tensor:
        return one_hot(index, self._num_events).to(self._param.dtype)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._marked(self._chosen(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_prob_of(self._checked(value).argmax(-1))

    def _all_values(self) -> Tensor:
        return eye(self._num_events, dtype=self._param.dtype, device=self._param.device)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """`OneHotCategorical`, whose `rsample` passes its gradient straight on to `probs` (Bengio and others, 2013)."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Classes):
    """How often each class comes up in `total_count` draws. For `log_prob`, that is only an upper bound."""

    total_count: int
    support = property(lambda self: constraints.multinomial(self.total_count))
    mean = closed_form(lambda probs, total_count: total_count * probs)
    variance = closed_form(lambda probs, total_count: total_count * probs * (1 - probs))

    def __init__(
        self, total_count: int = 1, probs: Tensor | None = None, logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        if not isinstance(total_count, Integral):
            raise NotImplementedError(f"Multinomial: total_count must be one int, not {type_name(total_count)}")
        self.total_count = int(total_count)
        super().__init__(probs, logits, validate_args)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        if follows_pytorch() and self.total_count:  # it counts single draws
            chosen = self._chosen((self.total_count, *sample_shape)).movedim(0, -1)
            counts = self._param.new_zeros(self._extended_shape(sample_shape))
            return counts.scatter_add_(-1, chosen, counts.new_ones(chosen._shape))
        probs = self.probs.detach().double()
        probs = (probs / probs.sum(-1, True)).expand(self._extended_shape(sample_shape))
        return drawn("multinomial", self._param.dtype, probs.new_full((), self.total_count, dtype=dtypes.int64), probs)

    def log_prob(self, value: Tensor) -> Tensor:
        counts = self._checked(value).to(self._param.dtype)
        return _log_share(counts, self.logits).sum(-1) + (counts.sum(-1) + 1).lgamma()

    def entropy(self) -> Tensor:
        each = Binomial(self.total_count, self.probs, validate_args=False)
        counts = self._counting(self.total_count + 1).view(-1, *[1] * self.probs.ndim)
        log_factorials = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((0, -1))
        return self.total_count * self._entropy() - math.lgamma(self.total_count + 1) + log_factorials
