"""Elementary functions. Integers and booleans become the default floating-point dtype."""

from collections.abc import Callable

from microtorch.core.promotion import promote
from microtorch.core.shortcuts import Direct
from microtorch.core.tensor import Tensor
from microtorch.formulas import TABLE, elementary as formulas
from microtorch.ops.arguments import check_real
from microtorch.ops.binding import op
from microtorch.ops.elementwise.primitives import primitive_of

__all__ = [
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "erf", "erfc", "erfinv", "exp", "exp2",
    "expm1", "log", "log1p", "log2", "log10", "logit", "rsqrt", "sin", "sinh", "sqrt", "tan", "xlogy",
]  # fmt: skip

_atan2, _logit, _xlogy = map(primitive_of, (formulas.atan2, formulas.logit, formulas.xlogy))


def _function(name: str, meaning: str, *aliases: str) -> Callable[[Tensor], Tensor]:
    """The op for the formula of this name."""
    primitive = primitive_of(TABLE[name])

    def function(input: Tensor) -> Tensor:
        return primitive(*promote(name, input, floating=True))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {meaning} each element."
    return op(*aliases, in_place=True, direct=Direct(primitive))(function)


exp = _function("exp", "e to the power of")
exp2 = _function("exp2", "2 to the power of")
expm1 = _function("expm1", "`exp(x) - 1` for")
log = _function("log", "the natural logarithm of")
log1p = _function("log1p", "`log(1 + x)` for")
log2 = _function("log2", "the base-2 logarithm of")
log10 = _function("log10", "the base-10 logarithm of")
sqrt = _function("sqrt", "the square root of")
rsqrt = _function("rsqrt", "`1 / sqrt(x)` for")
sin = _function("sin", "the sine of")
cos = _function("cos", "the cosine of")
tan = _function("tan", "the tangent of")
asin = _function("asin", "the arcsine of", "arcsin")
acos = _function("acos", "the arccosine of", "arccos")
atan = _function("atan", "the arctangent of", "arctan")
sinh = _function("sinh", "the hyperbolic sine of")
cosh = _function("cosh", "the hyperbolic cosine of")
asinh = _function("asinh", "the inverse of `sinh` for", "arcsinh")
acosh = _function("acosh", "the inverse of `cosh` for", "arccosh")
atanh = _function("atanh", "the inverse of `tanh` for", "arctanh")
erf = _function("erf", "the error function of")
erfc = _function("erfc", "`1 - erf(x)` for")
erfinv = _function("erfinv", "the inverse of `erf` for")


@op("arctan2", in_place=True, direct=Direct(_atan2))
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """Return the angle of the point whose y is `input` and whose x is `other`."""
    check_real("atan2", input, other)
    return _atan2(*promote("atan2", input, other, floating=True))


@op(in_place=True, direct=Direct(_logit))
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """Return the inverse of `sigmoid`, of `input` clamped to [eps, 1 - eps]."""
    return _logit(*promote("logit", input if eps is None else input.clamp(eps, 1 - eps), floating=True))


@op(in_place=True, direct=Direct(_xlogy))
def xlogy(input: Tensor | float, other: Tensor | float) -> Tensor:
    """Return `input * log(other)`, which is zero where `input` is, unless `other` is NaN."""
    return _xlogy(*promote("xlogy", input, other, floating=True, wide_scalars=True))
