"""Subclasses, `__torch_function__` and modes. Most scenarios run on PyTorch too, which must tell the same story."""

import copy
import inspect
import subprocess
import sys
import threading
from importlib import import_module

import pytest

import microtorch as mt


@pytest.fixture(params=["microtorch", "torch"])
def torch(request):
    return pytest.importorskip(request.param)


def logging_class(torch, calls):
    class Logged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            if func.__name__ != "__get__":
                calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    return Logged


def test_results_keep_the_subclass_wherever_it_stands(torch):
    class Marked(torch.Tensor):
        pass

    plain, functional = torch.ones(2, 2), torch.nn.functional
    x = plain.as_subclass(Marked)
    results = [
        x + 1, 1 - x, plain * x, plain @ x, plain.mul(other=x), x[0], plain[x.long()], x.T, x.data, x.detach(),
        x.sum(), *x.max(0), *x.split(1), *x, torch.cat([plain, x]), torch.zeros_like(x), torch.einsum("ij->j", x),
        torch.linalg.det(x), torch.fft.fft(x), functional.linear(plain, x), functional.layer_norm(x, [2]),
        functional.gelu(x), functional.dropout(x), torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())(x),
        x.new_zeros(3), x.double(), copy.copy(x),
    ]  # fmt: skip
    assert [type(result) for result in results] == [Marked] * len(results)
    assert x.max(0).indices.tolist() == [0, 0] and x.add_(1) is x and plain.tolist() == [[2, 2], [2, 2]]
    assert repr(x) == "Marked([[2., 2.],\n        [2., 2.]])"
    assert type(torch.nn.Parameter(plain) + 1) is type(plain + 1) is type(x.as_subclass(torch.Tensor)) is torch.Tensor


def test_a_handler_sees_each_public_call_once_and_nothing_of_backward(torch):
    calls, functional = [], torch.nn.functional
    x = torch.ones(3, 2).as_subclass(logging_class(torch, calls))
    layer = torch.nn.Linear(2, 2)
    for _ in range(8):  # past the point where an op's calls are remembered
        calls.clear()
        loss = functional.cross_entropy(torch.relu(layer(x) * x).view(3, 2), torch.tensor([0, 1, 0]))
        assert calls == [functional.linear, torch.Tensor.mul, torch.relu, torch.Tensor.view, functional.cross_entropy]
    loss = loss.as_subclass(torch.Tensor)
    calls.clear()
    loss.backward()
    assert not calls and type(layer.weight.grad) is torch.Tensor


def test_gradients_pass_through_subclasses_and_their_views(torch):
    w = torch.tensor([2.0, 3.0], requires_grad=True)
    x = torch.ones(2, 2).as_subclass(logging_class(torch, [])).clone()
    x[0].mul_(w)
    (x * x).sum().backward()
    assert w.grad.tolist() == [4, 6]


def test_subclasses_are_asked_before_their_bases_and_strangers_are_refused(torch):
    base = logging_class(torch, [])
    derived, stranger = type("Derived", (base,), {}), type("Stranger", (torch.Tensor,), {})
    a, b, c = (torch.ones(2).as_subclass(kind) for kind in (base, derived, stranger))
    assert type(a + b) is type(torch.stack([a, b])) is derived
    with pytest.raises(TypeError, match="no implementation found|Multiple dispatch failed"):
        torch.add(a, c)


def test_an_operator_leaves_an_unknown_operand_its_turn(torch):
    class Scale:
        def __rmul__(self, other):
            return "scaled"

    assert torch.ones(2).as_subclass(logging_class(torch, [])) * Scale() == "scaled"


def test_a_parameter_made_from_a_subclass_keeps_it(torch):
    calls = []
    layer, kind = torch.nn.Linear(2, 2), logging_class(torch, calls)
    layer.weight = torch.nn.Parameter(torch.ones(2, 2).as_subclass(kind))
    assert type(layer.weight) is kind and isinstance(layer.weight, torch.nn.Parameter)
    assert not isinstance(layer.weight * 2, torch.nn.Parameter)
    layer(torch.ones(1, 2)).sum().backward()
    torch.optim.SGD(layer.parameters(), 0.25).step()
    assert torch.nn.functional.linear in calls and layer.weight.tolist() == [[0.75] * 2] * 2


def test_modes_nest_and_see_only_their_own_thread(torch):
    seen = []

    class Noting(import_module(f"{torch.__name__}.overrides").TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((self, func))
            return func(*args, **kwargs or {})

    with Noting() as outer, Noting() as inner:
        torch.ones(2).softmax(0)
        thread = threading.Thread(target=torch.zeros, args=(2,))
        thread.start()
        thread.join()
    torch.ones(2)
    assert seen == [(mode, func) for func in (torch.ones, torch.Tensor.softmax) for mode in (inner, outer)]


def test_a_function_of_the_users_can_be_overridden(torch):
    calls, overrides = [], import_module(f"{torch.__name__}.overrides")
    doubled = overrides.wrap_torch_function(lambda x: (x,))(lambda x: x + x)
    assert doubled(torch.ones(1).as_subclass(logging_class(torch, calls))).item() == 2 and calls[0] is doubled
    assert not overrides.has_torch_function((torch.ones(1), torch.nn.Parameter(torch.ones(1)), 2))


def test_a_class_that_needs_torch_dispatch_is_refused():
    kind = type("Wrapper", (mt.Tensor,), {"__torch_dispatch__": classmethod(lambda *_: None)})
    with pytest.raises(NotImplementedError, match="Wrapper: microtorch has no __torch_dispatch__"):
        mt.ones(1).as_subclass(kind)


def test_gated_functions_keep_their_signatures():
    logging_class(mt, [])
    assert list(inspect.signature(mt.full).parameters) == ["size", "fill_value", "options"]
    assert list(inspect.signature(mt.ones(1).size).parameters) == ["dim"]


def test_what_a_program_took_before_its_first_subclass_is_overridden_too():
    program = """
import sys
from microtorch import Tensor, add, cat, mean, ones, ones_like
from microtorch.nn.functional import normalize
class Duck:
    __torch_function__ = classmethod(lambda cls, func, types, args, kwargs: func)
assert (mean(Duck()), add(ones(1), Duck()), cat([Duck()])) == (mean, add, cat)
assert "microtorch.overrides" not in sys.modules
known = {ones_like, normalize, Tensor.clone}
class Sub(Tensor):
    __torch_function__ = Duck.__torch_function__
x = ones(1).as_subclass(Sub)
assert {ones_like(x), normalize(x), x.clone()} == known
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_subclasses_and_default_devices_work_with_the_transforms():
    class Double(mt.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: x * 2)

    x, w = mt.ones(2, 3).as_subclass(logging_class(mt, [])), mt.ones(3, requires_grad=True)
    Double.apply(x * w).sum().backward()
    assert w.grad.tolist() == [4, 4, 4] and mt.vmap(mt.sum)(x).tolist() == [3, 3]
    compiled = mt.compile(lambda x: (x + 1).exp().log() * 2)
    for _ in range(4):
        assert type(result := compiled(x)) is type(x) and result.allclose(mt.tensor(4.0))
        with mt.device("meta"):
            assert compiled(mt.ones(2, 3)).is_meta
