"""Formulas and casts on integers, booleans and complex numbers, which run NumPy's loops on our threads."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from products.test_gemm import seeds
from reducing.test_sums_and_softmax import at_each_thread_count

import microtorch as mt
from microtorch._kernels.elementwise import loops
from microtorch.backends import CPU
from microtorch.formulas import TABLE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")
WHOLE = ["uint8", "int8", "int16", "int32", "int64"]
TYPES = ["bool", *WHOLE, "float32", "float64", "complex64", "complex128"]
shapes = st.sampled_from([(), (0, 3), (1,), (7,), (5, 3), (2, 3, 41), (70_001,), (30_000, 3), (300, 310)])
VIEWS = [
    lambda x: x,
    lambda x: np.array(x, order="F"),
    lambda x: np.flip(x.repeat(2).reshape(*x.shape, 2))[..., 0],
    lambda x: np.broadcast_to(x[:1], x.shape) if x.ndim else x,
    lambda x: x[..., :1] if x.ndim else x,
]
views = st.sampled_from(VIEWS)
CASES = [
    *((name, dtype) for name in ("add", "mul", "pow", "floor_divide", "lt", "bitwise_left_shift") for dtype in WHOLE),
    *((name, "bool") for name in ("bitwise_and", "bitwise_xor", "eq", "maximum")),
    *((name, dtype) for name in ("mul", "div", "ne") for dtype in ("complex64", "complex128")),
]


def drawn(rng, shape, dtype):
    values = rng.integers(0, 2 if dtype == "bool" else 100, shape)
    return np.asarray(values + 1j * rng.normal(size=shape) if "complex" in dtype else values).astype(dtype)


@settings(max_examples=400)
@given(st.sampled_from(CASES), shapes, views, views, seeds)
def test_a_loop_gives_numpys_results_in_any_layout_at_any_thread_count(case, shape, left, right, seed):
    (name, dtype), rng = case, np.random.default_rng(seed)
    function = getattr(np, TABLE[name].numpy)
    a, b = left(drawn(rng, shape, dtype)), right(drawn(rng, shape, dtype))
    b = drawn(rng, (), dtype).item() if seed % 4 == 0 else b
    prepare, expected = loops.UfuncLoop(function, 1), np.asarray(function(a, b))
    result = at_each_thread_count(lambda: prepare(a, b).run())
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert np.allclose(result, expected, 1e-6) if "complex" in dtype else (result == expected).all()
    out = np.zeros((*result.shape, 2), result.dtype)
    prepare(a, b, out=out[..., 1]).run()
    assert not out[..., 0].any() and np.allclose(out[..., 1], result, 1e-6)


@settings(max_examples=100)
@given(st.sampled_from(["bool", *WHOLE, "complex128"]), shapes, views, views, seeds)
def test_where_takes_any_size_of_element(dtype, shape, left, right, seed):
    rng = np.random.default_rng(seed)
    mask, a = left(drawn(rng, shape, "bool")), right(drawn(rng, shape, dtype))
    for b in (drawn(rng, shape, dtype), drawn(rng, (), dtype).item()):
        np.testing.assert_array_equal(loops.where(mask, a, b).run(), np.where(mask, a, b), strict=True)


@pytest.mark.parametrize("source", [*TYPES, "float16", "bfloat16"])
def test_casts_are_numpys(instruction_set, source):
    x = (drawn(np.random.default_rng(0), (70, 1001), source if "complex" in source else "int64") / 3).astype(source)
    for target in TYPES:
        for view in VIEWS[:4]:
            np.testing.assert_array_equal(CPU.cast(view(x), np.dtype(target)), view(x).astype(target), strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_every_float_but_zero_is_true(instruction_set, dtype):
    x = np.resize([0.0, -0.0, np.nan, 1e-30, -np.inf, 1e-320], 5003).astype(dtype)
    assert (CPU.cast(x, np.dtype(bool)).view("u1") == (x.astype(float) != 0)).all()


def test_numbers_that_do_not_fit_are_left_to_numpy():
    x = mt.tensor([1, 2], dtype=mt.int8)
    assert (x < 1000).all() and (x != -1000).all()
    with pytest.raises(RuntimeError, match="1000"):
        x + 1000
    with pytest.raises(RuntimeError, match="negative"):
        x**-1


def test_a_result_may_overlap_its_operands():
    x = np.arange(100_000)
    CPU.add(x[:-1], x[1:], out=x[1:])
    assert (x[1:] == np.arange(1, 199_999, 2)).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hypot_neither_overflows_nor_vanishes(dtype):
    info = np.finfo(dtype)
    sides = np.geomspace(info.tiny, info.max / 2, 301, dtype=dtype)
    found = mt.hypot(mt.tensor(sides)[:, None], mt.tensor(-sides))
    np.testing.assert_allclose(found.numpy(), np.hypot(sides[:, None], sides), 2 * info.eps)
