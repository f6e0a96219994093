"""Random tensors from other distributions, each made from uniform or normal numbers."""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any, Unpack

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import check_floating, check_real
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import Options, empty, empty_like, maker
from microtorch.ops.making.sampling import Generator, randn, refill, source_of
from microtorch.ops.moving.broadcasting import broadcast_shapes
from microtorch.ops.moving.mutation import write

__all__ = ["bernoulli", "multinomial", "normal"]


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
    if not ((std >= 0).all() if isinstance(std, Tensor) else std >= 0):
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
    if replacement or num_samples == 1:
        return _choices(weights, source, num_samples)
    _choices(weights, source, 0)  # which checks them
    # The first to arrive are chosen, where each waits for an exponential time at the rate of its weight.
    waits = empty_like(weights, dtype=dtypes.float64).exponential_(generator=generator)
    return (weights.detach().double().log() - waits.log()).topk(num_samples).indices
