"""`einsum` against NumPy's, and the plans and routes behind it."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch.autograd import gradcheck, gradgradcheck
from microtorch.contraction import explain
from microtorch.contraction.layout import lay_out
from microtorch.contraction.plan import plan_for
from products.brute_force import assert_close, on, random_problem, values_for

generators = st.integers(0, 2**32 - 1).map(np.random.default_rng)


@settings(max_examples=300)
@given(generators, st.integers(1, 5), st.sampled_from(["float64", "float32", "int32", "complex128"]), st.booleans())
def test_random_specs_match_numpy(device, rng, count, dtype, implicit):
    spec, shapes = random_problem(rng, count, (0, *[1, 2, 3, 5] * 3) if count > 2 else (1, 2, 7, 17))
    spec = spec.split("->")[0] if implicit else spec
    arrays = [values_for(rng, shape, dtype=dtype, whole=True) for shape in shapes]
    result = microtorch.einsum(spec, [on(device, array) for array in arrays])
    assert result.dtype == getattr(microtorch, dtype)
    assert_close(result, np.einsum(spec, *arrays), 0)


@settings(max_examples=60)
@given(generators)
def test_ellipses_broadcast_wherever_they_stand(rng):
    full, terms, arrays = rng.integers(1, 4, 3), [], []
    for labels in ("ij", "jk", "k"):
        covered = [n if rng.random() < 0.7 else 1 for n in full[rng.integers(0, 4) :]]
        at = rng.integers(0, len(labels) + 1)
        terms.append(f"{labels[:at]}...{labels[at:]}")
        arrays.append(values_for(rng, (*[2] * at, *covered, *[2] * (len(labels) - at))))
    spec = ",".join(terms) + rng.choice(["", "->i...", "->...ki", "->j...i"])
    assert_close(microtorch.einsum(spec, *map(microtorch.from_numpy, arrays)), np.einsum(spec, *arrays))


@settings(max_examples=40)
@given(generators, st.integers(1, 4))
def test_gradients_of_random_specs(rng, count):
    spec, shapes = random_problem(rng, count, (0, *[1, 2, 2] * 4))
    operands = [on("cpu", values_for(rng, shape), True) for shape in shapes]
    assert gradcheck(lambda *x: microtorch.einsum(spec, *x), operands)
    assert gradgradcheck(lambda *x: microtorch.einsum(spec, *x), operands)


@pytest.mark.parametrize(
    ("spec", "shapes", "route"),
    [
        ("bij,bjk->bik", [(3, 19, 40), (3, 40, 70)], "direct"),
        ("iab,abj->ij", [(7, 30, 40), (30, 40, 9)], "direct"),
        ("bi,bi->b", [(5, 300), (5, 300)], "direct"),
        ("iab,baj->ij", [(7, 30, 40), (40, 30, 9)], "strided"),
        ("aebf,dfce->abcd", [(5, 19, 7, 23), (9, 23, 6, 19)], "strided"),
        ("bqhd,bkhd->bhqk", [(2, 13, 3, 20), (2, 37, 3, 20)], "strided"),
        ("ib,ib->b", [(40, 9), (40, 9)], "elementwise"),
        ("i,j->ji", [(40,), (9,)], "elementwise"),
    ],
)
def test_each_route_is_taken_and_right(spec, shapes, route, instruction_set):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-4, 5, shape).astype("float32") for shape in shapes]
    operands = list(map(microtorch.from_numpy, arrays))
    assert [stage.route for stage in explain(spec, *operands).stages] == [route]
    assert_close(microtorch.einsum(spec, *operands), np.einsum(spec, *arrays), 0)


def test_a_strided_pair_copies_no_operand():
    a, b = microtorch.ones(4, 500, 3, 500), microtorch.ones(2, 500, 2, 500)
    tracemalloc.start()
    microtorch.einsum("aebf,dfce->abcd", a, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < b.numel()  # a quarter of its bytes


def test_the_cheap_order_is_chosen_and_shown():
    a, b, v = microtorch.ones(100, 200), microtorch.ones(200, 300), microtorch.ones(300)
    found = explain("ij,jk,k->i", a, b, v)
    assert [(stage.sources, stage.spec) for stage in found.stages] == [((1, 2), "jk,k->j"), ((0, 3), "ij,j->i")]
    assert found.cost == 200 * 300 + 100 * 200
    assert "1 x 200 x 1 x 300" in str(found) and "80,000" in str(found)


def test_a_long_chain():
    matrix = np.array([[0.9, 0.1], [0.4, 0.6]])
    arguments = [part for i in range(51) for part in (microtorch.from_numpy(matrix), [i, i + 1])]
    assert_close(microtorch.einsum(*arguments), np.linalg.matrix_power(matrix, 51))


def test_plans_are_cached_within_a_bound():
    for n in range(max(plan_for.cache_info().maxsize, lay_out.cache_info().maxsize) // 4 + 2):
        microtorch.einsum("i,i", *[microtorch.ones(1).expand(n)] * 2)
    assert plan_for.cache_info().currsize == plan_for.cache_info().maxsize
    misses = plan_for.cache_info().misses, lay_out.cache_info().misses
    microtorch.einsum("i,i", *[microtorch.zeros(1).expand(n)] * 2)
    assert misses == (plan_for.cache_info().misses, lay_out.cache_info().misses)


def test_rearranging_one_operand_gives_a_view():
    x = microtorch.zeros(3, 3)
    microtorch.einsum("ii->i", x).add_(1)
    assert x.equal(microtorch.eye(3))
    assert microtorch.einsum("...i->i", microtorch.ones(2, 3)).tolist() == [2, 2, 2]


def test_dtypes_promote():
    assert microtorch.einsum("i,i", microtorch.arange(3), microtorch.ones(3).double()).dtype == microtorch.float64


def test_opt_einsum_loads_when_there_is_an_order_to_choose(run_python):
    code = """
        import sys, microtorch
        x = microtorch.ones(2)
        microtorch.einsum("i,i", x, x)
        print("opt_einsum" in sys.modules)
        microtorch.einsum("i,i,i", x, x, x)
        print("opt_einsum" in sys.modules)
    """
    assert run_python(code).split() == ["False", "True"]
