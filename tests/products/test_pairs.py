"""The tile for the AVX-512 BF16 instructions: through its emulation, and for real where the processor has them."""

import shutil
import subprocess

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import microtorch
from microtorch import fused
from microtorch._kernels import runtime
from microtorch._kernels.products import dense
from microtorch.backends import CPU
from products.test_gemm import LAYOUTS, assert_product, operand, seeds, wide

sides = st.one_of(st.integers(16, 40), st.sampled_from([64, 65, 100]))


@pytest.fixture
def pairs(instruction_set):
    """Emulated, except where the instruction itself is in use."""
    dense.emulate_pairs(not dense.has_pairs())
    yield
    dense.emulate_pairs(False)


def rounded(x):
    return x.to(microtorch.bfloat16).double()


@settings(max_examples=40)
@given(sides, sides, st.one_of(sides, st.just(531), st.just(1100)), st.tuples(*[st.sampled_from(LAYOUTS)] * 2), seeds)
def test_bfloat16_products_in_any_layout_and_at_any_thread_count(pairs, m, n, k, layouts, seed):
    rng = np.random.default_rng(seed)
    a, b, c = map(operand, [rng] * 3, [(m, k), (k, n), (n,)], ["bfloat16"] * 3, [*layouts, "rows"])
    results = []
    for threads in (1, 3):
        microtorch.set_num_threads(threads)
        results.append(CPU.matmul(a, b, addend=c))
    magnitude = np.abs(wide(a)) @ np.abs(wide(b)) + np.abs(wide(c))
    assert_product(results[0], wide(a) @ wide(b) + wide(c), magnitude, "bfloat16")
    assert results[0].tobytes() == results[1].tobytes()


def test_a_sum_over_several_axes(pairs):
    rng = np.random.default_rng(0)
    a, b = operand(rng, (5, 20, 7), "bfloat16"), operand(rng, (5, 7, 30), "bfloat16")
    expected, magnitude = (wide(a) @ wide(b)).sum(0), (np.abs(wide(a)) @ np.abs(wide(b))).sum(0)
    assert_product(CPU.matmul(a, b, batch=()), expected, magnitude, "bfloat16")


def first_of_product(row, column):
    """A dot product, taken as one element of a product that is large enough for pairs."""
    a, b = np.zeros((16, 17), ml_dtypes.bfloat16), np.zeros((17, 16), ml_dtypes.bfloat16)
    a[0, : len(row)], b[: len(column), 0] = row, column
    return float(CPU.matmul(a, b)[0, 0])


def test_a_pair_is_summed_as_the_instruction_sums_it(pairs):
    assert first_of_product([0, 2.0**30, 1, -(2.0**30)], [1] * 4) == 1  # the later step of a pair comes first
    assert first_of_product([2.0**-130], [2.0**100]) == 0  # a denormal factor counts as zero
    assert first_of_product([2.0**-100], [2.0**-30]) == 0  # and a denormal sum becomes zero
    assert first_of_product([0] * 16 + [np.inf], [0] * 16 + [-2]) == -np.inf  # an odd step's partner adds nothing
    assert np.isnan(first_of_product([0], [np.inf]))


@pytest.mark.parametrize("dtype", [microtorch.float32, microtorch.float16])
@pytest.mark.parametrize("k", [33, 600])
def test_math_mode_rounds_the_factors(pairs, dtype, k):
    x, w, bias = microtorch.randn(2, 20, k).to(dtype), microtorch.randn(k, 70).to(dtype), microtorch.randn(70)
    for mode, seen in (("bf16", rounded), ("any", rounded), ("strict", microtorch.Tensor.double)):
        expected = (seen(x) @ seen(w) + bias).relu().float()
        options = {"post_ops": ["relu"], "math_mode": mode, "dtype": "float32"}
        plan = fused.Plan(fused.Spec((..., k), dtype), w, bias, **options)
        for result in (fused.matmul(x, w, bias, **options), plan(x), plan(x)):
            assert result.allclose(expected, atol=2e-4)


def test_a_plan_keeps_bfloat16_weights_in_pairs(pairs):
    x, w = (microtorch.randn(shape).bfloat16() for shape in [(3, 2, 601), (3, 601, 37)])
    plan = fused.Plan(fused.Spec(x.shape, x.dtype), w, dtype="float32")
    assert plan(x).allclose((x.double() @ w.double()).float(), atol=2e-4)


@pytest.mark.skipif(runtime.INSTRUCTION_SETS[0] != "sse2" or not shutil.which("objdump"), reason="needs x86 objdump")
def test_the_real_tiles_hold_the_instruction():
    listing = subprocess.run(["objdump", "-d", dense.__file__], capture_output=True, text=True, check=True).stdout
    assert listing.count("vdpbf16ps") >= sum(rows * vectors for rows in range(1, 7) for vectors in range(1, 5))
