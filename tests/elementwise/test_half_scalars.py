"""16-bit floats beside Python numbers and tensors without dimensions."""

import operator

import pytest

import microtorch as mt

pytestmark = pytest.mark.parametrize("dtype", [mt.float16, mt.bfloat16])
SCALARS = [float, mt.tensor, lambda x: mt.tensor(x, dtype=mt.float64)]


@pytest.mark.parametrize("number", [0.1, 0.3, -1e-3, 2049])
@pytest.mark.parametrize("scalar", SCALARS)
def test_a_scalar_equals_the_tensor_that_was_filled_with_it(dtype, device, number, scalar):
    x, y = mt.full((1,), number, dtype=dtype, device=device), scalar(float(number))
    assert [bool(test(x, y)) for test in (mt.eq, mt.le, mt.ge, mt.ne, mt.lt, mt.gt)] == [True] * 3 + [False] * 3
    assert y == x and y in x and mt.isin(x, mt.as_tensor(y).to(x)) and mt.isin(x, float(y))
    assert mt.searchsorted(x, float(y)) == 0 and mt.searchsorted(x, float(y), right=True) == 1


@pytest.mark.parametrize("number", [0.1, 0.3])
@pytest.mark.parametrize("bound", ["min", "max"])
def test_clamp_has_a_gradient_at_its_bound(dtype, device, number, bound):
    x = mt.full((20,), number, dtype=dtype, device=device, requires_grad=True)
    x.clamp(**{bound: number}).sum().backward()
    assert x.grad.tolist() == [1] * 20


@pytest.mark.parametrize("scalar", [*SCALARS, lambda x: mt.tensor(int(x))])
@pytest.mark.parametrize(
    "function, value",
    [
        (operator.truediv, 1000),
        (operator.itruediv, 1000),
        (lambda x, y: y / x, 1000),
        (operator.mul, 2**-10),
        (lambda x, y: y * x, 2**-10),
        (operator.imul, 2**-10),
        (operator.add, -(2**15)),
        (lambda x, y: y - x, 2**15),
        (operator.floordiv, -(2**15)),
    ],
)
def test_arithmetic_rounds_only_its_result(dtype, device, scalar, function, value):
    result = function(mt.tensor([value], dtype=dtype, device=device), scalar(70001.0))
    assert result.dtype is dtype and result.item() == mt.tensor(function(value, 70001.0)).to(dtype).item()


def test_factors_and_weights_are_not_rounded_first(dtype, device):
    small, large = mt.full((1,), 2**-10, dtype=dtype, device=device), mt.tensor(70001.0)
    zero, wanted = small * 0, mt.tensor(70001 / 1024).to(dtype).item()
    assert zero.add(small, alpha=70001).item() == zero.add(small, alpha=large).item() == wanted
    assert (
        zero.addcmul(small, zero + 1, value=large).item() == zero.addcdiv(small, zero + 1, value=70001).item() == wanted
    )
    assert zero.lerp(small, large).item() == wanted


def test_a_gradient_divides_by_the_whole_scalar(dtype, device):
    x = mt.ones(1, dtype=dtype, device=device, requires_grad=True)
    (x / mt.tensor(70000)).backward(mt.full_like(x, 1000))
    assert x.grad.item() == mt.tensor(1000 / 70000).to(dtype).item()
