"""An op's remembered calls are as its first ones: in values, gradients, aliasing and errors."""

import gc
import weakref

import numpy as np
import pytest
from table import all_rows
from table.row import substitute, x

import microtorch
from microtorch.core import remembering
from microtorch.core.seam import Transform

FAMILIES = ("moving", "views", "reductions", "ordering", "normalization", "losses", "products", "contraction")
CALLS = 7  # the last two of which are remembered


def outcome(row, sample, seed, tracks):
    """All that can be seen of one call."""
    rng, inputs = np.random.default_rng(seed), []

    def make(operand):
        drawn = isinstance(operand, x)
        inputs.append(microtorch.tensor(operand.draw(rng, np.dtype(row.dtypes[0])) if drawn else operand))
        return inputs[-1].requires_grad_(drawn and tracks and operand.grad)

    args, kwargs = substitute(sample, make)
    try:
        result = row.bind(microtorch)(*args, **kwargs)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return repr(error)
    seen = [type(result)]
    for part in result if isinstance(result, tuple | list) else [result]:
        shared = [(part is y, part._base is y, np.shares_memory(part._array, y._array)) for y in inputs]
        seen += [part.dtype, part.shape, part.stride(), repr(part.tolist()), part._version, str(part.grad_fn), shared]
        if part.requires_grad:
            variables = [y for y in inputs if y.requires_grad]
            grads = microtorch.autograd.grad(part, variables, part.detach(), True, materialize_grads=True)
            seen.append([repr(grad.tolist()) for grad in grads])
    return seen


@pytest.mark.parametrize("row", [row for row in all_rows() if row.family in FAMILIES], ids=str)
def test_remembered_calls_are_as_first_ones(row):
    for sample in [*row.samples, *(bad for bad, _, _ in row.bad)]:
        for tracks in {False, row.order > 0}:
            remembering.forget()
            first = outcome(row, sample, 0, tracks)
            assert isinstance(first, list) == (sample in row.samples), first
            for _ in range(CALLS - 2):
                outcome(row, sample, 1, tracks)
            assert outcome(row, sample, 0, tracks) == first, sample


def counted(function):
    """The function, remembered, and a list that grows whenever its own code runs."""
    remembering.forget()
    runs = []
    return remembering.remembered(lambda *args, **kwargs: runs.append(1) or function(*args, **kwargs)), runs


def warmed(function, *args, **kwargs):
    return [function(*args, **kwargs) for _ in range(CALLS)][-1]


def test_every_part_of_a_signature_counts():
    clone, runs = counted(lambda a, *rest, **keywords: a.clone())
    a = microtorch.ones(2, 2)
    calls = [(a, value) for value in (1, 1.0, True, 0.0, -0.0, None, "1", (1,), [1], ((1,),), slice(1), a.dtype)]
    calls += [(a,), (a.T,), (a.double(),), (a[0],), (a.clone().requires_grad_(),), (a, (1, 2), 3), (a, (1,), 2, 3)]
    for arguments in calls:
        runs.clear()
        warmed(clone, *arguments)
        assert len(runs) == CALLS - 2, arguments
    runs.clear()
    with microtorch.no_grad():
        warmed(clone, a)
    tracked = a.clone().requires_grad_()
    warmed(clone, tracked, a), warmed(clone, tracked, tracked.clone())
    warmed(clone, a, first=1), warmed(clone, a, second=1)
    assert len(runs) == 5 * (CALLS - 2)


OUTSIDE = microtorch.ones(2)


@pytest.mark.parametrize(
    "function", [lambda a: a * a[0].item(), lambda a: a + OUTSIDE, lambda a: a.detach(), lambda a: a[[0]]]
)
def test_what_is_not_all_primitives_on_the_arguments_always_runs(function):
    function, runs = counted(function)
    warmed(function, microtorch.ones(2))
    assert len(runs) == CALLS


def test_one_tensor_in_two_places_may_later_be_two():
    a, b = microtorch.zeros(1), microtorch.ones(1)
    remembering.forget()
    warmed(microtorch.cat, [a, a])
    assert microtorch.cat([a, b]).tolist() == [0, 1]


def test_values_and_memory_are_still_checked():
    a, index = microtorch.zeros(3), microtorch.tensor([0, 2])
    warmed(a.index_select, 0, index), warmed(a.fill_, 1)
    with pytest.raises(IndexError, match="index 3"):
        a.index_select(0, index + 1)
    with pytest.raises(RuntimeError, match="read-only"):
        microtorch.from_numpy(np.frombuffer(bytes(12), np.float32)).fill_(1)


def test_a_change_that_history_records_is_never_remembered():
    leaf = microtorch.ones(3, requires_grad=True)
    with microtorch.no_grad():
        warmed(leaf.fill_, 2)
    assert leaf._version == CALLS
    with pytest.raises(RuntimeError, match="leaf"):
        leaf.fill_(2)
    for _ in range(CALLS):
        changed = (leaf * 1).index_fill_(0, microtorch.tensor([1]), 0)
        assert microtorch.autograd.grad(changed.sum(), leaf)[0].tolist() == [1, 0, 1]


def test_a_transform_sees_the_op_itself():
    a, seen = microtorch.ones(1, 3), []
    warmed(microtorch.nn.functional.pad, a, (1, 1))
    with Transform({"pad": lambda operation, *args: seen.append(args[1]) or operation(*args)}):
        microtorch.nn.functional.pad(a, (1, 1))
    assert seen == [(1, 1)]


def test_memory_is_bounded_and_keeps_no_tensor():
    clone, runs = counted(lambda a, n: a.clone())
    a = microtorch.ones(2)
    references = [weakref.ref(a), *(weakref.ref(clone(a, -1)) for _ in range(CALLS))]
    for n in range(5000):
        clone(microtorch.ones(1), n)
    runs.clear()
    clone(a, -1)
    assert runs == [1]
    warmed(clone, a, -1)
    del a
    gc.collect()
    assert not any(reference() is not None for reference in references)
