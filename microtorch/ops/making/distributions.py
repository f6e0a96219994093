"""Random tensors from other distributions. Most are made from uniform or normal numbers."""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any, Unpack

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import broadcasts_to, check_floating, check_one_dtype, check_real
from microtorch.ops.binding import method, op
from microtorch.ops.elementwise.pointwise import require
from microtorch.ops.making.creation import Options, empty, empty_like, maker
from microtorch.ops.making.sampling import Generator, follows_pytorch, rand_like, randn, refill, source_of
from microtorch.ops.moving.broadcasting import broadcast_shapes
from microtorch.ops.moving.mutation import write

__all__ = ["bernoulli", "binomial", "multinomial", "normal", "poisson"]


_even_trials = maker("DrawTrials", "draw_trials(dtype, shape, source, p)", draws=True)
_uneven_trials = Primitive(
    "DrawUnevenTrials", "draw_trials(dtype, shape, source, p)", name="bernoulli", draws=True, inspects=True
)
_choices = Primitive("multinomial", "draw_choices(weights, source, samples)", draws=True, inspects=True)
_whole_numbers = cache(dtypes.whole_numbers)


def _trials(like: Tensor, p: Tensor | float, generator: Generator | None) -> Tensor:
    dtype, source = like.dtype._numpy, source_of(generator)
    if not isinstance(p, Tensor):
        return _even_trials("bernoulli", like._backend, dtype, like._shape, source, float(p))
    if p.dtype.is_complex:
        check_real("bernoulli", p)
    if follows_pytorch(generator) and broadcasts_to(p, like._shape):  # only the kernel has PyTorch's numbers
        p = p.detach().expand(like._shape).contiguous()
    return _uneven_trials(dtype, like._shape, source, p if p._backend is like._backend else p.to(like.device))


@op()
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Return ones with the probabilities in `input`, or with probability `p`, and zeros otherwise."""
    return _trials(input, input if p is None else p, generator)


@method
def bernoulli_(self: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones with probability `p`, and zeros otherwise."""
    if isinstance(p, Tensor):
        return write("bernoulli_", self, _trials(self, p, generator))
    return refill("bernoulli_", self, generator, "trials", float(p))


def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Return normal numbers: of this size, or one for each element of `mean` and `std`. They have no history."""
    if isinstance(std, Tensor):
        require("normal", std >= 0, "a std that is not negative")
    elif not std >= 0:
        raise RuntimeError(f"normal: std must not be negative, got {std}")
    first = mean if isinstance(mean, Tensor) else std if isinstance(std, Tensor) else None
    if (size is None) == (first is None):
        raise TypeError("normal: expected two numbers and a size, or a tensor for mean or std and no size")
    if not (options or isinstance(std, Tensor)):  # the usual cases, in the fewest steps
        if first is None:
            return refill("normal", empty(size), generator, "normal", float(std), float(mean))
        if first.dtype.is_floating_point and not first.requires_grad:
            return refill("normal", empty_like(first), generator, "normal", float(std), -0.0).add_(mean)
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    if first is not None:
        size = broadcast_shapes(*[x._shape for x in (mean, std) if isinstance(x, Tensor)])
        options = {"dtype": first.dtype, "device": first.device, **options}
    result = randn(size, generator=generator, **options)
    result.detach().mul_(std).add_(mean)
    return result


@method
def exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from the exponential distribution of rate `lambd`."""
    check_floating("exponential_", self)
    if not lambd > 0:
        raise RuntimeError(f"exponential_: lambd must be above 0, got {lambd}")
    return refill("exponential_", self, generator, "exponential", float(lambd))


@method
def cauchy_(self: Tensor, median: float = 0, sigma: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from a Cauchy distribution, half of which lie within `sigma` of the median."""
    check_floating("cauchy_", self)
    if not sigma > 0:
        raise RuntimeError(f"cauchy_: sigma must be above 0, got {sigma}")
    angles = rand_like(self, dtype=dtypes.float64, generator=generator).sub_(0.5).mul_(math.pi)
    return write("cauchy_", self, angles.tan_().mul_(sigma).add_(median).to(self.dtype))


@method
def log_normal_(self: Tensor, mean: float = 1, std: float = 2, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers whose logarithms are normal, with this mean and standard deviation."""
    check_floating("log_normal_", self)
    if not std > 0:
        raise RuntimeError(f"log_normal_: std must be above 0, got {std}")
    logs = empty_like(self, dtype=dtypes.promote_types(self.dtype, dtypes.float32))
    refill("log_normal_", logs, generator, "lone normal" if follows_pytorch(generator) else "normal", 1, -0.0)
    return write("log_normal_", self, logs.mul_(std).add_(mean).exp_().to(self.dtype))


@method
def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fill with counts of trials, each of probability `p`, up to and including the first success."""
    check_real("geometric_", self)
    if not 0 < p < 1:
        raise RuntimeError(f"geometric_: p must lie strictly between 0 and 1, got {p}")
    if follows_pytorch(generator):
        waits = rand_like(self, dtype=dtypes.float64, generator=generator).log_().div_(math.log1p(-p))
    else:
        waits = empty_like(self, dtype=dtypes.float64).exponential_(-math.log1p(-p), generator=generator)
    return write("geometric_", self, waits.ceil_().to(self.dtype))


def by_numpy(backend: Backend, dtype: np.dtype, source: "np.random.Generator", name: str, *parameters: Array) -> Array:
    hosted = [backend.to_host(x if x.dtype.kind == "i" else backend.cast(x, np.dtype(np.float64))) for x in parameters]
    return backend.from_host(np.asarray(getattr(source, name)(*hosted)).astype(dtype, copy=False))


_draw_by_numpy = Primitive("DrawByNumpy", by_numpy, labelled=True, draws=True, inspects=True)


def drawn(name: str, dtype: dtypes.dtype, *parameters: Tensor, generator: Generator | None = None) -> Tensor:
    """Draw by the method of this name of NumPy's generator. It runs on the host, since it rejects and draws again."""
    return _draw_by_numpy(name, dtype._numpy, source_of(generator), name, *parameters)


@op(is_method=False)
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draw a count of events for each rate."""
    check_floating("poisson", input)
    require("poisson", input >= 0, "rates that are not negative")
    return drawn("poisson", input.dtype, input, generator=generator)


@op(is_method=False)
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """Draw the number of successes in `count` trials, each of probability `prob`."""
    check_floating("binomial", count)
    check_one_dtype("binomial", count, prob)
    require("binomial", (count >= 0) & (prob >= 0) & (prob <= 1), "counts from 0 up, and probabilities from 0 to 1")
    return drawn("binomial", count.dtype, count.long(), prob, generator=generator)


@method
def random_(self: Tensor, from_: int = 0, to: Any = ..., *, generator: Generator | None = None) -> Tensor:
    """Fill with integers from [from_, to). `random_(n)` starts from 0. With no end, the dtype sets the limit."""
    if to is ... and from_:
        from_, to = 0, from_
    elif to is ... or to is None:
        to = _whole_numbers(self.dtype).stop
    return refill("random_", self, generator, "integers", operator.index(from_), operator.index(to))


@op()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Draw indices from each row, in proportion to its weights."""
    if input.ndim not in (1, 2) or not input.dtype.is_floating_point:
        raise RuntimeError(f"multinomial: expected a floating-point vector or matrix, got {describe(input)}")
    if not 0 < num_samples <= (math.inf if replacement and input._shape[-1] else input._shape[-1]):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} from {describe(input)}, {replacement=}")
    weights, source = input.contiguous(), source_of(generator)
    if not follows_pytorch(generator) if num_samples == 1 else replacement:
        return _choices(weights, source, num_samples)
    _choices(weights, source, 0)  # which checks them
    # The first to arrive are chosen, where each waits for an exponential time at the rate of its weight.
    waits = empty_like(weights, dtype=dtypes.float64).exponential_(generator=generator)
    if num_samples == 1:
        return (weights.detach() / waits).argmax(-1, True)
    return (weights.detach().double().log() - waits.log()).topk(num_samples).indices
