"""Broadcasting arithmetic."""

import functools
from typing import Any

from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote, result_type
from microtorch.core.tensor import Tensor
from microtorch.formulas import Formula, arithmetic as formulas, elementary
from microtorch.ops.arguments import Number, Operand, check_floating, check_real, narrowed, widened
from microtorch.ops.binding import BOUND, bind, bind_operator, method, op
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.elementwise.primitives import in_place, primitive_of
from microtorch.ops.moving.mutation import is_recorded

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "ceil", "div", "floor", "floor_divide", "fmod", "frac", "lerp", "mul", "neg",
    "pow", "reciprocal", "remainder", "round", "sgn", "sign", "square", "sub", "true_divide", "trunc",
]  # fmt: skip

_add, _sub, _mul, _div = map(primitive_of, (formulas.add, formulas.sub, formulas.mul, formulas.div))
_neg, _abs, _sgn, _frac = map(primitive_of, (formulas.neg, formulas.absolute, formulas.sgn, formulas.frac))
_trunc, _floor, _ceil, _round = map(primitive_of, (formulas.trunc, formulas.floor, formulas.ceil, formulas.round_))
_floor_divide, _remainder, _fmod = map(primitive_of, (formulas.floor_divide, formulas.remainder, formulas.fmod))
_addcmul, _addcdiv, _lerp = map(primitive_of, (formulas.addcmul, formulas.addcdiv, formulas.lerp))
_add_product = primitive_of(formulas.add_product, "Add")
_pow = primitive_of(elementary.pow_)
SHORT_POWERS = {exponent: primitive_of(formula, "Pow") for exponent, formula in elementary.SHORT_POWERS.items()}

# A formula's gradients hold for complex numbers only if it is holomorphic, which these two are not.
_complex_abs = Primitive("ComplexAbs", formulas.absolute, name="Abs", x=lambda grad, x: grad * _complex_sgn(x))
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
        return _add_product(a, b, sign * alpha)
    return (_add if sign > 0 else _sub)(a, scaled(op, b, alpha, dtype))


@op(in_place=True, operator="add")
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Return `input + alpha * other`."""
    return _add_scaled("add", input, other, alpha, 1)


@op("subtract", in_place=True, operator="sub")
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Return `input - alpha * other`."""
    return _add_scaled("sub", input, other, alpha, -1)


@op("multiply", in_place=True, operator="mul")
def mul(input: Operand, other: Operand) -> Tensor:
    """Return `input * other`."""
    return _mul(*promote("mul", input, other, wide_scalars=True))


def _for_rounding(op: str, input: Operand, other: Operand) -> tuple[Any, ...]:
    check_real(op, input, other)
    a, b = promote(op, input, other, wide_scalars=True)
    if not result_type(a, b).is_floating_point and ((b == 0).any() if isinstance(b, Tensor) else b == 0):
        raise RuntimeError(f"{op}: ZeroDivisionError in integer division")
    return a, b


@op("divide", in_place=True, operator="truediv")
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


@op(in_place=True)
def true_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`."""
    return div(input, other)


@op(in_place=True, operator="floordiv")
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """Return `input / other`, rounded down."""
    return _floor_divide(*_for_rounding("floor_divide", input, other))


@op(in_place=True, operator="mod")
def remainder(input: Operand, other: Operand) -> Tensor:
    """Return the remainder of `input / other`, with the sign of `other`."""
    return _remainder(*_for_rounding("remainder", input, other))


@op(in_place=True)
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
        return where((b < 0) & (a != 1) & (a != -1), 0, _pow(a, b.abs()))
    return _pow(a, b)


@op("negative", in_place=True)
def neg(input: Tensor) -> Tensor:
    """Return `-input`."""
    return _neg(input)


@op("absolute", in_place=True)
def abs(input: Tensor) -> Tensor:
    """Return each element's magnitude."""
    return _complex_abs(input) if input.dtype.is_complex else _abs(input)


@op(in_place=True)
def sgn(input: Tensor) -> Tensor:
    """Return each element divided by its magnitude, or zero where that is zero."""
    if input.dtype is dtypes.bool_:
        return input.clone()
    return _complex_sgn(input) if input.dtype.is_complex else _sgn(input)


@op(in_place=True)
def sign(input: Tensor) -> Tensor:
    """Return -1, 0 or 1 for each real element."""
    check_real("sign", input)
    return sgn(input)


@op(in_place=True)
def square(input: Tensor) -> Tensor:
    """Return `input ** 2`."""
    return pow(input, 2)


@op(in_place=True)
def reciprocal(input: Tensor) -> Tensor:
    """Return `1 / input`."""
    return div(1, input)


def _with_factor(op: str, primitive: Primitive, value: Operand, *tensors: Tensor) -> Tensor:
    dtype = result_type(*tensors)
    return primitive(*promote(op, *tensors, _factor(op, value, dtype), wide_scalars=True))


@op(in_place=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """Return `input + value * tensor1 * tensor2`."""
    return _with_factor("addcmul", _addcmul, value, *promote("addcmul", input, tensor1, tensor2))


@op(in_place=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """Return `input + value * tensor1 / tensor2`."""
    return _with_factor("addcdiv", _addcdiv, value, *promote("addcdiv", input, tensor1, tensor2, floating=True))


@op(in_place=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Return `input + weight * (end - input)`, from the nearer end, so that both ends are exact."""
    return _lerp(*promote("lerp", input, end, weight, wide_scalars=True))


def _whole(primitive: Primitive, input: Tensor) -> Tensor:
    check_real(primitive.name.lower(), input)
    return primitive(input) if input.dtype.is_floating_point else input.clone()


@op("fix", in_place=True)
def trunc(input: Tensor) -> Tensor:
    """Round towards zero."""
    return _whole(_trunc, input)


@op(in_place=True)
def floor(input: Tensor) -> Tensor:
    """Round down."""
    return _whole(_floor, input)


@op(in_place=True)
def ceil(input: Tensor) -> Tensor:
    """Round up."""
    return _whole(_ceil, input)


@op(in_place=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Round to the nearest number with this many decimals. A tie goes to the even one."""
    if not decimals:
        return _whole(_round, input)
    check_floating("round", input)
    wide, scale = widened(input), 10.0 ** max(decimals, -decimals)
    return narrowed(_round(wide * scale) / scale if decimals > 0 else _round(wide / scale) * scale, input)


@op(in_place=True)
def frac(input: Tensor) -> Tensor:
    """Return what `trunc` takes away."""
    check_floating("frac", input)
    return _frac(input)


@method
def __pos__(self: Tensor) -> Tensor:
    return self


def _without_temporary(formula: Formula, operator: str) -> None:
    """Let `x += y` and its like write straight into `x` when there is nothing to record or convert."""
    name, general, primitive = formula.name, BOUND[f"{formula.name}_"], in_place(formula)

    @functools.wraps(general)
    def change(self: Tensor, other: Operand, **options: Any) -> Tensor:
        if isinstance(other, Tensor):
            alike = other.dtype is self.dtype and other._shape == self._shape and other._backend is self._backend
            alike = alike and other.layout is layout.strided
        else:
            alike = type(other) in (int, float)
        plain = self.dtype.is_floating_point and self.layout is layout.strided
        if options or not alike or not plain or is_recorded(self, other):
            return general(self, other, **options)
        primitive(general.__name__, self, other)
        return self

    bind(f"{name}_", change)
    bind_operator(operator, BOUND[name], change)


bind("__neg__", BOUND["neg"])
bind("__abs__", BOUND["abs"])
for _operator, _primitive in (("add", _add), ("sub", _sub), ("mul", _mul), ("truediv", _div)):
    assert _primitive.formula is not None
    _without_temporary(_primitive.formula, _operator)
    bind(f"__{_operator}__", _primitive.as_operator(BOUND[f"__{_operator}__"]))
