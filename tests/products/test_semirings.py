"""`contract` in each semiring, against brute force."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch import contract
from microtorch.autograd import gradcheck, gradgradcheck
from products.brute_force import (
    DIFFERENTIABLE,
    SEMIRINGS,
    TROPICAL,
    all_terms,
    assert_close,
    brute_force,
    computing,
    first_winners,
    on,
    random_problem,
    values_for,
)

INF = float("inf")
generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@settings(max_examples=60)
@given(generators, st.integers(1, 4), st.booleans())
def test_random_specs(semiring, device, rng, count, accumulates):
    spec, shapes = random_problem(rng, count, (0, *[1, 2, 3, 5] * 3))
    arrays = [values_for(rng, shape, semiring) for shape in shapes]
    expected, earlier = brute_force(spec, *arrays, semiring=semiring), None
    if accumulates:
        earlier = values_for(rng, expected.shape[1:], semiring)
        both = np.stack(np.broadcast_arrays(earlier, expected)).reshape(2, expected.size)
        expected, earlier = brute_force("te->e", both, semiring=semiring).reshape(expected.shape), on(device, earlier)
    assert_close(contract(spec, *[on(device, x) for x in arrays], semiring=semiring, accumulate=earlier), expected)


@pytest.mark.parametrize("semiring", [*TROPICAL, "log"])
@settings(max_examples=25)
@given(generators, st.sampled_from(["float32", "float64"]), st.sampled_from([[], [-INF], [INF], [INF, -INF, np.nan]]))
def test_tiles_with_ties_infinities_and_nan(semiring, instruction_set, rng, dtype, oddities):
    m, n = rng.choice([1, 2, 7, 18, 33, 50], 2)
    k = rng.choice([1, 3, 40, 530])
    spec = rng.choice(["bik,bkj->bij", "bik,bkj->jib", "bik,bkj->ji"])
    arrays = [values_for(rng, shape, semiring, dtype, whole=True) for shape in ((2, m, k), (2, k, n))]
    for array in arrays:
        for oddity in oddities:
            array[tuple(rng.integers(array.shape))] = abs(oddity) if semiring == "max_product" else oddity
    expected = brute_force(spec, *[x.astype("float64") for x in arrays], semiring=semiring)
    operands = list(map(microtorch.from_numpy, arrays))
    assert_close(contract(spec, *operands, semiring=semiring), expected, 20 * np.finfo(dtype).eps)
    if semiring != "log":
        values, indices = contract(spec, *operands, semiring=semiring, return_indices=True)
        assert_close(values, expected, 0)
        assert_close(indices, first_winners(spec, *arrays, semiring=semiring), 0)


@pytest.mark.parametrize("semiring", SEMIRINGS)
@settings(max_examples=25)
@given(generators, st.sampled_from([1, 5, 64]))
def test_the_reference_form_in_small_blocks(semiring, rng, block):
    spec, shapes = "iab,bja->ji", [(3, 4, 5), (5, 2, 4)]
    arrays = [values_for(rng, shape, semiring, whole=True) for shape in shapes]
    if semiring != "boolean":
        arrays[0][rng.random(shapes[0]) < 0.03] = np.nan
    operands = list(map(microtorch.from_numpy, arrays))
    with computing(block, by_reference=True):
        assert_close(contract(spec, *operands, semiring=semiring), brute_force(spec, *arrays, semiring=semiring))
        if semiring in TROPICAL:
            indices = contract(spec, *operands, semiring=semiring, return_indices=True)[1]
            assert_close(indices, first_winners(spec, *arrays, semiring=semiring), 0)


@pytest.mark.parametrize("semiring", TROPICAL)
@settings(max_examples=40)
@given(generators, st.integers(1, 4))
def test_indices_of_many_operands_name_a_winning_term(semiring, device, rng, count):
    spec, shapes = random_problem(rng, count)
    arrays = [values_for(rng, shape, semiring, whole=True) for shape in shapes]
    values, indices = contract(spec, *[on(device, x) for x in arrays], semiring=semiring, return_indices=True)
    terms, kept = all_terms(spec, arrays, semiring)
    summed = np.moveaxis(indices.numpy(force=True).reshape(*values.shape, terms.ndim - kept), -1, 0)
    assert_close(values, terms[(*np.indices(values.shape), *summed)], 0)
    assert_close(values, brute_force(spec, *arrays, semiring=semiring), 0)


@pytest.mark.parametrize("semiring", DIFFERENTIABLE)
@settings(max_examples=12)
@given(generators, st.integers(1, 3))
def test_gradients(semiring, device, rng, count):
    spec, shapes = random_problem(rng, count, (0, *[1, 2, 2, 3] * 3), "abc")
    operands = [on(device, values_for(rng, shape, semiring), True) for shape in ((), *shapes)]

    def function(earlier, *x):
        return contract(spec, *x, semiring=semiring, accumulate=earlier)

    assert gradcheck(function, operands) and gradgradcheck(function, operands)


def test_third_derivatives_of_the_log_semiring():
    a, b = (microtorch.randn(shape, dtype=microtorch.float64, requires_grad=True) for shape in ((2, 3), (3, 2)))

    def gradient(a, b):
        return microtorch.autograd.grad(contract("ik,kj", a, b, semiring="log").sin().sum(), (a, b), create_graph=True)

    assert gradgradcheck(gradient, (a, b))


@pytest.mark.parametrize("scale", [1, 30, 1e4])
@pytest.mark.parametrize("size", [5, 48])
def test_log_is_stable_and_a_row_of_no_weight_has_no_gradient(scale, size, device):
    rng = np.random.default_rng(0)
    arrays = [(scale * rng.standard_normal((size, size))).astype("float32") for _ in range(2)]
    arrays[0][1], arrays[1][:, 2], arrays[1][0, 0] = -INF, -INF, -INF
    a, b = (on(device, x, True) for x in arrays)
    result = contract("ik,kj->ij", a, b, semiring="log")
    terms = all_terms("ik,kj->ij", [x.astype("float64") for x in arrays], "log")[0]
    expected = brute_force("ijk->ij", terms, semiring="log")
    assert_close(result, expected, 1e-6 * scale**0.5)
    seed = rng.standard_normal((size, size)).astype("float32")
    result.backward(on(device, seed))
    shares = seed[..., None] * np.exp(terms - np.where(expected == -INF, 0, expected)[..., None])
    assert_close(a.grad, shares.sum(1), 1e-5 * scale)
    assert_close(b.grad, shares.sum(0).T, 1e-5 * scale)
    assert not a.grad[1].any() and not b.grad[:, 2].any()


def test_accumulating_no_weight_has_no_gradient():
    x, earlier = (microtorch.full((2,), -INF, requires_grad=True) for _ in range(2))
    contract("i->", x, semiring="log", accumulate=earlier[0]).backward()
    assert x.grad.tolist() == earlier.grad.tolist() == [0, 0]


def test_the_gradient_goes_to_the_first_winner_and_accumulate_wins_ties():
    a = microtorch.tensor([[1.0, 3, 3], [2, 0, 1]], requires_grad=True)
    earlier = microtorch.tensor([0.0, 2], requires_grad=True)
    values, indices = contract("ik->i", a, semiring="max_plus", accumulate=earlier, return_indices=True)
    values.sum().backward()
    assert (values.tolist(), indices.tolist()) == ([3, 2], [1, -1])
    assert (a.grad.tolist(), earlier.grad.tolist()) == ([[0, 1, 0], [0, 0, 0]], [0, 1])


@pytest.mark.parametrize(("semiring", "zero"), [("min_plus", INF), ("max_plus", -INF), ("max_product", 0)])
def test_an_empty_reduction_gives_the_identity(semiring, zero):
    others = microtorch.full((2,), INF)
    values, indices = contract("k,i->i", microtorch.ones(0), others, semiring=semiring, return_indices=True)
    assert (values.tolist(), indices.tolist()) == ([zero] * 2, [-1] * 2)


@pytest.mark.parametrize("dtype", [microtorch.float16, microtorch.bfloat16])
def test_half_precision_is_rounded_once(dtype):
    a, b = microtorch.randn(5, 9).to(dtype), microtorch.randn(9, 4).to(dtype)
    expected = contract("ik,kj", a.float(), b.float(), semiring="log").to(dtype)
    result = contract("ik,kj", a, b, semiring="log")
    assert result.dtype == dtype and result.equal(expected)


@pytest.mark.parametrize("semiring", [*TROPICAL, "log"])
def test_any_thread_count_gives_the_same_bits(semiring):
    a, b = 300 * microtorch.rand(70, 600), 300 * microtorch.rand(600, 90)
    results = []
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        results.append(contract("ik,kj", a, b, semiring=semiring))
    assert results[0].equal(results[1])


@pytest.mark.parametrize("semiring", ["max_plus", "log"])
@pytest.mark.parametrize("by_reference", [False, True])
def test_memory_is_not_that_of_every_term(semiring, by_reference):
    rng = np.random.default_rng(0)
    a, b = (on("cpu", 300 * rng.standard_normal((160, 160)), True) for _ in range(2))
    tracemalloc.start()
    with computing(by_reference=by_reference):
        contract("ik,kj", a, b, semiring=semiring).sum().backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 160**3 * 8 / 3


@pytest.mark.parametrize(
    ("options", "operand", "kind", "pattern"),
    [
        ({"semiring": "tropical"}, [1.0], ValueError, "unknown semiring 'tropical'.*min_plus"),
        ({"semiring": "log", "return_indices": True}, [1.0], ValueError, "return_indices.*'log'"),
        ({"return_indices": True}, [1.0], ValueError, "return_indices.*'sum_product'"),
        ({"semiring": "max_product"}, [-1.0], ValueError, "negative.*operand 0"),
        ({"semiring": "max_product", "accumulate": -microtorch.ones(())}, [1.0], ValueError, "negative.*accumulate"),
        ({"semiring": "min_plus"}, [1], TypeError, "floating-point.*int64"),
        ({"semiring": "log"}, [1j], TypeError, "real.*complex64"),
        ({"semiring": "boolean"}, [1.0], TypeError, "'boolean' does not take.*float32"),
        ({"accumulate": microtorch.ones(2)}, [1.0], RuntimeError, r"accumulate.*\(2,\).*\(\)"),
        ({"accumulate": 1.0}, [1.0], TypeError, "accumulate must be a Tensor"),
    ],
)
def test_bad_arguments_are_named(options, operand, kind, pattern):
    with pytest.raises(kind, match=pattern):
        contract("i->", microtorch.tensor(operand), **options)
