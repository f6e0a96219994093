"""The sum and softmax kernels, against their reference forms in double precision."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from products.test_gemm import REFERENCE, operand, seeds

import microtorch
from microtorch._kernels import memory
from microtorch.backends import CPU

REALS = ["float32", "float64"]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def at_each_thread_count(function):
    results = []
    for threads in (1, 2, 5):
        microtorch.set_num_threads(threads)
        results.append(function())
    assert len({np.asarray(result).tobytes() for result in results}) == 1
    return results[0]


@given(st.lists(st.sampled_from([1, 2, 19, 600]), min_size=1, max_size=3), st.sampled_from(REALS), seeds)
def test_sums_along_any_axes_at_any_thread_count(instruction_set, shape, dtype, seed):
    rng = np.random.default_rng(seed)
    x = operand(rng, tuple(shape[: 2 if np.prod(shape) > 1e6 else 3]), dtype)
    axes = tuple(axis for axis in range(x.ndim) if rng.random() < 0.6)
    result = at_each_thread_count(lambda: CPU.sum(x, axes, False))
    assert (np.abs(result - x.sum(axes, np.longdouble)) <= 8 * np.finfo(dtype).eps * np.abs(x).sum(axes)).all()


def test_tens_of_millions_of_float32_values_add_up_accurately():
    x, tenth = microtorch.full((30_000_000,), 0.1), float(np.float32(0.1))
    for values, dim in [(x, 0), (x.view(-1, 2), 0), (x.view(-1, 2).T, 1), (x[::3], 0)]:
        np.testing.assert_allclose(values.sum(dim).numpy(), tenth * values.shape[dim], 1e-6)
        np.testing.assert_allclose(values.mean(dim).numpy(), tenth, 1e-6)


@given(
    st.sampled_from([1, 7, 300]), st.sampled_from([1, 5, 16, 37, 1100]), st.sampled_from(REALS), st.booleans(), seeds
)
def test_softmax_and_cross_entropy(instruction_set, rows, classes, dtype, flag, seed):
    rng = np.random.default_rng(seed)
    x, grad = (operand(rng, (rows, classes), dtype) * scale for scale in (10, 1))
    x[0, 1:3], labels = -np.inf, np.where(rng.random(rows) < 0.2, -100, rng.integers(classes, size=rows))
    tolerances = 200 * np.finfo(dtype).eps, 200 * np.finfo(dtype).eps
    y = at_each_thread_count(lambda: CPU.softmax(x, 1, flag))
    np.testing.assert_allclose(y, REFERENCE.softmax(x.astype(float), 1, flag), *tolerances)
    expected = REFERENCE.softmax_backward(grad.astype(float), y.astype(float), 1, flag)
    np.testing.assert_allclose(CPU.softmax_backward(grad, y, 1, flag), expected, *tolerances)
    settings = labels, None, -100, "mean" if flag else "none", 0
    for got, wanted in zip(CPU.cross_entropy(x, *settings), REFERENCE.cross_entropy(x.astype(float), *settings)):
        np.testing.assert_allclose(got, wanted, *tolerances)


def test_a_nan_spoils_its_own_row_of_a_softmax(instruction_set):
    result = microtorch.tensor([[0, np.nan, 1], [0, 0, -np.inf]]).softmax(1)
    assert result[0].isnan().all() and result[1].tolist() == [0.5, 0.5, 0]


def test_the_cache_of_memory_is_bounded_by_what_was_needed():
    base, _, _ = memory.usage()
    for size in range(1, 60):
        microtorch.empty(size * 250_000)
    in_use, most, cached = memory.usage()
    assert in_use <= base and cached <= 1.25 * most + 2**24


def test_numpy_is_left_as_the_user_set_it():
    with np.errstate(all="raise"):
        assert (microtorch.zeros(1).log() / 0).item() == -np.inf
        assert np.geterr()["divide"] == "raise"


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: microtorch.empty(2**50),
        lambda: microtorch.zeros(2**40, 2**40),
        lambda: microtorch.ones(1).expand(2**25, 1) @ microtorch.ones(1).expand(1, 2**25),
        lambda: microtorch.ones(1).expand(2**25, 1) + microtorch.ones(1).expand(2**25),
    ],
)
def test_an_allocation_too_large_is_a_runtime_error(attempt):
    with pytest.raises(RuntimeError, match="out of memory|too big"):
        attempt()


@pytest.mark.parametrize("dtype", [microtorch.float32, microtorch.float64])
def test_a_moment_without_gradients_ends_at_zero_and_not_among_the_denormals(instruction_set, dtype):
    parameter = microtorch.ones(3, dtype=dtype, requires_grad=True)
    optimizer = microtorch.optim.Adam([parameter])
    parameter.grad = microtorch.tensor([100, -100, 1e6], dtype=dtype) * microtorch.finfo(dtype).tiny
    for _ in range(50):
        optimizer.step()
        parameter.grad.zero_()
    mean = optimizer.state[parameter]["exp_avg"] / microtorch.finfo(dtype).tiny
    assert mean.tolist() == pytest.approx([0, 0, 1e5 * 0.9**49], rel=1e-5, abs=0)


def test_denormal_moments_are_kept_where_eps_would_not_hide_their_loss(instruction_set):
    parameter = microtorch.zeros(3, requires_grad=True)
    optimizer = microtorch.optim.Adam([parameter], lr=1e-3, eps=0)
    parameter.grad = microtorch.full((3,), 3e-18)
    for _ in range(100):
        optimizer.step()
    np.testing.assert_allclose(parameter.detach().numpy(), -0.1, 1e-5)  # a steady gradient moves it by lr a step


def test_running_log_sums_survive_huge_and_masked_elements():
    scores = microtorch.tensor(
        [-np.inf, -np.inf, -1e4, 1e4, -np.inf, 1e4], dtype=microtorch.float64, requires_grad=True
    )
    totals = scores.logcumsumexp(0)
    assert totals.tolist() == [-np.inf, -np.inf, -1e4, 1e4, 1e4, 1e4 + np.log(2)]
    totals[2:].sum().backward()
    np.testing.assert_allclose(scores.grad.numpy(), [0, 0, 1, 2.5, 0, 0.5], 1e-9)
