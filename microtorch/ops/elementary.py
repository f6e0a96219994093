"""Elementary functions. Integers and booleans become the default floating-point dtype."""

from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor
from microtorch.ops.arithmetic import conjugate
from microtorch.ops.binding import op

__all__ = ["exp", "log", "sqrt"]

_exp = Primitive("Exp", lambda backend, x: backend.exp(x), x=lambda grad, result: grad * conjugate(result))
_log = Primitive("Log", lambda backend, x: backend.log(x), x=lambda grad, x: grad / conjugate(x))
_sqrt = Primitive("Sqrt", lambda backend, x: backend.sqrt(x), x=lambda grad, result: grad / conjugate(2 * result))


@op(in_place=True)
def exp(input: Tensor) -> Tensor:
    """Return e to the power of each element."""
    return _exp(*promote("exp", input, floating=True))


@op(in_place=True)
def log(input: Tensor) -> Tensor:
    """Return the natural logarithm of each element."""
    return _log(*promote("log", input, floating=True))


@op(in_place=True)
def sqrt(input: Tensor) -> Tensor:
    """Return the square root of each element."""
    return _sqrt(*promote("sqrt", input, floating=True))
