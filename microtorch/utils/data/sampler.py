"""Orders in which to visit a data set. They draw as they go, so a long one starts at once."""

import math
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from microtorch.ops.making.creation import as_tensor
from microtorch.ops.making.sampling import Generator, follows_pytorch, randint, randperm, source_of

__all__ = [
    "BatchSampler", "RandomSampler", "Sampler", "SequentialSampler", "SubsetRandomSampler", "WeightedRandomSampler",
]  # fmt: skip

T = TypeVar("T", covariant=True)
CHUNK = 4096  # indices that are drawn, or made Python's own, at a time


def check_positive(owner: object, name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value <= 0:
        raise ValueError(f"{type(owner).__name__}: {name} must be a positive integer, got {value!r}")


def _own_stream(generator: Generator | None) -> np.random.Generator:
    """One draw from the generator seeds a whole pass, so it does not matter how far ahead a loader reads."""
    return np.random.Generator(np.random.SFC64(source_of(generator).integers(2**63)))


def next_seed(generator: Generator | None) -> int:
    return int(randint(2**63, (), generator=generator, device="cpu"))


def pytorch_order(size: int, generator: Generator | None) -> np.ndarray:
    return randperm(size, generator=generator, device="cpu").numpy()


def each_index(indices: np.ndarray) -> Iterator[int]:
    for start in range(0, len(indices), CHUNK):
        yield from indices[start : start + CHUNK].tolist()


def batched(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    items = iter(items)
    while (batch := list(islice(items, size))) and (len(batch) == size or not drop_last):
        yield batch


def count_batches(length: int, size: int, drop_last: bool) -> int:
    return length // size if drop_last else -(-length // size)


class Sampler(Generic[T]):
    """The base class of samplers. A subclass defines `__iter__`, and usually `__len__`."""

    def __iter__(self) -> Iterator[T]:
        raise NotImplementedError(f"{type(self).__name__} has no __iter__()")


class SequentialSampler(Sampler[int]):
    """Every index, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """`num_samples` random indices. Without `replacement`, none comes again until all have come."""

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        check_positive(self, "num_samples", self.num_samples)
        check_positive(self, "the data set's length", len(data_source))

    @property
    def num_samples(self) -> int:
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size, total = len(self.data_source), self.num_samples
        return (self._as_pytorch if follows_pytorch(self.generator) else self._as_ours)(size, total)

    def _as_pytorch(self, size: int, total: int) -> Iterator[int]:
        """A given generator serves the pass itself. The last run is drawn even if none of it is needed."""
        generator, run = self.generator or Generator().manual_seed(next_seed(None)), 32 if self.replacement else size
        for done in range(0, total + 1, run):
            count = min(run, total - done)
            if self.replacement:
                yield from randint(size, (count,), generator=generator, device="cpu").tolist()
            else:
                yield from each_index(pytorch_order(size, generator)[:count])

    def _as_ours(self, size: int, total: int) -> Iterator[int]:
        source = _own_stream(self.generator)
        run = CHUNK if self.replacement else size
        for done in range(0, total, run):
            count = min(run, total - done)
            yield from each_index(source.choice(size, count, self.replacement))

    def __len__(self) -> int:
        return self.num_samples


class SubsetRandomSampler(Sampler[int]):
    """The given indices, in a random order."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __iter__(self) -> Iterator[int]:
        if follows_pytorch(self.generator):
            return self._as_pytorch()
        return (self.indices[i] for i in each_index(_own_stream(self.generator).permutation(len(self))))

    def _as_pytorch(self) -> Iterator[int]:
        yield from (self.indices[i] for i in each_index(pytorch_order(len(self), self.generator)))

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """`num_samples` indices, each drawn with a probability in proportion to its weight."""

    def __init__(
        self, weights: Any, num_samples: int, replacement: bool = True, generator: Generator | None = None
    ) -> None:
        check_positive(self, "num_samples", num_samples)
        self.weights = as_tensor(weights, float).cpu()  # type: ignore[arg-type]
        self.num_samples, self.replacement, self.generator = num_samples, replacement, generator
        values = self.weights.numpy(force=True)
        if values.ndim != 1 or not (values >= 0).all() or not 0 < values.sum() < math.inf:
            raise ValueError("WeightedRandomSampler: expected a sequence of finite weights, none negative, not all 0")
        if not replacement and num_samples > (usable := np.count_nonzero(values)):
            raise ValueError(f"WeightedRandomSampler: cannot draw {num_samples} of {usable} without replacement")

    def __iter__(self) -> Iterator[int]:
        if follows_pytorch(self.generator):
            chosen = self.weights.multinomial(self.num_samples, self.replacement, generator=self.generator)
            yield from each_index(chosen.numpy())
            return
        source, weights = _own_stream(self.generator), self.weights.numpy(force=True)
        run = max(CHUNK, len(weights)) if self.replacement else self.num_samples
        for done in range(0, self.num_samples, run):
            count = min(run, self.num_samples - done)
            yield from each_index(source.choice(len(weights), count, self.replacement, weights / weights.sum()))

    def __len__(self) -> int:
        return self.num_samples


class BatchSampler(Sampler[list[int]]):
    """Another sampler's indices, in lists of `batch_size`. `drop_last` leaves out a last one that is short."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool) -> None:
        check_positive(self, "batch_size", batch_size)
        self.sampler, self.batch_size, self.drop_last = sampler, batch_size, drop_last

    def __iter__(self) -> Iterator[list[int]]:
        return batched(self.sampler, self.batch_size, self.drop_last)

    def __len__(self) -> int:
        return count_batches(len(self.sampler), self.batch_size, self.drop_last)
