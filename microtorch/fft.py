"""Discrete Fourier transforms.

`n` or `s` cuts the signal, or pads it with zeros. `norm` says which direction is divided by the number of points:
"backward", which is the default, "forward", or "ortho" for both by its root. 16-bit floats are taken as float32.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from microtorch._missing import publish
from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Dims, Shape, axes_of, axis_of, integers_of, widened
from microtorch.ops.binding import op
from microtorch.ops.making.creation import Options, create, maker
from microtorch.ops.moving.joining import cat

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "hfft2", "hfftn", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

publish(__name__)

# Each kind's adjoint, and what that does to the weight of the bins which also stand for their mirror images.
ADJOINTS = {"fft": ("ifft", 1), "ifft": ("fft", 1), "rfft": ("irfft", 0.5), "irfft": ("rfft", 2)}
FORWARD_POWERS = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}

_fourier = Primitive("Fourier", "fourier(x, axes, kind, length, scale, mirrored)")


@_fourier.gradient("x")
def _(grad: Tensor, axes: Shape, kind: str, length: int, scale: float, mirrored: float) -> Tensor:
    return _fourier(grad, axes, ADJOINTS[kind][0], length, scale, mirrored * ADJOINTS[kind][1])


def _resized(x: Tensor, axis: int, size: int) -> Tensor:
    if (lacking := size - x._shape[axis]) <= 0:
        return x.narrow(axis, 0, size) if lacking else x
    return cat([x, x.new_zeros(*x._shape[:axis], lacking, *x._shape[axis + 1 :])], axis)


@remembered
def _transform(name: str, kind: str, x: Tensor, s: Sequence[int] | None, dim: Dims, norm: str | None) -> Tensor:
    """The transforms of Hermitian signals are those of real ones, run the other way on the conjugate."""
    is_inverse, real_kind = kind[0] == "i", {"hfft": "irfft", "ihfft": "rfft"}.get(kind, kind)
    s = None if s is None else integers_of(name, (s,))
    dims = range(-(x.ndim if s is None else len(s)), 0) if dim is None else integers_of(name, (dim,))
    axes = tuple(axis_of(name, each, x.ndim) for each in dims)
    if len(set(axes)) < len(axes) or len(axes) > x.ndim or (s is not None and len(s) != len(axes)):
        raise RuntimeError(f"{name}: sizes {s} and dimensions {dim} do not suit {describe(x)}")
    if norm not in FORWARD_POWERS:
        raise RuntimeError(f"{name}: norm must be 'backward', 'forward' or 'ortho', not {norm!r}")
    if real_kind == "rfft" and x.dtype.is_complex:
        raise RuntimeError(f"{name}: expected real numbers, got {describe(x)}")
    if not axes and kind in ("fft", "ifft"):
        return x.to(dtypes.promote_types(x.dtype, dtypes.complex64), copy=True)
    sizes = [x._shape[axis] if s is None or s[i] == -1 else s[i] for i, axis in enumerate(axes)]
    if real_kind == "irfft" and axes and (s is None or s[-1] == -1):
        sizes[-1] = 2 * (sizes[-1] - 1)
    if min(sizes, default=0) < 1:
        raise RuntimeError(f"{name}: cannot transform {sizes} points of {describe(x)}")
    for axis, size in zip(axes, sizes):
        x = _resized(x, axis, size // 2 + 1 if real_kind == "irfft" and axis == axes[-1] else size)
    scale = math.prod(sizes) ** -abs(is_inverse - FORWARD_POWERS[norm])
    result = _fourier(x.conj() if kind == "hfft" else x, axes, real_kind, sizes[-1], scale, 1)
    return result.conj() if kind == "ihfft" else result


def _family(kind: str, meaning: str) -> list[Callable[..., Tensor]]:
    """The transforms along one dimension, two, and any number."""

    def transform(suffix: str, input: Tensor, *settings: Any) -> Tensor:
        name = f"fft.{kind}{suffix}"
        return _transform(name, kind, widened(*promote(name, input, floating=True)), *settings)

    def one(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        if n is not None and n < 1:
            raise RuntimeError(f"fft.{kind}: cannot transform {n} points")
        return transform("", input, None if n is None else (n,), (dim,), norm)

    def two(input: Tensor, s: Sequence[int] | None = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
        return transform("2", input, s, dim, norm)

    def many(input: Tensor, s: Sequence[int] | None = None, dim: Dims = None, norm: str | None = None) -> Tensor:
        return transform("n", input, s, dim, norm)

    one.__doc__ = f"Return {meaning}."
    two.__doc__ = f"Return `{kind}` over two dimensions."
    many.__doc__ = f"Return `{kind}` over several dimensions: by default the last `len(s)`, or all."
    for function, suffix in (one, ""), (two, "2"), (many, "n"):
        function.__name__ = function.__qualname__ = kind + suffix
    return [op(is_method=False)(function) for function in (one, two, many)]


fft, fft2, fftn = _family("fft", "the discrete Fourier transform")
ifft, ifft2, ifftn = _family("ifft", "the inverse of `fft`")
rfft, rfft2, rfftn = _family("rfft", "`fft` of a real signal, without the negative frequencies of the last `dim`")
irfft, irfft2, irfftn = _family("irfft", "the inverse of `rfft`. Without `n`, the signal's length is taken to be even")
hfft, hfft2, hfftn = _family("hfft", "`fft` of a Hermitian signal, of which `input` is the first half. It is real")
ihfft, ihfft2, ihfftn = _family("ihfft", "the inverse of `hfft`")


def _table(backend: Backend, dtype: np.dtype, count: int, function: Callable[[Any, Array], Array]) -> Array:
    if dtype.kind in "biu":
        raise ValueError(f"expected a floating-point dtype, got {dtype}")
    return function(backend.xp, backend.xp.arange(count, dtype=np.float64)).astype(dtype)


_tabulate = maker("Tabulate", _table)


def tabulated(name: str, count: int, options: Options, function: Callable[[Any, Array], Array]) -> Tensor:
    """A new tensor of `function(xp, i)` for each `i` below `count`, computed in float64."""
    if operator.index(count) < 0:
        raise RuntimeError(f"{name}: the length must not be negative, got {count}")
    return create(name, None, options, _tabulate, count, function)


def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """Return the frequency of each element of `fft`, for `n` samples that are `d` apart."""
    spacing = float(d)
    return tabulated("fft.fftfreq", n, options, lambda xp, i: xp.where(2 * i < n, i, i - n) / (n * spacing))


def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """Return the frequency of each element of `rfft`, for `n` samples that are `d` apart."""
    spacing = float(d)
    return tabulated("fft.rfftfreq", n if n < 0 else n // 2 + 1, options, lambda xp, i: i / (n * spacing))


def _shifted(name: str, x: Tensor, dim: Dims, sign: int) -> Tensor:
    axes = axes_of(name, dim, x.ndim)
    return x.roll([sign * (x._shape[axis] // 2) for axis in axes], axes) if axes else x.clone()


@op(is_method=False)
def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Move the zero frequency to the middle."""
    return _shifted("fft.fftshift", input, dim, 1)


@op(is_method=False)
def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Undo `fftshift`."""
    return _shifted("fft.ifftshift", input, dim, -1)
