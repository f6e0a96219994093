"""Packed weights follow every way of changing the tensors that they were made from."""

import copy
import gc

import numpy as np
import pytest

import microtorch as mt
from microtorch import fused, nn, quant
from microtorch.core.caching import WeightCache


def through_a_held_array(x):
    array = x.numpy().reshape(-1)[:]  # the array that was handed out is gone, and a view of it lives on
    return lambda: array.__imul__(2)


def through_an_optimiser(x):
    twin = x.data.requires_grad_()
    twin.grad = -x.clone()
    return mt.optim.SGD([twin], 1).step


def through_dlpack(x):
    array = np.from_dlpack(x)
    return lambda: array.__imul__(2) if array.flags.writeable else x.mul_(2)


WAYS = [
    lambda x: lambda: x.mul_(2),
    lambda x: lambda: x.data.mul_(2),
    lambda x: lambda: x.data.view(-1)[1:].mul_(2),
    lambda x: lambda: x.data.copy_(x * 2),
    lambda x: lambda: x.data.__setitem__(x != 0, 3),
    lambda x: lambda: setattr(x, "data", x * 2),
    lambda x: lambda: x.numpy().__imul__(2),
    lambda x: lambda: np.asarray(x).__imul__(2),
    through_a_held_array,
    through_an_optimiser,
    through_dlpack,
]


def check(run, expected, change):
    before = run()
    for _ in range(2):
        run()
        change()
        after = run()
        mt.testing.assert_close(after, expected(), rtol=1e-4, atol=1e-3)
    assert not mt.equal(after, before)


@pytest.mark.parametrize("way", WAYS)
def test_a_quantised_layer(way):
    layer, x = quant.quantize_model(nn.Linear(64, 8), "int4", 32), mt.randn(3, 64)
    check(lambda: layer(x), lambda: nn.functional.linear(x, layer.weight, layer.bias), way(layer.scale_32))


@pytest.mark.parametrize("way", WAYS)
def test_a_plan(way):
    weights, x = mt.randn(64, 8), mt.randn(3, 64)
    plan = fused.Plan(fused.Spec((None, 64)), weights)
    check(lambda: plan(x), lambda: x @ weights, way(weights))


@pytest.mark.parametrize("way", WAYS)
def test_an_imported_model(way, tmp_path):
    pytest.importorskip("onnx")
    x = mt.randn(3, 64)
    mt.onnx.export(quant.quantize_model(nn.Linear(64, 8), "int4", 32), (x,), tmp_path / "model.onnx")
    model = mt.onnx.load(tmp_path / "model.onnx").requires_grad_(False)
    (scales,) = [
        each for each in (*model.buffers(), *model.parameters()) if each.is_floating_point() and each.ndim == 2
    ]
    check(lambda: model(x), lambda: copy.deepcopy(model)(x), way(scales))


@pytest.mark.parametrize("share", [mt.from_numpy, mt.as_tensor, mt.from_dlpack])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T[::2]])
def test_weights_that_are_a_users_array(share, view):
    array = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    weights = share(view(array))
    x, plan = mt.randn(3, len(weights)), fused.Plan(fused.Spec((None, None)), weights)
    check(lambda: plan(x), lambda: x @ weights, lambda: array.__iadd__(1))


def test_a_last_write_is_seen_after_the_array_has_gone():
    array, cache = np.ones(4), WeightCache()
    x = mt.from_numpy(array)
    assert cache.get(None, [x], x.sum) == 4
    array += 1
    del array
    assert cache.get(None, [x], x.sum) == 8


def test_nothing_is_made_again_while_nothing_changes():
    own, borrowed, cache, made = mt.ones(4), mt.from_numpy(array := np.ones(4)), WeightCache(), []
    for _ in range(3):
        cache.get("key", [own, None, borrowed], lambda: made.append(1))
        mt.ones(4).mul_(2).numpy()
        array[0] = 1
        gc.collect()
    assert len(made) == 1
