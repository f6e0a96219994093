"""The elementwise functions that few models use."""

import math
from typing import Any, NamedTuple

from microtorch.backends import Array, Backend
from microtorch.backends.common.arrays import narrow, widen
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote, result_type
from microtorch.core.shortcuts import Direct
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import Formula, arithmetic, elementary
from microtorch.formulas.arithmetic import where
from microtorch.formulas.elementary import sqrt
from microtorch.ops.arguments import Number, Operand, check_floating, check_one_dtype, check_real, check_tensors
from microtorch.ops.binding import op
from microtorch.ops.elementwise.arithmetic import pow, sub
from microtorch.ops.elementwise.primitives import primitive_of

__all__ = [
    "conj_physical", "copysign", "deg2rad", "float_power", "fmax", "fmin", "frexp", "gcd", "heaviside", "hypot",
    "isreal", "lcm", "ldexp", "logaddexp2", "nextafter", "positive", "rad2deg", "resolve_conj", "resolve_neg", "rsub",
    "signbit",
]  # fmt: skip

LN2 = math.log(2)


class MantissaAndExponent(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


def _binary(name: str, *body: Any, **options: Any) -> Primitive:
    return primitive_of(Formula(name, "ab", *body, **options))


def _base_2_sum(a: Any, b: Any) -> Any:
    top, gap = arithmetic.maximum(a, b), where(a == b, 0, abs(a - b))
    return top + elementary.log1p_of_fraction(elementary.exp2(-gap)) / LN2


def _length(a: Any, b: Any) -> Any:
    """From the squares, unless those would overflow or vanish even in float32."""
    long, short = arithmetic.maximum(abs(a), abs(b)), arithmetic.minimum(abs(a), abs(b))
    ratio = where(short == 0, 0, short / long)
    length = where((long > 1e-15) & (long < 1e15), sqrt(a * a + b * b), long * sqrt(1 + ratio * ratio))
    return where(arithmetic.isinf(a) | arithmetic.isinf(b), math.inf, length)


_copysign = primitive_of(arithmetic.copysign)
_fmax = _binary("fmax", lambda a, b: where((a >= b) | (b != b), a, b))
_fmin = _binary("fmin", lambda a, b: where((a <= b) | (b != b), a, b))
_gcd, _lcm = _binary("gcd", numpy="gcd"), _binary("lcm", numpy="lcm")
_hypot = _binary(
    "hypot",
    _length,
    numpy="hypot",
    cuda="hypot({}, {})",
    a=lambda grad, a, result: grad * (a / result),
    b=lambda grad, b, result: grad * (b / result),
)
_logaddexp2 = _binary(
    "logaddexp2",
    _base_2_sum,
    a=lambda grad, a, b: grad * elementary.sigmoid((a - b) * LN2),
    b=lambda grad, a, b: grad * elementary.sigmoid((b - a) * LN2),
)


def _apart(backend: Backend, x: Array) -> tuple[Array, Array]:
    mantissa, exponent = backend.xp.frexp(widen(x))
    return narrow(backend.xp.asarray(mantissa), x), exponent


def _shifted(backend: Backend, x: Array, exponent: Array) -> Array:
    return narrow(backend.xp.asarray(backend.xp.ldexp(widen(x), exponent)), x)


_ldexp: Primitive = Primitive("Ldexp", _shifted, x=lambda grad, exponent: _ldexp(grad, exponent))
_frexp = Primitive("Frexp", _apart, x=lambda grad, extras: _ldexp(grad, -extras[0]))
_signbit = Primitive("signbit", lambda backend, x: backend.xp.signbit(widen(x)))
_nextafter = Primitive(
    "Nextafter",
    lambda backend, a, b: backend.xp.nextafter(a, b),
    a=lambda grad, a, b: grad.masked_fill(a == b, 0),
    b=lambda grad: grad.new_zeros(grad._shape),
)


def _real_pair(op: str, input: Tensor, other: Tensor, floating: bool = False) -> tuple[Tensor, ...]:
    check_tensors(op, other=other)
    check_real(op, input, other)
    return promote(op, input, other, floating=floating)


@op(in_place=True, direct=Direct(_copysign))
def copysign(input: Tensor, other: Tensor | float) -> Tensor:
    """Return the magnitude of `input` with the sign of `other`."""
    check_real("copysign", input, other)
    return _copysign(*promote("copysign", input, other, floating=True))


@op(direct=Direct(_fmax))
def fmax(input: Tensor, other: Tensor) -> Tensor:
    """`maximum`, but a number wins over NaN. At a tie, `input` takes the gradient."""
    return _fmax(*_real_pair("fmax", input, other))


@op(direct=Direct(_fmin))
def fmin(input: Tensor, other: Tensor) -> Tensor:
    """`minimum`, but a number wins over NaN. At a tie, `input` takes the gradient."""
    return _fmin(*_real_pair("fmin", input, other))


@op(in_place=True, direct=Direct(_hypot))
def hypot(input: Tensor, other: Tensor) -> Tensor:
    """Return `sqrt(input**2 + other**2)`, without overflow."""
    return _hypot(*_real_pair("hypot", input, other, floating=True))


@op(direct=Direct(_logaddexp2))
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """Return `log2(2**input + 2**other)`, without overflow."""
    return _logaddexp2(*_real_pair("logaddexp2", input, other, floating=True))


@op(in_place=True)
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """Return the next number of the dtype after `input`, in the direction of `other`."""
    return _nextafter(*_real_pair("nextafter", input, other, floating=True))


def _whole_pair(op: str, input: Tensor, other: Tensor) -> tuple[Tensor, ...]:
    a, b = _real_pair(op, input, other)
    if a.dtype._category != dtypes.INTEGER:
        raise NotImplementedError(f"{op}: expected integers, got {describe(input)} and {describe(other)}")
    return a, b


@op(in_place=True)
def gcd(input: Tensor, other: Tensor) -> Tensor:
    """Return the greatest common divisor of each pair of integers."""
    return _gcd(*_whole_pair("gcd", input, other))


@op(in_place=True)
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """Return the least common multiple of each pair of integers."""
    return _lcm(*_whole_pair("lcm", input, other))


@op(in_place=True, remembered=True)
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """Return 0 below zero, `values` at zero, and 1 above. It has no gradient."""
    check_one_dtype("heaviside", input, values)
    return values.detach().where(input == 0, (input > 0).to(input.dtype))


@op()
def frexp(input: Tensor) -> MantissaAndExponent:
    """Return mantissas whose size is in [0.5, 1), and the int32 exponents from which `ldexp` makes `input` again."""
    check_floating("frexp", input)
    return MantissaAndExponent(*_frexp(input))


@op(in_place=True)
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """Return `input * 2**other`. For integer exponents it is exact, even where the power alone would overflow."""
    check_tensors("ldexp", other=other)
    if input.dtype.is_floating_point and other.dtype._category == dtypes.INTEGER:
        return _ldexp(input, other)
    return input * pow(2.0, other)


@op(in_place=True)
def float_power(input: Operand, exponent: Operand) -> Tensor:
    """Return `input ** exponent` in double precision."""
    wide = dtypes.promote_types(result_type(input, exponent), dtypes.float64)
    return pow(*[x.to(wide) if isinstance(x, Tensor) else x for x in (input, exponent)])


@op(in_place=True, remembered=True)
def deg2rad(input: Tensor) -> Tensor:
    """Convert degrees to radians."""
    check_real("deg2rad", input)
    return input * (math.pi / 180)


@op(in_place=True, remembered=True)
def rad2deg(input: Tensor) -> Tensor:
    """Convert radians to degrees."""
    check_real("rad2deg", input)
    return input * (180 / math.pi)


@op()
def signbit(input: Tensor) -> Tensor:
    """Return where the sign bit is set, as it is in -0.0."""
    check_real("signbit", input)
    return _signbit(input) if input.dtype.is_floating_point else input < 0


@op()
def isreal(input: Tensor) -> Tensor:
    """Return where the imaginary part is zero."""
    return input.imag == 0 if input.dtype.is_complex else input.new_ones(input._shape, dtype=dtypes.bool_)


@op(is_method=False)
def rsub(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """Return `other - alpha * input`."""
    return sub(other, input, alpha=alpha)


@op()
def positive(input: Tensor) -> Tensor:
    """Return `+input`, which is the tensor itself."""
    return input


@op(in_place=True)
def conj_physical(input: Tensor) -> Tensor:
    """`conj`, which always copies here."""
    return input.conj()


@op()
def resolve_conj(input: Tensor) -> Tensor:
    """Return the tensor itself, since no conjugation is ever pending."""
    return input


@op()
def resolve_neg(input: Tensor) -> Tensor:
    """Return the tensor itself, since no negation is ever pending."""
    return input
