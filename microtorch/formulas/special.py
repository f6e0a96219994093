"""Special functions, nearly all of them SciPy's. They are not in the table, so the build does not compile them."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from importlib import import_module
from typing import Any

from microtorch.formulas.arithmetic import add_product, round_, sgn, where
from microtorch.formulas.elementary import ERF_SLOPE, cos, exp, log, log1p, normal_density, sin, square, tan
from microtorch.formulas.formula import Formula, Function

BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # the even ones, from the second
NEAR_TWO = (  # `lgamma(2 + t) / t` for `t` within a half of 0, by interpolation at Chebyshev's points
    0.42278433509846713, 0.3224670334241132, -0.06735230105319563, 0.02058080842778338, -0.007385551028935545,
    0.002890510330865901, -0.0011927539009983087, 0.0005096695196526673, -0.00022315497746292723,
    9.945761692157133e-05, -4.4923727564247656e-05, 2.050601970174762e-05, -9.45628851510172e-06,
    4.3828545383846665e-06, -1.9743106888421067e-06, 9.242852225162277e-07, -5.811277768921246e-07,
    2.7475390051909663e-07,
)  # fmt: skip


def _borrowed(name: str, parameters: str = "x", **options: Any) -> Formula:
    """The function of this name in `scipy.special`, and in CuPy's twin of it."""
    return Formula(name, parameters.split(), numpy=f"special.{name}", cost=50, **options)


def _scaled_bessel(name: str, xp: Any, x: Any) -> Any:
    """CuPy's multiply by an exponential that soon overflows, so there an asymptotic series takes over."""
    if xp.__name__ == "numpy":
        return getattr(import_module("scipy.special"), name)(x)
    is_i, order, size, series = name[0] == "i", int(name[1]), xp.maximum(abs(x), 50), 1
    for k in range(12, 0, -1):
        series = 1 + series * (4 * order - (2 * k - 1) ** 2) / (-8 * k if is_i else 8 * k) / size
    far = series / xp.sqrt(size) * math.sqrt(0.5 / math.pi if is_i else math.pi / 2) * (xp.sign(x) if order else 1)
    return xp.where((abs(x) if is_i else x) > 50, far, getattr(import_module("cupyx.scipy.special"), name)(x))


def _scaled(name: str, x: Function) -> Formula:
    return Formula(name, ["x"], numpy=partial(_scaled_bessel, name), cost=50, x=x)


def _unknown(grad: Any) -> Any:
    """A derivative that has no closed form."""
    return grad * math.nan


def _over(a: Any, x: Any, at_zero: Any) -> Any:
    return where(x == 0, at_zero, a / x)


def _horner(coefficients: Sequence[float], x: Any) -> Any:
    """The polynomial with these coefficients, the constant one first."""
    return reduce(lambda total, each: add_product(each, total, x), reversed(coefficients))


def _turn(x: Any) -> Any:
    """`pi * x`, less whole half turns, which are taken off exactly."""
    return math.pi * (x - round_(x))


def _lgamma(x: Any) -> Any:
    """Below 8, whole steps lead to within a half of 2, so that the zeros at 1 and 2 lose no digits."""
    y = where(x < -0.5, -x, x)
    whole = round_(y)
    steps = where(whole < 1, abs(y * (1 + y)), where(whole < 2, y, where(whole < 3, 1, y - 1)))
    for k in range(2, 7):
        steps = where(whole > k + 1, steps * (y - k), steps)
    logarithm = log(where(y < 8, steps, y))
    near = (y - whole) * _horner(NEAR_TWO, y - whole) + where(whole < 2, -logarithm, logarithm)
    series = _horner([b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)], 1 / (y * y)) / y
    value = where(y < 8, near, (y - 0.5) * (logarithm - 1) + (series + (math.log(2 * math.pi) - 1) / 2))
    return where(y == math.inf, y, where(x < -0.5, -log(abs(y / math.pi * sin(_turn(x)))) - value, value))


# These two take ten steps up by their recurrences, and then an asymptotic series. A negative argument is reflected.
def _digamma(x: Any) -> Any:
    y = where(x < 0, 1 - x, x)
    step = 1 / (y + 10)
    total = step * (0.5 + step * _horner([b / (2 * k) for k, b in enumerate(BERNOULLI, 1)], step * step))
    for k in range(9, 0, -1):
        total = total + 1 / (y + k)
    value = log(y + 10) - total - 1 / y
    return where(x < 0, where(_turn(x) == 0, math.nan, value - math.pi / tan(_turn(x))), value)


def _trigamma(x: Any) -> Any:
    y = where(x < 0, 1 - x, x)
    step = 1 / (y + 10)
    total = step * (1 + step * (0.5 + step * _horner(BERNOULLI, step * step)))
    for k in range(9, -1, -1):
        total = total + square(1 / (y + k))
    return where(x < 0, square(math.pi / sin(_turn(x))) - total, total)


zeta: Formula = _borrowed("zeta", "s x", s=_unknown, x=lambda grad, s, x: grad * -s * zeta(s + 1, x))
scaled_zeta = Formula("polygamma", ["x", "s", "scale"], lambda x, s, scale: scale * zeta(s, x), settings=["s", "scale"])
# Likelihoods are full of these three, so they have bodies for the CPU's vectors.
trigamma = Formula("trigamma", ["x"], _trigamma, x=lambda grad, x: grad * -2 * zeta(3, x))
digamma = _borrowed("digamma", body=_digamma, x=lambda grad, x: grad * trigamma(x))
lgamma = Formula(
    "lgamma", ["x"], _lgamma, numpy="special.gammaln", cuda="lgamma({})", x=lambda grad, x: grad * digamma(x)
)


def _gamma_density(a: Any, x: Any) -> Any:
    return exp((a - 1) * log(where((a == 1) & (x == 0), 1, x)) - x - lgamma(a))


gammainc = _borrowed("gammainc", "a x", a=_unknown, x=lambda grad, a, x: grad * _gamma_density(a, x))
gammaincc = _borrowed("gammaincc", "a x", a=_unknown, x=lambda grad, a, x: -grad * _gamma_density(a, x))

i0: Formula = _borrowed("i0", x=lambda grad, x: grad * i1(x))
i1: Formula = _borrowed("i1", x=lambda grad, x, result: grad * (i0(x) - _over(result, x, 0.5)))
i0e: Formula = _scaled("i0e", lambda grad, x, result: grad * (i1e(x) - sgn(x) * result))
i1e: Formula = _scaled("i1e", lambda grad, x, result: grad * (i0e(x) - sgn(x) * result - _over(result, x, 0.5)))
j0: Formula = _borrowed("j0", x=lambda grad, x: -grad * j1(x))
j1: Formula = _borrowed("j1", x=lambda grad, x, result: grad * (j0(x) - _over(result, x, 0.5)))
y0: Formula = _borrowed("y0", x=lambda grad, x: -grad * y1(x))
y1: Formula = _borrowed("y1", x=lambda grad, x, result: grad * (y0(x) - result / x))
k0: Formula = _borrowed("k0", x=lambda grad, x: -grad * k1(x))
k1: Formula = _borrowed("k1", x=lambda grad, x, result: -grad * (k0(x) + result / x))
k0e: Formula = _scaled("k0e", lambda grad, x, result: grad * (result - k1e(x)))
k1e: Formula = _scaled("k1e", lambda grad, x, result: grad * (result - k0e(x) - result / x))
spherical_j0 = Formula(
    "spherical_bessel_j0",
    ["x"],
    lambda x: where(abs(x) == math.inf, 0, _over(sin(x), x, 1)),
    x=lambda grad, x, result: grad * _over(cos(x) - result, x, x / -3),
)
sinc = Formula("sinc", ["x"], lambda x: spherical_j0(math.pi * x))

erfcx = _borrowed("erfcx", x=lambda grad, x, result: grad * (2 * x * result - ERF_SLOPE))
ndtri = _borrowed("ndtri", x=lambda grad, result: grad / normal_density(result))
log_ndtr = _borrowed(  # in the lower tail, the density and the probability both vanish
    "log_ndtr",
    x=lambda grad, x, result: (
        grad * where(x < 0, math.sqrt(2 / math.pi) / erfcx(x * -math.sqrt(0.5)), normal_density(x) / exp(result))
    ),
)
entr = Formula(
    "entr",
    ["x"],
    lambda x: where(x < 0, -math.inf, where(x == 0, 0, -x * log(x))),
    x=lambda grad, x: -grad * (1 + log(x)),
)
xlog1py = Formula("xlog1py", ["a", "b"], lambda a, b: a * log1p(where((a == 0) & ((b <= -1) | (b == math.inf)), 0, b)))


def _scipy_only(xp: Any) -> Any:
    if xp.__name__ != "numpy":
        raise NotImplementedError("CuPy does not have this function")
    return import_module("scipy.special")


def _polynomial(value: Function, xp: Any, x: Any, n: Any) -> Any:
    special, degree = _scipy_only(xp), xp.asarray(n).astype("l")
    return xp.where(degree < 0, 0, value(special, degree.clip(0), xp.asarray(x, "d")))


_CHEBYSHEV: dict[str, Function] = {
    "t": lambda special, n, x: special.eval_chebyt(n, x),
    "u": lambda special, n, x: special.eval_chebyu(n, x),
    "v": lambda special, n, x: special.eval_chebyu(n, x) - special.eval_chebyu(n - 1, x),
    "w": lambda special, n, x: special.eval_chebyu(n, x) + special.eval_chebyu(n - 1, x),
}
_FAMILIES: dict[str, Function] = {
    **{f"chebyshev_polynomial_{kind}": value for kind, value in _CHEBYSHEV.items()},
    **{
        f"shifted_chebyshev_polynomial_{kind}": lambda special, n, x, value=value: value(special, n, 2 * x - 1)
        for kind, value in _CHEBYSHEV.items()
    },
    "hermite_polynomial_h": lambda special, n, x: special.eval_hermite(n, x),
    "hermite_polynomial_he": lambda special, n, x: special.eval_hermitenorm(n, x),
    "laguerre_polynomial_l": lambda special, n, x: special.eval_laguerre(n, x),
    "legendre_polynomial_p": lambda special, n, x: special.eval_legendre(n, x),
}
# As in PyTorch, these have no gradients.
POLYNOMIALS = {
    name: Formula(name, ["x", "n"], numpy=partial(_polynomial, value), cost=50) for name, value in _FAMILIES.items()
}
airy_ai = Formula("airy_ai", ["x"], numpy=lambda xp, x: _scipy_only(xp).airy(x)[0], cost=50)
