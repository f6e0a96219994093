"""The calls that skip an op's Python, and in-place forms that need no temporary."""

import copy
import pickle

import pytest

import microtorch as mt
from microtorch.core.seam import Transform
from microtorch.nn import functional as F

CHANGES = {
    "add": lambda x, y: x.add_(y, alpha=0.5),
    "sub": lambda x, y: x.sub_(y, alpha=3),
    "mul": lambda x, y: x.mul_(y),
    "itself": lambda x, y: x.mul_(x),
    "addcmul": lambda x, y: x.addcmul_(y, tensor2=y, value=2),
    "lerp": lambda x, y: x.lerp_(y, 0.25),
    "clamp": lambda x, y: x.clamp_(min=0.1),
    "exp": lambda x, y: x.exp_(),
    "relu": lambda x, y: F.relu(x, inplace=True),
    "hardswish": lambda x, y: F.hardswish(x, inplace=True),
    "leaky_relu": lambda x, y: F.leaky_relu(x, 0.2, inplace=True),
}


def calls_of(function, *arguments):
    calls = []
    with Transform({}, lambda primitive, *operands: calls.append(primitive) or primitive(*operands)):
        function(*arguments)
    return calls


@pytest.mark.parametrize("name", CHANGES)
def test_in_place_is_one_pass_when_nothing_is_recorded(name):
    assert len(calls_of(CHANGES[name], mt.randn(3, 4), mt.randn(3, 4))) == 1


def test_a_recorded_addition_in_place_copies_nothing():
    x = mt.randn(3, requires_grad=True)
    assert [call.key for call in calls_of(mt.Tensor.add_, x * 2, x)] == ["NoteAdd", "Add_"]


@pytest.mark.parametrize("name", CHANGES)
def test_a_tensor_may_be_changed_again_and_keeps_its_gradients_to_the_second_order(name, device):
    def twice(a, b):
        x = a * 1
        view = x[1:]
        CHANGES[name](CHANGES[name](x, b), b).add_(1)
        return x, view

    operands = [(mt.rand(2, 3, dtype=mt.float64, device=device) - 0.4).requires_grad_() for _ in range(2)]
    assert mt.autograd.gradcheck(twice, operands) and mt.autograd.gradgradcheck(twice, operands)


def test_what_does_not_fit_in_place_changes_nothing():
    x = mt.ones(3)
    for change in (lambda: x.add_(mt.ones(2, 3)), lambda: x.mul_(mt.ones(2)), lambda: x.expand(2, 3).exp_()):
        with pytest.raises(RuntimeError):
            change()
    with pytest.raises(RuntimeError, match="leaf"):
        x.requires_grad_().add_(1)
    assert x.tolist() == [1, 1, 1] and x._version == 0


def test_arguments_keep_their_meaning():
    x = mt.tensor([1.0, 2.0])
    assert mt.sub(5, other=x, alpha=2).tolist() == [3, 1] and (5 - x).tolist() == [4, 3]
    assert x.clamp(max=1.5).tolist() == [1, 1.5] and x.clamp(max=1.75, min=1.25).tolist() == [1.25, 1.75]
    assert (x.long() * 0.5).tolist() == [0.5, 1] and ((x > 1) + 1).tolist() == [1, 2]
    for wrong in (lambda: mt.add(x, x, 2), lambda: mt.add(x, x, beta=2), lambda: mt.maximum(x, 1), lambda: mt.exp(1.0)):
        with pytest.raises(TypeError):
            wrong()
    with pytest.raises(TypeError):
        mt.add(x, x, other=x)


def test_ops_are_pickled_and_copied_by_name():
    assert all(pickle.loads(pickle.dumps(op)) is op is copy.deepcopy(op) for op in (mt.tanh, mt.clamp, mt.sum))
