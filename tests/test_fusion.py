"""`Sequential` fuses a `Linear` with its activation, and nobody can tell but by the graph."""

import pytest

import microtorch
from microtorch import nn
from microtorch.autograd import grad
from microtorch.core.primitive import intercept


def make(activation=nn.ReLU, bias=True):
    model = nn.Sequential(nn.Linear(8, 256, bias), activation()).double()
    return model, microtorch.randn(2, 600, 8, dtype=microtorch.float64, requires_grad=True)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.Sigmoid])
def test_values_and_two_orders_of_gradient(activation, bias):
    model, x = make(activation, bias)
    fused, apart, inputs = model(x), model[1](model[0](x)), [x, *model.parameters()]
    assert fused.grad_fn.name() == "Gemm" != apart.grad_fn.name()
    assert fused.equal(apart)

    def derivatives(y):
        first = grad((y * y).sum(), inputs, create_graph=True)
        return *first, *grad(sum((g * g).sum() for g in first), inputs)

    for got, expected in zip(derivatives(fused), derivatives(apart), strict=True):
        assert got.allclose(expected, rtol=1e-10)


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


def test_an_interceptor_sees_both_ops():
    (model, x), names = make(), []
    with intercept(lambda primitive, arguments: names.append(primitive.name) or primitive(*arguments)):
        model(x)
    assert names == ["Gemm", "Relu"]


def test_errors_are_those_of_the_layer():
    model, x = make()
    for wrong in (x.float(), x[..., :7]):
        with pytest.raises(RuntimeError, match="Gemm"):
            model(wrong)
