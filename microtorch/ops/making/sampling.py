"""Seeded random tensors. The streams are our own: a seed gives other numbers than it does in PyTorch."""

import copy
import math
import operator
import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self, Unpack
from weakref import WeakSet

import numpy as np

from microtorch.backends import CPU, Array, Backend
from microtorch.core import attributes, dtypes
from microtorch.core.tensor import Tensor, describe, wrap
from microtorch.ops.arguments import Shape, check_floating, integers_of
from microtorch.ops.binding import method
from microtorch.ops.making.creation import Options, create, like, maker
from microtorch.ops.moving.mutation import write

__all__ = [
    "Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "rand", "rand_like", "randint",
    "randint_like", "randn", "randn_like", "randperm", "seed", "set_rng_state",
]  # fmt: skip


class Generator:
    """A stream of random numbers, for the `generator=` of a random function."""

    def __init__(self, device: attributes.DeviceLike = "cpu") -> None:
        backend = attributes.backend_of(device)
        self.device = attributes.device(backend.kind, backend.index)
        self._seed = 0

    @cached_property
    def _source(self) -> "np.random.Generator":
        """Made at first use, since numpy.random is slow to import. Threads that race to make it get the same one."""
        _started.add(self)
        return vars(self).setdefault("_source", np.random.Generator(np.random.SFC64(self._seed)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _started.add(self)

    def manual_seed(self, seed: int) -> Self:
        self._seed = int(seed) % 2**64
        if "_source" in vars(self):
            self._source.bit_generator.state = np.random.SFC64(self._seed).state  # in place: a CUDA graph may hold it
        return self

    def seed(self) -> int:
        """Seed from the operating system, and return that seed."""
        return self.manual_seed(int.from_bytes(os.urandom(8)))._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_state(self) -> Tensor:
        """Return the state, as bytes in a tensor: seven little-endian 64-bit words."""
        state: Any = self._source.bit_generator.state
        words = [self._seed, state["has_uint32"], state["uinteger"], *state["state"]["state"].tolist()]
        return wrap(np.array(words, "<u8").view(np.uint8), CPU)

    def set_state(self, new_state: Tensor) -> Self:
        if not isinstance(new_state, Tensor) or new_state.dtype is not dtypes.uint8 or new_state._shape != (56,):
            got = describe(new_state) if isinstance(new_state, Tensor) else type(new_state).__name__
            raise RuntimeError(f"set_state: expected the 56 bytes that get_state() returns, got {got}")
        seed, has_half, half, *words = new_state.cpu().contiguous().numpy().view("<u8").tolist()
        state = {"state": {"state": np.array(words, np.uint64)}, "has_uint32": has_half, "uinteger": half}
        self._source.bit_generator.state = {"bit_generator": "SFC64", **state}
        self._seed = seed
        return self


def _renew_locks() -> None:
    """In a forked child. NumPy holds a generator's lock while it draws, and the thread that held it is gone."""
    for generator in _started:
        if "_source" in vars(generator):
            generator._source = copy.deepcopy(generator._source)


_started: WeakSet[Generator] = WeakSet()
os.register_at_fork(after_in_child=_renew_locks)
default_generator = Generator()
default_generator.seed()


def manual_seed(seed: int) -> Generator:
    """Seed the default generator, and return it."""
    return default_generator.manual_seed(seed)


def seed() -> int:
    """Seed the default generator from the operating system, and return that seed."""
    return default_generator.seed()


def initial_seed() -> int:
    """Return the default generator's seed."""
    return default_generator.initial_seed()


def get_rng_state() -> Tensor:
    """Return the default generator's state."""
    return default_generator.get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Restore a state that `get_rng_state` returned."""
    default_generator.set_state(new_state)


def source_of(generator: Generator | None) -> "np.random.Generator":
    return (generator or default_generator)._source


@maker("Draw", draws=True)
def _reals(backend: Backend, dtype: np.dtype, shape: Shape, generator: Generator | None, uniform: bool) -> Array:
    if dtype.kind in "biu":
        raise NotImplementedError(f"not implemented for {dtype}")
    sample, source = backend.uniform if uniform else backend.normal, source_of(generator)
    if dtype.kind == "c":
        parts = sample(source, (*shape, 2), np.finfo(dtype).dtype)
        return (parts if uniform else parts * math.sqrt(0.5)).view(dtype)[..., 0]
    if dtype.itemsize >= 4:
        return sample(source, shape, dtype)
    values = sample(source, shape, np.dtype(np.float32))
    if uniform:  # cut to the digits that the dtype has, so that nothing rounds up to 1
        step = dtypes.finfo(dtypes.of_array(dtype)).eps / 2
        values = values // step * step
    return values.astype(dtype)


@maker("DrawIntegers", draws=True)
def _integers(
    backend: Backend, dtype: np.dtype, shape: Shape, generator: Generator | None, low: int, high: int
) -> Array:
    held = dtypes.whole_numbers(dtypes.of_array(dtype)) if dtype.kind in "biu" else range(low, high)
    if not held.start <= low < high <= held.stop:
        raise ValueError(f"cannot draw {dtype} numbers from {low} up to {high}")
    return backend.integers(source_of(generator), shape, low, high).astype(dtype, copy=False)


@maker("DrawPermutation", draws=True)
def _permutation(backend: Backend, dtype: np.dtype, n: int, generator: Generator | None) -> Array:
    if not 0 <= n <= dtypes.whole_numbers(dtypes.of_array(dtype)).stop:
        raise ValueError(f"n must not be negative, nor more than {dtype} can count, got {n}")
    return backend.permutation(source_of(generator), operator.index(n)).astype(dtype, copy=False)


@maker("DrawMask", draws=True)
def _mask(backend: Backend, dtype: np.dtype, shape: Shape, p: float) -> Array:
    return backend.dropout_mask(source_of(None), shape, dtype, p)


def _draw(op: str, shape: Shape, generator: Generator | None, options: Options) -> Tensor:
    return create(op, None, options, _reals, shape, generator, op == "rand")


def rand(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return numbers drawn uniformly from [0, 1)."""
    return _draw("rand", integers_of("rand", sizes, size), generator, options)


def randn(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return numbers drawn from the standard normal distribution."""
    return _draw("randn", integers_of("randn", sizes, size), generator, options)


def randint(
    low: Any = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return integers drawn uniformly from [low, high). `randint(high, size)` starts from 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, Sequence):  # NumPy's `randint(low, high)` would be taken for a bound and a size
        raise TypeError(f"randint: size must be a sequence of integers, got {size!r}")
    low, high, shape = operator.index(low), operator.index(high), integers_of("randint", (size,))
    return create("randint", dtypes.int64, options, _integers, shape, generator, low, high)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Return the integers below `n` in a random order."""
    return create("randperm", dtypes.int64, options, _permutation, n, generator)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Return `rand` with the shape, dtype and device of `input`."""
    options = like("rand_like", input, options)
    return _draw("rand", input._shape, generator, options)


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Return `randn` with the shape, dtype and device of `input`."""
    options = like("randn_like", input, options)
    return _draw("randn", input._shape, generator, options)


def randint_like(
    input: Tensor, low: Any = 0, high: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return `randint` with the shape, dtype and device of `input`."""
    options = like("randint_like", input, options)
    return randint(low, high, input._shape, generator=generator, **options)


@method
def uniform_(self: Tensor, from_: float = 0, to: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn uniformly from [from_, to)."""
    if not from_ <= to:
        raise RuntimeError(f"uniform_: expected from <= to, got {from_} and {to}")
    start = complex(from_, from_) if self.dtype.is_complex else from_
    return write("uniform_", self, rand_like(self, generator=generator) * (to - from_) + start)


@method
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from a normal distribution."""
    if not std >= 0:
        raise RuntimeError(f"normal_: std must not be negative, got {std}")
    return write("normal_", self, randn_like(self, generator=generator) * std + mean)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p`, and divide the rest by `1 - p`."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, got {p}")
    if not training or p == 0:
        return input
    check_floating("dropout", input)
    mask = create("dropout", None, like("dropout", input, {}), _mask, input._shape, p) if p < 1 else 0
    return input.mul_(mask) if inplace else input * mask


def _drop_channels(input: Tensor, leading: int, p: float, training: bool, inplace: bool) -> Tensor:
    mask = dropout(input.new_ones(input._shape[:leading] + (1,) * (input.ndim - leading)), p, training)
    if not training or p == 0:
        return input
    return input.mul_(mask) if inplace else input * mask


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `([batch,] channels, length)`."""
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: expected 2D or 3D input, got {describe(input)}")
    return _drop_channels(input, input.ndim - 1, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `(batch, channels, *)`."""
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d: expected at least 2 dimensions, got {describe(input)}")
    return _drop_channels(input, 2, p, training, inplace)
