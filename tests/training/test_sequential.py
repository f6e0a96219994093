"""The shorter ways through a `Sequential` give what its modules give one by one."""

import pytest

import microtorch as torch
from microtorch import nn
from microtorch.core.seam import Transform

ACTIVATIONS = [nn.ReLU, nn.Tanh, nn.Sigmoid]


def one_by_one(model, x):
    for module in model:
        x = module(x)
    return x


def value_and_gradients(forward, model, x, order):
    result = forward(model, x)
    inputs = [x, *model.parameters()]
    loss = (result * result).sum()
    if order == 2:
        loss = sum((g * g).sum() for g in torch.autograd.grad(loss, inputs, create_graph=True))
    return [result, *torch.autograd.grad(loss, inputs)]


def check_against_one_by_one(model, x, order):
    found, expected = (value_and_gradients(f, model, x, order) for f in (nn.Sequential.forward, one_by_one))
    for a, b in zip(found, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("shape", [(5,), (7, 5), (2, 3, 5), (0, 5), (1100, 5)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_linear_and_its_activation(device, activation, shape, order):
    model = nn.Sequential(nn.Linear(5, 256), activation(), nn.Linear(256, 4, bias=False), activation(), nn.Linear(4, 3))
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    check_against_one_by_one(model.to(device, torch.float64), x, order)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("pool", [(2,), (3, 2, 1), (2, 2, 1, 3)])
def test_a_relu_before_max_pooling(device, pool, order):
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(*pool), nn.ReLU())
    x = torch.randn(4, 2, 9, 11, dtype=torch.float64, device=device, requires_grad=True)
    check_against_one_by_one(model.to(device, torch.float64), x, order)


def test_only_what_a_gradient_needs_is_guarded():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh()), torch.randn(2, 3)
    first, second = model(x).sum(), model(x).sum()
    with torch.no_grad():
        model[0].weight.add_(1)
    first.backward()
    x.add_(1)
    with pytest.raises(RuntimeError, match=r"Gemm: .* modified by an inplace operation: float32 \(2, 3\)"):
        second.backward()


def test_a_sparse_input():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU()), torch.randn(5, 3).relu()
    torch.testing.assert_close(model(x.to_sparse_csr()), model(x))


def make(activation=nn.ReLU, bias=True):
    model = nn.Sequential(nn.Linear(8, 256, bias), activation()).double()
    return model, torch.randn(2, 600, 8, dtype=torch.float64, requires_grad=True)


def test_small_results_are_one_node_too_and_subclasses_are_left_alone():
    model, x = make()
    assert model(x[:, :10]).grad_fn.name() == model(x[:, :300]).grad_fn.name() == "Gemm"
    model[1] = type("Mine", (nn.ReLU,), {})()
    assert model(x).grad_fn.name() == "Relu"


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_hooks_are_called(place, register):
    (model, x), calls = make(), []
    handle = getattr(model[place], register)(lambda *args: calls.append(args))
    model(x)
    assert len(calls) == 1
    handle.remove()
    assert model(x).grad_fn.name() == "Gemm"


def test_a_replaced_forward_is_called(monkeypatch):
    model, x = make()
    model[1].forward = lambda y: -1
    assert model(x) == -1
    model, x = make()
    monkeypatch.setattr(nn.Linear, "forward", lambda self, y: y)
    assert model(x).equal(x.relu())


def test_a_transform_sees_what_would_run_without_it():
    (model, x), names = make(), []
    with Transform({}, lambda primitive, *arguments: names.append(primitive.key) or primitive(*arguments)):
        model(x)
    assert names == ["ActivatedGemm"]


def test_errors_are_those_of_the_layer():
    model, x = make()
    for wrong in (x.float(), x[..., :7]):
        with pytest.raises(RuntimeError, match="Gemm"):
            model(wrong)


def test_the_result_of_pooling_may_be_changed_in_place():
    model = nn.Sequential(nn.Conv2d(1, 2, 3), nn.ReLU(), nn.MaxPool2d(2)).double()
    x = torch.randn(2, 1, 8, 8, dtype=torch.float64, requires_grad=True)
    found, expected = (torch.autograd.grad(y.sub_(1).sum(), x) for y in (model(x), one_by_one(model, x)))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("position", range(4))
def test_a_forward_taken_from_another_module_is_the_one_that_runs(position):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.ReLU(), nn.MaxPool2d(2)).double()
    other = [nn.Linear(4, 4).double(), nn.Tanh(), nn.Hardtanh(0.1, 0.2), nn.MaxPool2d(2, dilation=2)][position]
    model[position].forward = other.forward
    x = torch.randn(2, 3, 4, 4, dtype=torch.float64)
    torch.testing.assert_close(model(x), one_by_one(model, x), rtol=1e-10, atol=1e-12)


def test_a_replaced_call_is_the_one_that_runs(monkeypatch):
    monkeypatch.setattr(nn.ReLU, "__call__", lambda self, x: x * 0 - 1)
    assert nn.Sequential(nn.Linear(2, 1), nn.ReLU())(torch.ones(1, 2)).item() == -1


def test_quantising_keeps_a_replaced_forward_and_runs_it_once():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 2))
    model[0].forward = torch.neg
    small, x = torch.quant.quantize_model(model, "int8"), torch.randn(8)
    expected, original = small[1](-x) * 2, small[1].forward
    small[1].forward = lambda x: original(x) * 2
    assert small(x).equal(expected)
