"""Special functions. Integers and booleans become the default floating-point dtype."""

import math
import operator
from collections.abc import Callable

from microtorch._missing import publish
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.shortcuts import Direct
from microtorch.core.tensor import Tensor
from microtorch.formulas import Formula, elementary, special as formulas
from microtorch.ops.arguments import check_real, narrowed, widened
from microtorch.ops.binding import op
from microtorch.ops.elementwise.activations import sigmoid as expit
from microtorch.ops.elementwise.arithmetic import round
from microtorch.ops.elementwise.elementary import erf, erfc, erfinv, exp2, expm1, log1p, logit, xlogy
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.mutation import is_differentiated
from microtorch.ops.reducing.softmax import log_softmax, logsumexp, softmax

__all__ = [
    "airy_ai", "bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1", "chebyshev_polynomial_t", "chebyshev_polynomial_u",
    "chebyshev_polynomial_v", "chebyshev_polynomial_w", "digamma", "entr", "erf", "erfc", "erfcx", "erfinv", "exp2",
    "expit", "expm1", "gammainc", "gammaincc", "gammaln", "hermite_polynomial_h", "hermite_polynomial_he", "i0", "i0e",
    "i1", "i1e", "laguerre_polynomial_l", "legendre_polynomial_p", "log1p", "log_ndtr", "log_softmax", "logit",
    "logsumexp", "modified_bessel_i0", "modified_bessel_i1", "modified_bessel_k0", "modified_bessel_k1", "multigammaln",
    "ndtr", "ndtri", "polygamma", "psi", "round", "scaled_modified_bessel_k0", "scaled_modified_bessel_k1",
    "shifted_chebyshev_polynomial_t", "shifted_chebyshev_polynomial_u", "shifted_chebyshev_polynomial_v",
    "shifted_chebyshev_polynomial_w", "sinc", "softmax", "spherical_bessel_j0", "xlog1py", "xlogy", "zeta",
]  # fmt: skip

publish(__name__)


def _refuse(name: str) -> None:
    raise NotImplementedError(f"{name}: the gradient of the first argument is not implemented")


_without_gradient = Primitive("WithoutGradient", "first(x, name)", view=True, x=_refuse)


def _apply(name: str, formula: Formula, *operands: Tensor | float) -> Tensor:
    if formula is not formulas.sinc:
        check_real(name, *operands)
    return primitive_of(formula)(*promote(name, *operands, floating=True, wide_scalars=True))


def _of_one(name: str, formula: Formula, meaning: str, is_method: bool = False) -> Callable[[Tensor], Tensor]:
    def function(input: Tensor) -> Tensor:
        return _apply(name, formula, input)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {meaning}."
    return op(in_place=True, is_method=is_method, direct=Direct(primitive_of(formula)))(function)


lgamma = gammaln = _of_one("lgamma", formulas.lgamma, "the logarithm of the magnitude of the gamma function", True)
digamma = psi = _of_one("digamma", formulas.digamma, "the derivative of `lgamma`", True)
sinc = _of_one("sinc", formulas.sinc, "`sin(pi * x) / (pi * x)`, which is 1 at 0", True)
entr = _of_one("entr", formulas.entr, "`-x * log(x)`, which is 0 at 0 and `-inf` below it")
erfcx = _of_one("erfcx", formulas.erfcx, "`exp(x**2) * erfc(x)`")
ndtr = _of_one("ndtr", elementary.normal_cdf, "the standard normal distribution function")
ndtri = _of_one("ndtri", formulas.ndtri, "the inverse of `ndtr`")
log_ndtr = _of_one("log_ndtr", formulas.log_ndtr, "the logarithm of `ndtr`, accurately far into its tails")
airy_ai = _of_one("airy_ai", formulas.airy_ai, "the Airy function of the first kind")
i0 = modified_bessel_i0 = _of_one("i0", formulas.i0, "the modified Bessel function I of order 0", True)
i1 = modified_bessel_i1 = _of_one("i1", formulas.i1, "the modified Bessel function I of order 1")
i0e = _of_one("i0e", formulas.i0e, "`exp(-abs(x)) * i0(x)`")
i1e = _of_one("i1e", formulas.i1e, "`exp(-abs(x)) * i1(x)`")
bessel_j0 = _of_one("bessel_j0", formulas.j0, "the Bessel function J of order 0")
bessel_j1 = _of_one("bessel_j1", formulas.j1, "the Bessel function J of order 1")
bessel_y0 = _of_one("bessel_y0", formulas.y0, "the Bessel function Y of order 0")
bessel_y1 = _of_one("bessel_y1", formulas.y1, "the Bessel function Y of order 1")
modified_bessel_k0 = _of_one("modified_bessel_k0", formulas.k0, "the modified Bessel function K of order 0")
modified_bessel_k1 = _of_one("modified_bessel_k1", formulas.k1, "the modified Bessel function K of order 1")
scaled_modified_bessel_k0 = _of_one("scaled_modified_bessel_k0", formulas.k0e, "`exp(x) * modified_bessel_k0(x)`")
scaled_modified_bessel_k1 = _of_one("scaled_modified_bessel_k1", formulas.k1e, "`exp(x) * modified_bessel_k1(x)`")
spherical_bessel_j0 = _of_one("spherical_bessel_j0", formulas.spherical_j0, "`sin(x) / x`, which is 1 at 0")


def _polynomial(name: str) -> Callable[..., Tensor]:
    def function(input: Tensor | float, n: Tensor | float) -> Tensor:
        return _apply(name, formulas.POLYNOMIALS[name], input, n)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = "Return this family's polynomial of degree `n`, or 0 for a negative `n`. It has no gradient."
    return op(is_method=False)(function)


(
    chebyshev_polynomial_t, chebyshev_polynomial_u, chebyshev_polynomial_v, chebyshev_polynomial_w,
    shifted_chebyshev_polynomial_t, shifted_chebyshev_polynomial_u, shifted_chebyshev_polynomial_v,
    shifted_chebyshev_polynomial_w, hermite_polynomial_h, hermite_polynomial_he, laguerre_polynomial_l,
    legendre_polynomial_p,
) = map(_polynomial, formulas.POLYNOMIALS)  # fmt: skip


def _of_second(name: str, formula: Formula, first: Tensor | float, second: Tensor | float) -> Tensor:
    """For a function that has a gradient for its second argument only."""
    is_tracked = isinstance(first, Tensor) and is_differentiated(first)
    return _apply(name, formula, _without_gradient(first, name) if is_tracked else first, second)


@op(in_place=True)
def igamma(input: Tensor, other: Tensor) -> Tensor:
    """Return the regularised lower incomplete gamma function: the share of `gamma(input)`'s integral below `other`."""
    return _of_second("igamma", formulas.gammainc, input, other)


@op(in_place=True)
def igammac(input: Tensor, other: Tensor) -> Tensor:
    """Return `1 - igamma(input, other)`, accurately where that is small."""
    return _of_second("igammac", formulas.gammaincc, input, other)


@op(is_method=False)
def zeta(input: Tensor | float, other: Tensor | float) -> Tensor:
    """Return Hurwitz's zeta function: the sum of `(other + k) ** -input` for `k` from 0."""
    return _of_second("zeta", formulas.zeta, input, other)


@op(is_method=False)
def xlog1py(input: Tensor | float, other: Tensor | float) -> Tensor:
    """Return `input * log1p(other)`, which is zero where `input` is, unless `other` is NaN."""
    return _apply("xlog1py", formulas.xlog1py, input, other)


@op(in_place=True)
def polygamma(input: Tensor, n: int) -> Tensor:
    """Return the `n`th derivative of `digamma`."""
    if (n := operator.index(n)) < 0:
        raise RuntimeError(f"polygamma: n must not be negative, got {n}")
    if n < 2:
        return _apply("polygamma", formulas.trigamma if n else formulas.digamma, input)
    scale = (-1) ** (n + 1) * (float(math.factorial(n)) if n <= 170 else math.inf)
    return _apply("polygamma", formulas.scaled_zeta, input, n + 1, scale)


_method = polygamma  # which has its arguments in the other order from the function


@op(is_method=False)  # type: ignore[no-redef]
def polygamma(n: int, input: Tensor) -> Tensor:
    """Return the `n`th derivative of `digamma`."""
    return _method(input, n)


@op(in_place=True)
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """Return the logarithm of the multivariate gamma function of dimension `p`."""
    if (p := operator.index(p)) < 1:
        raise RuntimeError(f"mvlgamma: p must be at least 1, got {p}")
    (x,) = promote("mvlgamma", input, floating=True)
    wide = widened(x)
    terms = lgamma(wide.unsqueeze(-1) - arange(0, p / 2, 0.5, dtype=wide.dtype, device=x.device))
    return narrowed(terms.sum(-1) + p * (p - 1) / 4 * math.log(math.pi), x)


gammainc, gammaincc, multigammaln = igamma, igammac, mvlgamma
