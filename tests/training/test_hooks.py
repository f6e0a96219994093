"""Backward hooks, hooks on every module, hooks on the state, and checkpointed functions."""

import gc
import tracemalloc
from contextlib import ExitStack

import numpy as np
import pytest
from twins import assert_same_results_and_gradients, normal

import microtorch as mt
from microtorch import nn
from microtorch.utils.checkpoint import CheckpointError, checkpoint, checkpoint_sequential


def stack(t):
    return t.nn.Sequential(t.nn.Linear(3, 4), t.nn.ReLU(), t.nn.Linear(4, 2))


@pytest.mark.filterwarnings("ignore:Full backward hook is firing")
@pytest.mark.parametrize("everywhere", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
def test_hooks_run_in_pytorchs_order_on_its_gradients(torch, everywhere, tracked):
    logs = []

    def use(t, model, put):
        logs.append(log := [])

        def hook(kind, factor):
            def note(module, grads, *others):
                log.append(
                    (
                        kind,
                        type(module).__name__,
                        [None if g is None else round(g.sum().item(), 9) for g in (*grads, *sum(others, ()))],
                    )
                )
                return None if grads[0] is None else (grads[0] * factor,)

            return note

        with ExitStack() as handles:
            for name, factor in (("full_backward_hook", 2), ("full_backward_pre_hook", 3), ("forward_pre_hook", 5)):
                owner, prefix = (t.nn.modules.module, "register_module_") if everywhere else (model[0], "register_")
                handles.enter_context(getattr(owner, prefix + name)(hook(name, factor)))
                handles.enter_context(getattr(model[1], f"register_{name}")(hook(f"own {name}", 0.5)))
            model(put(normal(2, 3)) if tracked else t.tensor(normal(2, 3))).sum().backward()
        return model(put(normal(2, 3)))

    assert_same_results_and_gradients(torch, stack, use, "cpu")
    assert logs[0] == logs[1] and len(logs[0]) >= 6


def test_backward_hooks_give_a_gradient_for_each_tensor_argument_and_result():
    class Pair(nn.Module):
        def forward(self, a, number, b, constant):
            return a * number, "text", a * b * constant

    seen, layer, (a, b) = [], Pair(), mt.ones(2, 1).requires_grad_()
    layer.register_full_backward_hook(lambda _, *grads: seen.extend(g and g.item() for g in sum(grads, ())))
    first, _, second = layer(a, 2, b, mt.tensor(3.0))
    (first + 10 * second).backward()
    assert seen == [32, None, 30, None, 1, None, 10]


def test_backward_hooks_survive_work_in_place():
    seen, relu, leaf = [], nn.ReLU(inplace=True), mt.tensor([-1.0, 2], requires_grad=True)
    relu.register_backward_hook(lambda _, grad_input, grad_output: seen.extend([*grad_input, *grad_output]))
    y = relu(x := leaf * 1)
    y.mul_(3).sum().backward()
    assert x.tolist() == [0, 2] and [g.tolist() for g in (*seen, leaf.grad)] == [[0, 3], [3, 3], [0, 3]]


def test_global_hooks_see_layers_that_a_sequential_would_fuse_and_leave_no_trace():
    seen, model, hooks = [], stack(mt), nn.modules.module
    with hooks.register_module_forward_hook(lambda module, args, result: seen.append(type(module).__name__)):
        model(mt.ones(2, 3))
    assert model[:2](mt.ones(2, 3)).grad_fn.name() == "Gemm" and seen == ["Linear", "ReLU", "Linear", "Sequential"]
    with hooks.register_module_parameter_registration_hook(lambda module, name, x: nn.Parameter(x.double())):
        assert nn.Linear(2, 2).weight.dtype is mt.float64
    assert nn.Linear(2, 2).weight.dtype is mt.float32


def test_a_hook_that_is_always_called_runs_once_even_after_an_error():
    seen, layer = [], nn.Linear(3, 2)
    layer.register_forward_hook(lambda *_: seen.append("plain"))
    layer.register_forward_hook(lambda module, args, result: seen.append(result is None), always_call=True)
    layer(mt.ones(3))
    with pytest.raises(RuntimeError):
        layer(mt.ones(4))
    assert seen == ["plain", False, True]


def test_hooks_edit_a_state_on_its_way_out_and_in():
    model, seen = stack(mt), []
    model[0].register_state_dict_pre_hook(lambda module, prefix, keep_vars: seen.append(prefix))
    model[0].register_state_dict_post_hook(
        lambda module, state, prefix, _: state.update({"0.b": state.pop("0.bias") + 1})
    )
    state, before = model.state_dict(), model[0].bias.clone()
    model[0].register_load_state_dict_pre_hook(lambda module, state, *_: state.update({"0.bias": state.pop("0.b")}))
    with pytest.raises(RuntimeError, match="stray"):
        model.load_state_dict({**state, "stray": 0})
    assert model[0].bias.equal(before)
    model.register_load_state_dict_post_hook(lambda module, keys: keys.unexpected_keys.clear())
    model.load_state_dict({**state, "stray": 0})
    assert seen == ["0."] and model[0].bias.equal(before + 1)


class Doubled(mt.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def tangled(run, layer, x):
    """It has a closure over a computed tensor, tied weights, dropout, work in place, nesting and unusual results."""
    context = layer(x).tanh()

    def inner(h):
        return layer(h).sigmoid().max(1).values

    def part(h, *, extras):
        y = nn.functional.dropout(layer(h) * context, 0.3).relu_()
        y[:, 0] *= extras[0]
        return {"y": Doubled.apply(y) + run(inner, y).unsqueeze(1), "same": h, "count": 3}

    results = run(part, layer(x), extras=[x.sum()])
    return (results["y"] * results["same"]).float().square().sum() * results["count"] + mt.rand(())


@pytest.mark.parametrize("mode", ["backward", "twice", "second order", "autocast", "no input gradient"])
def test_checkpointing_changes_no_gradient_and_no_random_number(mode):
    found = []
    for run in (lambda function, *args, **kwargs: function(*args, **kwargs), checkpoint):
        mt.manual_seed(0)
        layer, x = nn.Linear(3, 3), mt.randn(5, 3, requires_grad=mode != "no input gradient")
        with mt.autocast("cpu", enabled=mode == "autocast"):
            loss = tangled(run, layer, x)
        if mode == "twice":
            loss.backward(retain_graph=True)
        if mode == "second order":
            loss = loss + mt.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        loss.backward()
        found.append([loss, layer.weight.grad, layer.bias.grad, mt.rand(2), *[x.grad] * x.requires_grad])
    for plain, checkpointed in zip(*found, strict=True):
        np.testing.assert_allclose(
            checkpointed.numpy(force=True), plain.numpy(force=True), 1e-5 * (mode == "second order")
        )


@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_keeps_only_the_segments_inputs(autocast):
    model, x, held = (
        nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(8, 8), nn.GELU()))),
        mt.ones(8192, 8),
        [],
    )
    for saves in (True, True, False):  # the first run also loads modules
        tracemalloc.start()
        with mt.autocast("cpu", enabled=autocast):
            loss = model(x) if saves else checkpoint(checkpoint_sequential, model, 3, x)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        del loss
    assert held[2] < held[1] / 5 and checkpoint_sequential(model, 5, x).equal(model(x))


def test_a_checkpointed_function_may_take_gradients_and_be_transformed():
    def force(x):
        return mt.autograd.grad(x.tanh().prod(), x, create_graph=True)[0].square().sum()

    x = mt.tensor(normal(3), requires_grad=True)
    mt.testing.assert_close(mt.autograd.grad(checkpoint(force, x), x), mt.autograd.grad(force(x), x))
    mt.testing.assert_close(mt.vmap(mt.func.grad(lambda h: checkpoint(mt.sin, h)))(x), x.cos())


def test_checkpointing_refuses_what_would_give_a_wrong_gradient():
    x, calls = mt.ones(3, requires_grad=True), []
    with pytest.raises(CheckpointError):
        checkpoint(lambda h: calls.append(0) or (h.sin() if len(calls) == 1 else h.cos()), x).sum().backward()
    layer = nn.Linear(3, 1)
    result, layer.weight = checkpoint(layer, x), nn.Parameter(mt.ones(1, 3))
    with pytest.raises(CheckpointError, match="parameters"):
        result.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        checkpoint(lambda h: h.sigmoid().mul_(2), x).sum().backward()
    result = checkpoint(mt.sin, h := x * 1)
    h.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        result.sum().backward()
    with pytest.raises(ValueError, match="2 functions into 3"):
        checkpoint_sequential([mt.sin, mt.cos], 3, x)


def test_a_backward_hook_is_given_none_for_a_result_that_was_not_used():
    layer, x, seen = nn.MultiheadAttention(2, 1), mt.ones(3, 2, requires_grad=True), []
    layer.register_full_backward_hook(lambda module, grad_input, grad_output: seen.extend(grad_output))
    layer(x, x, x)[0].sum().backward()
    assert seen[0].equal(mt.ones(3, 2)) and seen[1] is None
