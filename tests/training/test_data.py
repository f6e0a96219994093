import functools
import multiprocessing
import os
import random
import signal
import time
from collections import Counter, OrderedDict, namedtuple
from itertools import islice

import numpy as np
import pytest

import microtorch as mt
from microtorch.backends import Backend
from microtorch.utils import data
from microtorch.utils.data import DataLoader, Subset, TensorDataset

Pair = namedtuple("Pair", "x y")


# No other way of starting workers takes a lambda, and since Python 3.14 forking is not the default.
forking = functools.partial(DataLoader, multiprocessing_context="fork")


class Calls(data.Dataset):
    def __init__(self, function, length=10):
        self.function, self.length = function, length

    def __getitem__(self, index):
        return self.function(index)

    def __len__(self):
        return self.length


def plain(value):
    """Any library's batch, as Python values that show its structure and dtypes."""
    if hasattr(value, "requires_grad"):
        return str(value.dtype).split(".")[1], value.tolist()
    if isinstance(value, dict):
        return type(value), {key: plain(item) for key, item in value.items()}
    return (type(value), [plain(item) for item in value]) if isinstance(value, list | tuple) else value


@pytest.fixture(autouse=True)
def no_worker_outlives_its_test():
    yield
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": 4},
        {"batch_size": 4, "drop_last": True},
        {"batch_size": None},
        {"batch_size": 2, "sampler": [3, 3, 0]},
        {"batch_sampler": [[1], [5, 2]]},
        {"batch_sampler": [{1, 3}, range(2)]},
    ],
)
def test_batches_match_pytorch(options, torch):
    def sample(i):
        extras = {"name": str(i), "pair": Pair(np.float32(i), [i / 2, i > 3]), "more": OrderedDict(a=np.int16(i))}
        return np.full((2, 1), i, np.uint8), i, torch.tensor([i, 0.5]), extras

    rows = np.arange(20.0).reshape(10, 2)
    found = []
    for t in mt, torch:
        tensors = t.utils.data.TensorDataset(t.tensor(rows), t.arange(10))
        nested = t.utils.data.Subset(t.utils.data.Subset(tensors, t.arange(9, 0, -1)), [8, 1, 2, 2, 0, -2])
        sets = [Calls(sample), tensors, nested, tensors + nested, t.tensor(rows), rows, list(range(10))]
        loaders = [t.utils.data.DataLoader(dataset, **options) for dataset in sets]
        found.append([(len(loader), plain(list(loader))) for loader in loaders])
    assert found[0] == found[1]


def test_tensors_in_memory_are_gathered_once_a_batch(device):
    x = mt.arange(30.0, device=device).view(10, 3)
    first, _ = data.random_split(TensorDataset(x, x[:, 0].long()), [8, 2])
    calls = []

    def note(primitive, *arguments):
        calls.extend([primitive.name] * primitive.differentiable)
        return primitive(*arguments)

    with mt.core.seam.Transform({}, note):
        batches = list(DataLoader(first, 4, shuffle=True, num_workers=2))
    assert len([name for name in calls if name != "To"]) == 4
    assert sorted(mt.cat([y for _, y in batches]).tolist()) == sorted(3 * i for i in first.indices)
    assert all(rows[:, 0].tolist() == y.tolist() for rows, y in batches)


def test_indices_may_come_once_or_be_on_a_gpu(as_cuda):
    as_cuda(Backend(np, "cuda", 0))
    dataset = Subset(mt.arange(5, device="cuda") * 2, mt.tensor([4, 1, 3], device="cuda"))
    assert [batch.tolist() for batch in DataLoader(dataset, 2)] == [[8, 2], [6]]
    assert [batch.tolist() for batch in DataLoader(mt.arange(5), batch_sampler=[iter([4, 1])])] == [[4, 1]]


def test_subclasses_fetch_in_their_own_way():
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    class Negated(Subset):
        def __getitem__(self, index):
            return -super().__getitem__(index)

    class Bulk(Calls):
        def __getitems__(self, indices):
            return [10 * i for i in indices]

    assert next(iter(DataLoader(Negated(Doubled(mt.arange(5)), [4, 1]), 2))).tolist() == [-8, -2]
    assert next(iter(DataLoader(Subset(Bulk(None), [4, 1]), 2))).tolist() == [40, 10]


def test_shuffling_follows_the_seed_whatever_the_workers():
    def passes(workers, seed, generator=None):
        mt.manual_seed(seed)
        loader = DataLoader(range(50), 8, True, num_workers=workers, generator=generator)
        return [mt.cat(list(loader)).tolist() for _ in range(2)]

    first, second = passes(0, 1)
    assert first != second and sorted(first) == sorted(second) == list(range(50))
    assert passes(2, 1) == [first, second] != passes(0, 2)
    assert passes(0, 1, mt.Generator()) == passes(0, 2, mt.Generator())


def test_samplers():
    assert len(list(islice(data.RandomSampler(range(10**12), True, 10**15), 5))) == 5
    assert next(iter(DataLoader(range(10**15), 2))).tolist() == [0, 1]
    drawn = list(data.RandomSampler(range(5), num_samples=12))
    assert len(drawn) == 12 and set(drawn[:5]) == set(drawn[5:10]) == set(range(5))
    assert sorted(data.SubsetRandomSampler([7, 3, 9])) == [3, 7, 9]
    counts = Counter(data.WeightedRandomSampler([1, 0, 3], 10_000))
    assert counts.keys() == {0, 2} and counts.total() == 10_000 and abs(counts[2] - 7500) < 200
    assert sorted(data.WeightedRandomSampler(mt.tensor([1.0, 0, 99]), 2, False)) == [0, 2]


@pytest.mark.parametrize("lengths", [[3, 8], [0.5, 0.3, 0.2], [0.25, 0.75]])
def test_random_split(lengths, torch):
    parts = data.random_split(range(11), lengths)
    assert [len(part) for part in parts] == [len(part) for part in torch.utils.data.random_split(range(11), lengths)]
    assert sorted(sample for part in parts for sample in part) == list(range(11))


class Shared(data.IterableDataset):
    def __iter__(self):
        info = data.get_worker_info()
        return iter(range(9) if info is None else range(100 * info.id, 100 * info.id + 2 + 5 * info.id))


def test_streams():
    def batches(size, **options):
        loader = DataLoader(Shared(), size, **options)
        first, second = ([batch.tolist() if size else batch for batch in loader] for _ in range(2))
        assert first == second
        return first

    assert batches(4) == [[0, 1, 2, 3], [4, 5, 6, 7], [8]]
    assert batches(None) == list(range(9))
    assert batches(3, num_workers=2, persistent_workers=True) == [[0, 1], [100, 101, 102], [103, 104, 105], [106]]
    assert batches(3, num_workers=2, drop_last=True) == [[100, 101, 102], [103, 104, 105]]


@pytest.mark.parametrize("persistent", [False, True])
def test_each_worker_and_pass_has_its_own_repeatable_random_numbers(persistent):
    def run():
        mt.manual_seed(3)
        dataset = Calls(lambda i: np.array([random.random(), np.random.rand(), mt.rand(()).item(), os.getpid()]), 2)
        loader = forking(dataset, num_workers=2, persistent_workers=persistent)
        return mt.cat([*loader, *loader]).numpy()

    first, second = run(), run()
    assert (first[:, :3] == second[:, :3]).all() and len(set(first[:, :3].ravel())) == 12
    assert len(set(first[:, 3])) == (2 if persistent else 4)


class Awkward(Exception):
    def __init__(self, a, b):
        super().__init__(f"{a} and {b}")


def fail(error):
    raise error


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: {}["lost"], KeyError, "(?s)lost.*worker 1.*Traceback"),
        (lambda: fail(Awkward(1, 2)), RuntimeError, "Awkward: 1 and 2"),
        (lambda: fail(StopIteration()), RuntimeError, "StopIteration"),
        (lambda: fail(SystemExit(0)), RuntimeError, "SystemExit"),
        (lambda: lambda: "cannot be pickled", Exception, "pickle"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "worker 1 exited unexpectedly, with code -9"),
    ],
)
def test_a_fault_in_a_worker_is_raised(fault, error, message):
    with pytest.raises(error, match=message):
        list(forking(Calls(lambda i: fault() if i == 5 else i), num_workers=2, collate_fn=list))


def outcomes(loader):
    batches, seen = iter(loader), []
    while len(seen) < 30:
        try:
            seen.append(plain(next(batches)))
        except StopIteration:
            break
        except ZeroDivisionError:
            seen.append("error")
    return seen


def faulty(n):
    return n // (n not in (1, 6, 7))


def faulty_loader(library, where, **options):
    class Stream(library.IterableDataset):
        def __iter__(self):
            return map(faulty, range(9)) if where == "iterator" else (faulty(n) for n in range(2, 9))

    def collate(batch):
        return [faulty(n) for n in (batch if options["batch_size"] else [batch])]

    dataset = Calls(faulty) if where == "sample" else range(9) if where == "collate" else Stream()
    return library.DataLoader(dataset, collate_fn=collate if where == "collate" else None, **options)


FORKED = {"num_workers": 2, "multiprocessing_context": "fork"}


@pytest.mark.parametrize("workers", [{}, FORKED])
@pytest.mark.parametrize("batch_size", [None, 2])
@pytest.mark.parametrize("where", ["sample", "collate", "iterator", "generator"])
def test_a_pass_goes_on_after_an_error_as_in_pytorch(where, batch_size, workers, torch):
    expected = outcomes(faulty_loader(torch.utils.data, where, batch_size=batch_size, **workers))
    for persistent in {False, bool(workers)}:
        loader = faulty_loader(data, where, batch_size=batch_size, persistent_workers=persistent, **workers)
        assert outcomes(loader) == outcomes(loader) == expected
    del loader  # PyTorch's errors keep this frame alive, which would keep the persistent workers


@pytest.mark.parametrize("workers", [{}, FORKED])
def test_an_error_takes_the_place_of_its_own_batch_alone(workers):
    class Order:
        def __iter__(self):
            return map(faulty, range(4))

    class Unopened(data.IterableDataset):
        def __iter__(self):
            return 1 / 0

    for loader in DataLoader(Calls(faulty, 4), None, **workers), DataLoader(range(4), None, sampler=Order(), **workers):
        assert outcomes(loader) == [0, "error", 2, 3]
    assert outcomes(DataLoader(Unopened(), **workers)) == ["error"] * workers.get("num_workers", 1)
    assert outcomes(forking(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number)) == ["error"]
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(DataLoader(Calls(lambda i: next(iter(()))), **workers))


def test_a_batch_that_timed_out_can_be_waited_for_again():
    released = multiprocessing.get_context("fork").Event()
    batches = iter(loader := forking(Calls(lambda i: released.wait() and i, 2), None, num_workers=1, timeout=0.05))
    with pytest.raises(RuntimeError, match="timed out"):
        next(batches)
    released.set()
    loader.timeout = 60
    assert list(batches) == [0, 1]


def test_timeout_and_a_failed_start():
    with pytest.raises(RuntimeError, match="timed out"):
        list(forking(Calls(lambda i: time.sleep(100)), num_workers=1, timeout=0.1))
    with pytest.raises(ZeroDivisionError):
        list(forking(range(4), num_workers=1, worker_init_fn=lambda number: 1 / number))


def test_large_tasks_and_batches_and_leaving_early():
    loader = DataLoader(range(800_000), 200_000, num_workers=1)
    assert sum(batch.sum().item() for batch in loader) == 799_999 * 400_000
    for _ in loader:
        break


def test_workers_that_are_spawned():
    loader = DataLoader(Subset(np.arange(6), [5, 1, 2]), 2, num_workers=1, multiprocessing_context="spawn")
    assert [batch.tolist() for batch in loader] == [[5, 1], [2]]


@pytest.mark.parametrize("ending", ["", "os._exit(0)"])
def test_workers_end_with_their_parent(ending, run_python):
    """They hold its output open, so this would wait for any that stayed."""
    code = f"""
        import os, microtorch
        batches = iter(microtorch.utils.data.DataLoader(range(99), num_workers=2))
        print(next(batches).item(), flush=True)
        {ending}
    """
    assert run_python(code) == "0\n"


def test_bad_input():
    for make, error, message in [
        (lambda: TensorDataset(mt.ones(2), mt.ones(3)), ValueError, r"\[2, 3\]"),
        (lambda: DataLoader([1], 0), ValueError, "batch_size"),
        (lambda: DataLoader([], shuffle=True), ValueError, "num_samples"),
        (lambda: DataLoader([1], shuffle=True, sampler=[0]), ValueError, "mutually exclusive"),
        (lambda: DataLoader(Shared(), shuffle=True), ValueError, "IterableDataset"),
        (lambda: data.random_split(range(5), [2, 2]), ValueError, "sum to 5"),
        (lambda: data.WeightedRandomSampler([1, -1], 1), ValueError, "negative"),
        (lambda: data.WeightedRandomSampler([1, 0, 1], 3, False), ValueError, "3 of 2"),
        (lambda: setattr(DataLoader([1]), "batch_size", 2), ValueError, "batch_size cannot be set"),
        (lambda: list(DataLoader(Subset(TensorDataset(mt.ones(2)), mt.tensor([0.5])))), IndexError, "float32"),
        (lambda: list(DataLoader(TensorDataset(mt.ones(2)), sampler=[2])), IndexError, "2"),
        (lambda: data.default_collate([np.ones(2), np.ones(3)]), RuntimeError, "equal size"),
        (lambda: data.default_collate([[1], [1, 2]]), RuntimeError, "equal size"),
        (lambda: data.default_collate([None]), TypeError, "NoneType"),
    ]:
        with pytest.raises(error, match=message):
            make()


def test_streams_chain_and_data_sets_stack():
    class Counting(mt.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(3))

        def __len__(self):
            return 3

    chained = Counting() + Counting()
    assert list(chained) == [0, 1, 2] * 2 and len(chained) == 6
    with pytest.raises(TypeError, match="IterableDatasets, got list"):
        list(Counting() + list(range(3)))
    stack = mt.utils.data.StackDataset
    assert stack("abc", range(3))[1] == ("b", 1)
    batch = next(iter(DataLoader(stack(x=mt.eye(3), y=range(3)), batch_size=2)))
    assert batch["x"].equal(mt.eye(2, 3)) and batch["y"].tolist() == [0, 1]
    for arguments, named in [((), {}), (("ab", "abc"), {}), (("ab",), {"y": "ab"})]:
        with pytest.raises(ValueError, match="StackDataset"):
            stack(*arguments, **named)
