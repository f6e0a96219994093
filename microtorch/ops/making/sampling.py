"""Seeded random tensors. The streams are our own, unless `use_pytorch_numbers` asks for PyTorch's."""

import copy
import operator
import os
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from importlib import import_module
from typing import Any, Self, Unpack
from weakref import WeakSet

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core import attributes, dtypes
from microtorch.core.aside import repeated
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import check_floating, integers_of, largest_in
from microtorch.ops.binding import method
from microtorch.ops.making.creation import STRIDED, Options, create, create_like, empty_like, maker, shape_of, tensor
from microtorch.ops.moving.mutation import write

__all__ = [
    "Generator", "default_generator", "get_rng_state", "initial_seed", "manual_seed", "rand", "rand_like", "randint",
    "randint_like", "randn", "randn_like", "randperm", "seed", "set_rng_state",
]  # fmt: skip

PYTORCH_FIRST_SEED, PYTORCH_STATE_BYTES = 67280421310721, 5056


def _new_source(seed: int, is_pytorchs: bool) -> Any:
    if is_pytorchs:
        return import_module("microtorch._kernels.making.twister").Twister(seed)
    return np.random.Generator(np.random.SFC64(seed))


class Generator:
    """A stream of random numbers, for the `generator=` of a random function."""

    _renewals = 0  # how often any generator has been given another source, which a captured step would not draw from
    _is_pytorchs = False  # whether it gives PyTorch's numbers
    _new_ones_are_pytorchs = False

    def __init__(self, device: attributes.DeviceLike = "cpu") -> None:
        backend = attributes.backend_of(device)
        self.device = attributes.device(backend.kind, backend.index)
        self._is_pytorchs = self._new_ones_are_pytorchs
        self.manual_seed(PYTORCH_FIRST_SEED if self._is_pytorchs else 0)  # which a captured step repeats

    @cached_property
    def _source(self) -> "np.random.Generator":
        """Made at first use, since numpy.random is slow to import. Threads that race to make it get the same one."""
        _started.add(self)
        return vars(self).setdefault("_source", _new_source(self._seed, self._is_pytorchs))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _started.add(self)

    @repeated
    def manual_seed(self, seed: int) -> Self:
        self._seed = int(seed) % 2**64
        if "_source" in vars(self):  # it changes in place, since a captured graph may hold it
            self._source.bit_generator.state = _new_source(self._seed, self._is_pytorchs).bit_generator.state
        return self

    def _follow(self, pytorch: bool) -> None:
        if pytorch != self._is_pytorchs:
            self._is_pytorchs = pytorch
            vars(self).pop("_source", None)
            Generator._renewals += 1

    @repeated
    def seed(self) -> int:
        """Seed from the operating system, and return that seed."""
        return self.manual_seed(int.from_bytes(os.urandom(8)))._seed

    def initial_seed(self) -> int:
        return self._seed

    @repeated
    def get_state(self) -> Tensor:
        """Return the state, as bytes in a tensor: seven little-endian 64-bit words, or PyTorch's own."""
        state: Any = self._source.bit_generator.state
        if self._is_pytorchs:
            return tensor(np.frombuffer(state, np.uint8), device="cpu")
        words = [self._seed, state["has_uint32"], state["uinteger"], *state["state"]["state"].tolist()]
        return tensor(np.array(words, "<u8").view(np.uint8), device="cpu")

    @repeated
    def set_state(self, new_state: Tensor) -> Self:
        """Take up a stream where a state says. One of PyTorch's brings PyTorch's numbers."""
        is_bytes = isinstance(new_state, Tensor) and new_state.dtype is dtypes.uint8
        if is_bytes and new_state._shape == (PYTORCH_STATE_BYTES,):
            checked = _new_source(0, True)
            checked.state = new_state.cpu().numpy().tobytes()
            self._follow(True)
            self._source.bit_generator.state, self._seed = checked.state, checked.seed
            return self
        if not is_bytes or new_state._shape != (56,):
            got = describe(new_state) if isinstance(new_state, Tensor) else type(new_state).__name__
            raise RuntimeError(f"set_state: expected the 56 bytes that get_state() returns, got {got}")
        seed, has_half, half, *words = new_state.cpu().contiguous().numpy().view("<u8").tolist()
        if has_half > 1 or half >= 2**32:
            raise RuntimeError("set_state: these bytes are not the state of a generator")
        state = {"state": {"state": np.array(words, np.uint64)}, "has_uint32": has_half, "uinteger": half}
        self._follow(False)
        self._source.bit_generator.state = {"bit_generator": "SFC64", **state}
        self._seed = seed
        return self


def _renew_locks() -> None:
    """In a forked child. NumPy holds a generator's lock while it draws, and the thread that held it is gone."""
    Generator._renewals += 1
    for generator in _started:
        if "_source" in vars(generator) and not generator._is_pytorchs:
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


def use_pytorch_numbers(mode: bool = True) -> None:
    """Make a seed give the numbers that it gives in PyTorch on the CPU, or with False our own, which come faster.

    This applies to the default generator, which starts again from its seed, and to generators that are made later.
    """
    Generator._new_ones_are_pytorchs = bool(mode)
    default_generator._follow(bool(mode))


def follows_pytorch(generator: Generator | None = None) -> bool:
    return (generator or default_generator)._is_pytorchs


def _memory_order(x: Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost. PyTorch fills a tensor in that order."""
    strides = x.stride()
    movable = [axis for axis in range(x.ndim) if strides[axis] and x._shape[axis] > 1]
    moved = dict(zip(movable, sorted(movable, key=lambda axis: -strides[axis])))
    return [moved.get(axis, axis) for axis in range(x.ndim)]


def _is_filled_out_of_order(x: Tensor, generator: Generator | None) -> bool:
    if not (follows_pytorch(generator) and x.layout is STRIDED and x.is_cpu) or x.is_contiguous():
        return False
    return _memory_order(x) != list(range(x.ndim))


def _laid_out_like(x: Tensor, make: Callable[[Tensor], Tensor]) -> Tensor:
    """What `make` gives for `x` with its dimensions in the order of memory, with those put back."""
    order = _memory_order(x)
    return make(x.detach().permute(order)).permute([order.index(axis) for axis in range(x.ndim)])


def source_of(generator: Generator | None) -> "np.random.Generator":
    return (generator or default_generator)._source


def _shuffled(backend: Backend, dtype: np.dtype, n: int, source: "np.random.Generator") -> Array:
    if not 0 <= n <= _held_by(dtype).stop:
        raise ValueError(f"n must not be negative, nor more than {dtype} can count, got {n}")
    return backend.permutation(source, operator.index(n)).astype(dtype, copy=False)


@cache
def _held_by(dtype: np.dtype) -> range:
    return dtypes.whole_numbers(dtypes.of_array(dtype))


_reals = maker("Draw", "draw_reals(dtype, shape, source, uniform)", draws=True)
_integers = maker("DrawIntegers", "draw_integers(dtype, shape, source, low, high)", draws=True)
_permutation = maker("DrawPermutation", _shuffled, draws=True)
_mask = maker(
    "DrawMask", lambda backend, dtype, shape, source, p: backend.dropout_mask(source, shape, dtype, p), draws=True
)
_redraw = Primitive(
    "Redraw", "redraw(destination, source, distribution, a, b)", writes="destination", draws=True, labelled=True
)


def rand(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return numbers drawn uniformly from [0, 1)."""
    return create("rand", None, options, _reals, integers_of("rand", sizes, size), source_of(generator), True)


def randn(
    *sizes: Any, size: Sequence[int] | None = None, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return numbers drawn from the standard normal distribution."""
    return create("randn", None, options, _reals, integers_of("randn", sizes, size), source_of(generator), False)


def randint(
    low: Any = 0, high: Any = None, size: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return integers drawn uniformly from [low, high). `randint(high, size)` starts from 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    # NumPy's `randint(low, high)` would be taken for a bound and a size.
    if type(size) is not tuple and not isinstance(size, Sequence):
        raise TypeError(f"randint: size must be a sequence of integers, got {size!r}")
    low, high, shape = operator.index(low), operator.index(high), integers_of("randint", (size,))
    return create("randint", dtypes.int64, options, _integers, shape, source_of(generator), low, high)


def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Return the integers below `n` in a random order."""
    return create("randperm", dtypes.int64, options, _permutation, n, source_of(generator))


def _reals_like(op: str, input: Tensor, generator: Generator | None, options: Options, uniform: bool) -> Tensor:
    shape = shape_of(f"{op}_like", input)
    if _is_filled_out_of_order(input, generator) and options.keys() <= {"dtype", "device"}:
        result = _laid_out_like(input, lambda x: empty_like(x, **options))
        if result.dtype.is_floating_point:
            return refill(op, result, generator, "uniform" if uniform else "normal", 1, 0)
    return create_like(op, input, options, _reals, shape, source_of(generator), uniform)


def rand_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Return `rand` with the shape, dtype and device of `input`."""
    return _reals_like("rand", input, generator, options, True)


def randn_like(input: Tensor, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Return `randn` with the shape, dtype and device of `input`."""
    return _reals_like("randn", input, generator, options, False)


def randint_like(
    input: Tensor, low: Any = 0, high: Any = None, *, generator: Generator | None = None, **options: Unpack[Options]
) -> Tensor:
    """Return `randint` with the shape, dtype and device of `input`."""
    shape = shape_of("randint_like", input)
    low, high = (0, low) if high is None else (low, high)
    low, high = operator.index(low), operator.index(high)
    return create_like("randint", input, options, _integers, shape, source_of(generator), low, high)


def refill(op: str, x: Tensor, generator: Generator | None, distribution: str, a: Any, b: Any = 0) -> Tensor:
    """Fill a real tensor with numbers from one of the distributions of the backend's `redraw`."""
    if x.layout is STRIDED and not (x.requires_grad and is_grad_enabled()):
        generator = generator or default_generator
        if generator._is_pytorchs and not x.is_contiguous():
            lined = x.permute(_memory_order(x))
            distribution = "lone normal" if distribution == "normal" else distribution
            write(op, lined, refill(op, lined.new_empty(lined._shape), generator, distribution, a, b))
        else:
            _redraw(op, x, generator._source, distribution, a, b)
        return x
    return write(op, x, refill(op, x.new_empty(x._shape), generator, distribution, a, b))


def _refill_reals(op: str, x: Tensor, generator: Generator | None, distribution: str, scale: Any, shift: Any) -> Tensor:
    if x.dtype.is_floating_point and type(scale) in (int, float) and type(shift) in (int, float):
        return refill(op, x, generator, distribution, scale, shift)
    draw = rand_like if distribution == "uniform" else randn_like
    return write(op, x, draw(x, generator=generator) * scale + shift)


@method
def uniform_(self: Tensor, from_: float = 0, to: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn uniformly from [from_, to)."""
    if not from_ <= to:
        raise RuntimeError(f"uniform_: expected from <= to, got {from_} and {to}")
    from_, to = (end.item() if isinstance(end, np.generic) else end for end in (from_, to))
    if self.dtype.is_floating_point and max(-from_, to, to - from_) > largest_in(self.dtype):
        raise RuntimeError(f"uniform_: the range from {from_} to {to} does not fit {describe(self)}")
    start = complex(from_, from_) if self.dtype.is_complex else from_
    return _refill_reals("uniform_", self, generator, "uniform", to - from_, start)


@method
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fill with numbers drawn from a normal distribution."""
    if not std >= 0:
        raise RuntimeError(f"normal_: std must not be negative, got {std}")
    return _refill_reals("normal_", self, generator, "normal", std, mean)


def _dropped(input: Tensor, leading: int | None, p: float, training: bool, inplace: bool) -> Tensor:
    """Dropout with one draw for each index of the leading dimensions, or of all."""
    if not 0 <= p <= 1:
        raise ValueError(f"dropout: p must be between 0 and 1, got {p}")
    if not training or p == 0:
        return input
    check_floating("dropout", input)

    def mask_for(x: Tensor) -> Any:
        shape = x._shape if leading is None else x._shape[:leading] + (1,) * (x.ndim - leading)
        return _mask("dropout", x._backend, x.dtype._numpy, shape, source_of(None), p)

    if p == 1:
        mask: Any = 0
    elif leading is None and _is_filled_out_of_order(input, None):
        mask = _laid_out_like(input, mask_for)
    else:
        mask = mask_for(input)
    return input.mul_(mask) if inplace else input * mask


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """While training, zero each element with probability `p`, and divide the rest by `1 - p`."""
    return _dropped(input, None, p, training, inplace)


def dropout1d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `([batch,] channels, length)`."""
    if input.ndim not in (2, 3):
        raise RuntimeError(f"dropout1d: expected 2D or 3D input, got {describe(input)}")
    return _dropped(input, input.ndim - 1, p, training, inplace)


def dropout2d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `(batch, channels, *)`."""
    if input.ndim < 2:
        raise RuntimeError(f"dropout2d: expected at least 2 dimensions, got {describe(input)}")
    return _dropped(input, 2, p, training, inplace)


def dropout3d(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of `([batch,] channels, depth, height, width)`."""
    if input.ndim not in (4, 5):
        raise RuntimeError(f"dropout3d: expected 4D or 5D input, got {describe(input)}")
    return _dropped(input, input.ndim - 3, p, training, inplace)
