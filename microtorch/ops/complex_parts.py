"""The parts of complex numbers."""

from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.binding import attribute, op

__all__ = ["conj", "imag", "real"]

_conj: Primitive = Primitive("Conj", "conj(x)", x=lambda grad: _conj(grad))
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
