"""Comparisons, logic, and choosing between values."""

from collections.abc import Callable

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote, result_type
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Operand, check_real, check_tensors
from microtorch.ops.binding import BOUND, bind, op

__all__ = [
    "allclose", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "eq", "equal", "ge", "gt", "isclose",
    "isfinite", "isnan", "le", "lt", "ne", "where",
]  # fmt: skip


def _binary(name: str, operator: str, symbol: str) -> Callable[[Operand, Operand], Tensor]:
    primitive = Primitive(name, f"{name}(a, b)")

    def function(input: Operand, other: Operand) -> Tensor:
        if symbol[0] in "<>":
            check_real(name, input, other)
        return primitive(*promote(name, input, other))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return `input {symbol} other`, element by element."
    return op(in_place=True, operator=operator)(function)


eq = _binary("eq", "eq", "==")
ne = _binary("ne", "ne", "!=")
lt = _binary("lt", "lt", "<")
le = _binary("le", "le", "<=")
gt = _binary("gt", "gt", ">")
ge = _binary("ge", "ge", ">=")
bitwise_and = _binary("bitwise_and", "and", "&")
bitwise_or = _binary("bitwise_or", "or", "|")
bitwise_xor = _binary("bitwise_xor", "xor", "^")

_not = Primitive("bitwise_not", "bitwise_not(x)")
_isfinite = Primitive("isfinite", "isfinite(x)")


@op(in_place=True)
def bitwise_not(input: Tensor) -> Tensor:
    """Return `~input`."""
    return _not(input)


bind("__invert__", BOUND["bitwise_not"])


@op()
def isfinite(input: Tensor) -> Tensor:
    """Return where the elements are neither infinite nor NaN."""
    return _isfinite(input)


@op()
def isnan(input: Tensor) -> Tensor:
    """Return where the elements are NaN."""
    return ne(input, input)


@op()
def isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Return where `|input - other| <= atol + rtol * |other|`."""
    check_tensors("isclose", other=other)
    if input.dtype is not other.dtype:
        raise RuntimeError(f"isclose: expected one dtype, got {describe(input)} and {describe(other)}")
    a, b = promote("isclose", input.detach(), other.detach(), floating=True)
    error = (a - b).abs()
    close = eq(input, other) | (isfinite(error) & (error <= atol + rtol * b.abs()))
    return close | (isnan(a) & isnan(b)) if equal_nan else close


@op()
def allclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> bool:
    """Return whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@op()
def equal(input: Tensor, other: Tensor) -> bool:
    """Return whether two tensors have the same shape and elements."""
    check_tensors("equal", other=other)
    return input._shape == other._shape and bool(eq(input, other).all())


def _choose(backend: Backend, condition: Array, a: Array, b: Array, dtype: dtypes.dtype) -> Array:
    a, b = (x if hasattr(x, "dtype") else backend.xp.full((), x, dtype._numpy) for x in (a, b))
    return backend.xp.where(condition, a, b)


_where: Primitive = Primitive(
    "Where",
    _choose,
    a=lambda grad, condition: _where(condition, grad, 0, grad.dtype),
    b=lambda grad, condition: _where(condition, 0, grad, grad.dtype),
)


@op(is_method=False)
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor:
    """Return `input` where `condition` holds, and `other` elsewhere."""
    if condition.dtype is not dtypes.bool_:
        raise RuntimeError(f"where: expected a boolean condition, got {describe(condition)}")
    a, b = promote("where", input, other)
    a, b = (x.to(condition.device) if isinstance(x, Tensor) and not x.ndim else x for x in (a, b))
    return _where(condition, a, b, result_type(input, other))
