"""Elementary functions. Integers and booleans become the default floating-point dtype."""

import math
from collections.abc import Callable

from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_real
from microtorch.ops.arithmetic import conjugate
from microtorch.ops.binding import op
from microtorch.ops.comparison import where

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "erfc", "erfinv", "exp", "exp2",
    "expm1", "log", "log1p", "log2", "log10", "logit", "rsqrt", "sin", "sinh", "sqrt", "tan", "xlogy",
]  # fmt: skip

Function = Callable[[Tensor], Tensor]
ERF_SLOPE = 2 / math.sqrt(math.pi)


def _function(name: str, meaning: str, rule: Callable[..., Tensor]) -> Function:
    """The op for the backend's formula of this name."""
    primitive = Primitive(name.capitalize(), f"{name}(x)", x=rule)

    def function(input: Tensor) -> Tensor:
        return primitive(*promote(name, input, floating=True))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {meaning} each element."
    return op(in_place=True)(function)


def _bell(x: Tensor) -> Tensor:
    return conjugate((-x * x).exp() * ERF_SLOPE)


exp = _function("exp", "e to the power of", lambda grad, result: grad * conjugate(result))
expm1 = _function("expm1", "`exp(x) - 1` for", lambda grad, result: grad * conjugate(result + 1))
log = _function("log", "the natural logarithm of", lambda grad, x: grad / conjugate(x))
log1p = _function("log1p", "`log(1 + x)` for", lambda grad, x: grad / conjugate(x + 1))
log2 = _function("log2", "the base-2 logarithm of", lambda grad, x: grad / conjugate(x * math.log(2)))
log10 = _function("log10", "the base-10 logarithm of", lambda grad, x: grad / conjugate(x * math.log(10)))
sqrt = _function("sqrt", "the square root of", lambda grad, result: grad / conjugate(2 * result))
rsqrt = _function("rsqrt", "`1 / sqrt(x)` for", lambda grad, result: grad * conjugate(result * result * result * -0.5))
sin = _function("sin", "the sine of", lambda grad, x: grad * conjugate(x.cos()))
cos = _function("cos", "the cosine of", lambda grad, x: grad * conjugate(-x.sin()))
tan = _function("tan", "the tangent of", lambda grad, result: grad * conjugate(1 + result * result))
asin = _function("asin", "the arcsine of", lambda grad, x: grad * conjugate((1 - x * x).rsqrt()))
acos = _function("acos", "the arccosine of", lambda grad, x: grad * conjugate(-(1 - x * x).rsqrt()))
atan = _function("atan", "the arctangent of", lambda grad, x: grad / conjugate(1 + x * x))
sinh = _function("sinh", "the hyperbolic sine of", lambda grad, x: grad * conjugate(x.cosh()))
cosh = _function("cosh", "the hyperbolic cosine of", lambda grad, x: grad * conjugate(x.sinh()))
asinh = _function("asinh", "the inverse of `sinh` for", lambda grad, result: grad / conjugate(result.cosh()))
acosh = _function("acosh", "the inverse of `cosh` for", lambda grad, result: grad / conjugate(result.sinh()))
atanh = _function("atanh", "the inverse of `tanh` for", lambda grad, x: grad / conjugate(1 - x * x))
erf = _function("erf", "the error function of", lambda grad, x: grad * _bell(x))
erfc = _function("erfc", "`1 - erf(x)` for", lambda grad, x: -grad * _bell(x))
erfinv = _function("erfinv", "the inverse of `erf` for", lambda grad, result: grad / _bell(result))

_atan2 = Primitive("Atan2", "atan2(a, b)")


@_atan2.gradient("a", "b")
def _(grad: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    radius_squared = a * a + b * b
    scaled = grad / where(radius_squared == 0, math.inf, radius_squared)
    return scaled * b, -scaled * a


@op("arctan2", in_place=True)
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """Return the angle of the point whose y is `input` and whose x is `other`."""
    check_real("atan2", input, other)
    return _atan2(*promote("atan2", input, other, floating=True))


@op(in_place=True)
def exp2(input: Tensor) -> Tensor:
    """Return 2 to the power of each element."""
    return 2.0**input


@op(in_place=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """Return the inverse of `sigmoid`, of `input` clamped to [eps, 1 - eps]."""
    (p,) = promote("logit", input if eps is None else input.clamp(eps, 1 - eps), floating=True)
    return log(p / (1 - p))


@op(in_place=True)
def xlogy(input: Tensor | float, other: Tensor | float) -> Tensor:
    """Return `input * log(other)`, which is zero where `input` is, unless `other` is NaN."""
    a, b = promote("xlogy", input, other, floating=True)
    b = b if isinstance(b, Tensor) else a.new_full((), b)
    return a * log(where((a == 0) & ((b <= 0) | (b == math.inf)), 1, b))
