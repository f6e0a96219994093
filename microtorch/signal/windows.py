"""Windows of `M` points. One that is not `sym` is periodic: a point longer, with its last point dropped."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Unpack

from microtorch._missing import publish
from microtorch.backends import Array
from microtorch.core.tensor import Tensor
from microtorch.fft import tabulated
from microtorch.ops.making.creation import Options

__all__ = [
    "bartlett", "blackman", "cosine", "exponential", "gaussian", "general_cosine", "general_hamming", "hamming", "hann",
    "kaiser", "nuttall",
]  # fmt: skip

publish(__name__)


def _window(name: str, M: int, sym: bool, options: Options, shape: Callable[[Any, Array, float], Array]) -> Tensor:
    """`shape(xp, x, half)` gives the values at distances `x` from the middle, where the ends are `half` away."""
    half = (M - bool(sym)) / 2
    return tabulated(name, M, options, lambda xp, i: shape(xp, i - half, half) if M > 1 else i + 1)


def general_cosine(M: int, *, a: Iterable[float], sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return a sum of cosines about the middle, of 0, 1, 2... periods, with the amplitudes `a`."""
    if not (terms := list(enumerate(map(float, a)))):
        raise ValueError("general_cosine: expected at least one amplitude")
    return _window(
        "signal.windows", M, sym, options, lambda xp, x, half: sum(c * xp.cos(math.pi * k * x / half) for k, c in terms)
    )


def general_hamming(M: int, *, alpha: float = 0.54, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return `general_cosine` with the amplitudes `alpha` and `1 - alpha`."""
    return general_cosine(M, a=(alpha, 1 - alpha), sym=sym, **options)


def _cosines(name: str, *amplitudes: float) -> Callable[..., Tensor]:
    def function(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
        return general_cosine(M, a=amplitudes, sym=sym, **options)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return `general_cosine` with the amplitudes {amplitudes}."
    return function


hann = _cosines("hann", 0.5, 0.5)
hamming = _cosines("hamming", 0.54, 0.46)
blackman = _cosines("blackman", 0.42, 0.5, 0.08)
nuttall = _cosines("nuttall", 0.3635819, 0.4891775, 0.1365995, 0.0106411)


def bartlett(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return a triangle."""
    return _window("bartlett", M, sym, options, lambda xp, x, half: 1 - abs(x) / half)


def cosine(M: int, *, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return half a period of a sine, whose zeros are half a point beyond the ends."""
    return _window("cosine", M, sym, options, lambda xp, x, half: xp.cos(math.pi * x / (2 * half + 1)))


def exponential(
    M: int, *, center: float | None = None, tau: float = 1.0, sym: bool = True, **options: Unpack[Options]
) -> Tensor:
    """Return `exp(-distance / tau)`, from the middle or, if it is not `sym`, from the point `center`."""
    if tau <= 0 or (sym and center is not None):
        raise ValueError(f"exponential: expected a positive tau, and no center if sym; got {tau} and {center}")
    if center is None:
        return _window("exponential", M, sym, options, lambda xp, x, half: xp.exp(-abs(x) / tau))
    return tabulated("exponential", M, options, lambda xp, i: xp.exp(-abs(i - center) / tau))


def gaussian(M: int, *, std: float = 1.0, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return a bell of height 1, whose standard deviation is `std` points."""
    if std <= 0:
        raise ValueError(f"gaussian: std must be positive, got {std}")
    return _window("gaussian", M, sym, options, lambda xp, x, half: xp.exp(-((x / std) ** 2) / 2))


def kaiser(M: int, *, beta: float = 12.0, sym: bool = True, **options: Unpack[Options]) -> Tensor:
    """Return `i0(beta * sqrt(1 - x**2)) / i0(beta)`, for `x` from -1 to 1."""
    if beta < 0:
        raise ValueError(f"kaiser: beta must not be negative, got {beta}")
    return _window(
        "kaiser", M, sym, options, lambda xp, x, half: xp.i0(beta * xp.sqrt(1 - (x / half) ** 2)) / xp.i0(beta)
    )
