"""Scatters that multiply or keep an extreme, at sizes that reach the kernel's vectors and threads."""

import numpy as np
import pytest

import microtorch as mt
from microtorch.autograd import gradcheck, gradgradcheck


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [1, 3, 37])
@pytest.mark.parametrize(("reduce", "ufunc"), [("prod", np.multiply), ("amax", np.maximum), ("amin", np.minimum)])
def test_the_kernel_matches_numpy_exactly(reduce, ufunc, width, dtype):
    rng = np.random.default_rng(0)
    start, source = (rng.normal(size=(n, width)).astype(dtype) for n in (2000, 9000))
    start[::97], source[::89] = np.nan, np.nan
    for columns in (1, width):  # an index for each row, and for each element
        index, expected = rng.integers(2000, size=(9000, columns)), start.copy()
        with np.errstate(invalid="ignore"):
            ufunc.at(expected, (index, np.arange(width)), source)
        found = mt.tensor(start).scatter_reduce(0, mt.tensor(index).expand(-1, width), mt.tensor(source), reduce)
        np.testing.assert_array_equal(found.numpy(), expected)


def test_a_product_with_zeros_has_both_its_gradients():
    index = mt.tensor([0, 0, 1, 1, 1, 2, 2, 2, 3])
    operands = [mt.tensor(each).double().requires_grad_() for each in ([2, 3, 4, 0], [2, 0, 0, 0, 5, 0, 0, 0, 3])]
    for check in (gradcheck, gradgradcheck):
        assert check(lambda start, source: start.scatter_reduce(0, index, source, "prod"), operands)


def test_ties_share_the_gradient_but_not_with_an_element_that_is_left_out():
    for include_self, share in (True, 2), (False, 3):
        start, source = mt.ones(1, requires_grad=True), mt.tensor([1.0, 0, 1], requires_grad=True)
        (6 * start.scatter_reduce(0, mt.zeros(3).long(), source, "amax", include_self=include_self)).backward()
        assert (start.grad.item(), source.grad.tolist()) == (share * include_self, [share, 0, share])


@pytest.mark.parametrize(("dtype", "byte"), [(mt.bfloat16, 255), (mt.float16, 253)])  # two of these read as a NaN
def test_adding_16_bit_floats_leaves_the_bytes_between_them(dtype, byte):
    raw, places = mt.full((64, 32), byte, dtype=mt.uint8), mt.arange(1024)
    scales = raw[:, :8].view(dtype).zero_()
    scales.index_put_((places % 64, places // 256), mt.ones(1024, dtype=dtype), accumulate=True)
    assert (scales == 4).all() and (raw[:, 8:] == byte).all()
