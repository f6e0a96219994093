"""Quantising tensors and models."""

import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import microtorch
from fused.fused_reference import CODES, rounded, tensor, values_of
from microtorch import nn
from microtorch.quant import QuantizedLinear, fake_quantize, quantize, quantize_model

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
each_type = pytest.mark.parametrize("name", CODES)


@each_type
@pytest.mark.parametrize(
    ("shape", "group"), [((5, 64), 32), ((3, 2, 71), 32), ((4, 33), None), ((9,), 100), ((3, 7), 2)]
)
def test_each_element_goes_to_the_nearest_code(name, shape, group):
    weight = np.random.default_rng(0).standard_normal(shape).astype("f4") + 0.5
    got = quantize(tensor(weight), name, group)
    assert (got.shape, got.dtype) == (shape, name)
    assert got.data.shape[-1] == (-(-shape[-1] // 2) if len(CODES[name]) == 16 else shape[-1])
    top, size = np.nanmax(CODES[name][np.isfinite(CODES[name])]), group or shape[-1]
    for g, start in enumerate(range(0, shape[-1], size)):
        x = weight[..., start : start + size].astype("f8")
        low, high = x.min(-1, keepdims=True).clip(None, 0), x.max(-1, keepdims=True).clip(0)
        scale = ((high - low if name[0] == "u" else np.maximum(high, -low)) / float(top)).astype("f4")
        zero = np.rint(-low / scale) if name[0] == "u" else 0
        assert_array_equal(got.scale.numpy()[..., g, None], scale)
        expected = (rounded(x / scale + zero, name) - zero) * scale
        assert_allclose(values_of(got.dequantize())[..., start : start + size], expected, rtol=1e-7)


@each_type
def test_constant_zero_and_extreme_groups_stay_finite(name):
    largest = np.finfo("f4").max
    weight = np.array([[0] * 4, [2.5] * 4, [-3] * 4, [1e-44] * 4, [largest] * 4, [-largest, largest, 0, 1]], "f4")
    got = quantize(tensor(weight), name)
    values = values_of(got.dequantize())
    assert np.isfinite(values).all() and (got.scale > 0).all()
    assert_allclose(values[:5], weight[:5], rtol=1e-6, atol=1e-40)
    assert quantize(microtorch.zeros(0, 5), name).dequantize().shape == (0, 5)
    assert quantize(microtorch.zeros(5, 0), name, 32).dequantize().shape == (5, 0)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_weights_that_are_not_finite_are_refused(dtype, bad):
    with pytest.raises(ValueError, match="NaN, an infinity"):
        quantize(tensor([[1, bad, 2]], dtype), "int8")


def test_bad_arguments():
    weight, model = microtorch.ones(2, 2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    for message, call in [
        ("'int3'", lambda: quantize(weight, "int3")),
        ("group_size", lambda: quantize(weight, "int4", 0)),
        ("floating-point", lambda: quantize(weight.long(), "int4")),
        ("'float16'", lambda: quantize_model(nn.ReLU(), "float16")),
        ("skip names 'head'", lambda: quantize_model(model, "int8", skip=["head"])),
        ("bias", lambda: QuantizedLinear(quantize(weight, "int8"), microtorch.ones(3))),
        ("along its rows", lambda: QuantizedLinear(quantize(weight, "int4").mT)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(RuntimeError, match=r"2 features, got float32 \(3,\)"):
        quantize_model(model, "int8")(microtorch.ones(3))
    model[1].weight.data[0, 0] = float("nan")
    with pytest.raises(ValueError, match=r"1\.weight"):
        quantize_model(model, "int8")


@each_type
def test_fake_quantisation_passes_gradients_straight_through(name):
    x, upstream = (
        microtorch.randn(3, 40, dtype=microtorch.float64, requires_grad=True),
        microtorch.randn(3, 40).double(),
    )
    y = fake_quantize(x, name, 32)
    assert y.dtype is x.dtype and y.equal(quantize(x, name, 32).dequantize().double()) and not y.equal(x)
    y.backward(upstream)
    assert x.grad.equal(upstream)


def make_model():
    return nn.Sequential(nn.Linear(71, 40), nn.ReLU(inplace=True), nn.Sequential(nn.Linear(40, 5, bias=False)))


@each_type
@pytest.mark.parametrize("shape", [(71,), (2, 71), (3, 4, 71)])
def test_a_model_is_its_dequantised_self(name, shape):
    model, x = make_model(), microtorch.randn(shape, requires_grad=True)
    before = copy.deepcopy(model.state_dict())
    small = quantize_model(model, name, 32)
    assert type(model[0]) is nn.Linear and all(before[key].equal(value) for key, value in model.state_dict().items())
    assert small[0].bias is not model[0].bias and [key for key, _ in small.named_parameters()] == ["0.bias"]
    for layer in (model[0], model[2][0]):
        layer.weight.data = quantize(layer.weight, name, 32).dequantize()
    assert small[0].weight.equal(model[0].weight)

    def results(net):
        y = net(x)
        first = microtorch.autograd.grad((y * y).sum(), [x, net[0].bias], create_graph=True)
        return y, *first, *microtorch.autograd.grad(first[0].sum(), x)

    for got, expected in zip(results(small), results(model), strict=True):
        assert got.shape == expected.shape and got.allclose(expected, atol=1e-5)


def test_structure_is_kept():
    shared, calls = nn.Linear(4, 4), []
    shared.register_forward_hook(lambda module, args, result: calls.append(type(module)))
    model = nn.Sequential(shared, shared, nn.Sequential(nn.Linear(4, 4)), type("Mine", (nn.Linear,), {})(4, 4)).eval()
    small = quantize_model(model, "int8", skip=["2"])
    assert small[0] is small[1] and not small[0].training
    assert [type(small[2][0]), type(small[3])] == [nn.Linear, type(model[3])] and small[3] is not model[3]
    assert type(quantize_model(model, "int8", skip=iter(["2"]))[2][0]) is nn.Linear
    small(microtorch.ones(4))
    assert calls == [QuantizedLinear] * 2
    assert "dtype='int4'" in repr(quantize_model(shared, "int4"))


@each_type
def test_saving_loading_copying_and_casting(name, tmp_path):
    small, other = (quantize_model(make_model(), name, 32) for _ in range(2))
    x = microtorch.randn(3, 71)
    expected = small(x)
    assert not other(x).equal(expected)  # it has packed its own weights by now
    microtorch.save(small.state_dict(), tmp_path / "model")
    other.load_state_dict(microtorch.load(tmp_path / "model"))
    for model in (other, copy.deepcopy(small), pickle.loads(pickle.dumps(small))):
        assert model(x).equal(expected)
    assert other.double()(x.double()).allclose(expected.double(), atol=1e-5)
    assert other.bfloat16()(x.bfloat16()).float().allclose(expected, atol=0.03)


def test_the_stored_form():
    layer = quantize_model(nn.Linear(3, 1), "uint4", 2)
    state = {"weight_uint4": [[0x21, 0x0F]], "zero_point_2": [[3, 8]]}
    state = {key: tensor(value, "u1") for key, value in state.items()}
    state |= {"scale_2": tensor([[0.5, 2]], "f4"), "bias": tensor([10], "f4")}
    assert {key: x.dtype for key, x in layer.state_dict().items()} == {key: x.dtype for key, x in state.items()}
    layer.load_state_dict(state)
    assert layer(microtorch.eye(3)).tolist() == [[9], [9.5], [24]]
    signed = quantize_model(nn.Linear(100, 2), "int4", 64).state_dict()
    for name, group in [("float4_e2m1", 64), ("int4", 50)]:  # the shapes are the same
        with pytest.raises(RuntimeError, match="Missing key"):
            quantize_model(nn.Linear(100, 2), name, group).load_state_dict(signed)


@pytest.mark.parametrize("quantize_inputs", [False, True])
def test_an_adapter_trains_below_frozen_weights(quantize_inputs):
    frozen = quantize_model(nn.Linear(32, 4), "int4", 32, quantize_inputs=quantize_inputs).requires_grad_(False)
    adapter, x = nn.Linear(8, 32), microtorch.randn(64, 8)
    target, optimizer = x @ microtorch.randn(8, 4) / 3, microtorch.optim.Adam(adapter.parameters(), 0.03)
    for _ in range(200):
        loss = nn.functional.mse_loss(frozen(adapter(x)), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 1e-3


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs the Debian package dataset-fashion-mnist")
def test_int8_keeps_the_accuracy_of_a_trained_model():
    pytest.importorskip("matplotlib")
    pytest.importorskip("tqdm")
    from datasets import load_idx_folder
    from train_mlp import evaluate, make_model, train

    data, model = [microtorch.from_numpy(array) for array in load_idx_folder(FASHION_MNIST)], make_model()
    accuracy = train(model, [data[0][:20000], data[1][:20000], *data[2:]], 1)["held-out accuracy"][-1]
    assert accuracy > 0.75
    for quantize_inputs in (False, True):
        small = quantize_model(model, "int8", quantize_inputs=quantize_inputs)
        assert abs(evaluate(small, *data[2:])[1] - accuracy) <= 0.003


@pytest.mark.parametrize(("name", "rounds"), [(name, False) for name in CODES] + [("int8", True), ("uint4", True)])
@pytest.mark.parametrize(("k", "n", "group"), [(64, 16, 32), (301, 70, None), (75, 3, 10), (1100, 33, 8), (5, 1, 2)])
def test_inference_gives_the_product_of_the_dequantised_weights(instruction_set, name, rounds, k, n, group):
    layer = quantize_model(nn.Linear(k, n, bias=n != 3), name, group, quantize_inputs=rounds)
    weight, bias = layer.weight.double(), 0 if layer.bias is None else layer.bias.detach().double()
    for shape in [(1,), (2,), (1, 3), (4,), (5,), (7,), (3, 30), (130,), (0,)]:
        x = microtorch.randn(*shape, k)
        recorded = layer(x.clone().requires_grad_())
        with microtorch.no_grad():
            results = [microtorch.set_num_threads(threads) or layer(x) for threads in (1, 3)]
            assert_allclose(layer(x.mT.contiguous().mT).numpy(), results[0].numpy(), atol=1e-5)
        assert results[0].equal(results[1])
        assert_allclose(results[0].numpy(), recorded.detach().numpy(), atol=1e-5)
        assert_allclose(results[0].numpy(), (x.double() @ weight.mT + bias).numpy(), atol=0.03 if rounds else 1e-5)


def test_inference_sees_changed_weights():
    layer, x = quantize_model(nn.Linear(8, 4, bias=False), "int8"), microtorch.randn(2, 8)
    before = layer(x)
    layer.scale_8.mul_(2)
    assert layer(x).equal(2 * before)


def test_layers_that_hold_their_weights_transposed():
    class Projection(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = nn.Parameter(microtorch.randn(6, 4)), nn.Parameter(microtorch.randn(4))

        def forward(self, x):
            return x @ self.weight + self.bias

    model, x = nn.Sequential(Projection(), nn.Tanh(), nn.Linear(4, 3)), microtorch.randn(5, 6)
    assert type(quantize_model(model, "int8")[0]) is Projection
    small = quantize_model(model, "int8", transposed=[Projection])
    assert [type(layer) for layer in small] == [QuantizedLinear, nn.Tanh, QuantizedLinear]
    assert small(x).allclose(model(x), atol=0.03)
    with pytest.raises(ValueError, match=r"1\.weight: Tanh has no such matrix"):
        quantize_model(model, "int8", transposed=nn.Tanh)
    with pytest.raises(TypeError, match="transposed must list classes"):
        quantize_model(model, "int8", transposed=["Projection"])
