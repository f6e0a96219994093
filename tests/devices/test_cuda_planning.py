"""cuBLAS calls planned from shapes and strides, carried out by a plain column-major GEMM on raw memory."""

import math

import numpy as np
import pytest
from cuda_host import OnHost
from hypothesis import given, settings, strategies as st

from microtorch.backends.cuda.planning import plan_matmul

SIZES = st.sampled_from([1, 2, 2, 3, 3, 4, 5] * 3 + [0])
SCALES = st.sampled_from([(1, 1), (2, 0), (-1, 3), (0.5, 1)])


def laid_out(draw, shape, dtype, writable=False):
    """Small whole numbers among NaNs, with axes that are permuted, spaced, reversed or repeated."""
    order = draw(st.permutations(range(len(shape)))) if draw(st.booleans()) else range(len(shape))
    steps = [draw(st.sampled_from([1] * 8 + [2, -1] + [0] * (not writable))) for _ in shape]
    room = [n * max(abs(step), 1) + draw(st.sampled_from([0, 0, 0, 1])) for n, step in zip(shape, steps)]
    memory = np.full([room[axis] for axis in order], np.nan, dtype).transpose(np.argsort(order).astype(int))
    view = memory[(*(slice(None, None, step or 1) for step in steps), ...)]
    view = view[(*(slice(n if step else min(n, 1)) for n, step in zip(shape, steps)), ...)]
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(-2, 3, (2, *view.shape))
    view[...] = values[0] + 1j * values[1] if np.dtype(dtype).kind == "c" else values[0]
    return (view, memory) if writable else np.broadcast_to(view, shape)


def thinned(draw, shape):
    shape = [n if draw(st.integers(0, 2)) else 1 for n in shape]
    return tuple(shape[1:] if shape[:1] == [1] and draw(st.booleans()) else shape)


def summed_to(array, shape):
    rank = max(array.ndim, len(shape))
    array, padded = array.reshape((1,) * (rank - array.ndim) + array.shape), (1,) * (rank - len(shape)) + shape
    return np.broadcast_to(array.sum(tuple(np.flatnonzero(np.equal(padded, 1))), keepdims=True), padded).reshape(shape)


@settings(max_examples=300)
@given(st.data(), st.lists(SIZES, max_size=5), st.sampled_from(["float32", "float64", "complex64"]), SCALES)
def test_any_contraction_is_one_call_and_writes_nothing_else(data, shape, dtype, scales):
    a, b = (laid_out(data.draw, thinned(data.draw, shape), dtype) for _ in range(2))
    out, memory = laid_out(data.draw, thinned(data.draw, shape), dtype, writable=True)
    addend = data.draw(st.sampled_from([None, out, laid_out(data.draw, thinned(data.draw, out.shape), dtype)]))
    expected = scales[0] * summed_to(np.asarray(a * b), out.shape) + (0 if addend is None else scales[1] * addend)
    backend = OnHost()
    backend.mul = np.multiply
    assert backend.contract(a, b, out, addend, *scales) is out
    np.testing.assert_array_equal(out, expected)
    assert np.isnan(memory).sum() == memory.size - out.size
    assert len(backend.launches) <= 1


@settings(max_examples=300)
@given(st.data(), st.lists(SIZES, max_size=3), st.tuples(SIZES, SIZES, SIZES), st.booleans(), st.booleans(), SCALES)
def test_any_product_matches_numpy(data, batch, sizes, trans_a, trans_b, scales):
    m, n, k = sizes
    a = laid_out(data.draw, thinned(data.draw, batch) + ((k, m) if trans_a else (m, k)), "float64")
    b = laid_out(data.draw, thinned(data.draw, batch) + ((n, k) if trans_b else (k, n)), "float64")
    expected = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
    kept = thinned(data.draw, expected.shape[:-2]) if data.draw(st.booleans()) else None
    expected = expected if kept is None else summed_to(expected, (*kept, m, n))
    addend = laid_out(data.draw, thinned(data.draw, expected.shape), "float64")
    backend = OnHost()
    backend.mul = np.multiply
    result = backend.matmul(a, b, trans_a, trans_b, kept, addend, *scales)
    np.testing.assert_array_equal(result, scales[0] * expected + scales[1] * addend, strict=True)


def planned(a, b, trans_a=False, trans_b=False, batch=None):
    a, b = (np.empty(x, "float32") if isinstance(x, tuple) else x for x in (a, b))
    return plan_matmul(4, (a.shape, a.strides), (b.shape, b.strides), trans_a, trans_b, batch)[1]


@pytest.mark.parametrize(
    "arguments, sizes",
    [
        (((7, 5), (5, 3)), (3, 7, 5, 1)),
        (((5, 7), (3, 5), True, True), (3, 7, 5, 1)),
        ((np.empty((9, 9), "float32")[:5, :7].T, (5, 3)), (3, 7, 5, 1)),
        (((4, 7, 5), (3, 5), False, True), (3, 28, 5, 1)),  # a linear layer: the batch joins the rows
        (((4, 7, 3), (4, 7, 5), True, False, ()), (5, 3, 28, 1)),  # its weight's gradient: the batch joins the sum
        (((7, 5), (4, 5, 3)), (3, 7, 5, 4)),
        (((2, 4, 7, 5), (2, 4, 3, 5), False, True), (3, 7, 5, 8)),
        (((2, 4, 7, 3), (2, 4, 7, 5), True, False, (2, 1)), (5, 3, 28, 2)),
    ],
)
def test_common_layouts_need_no_copy(arguments, sizes):
    call, copies = planned(*arguments)
    assert (call.m, call.n, call.k, call.batch) == sizes
    assert copies == (None, None, None)


def test_a_broadcast_gradient_copies_at_most_its_operands():
    call, copies = planned((50, 40, 2), (50, 30, 2), False, True, ())
    assert (call.k, call.batch) == (100, 1)
    assert [copy and math.prod(copy[0]) for copy in copies] == [4000, 3000, None]


def test_the_result_is_not_read_when_beta_is_zero():
    ones = np.ones((1, 1, 1))
    assert OnHost().matmul(ones, ones, addend=np.full((1, 1, 1), np.nan), beta=0) == 1


@pytest.mark.parametrize(
    "shapes, pattern",
    [([(2, 3), (4, 2)], "3 and 4"), ([(2, 1, 1), (3, 1, 1)], "2 and 3"), ([(2, 2), (2, 2), (3,)], r"\(3,\)")],
)
def test_shapes_that_do_not_fit_are_refused_before_any_call(shapes, pattern):
    a, b, *addend = map(np.ones, shapes)
    with pytest.raises(ValueError, match=pattern):
        OnHost().matmul(a, b, False, False, None, *addend)
