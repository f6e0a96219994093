"""The loader: batches from a data set, made here or by worker processes."""

import multiprocessing
from collections import abc, deque
from collections.abc import Callable, Iterator, Sized
from itertools import chain, islice, repeat
from typing import Any, Generic, TypeVar

import numpy as np

from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.tensor import Tensor
from microtorch.ops.making.sampling import Generator, follows_pytorch, source_of
from microtorch.ops.objects.exchange import from_numpy
from microtorch.utils.data.collate import default_collate, default_convert
from microtorch.utils.data.dataset import IterableDataset, Subset, TensorDataset, samples_of
from microtorch.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    SequentialSampler,
    check_positive,
    count_batches,
    next_seed,
)
from microtorch.utils.data.workers import NewPass, Pool, Raised, attempt

T = TypeVar("T", covariant=True)
FIXED = ("dataset", "batch_size", "drop_last", "sampler", "batch_sampler")  # since each is built from the others
AHEAD = 2  # batches, for each worker, unless `prefetch_factor` is given


class End:
    """What a stream gives once it has run out."""


def _behaves_as(dataset: Any, kind: Any) -> bool:
    """A subclass that fetches in its own way must be asked for each sample."""
    return getattr(type(dataset), "__getitem__", None) is kind.__getitem__ and not hasattr(dataset, "__getitems__")


def _is_row(index: Any) -> bool:
    if isinstance(index, Tensor):
        return not index.ndim and index.dtype in (dtypes.int64, dtypes.int32)
    return isinstance(index, np.integer)


class Fetcher:
    """Makes one batch, given its indices. A stream needs none."""

    def __init__(self, loader: "DataLoader[Any]") -> None:
        self.dataset = loader.dataset
        self.collate: Callable[[Any], Any] = loader.collate_fn
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.batches = loader.batch_sampler is not None
        self.stream: Iterator[Any] | None = None
        self.subsets, self.source = [], self.dataset
        while self.batches and _behaves_as(self.source, Subset):
            self.subsets.append(self.source)
            self.source = self.source.dataset
        columns = self.source.tensors if _behaves_as(self.source, TensorDataset) else [self.source]
        in_memory = all(isinstance(column, Tensor) and column.layout is layout.strided for column in columns)
        self.gathers = in_memory and self.batches and self.collate is default_collate

    def from_stream(self) -> Any:
        if self.stream is None:
            self.stream = iter(())  # so that a stream that fails to start has ended, and does not fail for ever
            self.stream = iter(self.dataset)
        samples = list(islice(self.stream, size := self.batch_size or 1))
        if len(samples) < size:
            self.stream = iter(())
            if self.drop_last or not samples:
                return End
        return self.collate(samples if self.batch_size else samples[0])

    def __call__(self, indices: Any) -> Any:
        if isinstance(self.dataset, IterableDataset):
            return self.from_stream()
        if not self.batches:
            return self.collate(self.dataset[indices])
        indices = list(indices) if self.gathers else indices  # which reads them twice
        for subset in self.subsets:
            indices = [subset.indices[i] for i in indices]
        if self.gathers and all(type(i) is int or _is_row(i) for i in indices):
            rows = self.source[from_numpy(np.fromiter(indices, np.int64))]
            return rows if isinstance(rows, Tensor) else list(rows)
        return self.collate(samples_of(self.source, indices))


class Pass:
    """One pass over a loader. A generator ends once it raises, so the one inside yields its errors instead."""

    def __init__(self, outcomes: abc.Generator[Any, None, None], loader: Sized) -> None:
        self._outcomes, self.close, self._loader = outcomes, outcomes.close, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # even for a stream, which has no length

    def __iter__(self) -> "Pass":
        return self

    def __next__(self) -> Any:
        if type(outcome := next(self._outcomes)) is Raised:
            raise outcome.held.pop()
        return outcome


class DataLoader(Generic[T]):
    """Iterates over a data set in batches: `batch_size` samples in the order of `sampler`, joined by `collate_fn`.

    Tensors in memory (a `TensorDataset`, or subsets of one) are gathered a whole batch at a time, with no need of
    workers. Otherwise `num_workers` processes each stay `prefetch_factor` batches ahead, and batches keep their order,
    whatever `in_order` says. A worker's error or death is raised here, as is a wait of more than `timeout` seconds.
    After an error in making a batch, `next` goes on with the pass. `pin_memory` changes nothing.
    """

    __initialized = _has_served = False

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], Any] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        streams, ordered = isinstance(dataset, IterableDataset), bool(shuffle) or sampler is not None
        for wrong, reason in [
            (num_workers < 0 or timeout < 0, "num_workers and timeout must not be negative"),
            (streams and (ordered or batch_sampler is not None), "an IterableDataset takes no shuffle or sampler"),
            (shuffle and sampler is not None, "sampler is mutually exclusive with shuffle"),
            (
                batch_sampler is not None and (batch_size != 1 or ordered or drop_last),
                "batch_sampler is mutually exclusive with batch_size, shuffle, sampler and drop_last",
            ),
            (batch_size is None and drop_last, "batch_size=None is mutually exclusive with drop_last"),
            (
                not num_workers and (persistent_workers or prefetch_factor is not None),
                "persistent_workers and prefetch_factor need num_workers",
            ),
        ]:
            if wrong:
                raise ValueError(f"DataLoader: {reason}")
        if prefetch_factor is not None:
            check_positive(self, "prefetch_factor", prefetch_factor)
        self.prefetch_factor = prefetch_factor or (AHEAD if num_workers else None)
        if sampler is None:
            sampler = RandomSampler(dataset, generator=generator) if shuffle else SequentialSampler(dataset)
        if batch_sampler is not None:
            batch_size = None
        elif batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if multiprocessing_context is None or isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context) if num_workers else None
        self.dataset, self.batch_size, self.drop_last = dataset, batch_size, drop_last
        self.sampler, self.batch_sampler, self.generator = sampler, batch_sampler, generator
        self.collate_fn = collate_fn or (default_convert if batch_sampler is None else default_collate)
        self.num_workers, self.timeout, self.worker_init_fn = num_workers, timeout, worker_init_fn
        self.multiprocessing_context, self.persistent_workers = multiprocessing_context, persistent_workers
        self.pin_memory, self.pin_memory_device, self.in_order = pin_memory, pin_memory_device, in_order
        self._idle: Pool | None = None  # persistent workers, between passes
        self.__initialized = True

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED and self.__initialized:
            raise ValueError(f"DataLoader: {name} cannot be set once the loader is made; make a new one")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        if isinstance(self.dataset, IterableDataset):
            return count_batches(len(self.dataset), self.batch_size or 1, self.drop_last)  # type: ignore[arg-type]
        return len(self.sampler if self.batch_sampler is None else self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        as_pytorch, has_served = follows_pytorch(self.generator), self.persistent_workers and self._has_served
        seed, self._has_served = None, True
        if not as_pytorch:  # it is drawn even without workers, so that they do not change the shuffle
            seed = int(source_of(self.generator).integers(2**62))
        elif not has_served:  # PyTorch's persistent workers go on with their streams
            seed = next_seed(self.generator)
        fetcher, tasks = Fetcher(self), self.sampler if self.batch_sampler is None else self.batch_sampler
        tasks = repeat(None) if isinstance(self.dataset, IterableDataset) else iter(tasks)
        if as_pytorch and self.num_workers:  # PyTorch shuffles now, to set its workers going
            tasks = chain(list(islice(tasks, 1)), tasks)
        if self.num_workers and not (fetcher.gathers and self.worker_init_fn is None):
            return Pass(self._from_workers(fetcher, tasks, seed), self)
        return Pass(self._from_here(fetcher, tasks), self)

    @staticmethod
    def _from_here(fetcher: Fetcher, tasks: Iterator[Any]) -> abc.Generator[Any, None, None]:
        while (task := attempt(next, tasks, End)) is not End:
            if (batch := task if type(task) is Raised else attempt(fetcher, task)) is End:
                return
            yield batch

    def _from_workers(self, fetcher: Fetcher, tasks: Iterator[Any], seed: int | None) -> abc.Generator[Any, None, None]:
        """Workers take turns. Each gets a new task as it hands in a batch, until the tasks or its stream run out."""
        pool, self._idle = self._idle, None
        if pool is None and seed is None:  # the workers of a pass that was left unfinished are gone
            seed = int(source_of(self.generator).bit_generator.random_raw()) >> 2
        pool = pool or Pool(self.multiprocessing_context, self.num_workers, fetcher, self.worker_init_fn)
        turns = deque[tuple[int, Raised | None]]()  # each worker that owes a batch, or why its task was not sent

        def assign(number: int) -> None:
            if (task := attempt(next, tasks, End)) is not End:
                turns.append((number, task if type(task) is Raised else attempt(pool.send, number, task)))

        try:
            for number in range(self.num_workers):
                pool.send(number, NewPass(None if seed is None else seed + number, follows_pytorch(self.generator)))
            for number in list(range(self.num_workers)) * (self.prefetch_factor or AHEAD):
                assign(number)
            while turns:
                number, unsent = turns.popleft()
                while self.timeout and not (unsent or pool.answers_within(number, self.timeout)):
                    yield Raised(RuntimeError(f"DataLoader timed out after {self.timeout} seconds"))
                if (batch := unsent or pool.receive(number)) is not End:
                    assign(number)
                    yield batch
        except BaseException:
            pool.abandon()
            raise
        if self.persistent_workers:
            self._idle = pool
        else:
            pool.close()
