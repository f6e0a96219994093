"""The fused normalisation kernels against the reference, and what the op table cannot say."""

import numpy as np
import pytest

import microtorch
from microtorch import nn
from microtorch.backends import CPU, Backend
from microtorch.backends.common.reducing import Grouping
from microtorch.nn import functional as F

REFERENCE = Backend(np, "cpu", None)
GROUPINGS = [
    *(Grouping((70, 1, 1, run), 1e-5, False, centred=run != 16) for run in (4, 16, 37, 1100)),
    *(Grouping((3, 2, 5, run), 1e-5, True) for run in (5, 1100)),
    *(Grouping((5, 3, 1, run), 1e-5, True, across=True) for run in (1, 5, 1100)),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-13)])
def test_kernels_match_the_reference_with_the_same_bits_on_any_threads(dtype, tolerance, instruction_set):
    rng = np.random.default_rng(0)
    for grouping in GROUPINGS:
        samples, groups, planes, run = grouping.shape
        shapes = [(samples, groups * planes, run)] * 2 + [groups * planes if grouping.by_channel else run] * 2
        arrays = [rng.normal(1, size=shape).astype(dtype) for shape in shapes]

        def results(backend, grad, x, weight, bias, grouping=grouping):
            result, *statistics = backend.normalize(x, weight, bias, grouping)
            return [result, *statistics[:2], *backend.normalize_backward(grad, x, weight, grouping, *statistics)]

        microtorch.set_num_threads(1)
        found = results(CPU, *arrays)
        microtorch.set_num_threads(3)
        for ours, threaded, wanted in zip(
            found, results(CPU, *arrays), results(REFERENCE, *(a.astype(float) for a in arrays))
        ):
            np.testing.assert_array_equal(ours, threaded)
            np.testing.assert_allclose(ours.ravel(), wanted.ravel(), 0, tolerance * max(20, np.abs(wanted).max()))


def test_a_large_offset_and_a_long_row_cost_no_accuracy():
    x = np.random.default_rng(0).normal(1e4, size=(2, 1_000_003)).astype("float32")
    wide = x.astype(float)
    expected = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(F.layer_norm(microtorch.tensor(x), x.shape[1:]).numpy(), expected, 0, 1e-3)


def test_a_constant_row_gives_the_bias():
    bias = microtorch.randn(37)
    assert microtorch.equal(F.layer_norm(microtorch.full((37,), 0.1), (37,), None, bias), bias)


@pytest.mark.parametrize("make", [lambda: nn.LayerNorm(6), lambda: nn.BatchNorm1d(4), lambda: nn.BatchNorm1d(4).eval()])
def test_sixteen_bit_input_may_have_float32_parameters(make):
    layer, x = make(), microtorch.randn(3, 4, 6).bfloat16().requires_grad_()
    result = layer(x)
    result.sum().backward()
    assert microtorch.equal(result, layer(x.float()).bfloat16())
    assert (x.grad.dtype, layer.weight.grad.dtype) == (microtorch.bfloat16, microtorch.float32)


def test_a_refused_batch_leaves_the_running_statistics_alone():
    layer = nn.BatchNorm1d(3)
    for shape, error in [((1, 3), ValueError), ((2, 4), RuntimeError), ((2, 3, 2, 2), ValueError)]:
        with pytest.raises(error):
            layer(microtorch.randn(shape))
    assert [buffer.tolist() for buffer in layer.buffers()] == [[0] * 3, [1] * 3, 0]


def test_one_layer_may_run_several_times_before_backward():
    layer, x = nn.BatchNorm1d(3), microtorch.randn(4, 3, requires_grad=True)
    (layer.eval()(x) + layer.train()(x) + layer(x * 2)).sum().backward()
    assert layer.bias.grad.tolist() == [12] * 3
    assert not layer.running_mean.requires_grad


def test_a_zero_vector_stays_zero():
    x = microtorch.zeros(1, 3, requires_grad=True)
    result = F.normalize(x)
    result.sum().backward()
    assert not result.any()
    assert x.grad.isfinite().all()
