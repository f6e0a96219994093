"""Rows for special functions. Where ours is a routine of SciPy's, the reference is mostly another of them."""

import numpy as np
from numpy import polynomial
from scipy import special, stats

from table.row import FLOATS, Row, call, positive, x

WIDE = ("float64", "float32")
ANYWHERE, POSITIVE = [call(x(5)), call(x())], [call(positive(5)), call(positive())]
GAMMA = [call(x(6, low=0.2, high=12)), call(x(3, low=-1.8, high=-1.2))]
SHAPE_AND_POINT = [call(x(3, low=0.5, grad=False), positive(2, 1)), call(x(2, low=0.5, grad=False), positive(2))]
WITHOUT_PYTORCHS_GRADIENT = {  # there, these have no gradient, and the first four have only seven digits
    "bessel_j0": lambda a: special.jv(0, a),
    "bessel_j1": lambda a: special.jv(1, a),
    "bessel_y0": lambda a: special.yv(0, a),
    "bessel_y1": lambda a: special.yv(1, a),
    "modified_bessel_k0": lambda a: special.kv(0, a),
    "modified_bessel_k1": lambda a: special.kv(1, a),
    "scaled_modified_bessel_k0": lambda a: special.kve(0, a),
    "scaled_modified_bessel_k1": lambda a: special.kve(1, a),
    "spherical_bessel_j0": lambda a: special.spherical_jn(0, a),
}
CHEBYSHEV = {  # of the angle whose cosine is the argument
    "t": lambda angle, n: np.cos(n * angle),
    "u": lambda angle, n: np.sin((n + 1) * angle) / np.sin(angle),
    "v": lambda angle, n: np.cos((n + 0.5) * angle) / np.cos(angle / 2),
    "w": lambda angle, n: np.sin((n + 0.5) * angle) / np.sin(angle / 2),
}
POLYNOMIALS = {
    **{f"chebyshev_polynomial_{k}": lambda a, n, f=f: f(np.arccos(a), n) for k, f in CHEBYSHEV.items()},
    **{f"shifted_chebyshev_polynomial_{k}": lambda a, n, f=f: f(np.arccos(2 * a - 1), n) for k, f in CHEBYSHEV.items()},
    "hermite_polynomial_h": lambda a, n: polynomial.Hermite.basis(n)(a),
    "hermite_polynomial_he": lambda a, n: polynomial.HermiteE.basis(n)(a),
    "laguerre_polynomial_l": lambda a, n: polynomial.Laguerre.basis(n)(a),
    "legendre_polynomial_p": lambda a, n: polynomial.Legendre.basis(n)(a),
}
FRACTIONS = x(4, low=0.1, high=0.9)

ROWS = [
    Row("lgamma", special.gammaln, GAMMA),
    Row("digamma", special.digamma, GAMMA, in_pytorch=False),  # where its gradient has only nine digits
    Row(
        "Tensor.polygamma",
        lambda a, n: special.polygamma(n, a),
        [call(positive(3), n) for n in range(4)],
        WIDE,
        [(call(x(2), -1), RuntimeError, "-1")],
        in_pytorch=False,
    ),
    Row("polygamma", special.polygamma, [call(2, positive(3))], WIDE, function=lambda t, n, a: t.polygamma(n, a)),
    Row("mvlgamma", special.multigammaln, [call(x(4, low=1.2), 3)], FLOATS, [(call(x(2), 0), RuntimeError, "0")]),
    Row("igamma", lambda a, b: stats.gamma.cdf(b, a), SHAPE_AND_POINT),
    Row("igammac", lambda a, b: stats.gamma.sf(b, a), SHAPE_AND_POINT),
    Row("sinc", np.sinc, ANYWHERE, (*FLOATS, "complex128")),
    Row("i0", np.i0, ANYWHERE),
    Row("special.i1", lambda a: special.iv(1, a), ANYWHERE),
    Row("special.i0e", lambda a: special.ive(0, a), ANYWHERE),
    Row("special.i1e", lambda a: special.ive(1, a), ANYWHERE),
    Row("special.entr", special.entr, POSITIVE),
    Row("special.erfcx", lambda a: np.exp(a * a) * special.erfc(a), ANYWHERE),
    Row("special.ndtr", special.ndtr, ANYWHERE),
    Row("special.log_ndtr", lambda a: np.log(special.ndtr(a)), ANYWHERE),
    Row("special.ndtri", lambda a: np.sqrt(2) * special.erfinv(2 * a - 1), [call(FRACTIONS)]),
    Row("special.xlog1py", special.xlog1py, [call(x(2, 1), positive(3)), call(0, positive(2))]),
    Row("special.zeta", lambda s, a: special.polygamma(s - 1, a) * (-1) ** s, [call(2, positive(3))], WIDE),
    Row("special.airy_ai", lambda a: special.airy(a)[0], ANYWHERE, WIDE, order=0),
    *(Row(f"special.{name}", f, POSITIVE, WIDE, in_pytorch=False) for name, f in WITHOUT_PYTORCHS_GRADIENT.items()),
    *(
        Row(f"special.{name}", f, [call(FRACTIONS, n) for n in (0, 5)], WIDE, order=0)
        for name, f in POLYNOMIALS.items()
    ),
]
