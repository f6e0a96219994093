"""Random tensors from other distributions, each made from uniform or normal numbers."""

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import check_floating
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import Options
from microtorch.ops.making.sampling import Generator, rand, rand_like, randint_like, randn
from microtorch.ops.moving.broadcasting import broadcast_shapes
from microtorch.ops.moving.mutation import write
from microtorch.ops.reducing.ordering import searchsorted

__all__ = ["bernoulli", "multinomial", "normal"]


def _trials(like: Tensor, p: Tensor | float, generator: Generator | None) -> Tensor:
    if not (((p >= 0) & (p <= 1)).all() if isinstance(p, Tensor) else 0 <= p <= 1):
        raise RuntimeError(f"bernoulli: probabilities must be between 0 and 1, got {p}")
    return (rand_like(like, dtype=dtypes.float64, generator=generator) < p).to(like.dtype)


@op()
def bernoulli(input: Tensor, p: float | None = None, *, generator: Generator | None = None) -> Tensor:
    """Return ones with the probabilities in `input`, or with probability `p`, and zeros otherwise."""
    return _trials(input, input if p is None else p, generator)


@method
def bernoulli_(self: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None) -> Tensor:
    """Fill with ones with probability `p`, and zeros otherwise."""
    return write("bernoulli_", self, _trials(self, p, generator))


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
    mean, std = (x.detach() if isinstance(x, Tensor) else x for x in (mean, std))
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    if (size is None) != bool(tensors):
        raise TypeError("normal: expected two numbers and a size, or a tensor for mean or std and no size")
    if tensors:
        size = broadcast_shapes(*(x._shape for x in tensors))
        options = {"dtype": tensors[0].dtype, "device": tensors[0].device, **options}
    result = randn(size, generator=generator, **options)
    result.detach().mul_(std).add_(mean)
    return result


def _exponential(like: Tensor, generator: Generator | None) -> Tensor:
    """Float64 numbers of rate 1, all above zero."""
    return -rand_like(like, dtype=dtypes.float64, generator=generator).clamp(min=2.0**-54).log()


@method
def exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from the exponential distribution of rate `lambd`."""
    check_floating("exponential_", self)
    if not lambd > 0:
        raise RuntimeError(f"exponential_: lambd must be above 0, got {lambd}")
    return write("exponential_", self, _exponential(self, generator) / lambd)


@method
def random_(self: Tensor, from_: int = 0, to: Any = ..., *, generator: Generator | None = None) -> Tensor:
    """Fill with integers from [from_, to). `random_(n)` starts from 0. With no end, the dtype sets the limit."""
    if to is ... and from_:
        from_, to = 0, from_
    elif to is ... or to is None:
        to = dtypes.whole_numbers(self.dtype).stop
    return write("random_", self, randint_like(self, from_, to, generator=generator))


def _accumulate_shares(backend: Backend, weights: Array) -> Array:
    running = backend.cast(weights, np.dtype(np.float64)).cumsum(-1)
    totals = running[..., -1:]
    if not ((weights >= 0).all() & ((totals > 0) & (totals < math.inf)).all()):
        raise ValueError("the weights hold inf, nan or an element < 0, or a row sums to zero")
    return running / totals


_running_shares = Primitive("multinomial", _accumulate_shares, inspects=True)


@op()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    """Draw indices from each row, in proportion to its weights."""
    if input.ndim not in (1, 2) or not input.dtype.is_floating_point:
        raise RuntimeError(f"multinomial: expected a floating-point vector or matrix, got {describe(input)}")
    if not 0 < num_samples <= (math.inf if replacement and input._shape[-1] else input._shape[-1]):
        raise RuntimeError(f"multinomial: cannot draw {num_samples} from {describe(input)}, {replacement=}")
    weights = input.detach()
    shares = _running_shares(weights)
    if not replacement and num_samples > 1:  # the first to arrive, where each waits an exponential time
        return (weights.double().log() - _exponential(weights, generator).log()).topk(num_samples).indices
    draws = rand(*input._shape[:-1], num_samples, dtype=dtypes.float64, device=input.device, generator=generator)
    return searchsorted(shares, draws, right=True)
