"""Broadcasting arithmetic."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote, result_type
from microtorch.core.shortcuts import Direct
from microtorch.core.tensor import Tensor
from microtorch.formulas import arithmetic as formulas, elementary, statistics
from microtorch.ops.arguments import Number, Operand, check_floating, check_real, narrowed, widened
from microtorch.ops.binding import BOUND, bind, method, op
from microtorch.ops.elementwise import complex_parts
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.primitives import primitive_of

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "ceil", "div", "floor", "floor_divide", "fmod", "frac", "lerp", "mul", "neg",
    "pow", "reciprocal", "remainder", "round", "sgn", "sign", "square", "sub", "true_divide", "trunc",
]  # fmt: skip

_add, _sub, _mul, _div = map(primitive_of, (formulas.add, formulas.sub, formulas.mul, formulas.div))
_neg, _abs, _sgn, _frac = map(primitive_of, (formulas.neg, formulas.absolute, formulas.sgn, formulas.frac))
_trunc, _floor, _ceil, _round = map(primitive_of, (formulas.trunc, formulas.floor, formulas.ceil, formulas.round_))
_floor_divide, _remainder, _fmod = map(primitive_of, (formulas.floor_divide, formulas.remainder, formulas.fmod))
_addcmul, _addcdiv, _lerp = map(primitive_of, (formulas.addcmul, formulas.addcdiv, formulas.lerp))
_add_product, _sub_product = primitive_of(formulas.add_product, "Add"), primitive_of(formulas.sub_product, "Sub")
_pow = primitive_of(elementary.pow_)
REALS = (dtypes.INTEGER, dtypes.FLOATING)
SHORT_POWERS = {exponent: primitive_of(formula, "Pow") for exponent, formula in elementary.SHORT_POWERS.items()}


def _magnitude_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad * sgn(x)`, a part at a time, since NumPy's complex sign is slow."""
    size, slope = _complex_abs(x), primitive_of(statistics.euclidean_slope)
    size = where(size == 0, math.inf, size)
    return complex_parts.complex(slope(x.real, size, grad), slope(x.imag, size, grad))


# A formula's gradients hold for complex numbers only if it is holomorphic, which these two are not.
_complex_abs: Primitive = Primitive("ComplexAbs", formulas.absolute, name="Abs", x=_magnitude_gradient)
_complex_sgn: Primitive = Primitive(
    "ComplexSgn",
    formulas.sgn,
    name="Sgn",
    x=lambda grad, x, result: where(x == 0, 0, (grad - result * result * grad.conj()) / (2 * x.abs())),
)


def _factor(op: str, alpha: Operand, dtype: dtypes.dtype) -> Any:
    """A factor that must not change the op's dtype."""
    if not dtypes.can_cast(result_type(alpha), dtype) and not (dtype is dtypes.bool_ and isinstance(alpha, int)):
        raise RuntimeError(f"{op}: a factor of {alpha!r} does not suit operands of {dtype}")
    return bool(alpha) if dtype is dtypes.bool_ else alpha


def scaled(op: str, other: Any, alpha: Operand, dtype: dtypes.dtype) -> Any:
    """`other * alpha`, for a factor that must not change the op's dtype."""
    return other * _factor(op, alpha, dtype)


def _add_scaled(op: str, input: Operand, other: Operand, alpha: Operand, sign: int) -> Tensor:
    a, b = promote(op, input, other, wide_scalars=True)
    if alpha == 1:
        return _add(a, b) if sign > 0 else _sub(a, b)
    dtype = result_type(input, other)
    if isinstance(b, Tensor) and dtype.is_floating_point and type(alpha) in (int, float):
        return (_add_product if sign > 0 else _sub_product)(a, b, alpha)
    return (_add if sign > 0 else _sub)(a, scaled(op, b, alpha, dtype))


Op = TypeVar("Op")


def _or_factor_first(name: str, operands: int) -> Callable[[Op], Op]:
    """Also take the factor before the other operands, as in `x.add_(0.1, y)`, which older optimisers write."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def either(*args: Any, **options: Any) -> Tensor:
            if len(args) > operands and not isinstance(args[1], Tensor) and isinstance(args[2], Tensor):
                return function(args[0], *args[2:], **{name: args[1]}, **options)
            return function(*args, **options)

        return either

    return decorate


@op(in_place=True, operator="add", direct=Direct(_add, _add_product, categories=REALS))
@_or_factor_first("alpha", 2)
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Return `input + alpha * other`."""
    return _add_scaled("add", input, other, alpha, 1)


@op("subtract", in_place=True, operator="sub", direct=Direct(_sub, _sub_product, categories=REALS))
@_or_factor_first("alpha", 2)
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Return `input - alpha * other`."""
    return _add_scaled("sub", input, other, alpha, -1)


@op("multiply", in_place=True, operator="mul", direct=Direct(_mul, categories=(*REALS, dtypes.COMPLEX)))
def mul(input: Operand, other: Operand) -> Tensor:
    """Return `input * other`."""
    return _mul(*promote("mul", input, other, wide_scalars=True))


def _refuse_zeros(backend: Backend, divisors: Array) -> None:
    if not divisors.all():
        raise ValueError(BY_ZERO)


BY_ZERO = "ZeroDivisionError in integer division"
_check_divisors = Primitive("CheckDivisors", _refuse_zeros, labelled=True, inspects=True)


def _for_rounding(op: str, input: Operand, other: Operand) -> tuple[Any, ...]:
    check_real(op, input, other)
    a, b = promote(op, input, other, wide_scalars=True)
    if not result_type(a, b).is_floating_point:
        if isinstance(b, Tensor):
            _check_divisors(op, b)
        elif not b:
            raise RuntimeError(f"{op}: {BY_ZERO}")
    return a, b


@op("divide", in_place=True, operator="truediv", direct=Direct(_div))
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """Return `input / other`, rounded to a whole number if `rounding_mode` is "floor" or "trunc"."""
    if rounding_mode is None:
        return _div(*promote("div", input, other, floating=True, wide_scalars=True))
    if rounding_mode not in ("floor", "trunc"):
        raise RuntimeError(f"div: rounding_mode must be None, 'floor' or 'trunc', not {rounding_mode!r}")
    a, b = _for_rounding("div", input, other)
    if rounding_mode == "floor":
        return _floor_divide(a, b)
    return _trunc(_div(a, b)) if result_type(a, b).is_floating_point else _floor_divide(a - _fmod(a, b), b)


@op(in_place=True, direct=Direct(_div))
def true_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`."""
    return div(input, other)


@op(in_place=True, operator="floordiv", direct=Direct(_floor_divide))
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`, rounded down."""
    return _floor_divide(*_for_rounding("floor_divide", input, other))


@op(in_place=True, operator="mod", direct=Direct(_remainder))
def remainder(input: Operand, other: Operand) -> Tensor:
    """Return the remainder of `input / other`, with the sign of `other`."""
    return _remainder(*_for_rounding("remainder", input, other))


@op(in_place=True, direct=Direct(_fmod))
def fmod(input: Operand, other: Operand) -> Tensor:
    """Return the remainder of `input / other`, with the sign of `input`."""
    return _fmod(*_for_rounding("fmod", input, other))


@op(in_place=True, operator="pow")
def pow(input: Operand, exponent: Operand) -> Tensor:
    """Return `input ** exponent`."""
    a, b = promote("pow", input, exponent, wide_scalars=True)
    if not isinstance(b, Tensor | complex) and b in SHORT_POWERS and (b == 2 or a.dtype.is_floating_point):
        return SHORT_POWERS[b](a)
    if isinstance(b, Tensor) and dtypes.can_cast(b.dtype, dtypes.int64) and b.dtype.is_signed:
        # NumPy refuses negative integer powers. They round to zero, unless the base is 1 or -1.
        return where((b < 0) & (abs(a) != 1 if isinstance(a, Tensor) else a not in (1, -1)), 0, _pow(a, b.abs()))
    return _pow(a, b)


@op("negative", in_place=True, direct=Direct(_neg, categories=REALS))
def neg(input: Tensor) -> Tensor:
    """Return `-input`."""
    return _neg(input)


@op("absolute", in_place=True, direct=Direct(_abs, categories=REALS))
def abs(input: Tensor) -> Tensor:
    """Return each element's magnitude."""
    return _complex_abs(input) if input.dtype.is_complex else _abs(input)


@op(in_place=True, direct=Direct(_sgn))
def sgn(input: Tensor) -> Tensor:
    """Return each element divided by its magnitude, or zero where that is zero."""
    if input.dtype is dtypes.bool_:
        return input.clone()
    return _complex_sgn(input) if input.dtype.is_complex else _sgn(input)


@op(in_place=True, direct=Direct(_sgn))
def sign(input: Tensor) -> Tensor:
    """Return -1, 0 or 1 for each real element."""
    check_real("sign", input)
    return sgn(input)


@op(in_place=True, direct=Direct(SHORT_POWERS[2]))
def square(input: Tensor) -> Tensor:
    """Return `input ** 2`."""
    return pow(input, 2)


@op(in_place=True)
def reciprocal(input: Tensor) -> Tensor:
    """Return `1 / input`."""
    return _div(*promote("reciprocal", 1, input, floating=True, wide_scalars=True))


def _with_factor(op: str, primitive: Primitive, value: Operand, *tensors: Tensor) -> Tensor:
    dtype = result_type(*tensors)
    return primitive(*promote(op, *tensors, _factor(op, value, dtype), wide_scalars=True))


@op(in_place=True, direct=Direct(_addcmul))
@_or_factor_first("value", 3)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """Return `input + value * tensor1 * tensor2`."""
    return _with_factor("addcmul", _addcmul, value, *promote("addcmul", input, tensor1, tensor2))


@op(in_place=True, direct=Direct(_addcdiv))
@_or_factor_first("value", 3)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """Return `input + value * tensor1 / tensor2`."""
    return _with_factor("addcdiv", _addcdiv, value, *promote("addcdiv", input, tensor1, tensor2, floating=True))


@op(in_place=True, direct=Direct(_lerp))
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Return `input + weight * (end - input)`, from the nearer end, so that both ends are exact."""
    return _lerp(*promote("lerp", input, end, weight, wide_scalars=True))


def _whole(primitive: Primitive, input: Tensor) -> Tensor:
    check_real(primitive.name.lower(), input)
    return primitive(input) if input.dtype.is_floating_point else input.clone()


@op("fix", in_place=True, direct=Direct(_trunc))
def trunc(input: Tensor) -> Tensor:
    """Round towards zero."""
    return _whole(_trunc, input)


@op(in_place=True, direct=Direct(_floor))
def floor(input: Tensor) -> Tensor:
    """Round down."""
    return _whole(_floor, input)


@op(in_place=True, direct=Direct(_ceil))
def ceil(input: Tensor) -> Tensor:
    """Round up."""
    return _whole(_ceil, input)


@op(in_place=True, direct=Direct(_round))
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to the nearest number with this many decimals. A tie goes to the even one."""
    if not decimals:
        return _whole(_round, input)
    check_floating("round", input)
    wide, scale = widened(input), 10.0 ** max(decimals, -decimals)
    return narrowed(_round(wide * scale) / scale if decimals > 0 else _round(wide / scale) * scale, input)


@op(in_place=True, direct=Direct(_frac))
def frac(input: Tensor) -> Tensor:
    """Return what `trunc` takes away."""
    check_floating("frac", input)
    return _frac(input)


@method
def __pos__(self: Tensor) -> Tensor:
    return self


bind("__neg__", BOUND["neg"])
bind("__abs__", BOUND["abs"])
