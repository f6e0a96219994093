"""The parts of complex numbers."""

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import arithmetic
from microtorch.ops.binding import attribute, op
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.ops.moving.broadcasting import broadcast_tensors
from microtorch.ops.moving.joining import stack

__all__ = ["angle", "complex", "conj", "imag", "polar", "real", "view_as_complex", "view_as_real"]

_conj: Primitive = Primitive("Conj", arithmetic.conj, x=lambda grad: _conj(grad))
_real = Primitive("Real", lambda backend, x: x.real, view=True, x=lambda grad: grad)
_imag = Primitive("Imag", lambda backend, x: x.imag, view=True, x=lambda grad: grad * 1j)


@op()
def conj(input: Tensor) -> Tensor:
    """Return the complex conjugate, as a new tensor. A real tensor is returned as it is."""
    return _conj(input) if input.dtype.is_complex else input


@attribute
@op(is_method=False)
def real(input: Tensor) -> Tensor:
    """A view of the real parts."""
    return _real(input) if input.dtype.is_complex else input


@attribute
@op(is_method=False)
def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts."""
    if not input.dtype.is_complex:
        raise RuntimeError(f"imag: expected a complex tensor, got {describe(input)}")
    return _imag(input)


def _pairs(backend: Backend, x: Array) -> Array:
    return backend.strided(x.real, (*x.shape, 2), (*x.strides, x.itemsize // 2))


def _numbers(backend: Backend, x: Array) -> Array:
    result = x.view(f"c{2 * x.itemsize}")[..., 0]
    if backend.kind != "cpu" and result.size:  # a misaligned load would end the process's use of the GPU
        steps = [stride for n, stride in zip(result.shape, result.strides) if n > 1]
        if any(step % result.itemsize for step in (backend.address(result), *steps)):
            raise ValueError("on a GPU, its offset and its strides must be whole elements of the result; clone() it")
    return result


def _aligned(pairs: Tensor) -> Tensor:
    pairs = pairs.contiguous()
    return pairs if pairs._backend.kind == "cpu" else pairs.clone()


_as_real: Primitive = Primitive("ViewAsReal", _pairs, view=True, x=lambda grad: _as_complex(_aligned(grad)))
_as_complex: Primitive = Primitive("ViewAsComplex", _numbers, view=True, x=lambda grad: _as_real(grad))


@op(is_method=False)
def view_as_real(input: Tensor) -> Tensor:
    """View each complex number as a last dimension of two real ones."""
    if not input.dtype.is_complex:
        raise RuntimeError(f"view_as_real: expected a complex tensor, got {describe(input)}")
    return _as_real(input)


@op(is_method=False)
@composite("view_as_complex")
def view_as_complex(input: Tensor) -> Tensor:
    """View a last dimension of two adjacent real numbers as one complex number."""
    if input.dtype not in (dtypes.float32, dtypes.float64) or input._shape[-1:] != (2,):
        raise RuntimeError(f"view_as_complex: expected pairs of float32 or float64 numbers, got {describe(input)}")
    return _as_complex(input)


def _joined(backend: Backend, real: Array, imag: Array) -> Array:
    shape = real.shape if real.shape == imag.shape else np.broadcast_shapes(real.shape, imag.shape)
    result = backend.xp.empty(shape, "D" if real.itemsize == 8 else "F")
    backend.assign(result.real, real)
    backend.assign(result.imag, imag)
    return result


_complex = Primitive("Complex", _joined, real=lambda grad: grad.real, imag=lambda grad: grad.imag)


@op(is_method=False)
def complex(real: Tensor, imag: Tensor) -> Tensor:
    """Return `real + 1j * imag`."""
    if isinstance(imag, Tensor) and real.dtype is imag.dtype and real.dtype in (dtypes.float32, dtypes.float64):
        return _complex(real, imag)
    return view_as_complex(stack(broadcast_tensors(real, imag), -1))


@op(is_method=False)
@composite("polar")
def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """Return the complex numbers with these magnitudes and angles."""
    return complex(abs * angle.cos(), abs * angle.sin())


@op()
def angle(input: Tensor) -> Tensor:
    """Return each element's angle from the positive real axis."""
    if input.dtype.is_complex:
        return imag(input).atan2(real(input))
    return primitive_of(arithmetic.real_angle)(*promote("angle", input, floating=True))
