"""Norms, variances and normalisation on awkward values, against arithmetic that neither rounds nor overflows."""

from decimal import Decimal, localcontext

import numpy as np
import pytest

import microtorch
from microtorch import nn
from microtorch.nn import functional as F

DTYPES = ["float64", "float32", "bfloat16", "float16"]
SEED = np.cos(np.arange(37.0)).round(1)


def awkward_rows(dtype, length):
    """Rows that a naive mean or sum of squares gets wrong, by name."""
    limits, noise = microtorch.finfo(getattr(microtorch, dtype)), np.sin(np.arange(1.0, length + 1))
    rows = {
        "constant": np.full(length, 1000.1),
        "one step apart": 1024 * (1 + limits.eps * (np.arange(length) == 1)),
        "outlier first": np.where(np.arange(length), noise, 6e4),
        "squares overflow": noise * limits.max**0.55,
        "sum overflows": (0.7 + noise / 5) * limits.max,
        "huge and constant": np.full(length, limits.max * 0.7),
        "squares vanish": noise * limits.tiny**0.6,
    }
    return {name: row.astype(dtype) for name, row in rows.items()}


def decimals(row):
    return np.array([Decimal(float(value)) for value in row])


@pytest.fixture(autouse=True)
def many_digits():
    with localcontext(prec=400):
        yield


def assert_close(found, expected, dtype, name, scale=0):
    """Within a few roundings of the largest expected value, or of `scale`. What the dtype cannot hold is inf or 0."""
    limits, expected = microtorch.finfo(getattr(microtorch, dtype)), np.array(expected, float)
    expected = np.where(abs(expected) > limits.max, np.copysign(np.inf, expected), expected)
    largest = max(abs(expected[np.isfinite(expected)]).max(initial=0), float(scale))
    tolerance = (1 if limits.bits == 16 else 8) * limits.eps * largest + 4 * limits.tiny * limits.eps
    np.testing.assert_allclose(found.double().numpy(force=True), expected, 0, tolerance, err_msg=name)


def batch_norm_of(shape):
    return lambda x, eps: F.batch_norm(x.view(shape), None, None, training=True, eps=eps)


NORMS = {
    "layer": lambda x, eps: F.layer_norm(x, x.shape, eps=eps),
    "rms": lambda x, eps: F.rms_norm(x, x.shape, eps=eps),
    "group": lambda x, eps: F.group_norm(x.view(1, -1, 1), 1, eps=eps),
    "instance": lambda x, eps: nn.InstanceNorm2d(1, eps)(x.view(1, 1, 1, -1)),
    "batch of features": batch_norm_of((-1, 1)),
    "batch of planes": batch_norm_of((1, 1, -1)),
}


@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [3, 37])
def test_normalisation_and_its_gradient(kind, dtype, length, each_backend):
    seed, eps = SEED[:length].astype(dtype), 1e-12
    for name, row in awkward_rows(dtype, length).items():
        centred = (lambda values: values) if kind == "rms" else (lambda values: values - values.sum() / length)
        deviation, grad = centred(decimals(row)), decimals(seed)
        spread = (deviation @ deviation / length + Decimal(eps)).sqrt()
        standard = deviation / spread
        slope = (centred(grad) - standard * (grad @ standard) / length) / spread

        x = microtorch.tensor(row, device=each_backend, requires_grad=True)
        result = NORMS[kind](x, eps).flatten()
        assert_close(result, standard, dtype, name)
        for create_graph in (False, True):
            (found,) = microtorch.autograd.grad(result, x, x.new_tensor(seed), True, create_graph)
            assert_close(found, slope, dtype, f"{name}, {create_graph=}", 1 / spread)


@pytest.mark.parametrize("dtype", DTYPES)
def test_variances_norms_and_their_gradients(dtype, each_backend):
    for name, row in awkward_rows(dtype, 5).items():
        values, x = decimals(row), microtorch.tensor(row, device=each_backend, requires_grad=True)
        mean, length = values.sum() / 5, (values @ values).sqrt()
        deviation = values - mean
        variance = deviation @ deviation / 4
        cubic = (abs(values) ** 3).sum() ** (Decimal(1) / 3)
        for found, expected in [
            (x.var(), variance),
            (x.std(), variance.sqrt()),
            (microtorch.var_mean(x)[1], mean),
            (x.norm(), length),
            (x.norm(3), cubic),
            (x.norm(-2), (values**-2).sum() ** Decimal("-0.5")),
            (x.expand(2, 5).t().std(0), [variance.sqrt()] * 2),
        ]:
            assert_close(found, expected, dtype, name)
        slope = deviation / (4 * variance.sqrt()) if variance else deviation
        assert_close(microtorch.autograd.grad(x.std(), x)[0], slope, dtype, name)
        assert_close(microtorch.autograd.grad(x.var(), x)[0], deviation / 2, dtype, name)
        if x.norm().isfinite():
            assert_close(F.normalize(x, dim=0, eps=0), values / length, dtype, name)
            assert_close(microtorch.autograd.grad(x.norm(), x)[0], values / length, dtype, name)


def test_rows_of_unlike_sizes_do_not_disturb_each_other(each_backend):
    row = np.array([1, -2, 3, 6], "float32")
    sizes = np.array([0, 1e-30, 1, 1e30], "float32")
    x = microtorch.tensor(sizes[:, None] * row, device=each_backend)
    np.testing.assert_allclose(x.norm(dim=1).cpu(), sizes * np.linalg.norm(row), 1e-6)
    np.testing.assert_allclose((x * (1 + 1j)).std(1).cpu(), sizes * (2**0.5 * row.std(ddof=1)), 1e-6)
    np.testing.assert_allclose(F.layer_norm(x[1:], (4,), eps=0).cpu(), [(row - 2) / row.std()] * 3, 1e-6)
    np.testing.assert_allclose(F.cosine_similarity(x[2:], x[2:].flip(0)).cpu(), 1, 1e-6)


@pytest.mark.parametrize("shape", [(1_000_000, 1), (1, 1, 1_000_000), (1000, 1, 1000)])
@pytest.mark.parametrize("outlier", [1e4, 1e8, 1e12])
def test_running_statistics_with_an_outlier_first(shape, outlier, instruction_set):
    x = np.random.default_rng(0).normal(1, size=shape).astype("float32")
    x.flat[0] = outlier
    layer = nn.BatchNorm1d(1, momentum=1.0)
    layer(microtorch.tensor(x))
    expected = x.mean(dtype=float), x.var(dtype=float, ddof=1)
    assert (layer.running_mean.item(), layer.running_var.item()) == pytest.approx(expected, rel=2e-6)


def test_a_large_running_mean_does_not_swamp_the_bias():
    mean, bias = microtorch.tensor([1000.1]), microtorch.tensor([0.25])
    assert F.batch_norm(mean.view(1, 1), mean, microtorch.zeros(1), None, bias, eps=1e-12).item() == 0.25


def test_the_norm_of_a_sparse_tensor_is_that_of_its_values():
    assert microtorch.tensor([[3e20, 0], [0, 4e20]]).to_sparse().norm().item() == pytest.approx(5e20)


def test_a_central_difference_does_not_feel_its_middle_sample():
    samples = np.array([1, 1e8, 3, np.inf, 9], np.float32)
    assert microtorch.gradient(microtorch.tensor(samples))[0][[1, 3]].tolist() == [1, 3]
