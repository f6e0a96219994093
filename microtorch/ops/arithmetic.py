"""Broadcasting arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.attributes import layout
from microtorch.core.computing import compute
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote, result_type
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import Number, Operand, check_floating, check_real, narrowed, widened
from microtorch.ops.binding import BOUND, bind, bind_operator, method, op
from microtorch.ops.comparison import where
from microtorch.ops.mutation import check_writable, is_recorded, observers

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "ceil", "div", "floor", "floor_divide", "fmod", "frac", "lerp", "mul", "neg",
    "pow", "reciprocal", "remainder", "round", "sgn", "sign", "square", "sub", "true_divide", "trunc",
]  # fmt: skip


def conjugate(x: Any) -> Any:
    """A complex gradient is the conjugate of the derivative, times the incoming one."""
    if isinstance(x, Tensor):
        return x.conj() if x.dtype.is_complex else x
    return x.conjugate()


def _zeros_like(grad: Tensor) -> Tensor:
    """The gradient of a step function, even where `grad` is infinite."""
    return _zeros(grad)


_zeros = Primitive("Zeros", lambda backend, x: backend.xp.zeros(x.shape, x.dtype), x=_zeros_like)
_add = Primitive("Add", "add(a, b)", a=lambda grad: grad, b=lambda grad: grad)
_sub = Primitive("Sub", "sub(a, b)", a=lambda grad: grad, b=lambda grad: _neg(grad))
_neg: Primitive = Primitive("Neg", "neg(x)", x=lambda grad: _neg(grad))
_mul: Primitive = Primitive(
    "Mul",
    "mul(a, b)",
    a=lambda grad, b: _mul(grad, conjugate(b)),
    b=lambda grad, a: _mul(grad, conjugate(a)),
)
_div: Primitive = Primitive(
    "Div",
    "div(a, b)",
    a=lambda grad, b: _div(grad, conjugate(b)),
    b=lambda grad, a, b: -grad * conjugate(a / b / b),
)
_floor_divide = Primitive("FloorDivide", "floor_divide(a, b)", a=_zeros_like, b=_zeros_like)
_trunc = Primitive("Trunc", "trunc(x)", x=_zeros_like)
_floor = Primitive("Floor", "floor(x)", x=_zeros_like)
_ceil = Primitive("Ceil", "ceil(x)", x=_zeros_like)
_round = Primitive("Round", "round(x)", x=_zeros_like)
_remainder = Primitive(
    "Remainder",
    "remainder(a, b)",
    a=lambda grad: grad,
    b=lambda grad, a, b: -grad * _floor_divide(a, b),
)
_fmod = Primitive("Fmod", "fmod(a, b)", a=lambda grad: grad, b=lambda grad, a, b: -grad * _trunc(a / b))
_abs = Primitive("Abs", "abs(x)", x=lambda grad, x: grad * _sgn(x))
_sgn: Primitive = Primitive("Sgn", "sgn(x)")
_pow = Primitive("Pow", "pow(a, b)")


@_sgn.gradient("x")
def _(grad: Tensor, x: Tensor, result: Tensor) -> Tensor:
    if not x.dtype.is_complex:
        return _zeros_like(grad)
    return where(x == 0, 0, (grad - result * result * grad.conj()) / (2 * x.abs()))


@_pow.gradient("a")
def _gradient_of_base(grad: Tensor, a: Tensor, b: Operand) -> Tensor:
    if isinstance(b, Tensor):
        return where(b == 0, 0, grad * conjugate(b * a ** (b - 1)))
    return grad * conjugate(b * (a if b == 2 else a ** (b - 1))) if b != 0 else _zeros_like(grad)


@_pow.gradient("b")
def _(grad: Tensor, a: Operand, b: Tensor, result: Tensor) -> Tensor:
    base = a if isinstance(a, Tensor) else b.new_full((), a)
    return grad * conjugate(result * where((base == 0) & (b.real >= 0), 1, base).log())


def scaled(op: str, other: Any, alpha: Operand, dtype: dtypes.dtype) -> Any:
    """`other * alpha`, for a factor that must not change the op's dtype."""
    if not dtypes.can_cast(result_type(alpha), dtype) and not (dtype is dtypes.bool_ and isinstance(alpha, int)):
        raise RuntimeError(f"{op}: a factor of {alpha!r} does not suit operands of {dtype}")
    return other * (bool(alpha) if dtype is dtypes.bool_ else alpha)


@op(in_place=True, operator="add")
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Return `input + alpha * other`."""
    a, b = promote("add", input, other)
    return _add(a, b if alpha == 1 else scaled("add", b, alpha, result_type(a, b)))


@op("subtract", in_place=True, operator="sub")
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Return `input - alpha * other`."""
    a, b = promote("sub", input, other)
    return _sub(a, b if alpha == 1 else scaled("sub", b, alpha, result_type(a, b)))


@op("multiply", in_place=True, operator="mul")
def mul(input: Operand, other: Operand) -> Tensor:
    """Return `input * other`."""
    return _mul(*promote("mul", input, other))


def _for_rounding(op: str, input: Operand, other: Operand) -> tuple[Any, ...]:
    check_real(op, input, other)
    a, b = promote(op, input, other)
    if not result_type(a, b).is_floating_point and ((b == 0).any() if isinstance(b, Tensor) else b == 0):
        raise RuntimeError(f"{op}: ZeroDivisionError in integer division")
    return a, b


@op("divide", in_place=True, operator="truediv")
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """Return `input / other`, rounded to a whole number if `rounding_mode` is "floor" or "trunc"."""
    if rounding_mode is None:
        return _div(*promote("div", input, other, floating=True))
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


_square: Primitive = Primitive("Pow", lambda backend, x: backend.mul(x, x), x=lambda grad, x: grad * conjugate(x + x))


SHORT_POWERS: dict[float, Callable[[Backend, Array], Array]] = {  # far quicker than the general power
    1: lambda backend, x: backend.copy(x),
    3: lambda backend, x: backend.mul(backend.mul(x, x), x),
    4: lambda backend, x: backend.mul(square := backend.mul(x, x), square),
    0.5: lambda backend, x: backend.sqrt(x),
    -0.5: lambda backend, x: backend.rsqrt(x),
    -1: lambda backend, x: backend.div(1, x),
    -2: lambda backend, x: backend.div(1, backend.mul(x, x)),
}
_short_power = Primitive("Pow", lambda backend, a, b: SHORT_POWERS[b](backend, a), a=_gradient_of_base)


@op(in_place=True, operator="pow")
def pow(input: Operand, exponent: Operand) -> Tensor:
    """Return `input ** exponent`."""
    a, b = promote("pow", input, exponent)
    if not isinstance(b, Tensor) and b == 2:
        return _square(a)
    if not isinstance(b, Tensor | complex) and b in SHORT_POWERS and a.dtype in (dtypes.float32, dtypes.float64):
        return _short_power(a, b)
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
    return _abs(input)


@op(in_place=True)
def sgn(input: Tensor) -> Tensor:
    """Return each element divided by its magnitude, or zero where that is zero."""
    return input.clone() if input.dtype is dtypes.bool_ else _sgn(input)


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


def _add_scaled(op: str, combine: Primitive, value: Operand, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    a, b = widened(a), widened(b)
    return narrowed(x + combine(a if value == 1 else scaled(op, a, value, a.dtype), b), x)


@op(in_place=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """Return `input + value * tensor1 * tensor2`."""
    return _add_scaled("addcmul", _mul, value, *promote("addcmul", input, tensor1, tensor2))


@op(in_place=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Operand = 1) -> Tensor:
    """Return `input + value * tensor1 / tensor2`."""
    return _add_scaled("addcdiv", _div, value, *promote("addcdiv", input, tensor1, tensor2, floating=True))


@op(in_place=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Return `input + weight * (end - input)`, from the nearer end, so that both ends are exact."""
    input, end, share = promote("lerp", input, end, weight)
    start, end, share = widened(input), widened(end), widened(share)
    step = end - start
    if isinstance(share, Tensor):
        return narrowed(where(share.abs() < 0.5, start + share * step, end - (1 - share) * step), input)
    return narrowed(start + share * step if share.__abs__() < 0.5 else end - (1 - share) * step, input)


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
    return input - _trunc(input)


@method
def __pos__(self: Tensor) -> Tensor:
    return self


def _without_temporary(name: str, operator: str) -> None:
    """Let `x += y` and its like write straight into `x` when there is nothing to record or convert."""
    general = BOUND[f"{name}_"]

    @functools.wraps(general)
    def change(self: Tensor, other: Operand, **options: Any) -> Tensor:
        if isinstance(other, Tensor):
            alike = other.dtype is self.dtype and other._shape == self._shape and other._backend is self._backend
            alike, operand = alike and other.layout is self.layout, other._array
        else:
            alike, operand = type(other) in (int, float), other
        if (
            options
            or not alike
            or not self.dtype.is_floating_point
            or self.layout is not layout.strided
            or observers
            or is_recorded(self, other)
        ):
            return general(self, other, **options)
        check_writable(general.__name__, self, False)
        compute(general.__name__, getattr(self._backend, name), self._array, operand, out=self._array)
        self._count_change()
        return self

    bind(f"{name}_", change)
    bind_operator(operator, BOUND[name], change)


bind("__neg__", BOUND["neg"])
bind("__abs__", BOUND["abs"])
for _names in (("add", "add"), ("sub", "sub"), ("mul", "mul"), ("div", "truediv")):
    _without_temporary(*_names)
for _operator, _primitive in (("add", _add), ("sub", _sub), ("mul", _mul), ("truediv", _div)):
    bind(f"__{_operator}__", _primitive.as_operator(BOUND[f"__{_operator}__"]))
