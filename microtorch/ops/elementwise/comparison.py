"""Comparisons, logic, and choosing between values."""

import math
from collections.abc import Callable
from typing import Any, overload

from microtorch.core import dtypes
from microtorch.core.promotion import promote
from microtorch.core.shortcuts import Direct
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import TABLE, arithmetic as formulas
from microtorch.ops.arguments import Operand, check_one_dtype, check_real, check_tensors
from microtorch.ops.binding import BOUND, bind, op
from microtorch.ops.elementwise.primitives import primitive_of

__all__ = [
    "allclose", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "eq", "equal", "ge", "gt", "isclose", "isfinite", "isinf", "isnan", "isneginf", "isposinf", "le", "logical_and",
    "logical_not", "logical_or", "logical_xor", "lt", "ne", "where",
]  # fmt: skip


def _binary(name: str, operator: str, symbol: str, *aliases: str) -> Callable[[Operand, Operand], Tensor]:
    primitive = primitive_of(TABLE[name])

    def function(input: Operand, other: Operand) -> Tensor:
        if symbol[0] in "<>":
            check_real(name, input, other)
        return primitive(*promote(name, input, other))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return `input {symbol} other`, element by element."
    categories = (dtypes.BOOLEAN, dtypes.INTEGER, *[dtypes.FLOATING] * TABLE[name].is_truth)
    direct = Direct(primitive, categories=categories, rounds_numbers=True)
    return op(*aliases, in_place=True, operator=operator, direct=direct)(function)


eq = _binary("eq", "eq", "==")
ne = _binary("ne", "ne", "!=", "not_equal")
lt = _binary("lt", "lt", "<", "less")
le = _binary("le", "le", "<=", "less_equal")
gt = _binary("gt", "gt", ">", "greater")
ge = _binary("ge", "ge", ">=", "greater_equal")
bitwise_and = _binary("bitwise_and", "and", "&")
bitwise_or = _binary("bitwise_or", "or", "|")
bitwise_xor = _binary("bitwise_xor", "xor", "^")
bitwise_left_shift = _binary("bitwise_left_shift", "lshift", "<<")
bitwise_right_shift = _binary("bitwise_right_shift", "rshift", ">>")

_not, _isfinite, _where = map(primitive_of, (formulas.bitwise_not, formulas.isfinite, formulas.where))
_eq, _isinf, _is_close = map(primitive_of, (formulas.eq, formulas.isinf, formulas.is_close))


@op(in_place=True, direct=Direct(_not, categories=(dtypes.BOOLEAN, dtypes.INTEGER)))
def bitwise_not(input: Tensor) -> Tensor:
    """Return `~input`."""
    return _not(input)


bind("__invert__", BOUND["bitwise_not"])


def _logical(name: str, bitwise: Callable[[Operand, Operand], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    def function(input: Tensor, other: Tensor) -> Tensor:
        if not isinstance(other, Tensor):
            check_tensors(function.__name__, other=other)
        return bitwise(input.bool(), other.bool())

    function.__name__ = function.__qualname__ = f"logical_{name}"
    function.__doc__ = f"Return `input {name} other`, element by element, where all but zero is true."
    return op(in_place=True)(function)


logical_and = _logical("and", bitwise_and)
logical_or = _logical("or", bitwise_or)
logical_xor = _logical("xor", bitwise_xor)


@op(in_place=True)
def logical_not(input: Tensor) -> Tensor:
    """Return where the elements are zero."""
    return _not(input) if input.dtype is dtypes.bool_ else _eq(input, 0)


@op()
def isposinf(input: Tensor) -> Tensor:
    """Return where the elements are plus infinity."""
    return eq(input, math.inf)


@op()
def isneginf(input: Tensor) -> Tensor:
    """Return where the elements are minus infinity."""
    return eq(input, -math.inf)


@op(direct=Direct(_isinf))
def isinf(input: Tensor) -> Tensor:
    """Return where the elements are infinite."""
    return isinf(input.real) | isinf(input.imag) if input.dtype.is_complex else isposinf(input.abs())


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
    check_one_dtype("isclose", input, other)
    if input.dtype in (dtypes.float32, dtypes.float64) and not equal_nan:
        return _is_close(input, other, float(rtol), float(atol))
    a, b = promote("isclose", input.detach(), other.detach(), floating=True)
    close = eq(input, other)
    if rtol or atol:  # as floats, large integers that differ may have no error
        error = (a - b).abs()
        close = close | (isfinite(error) & (error <= atol + rtol * b.abs()))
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


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Operand, other: Operand) -> Tensor: ...
@op(is_method=False)
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """Return `input` where `condition` holds, and `other` elsewhere. Given neither, return its `nonzero` indices."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    if condition.dtype is not dtypes.bool_:
        raise RuntimeError(f"where: expected a boolean condition, got {describe(condition)}")
    a, b = promote("where", input, other)
    for number, tensor in ((a, b), (b, a)):
        if (
            type(number) is int
            and tensor.dtype._category == dtypes.INTEGER
            and number not in dtypes.whole_numbers(tensor.dtype)
        ):
            raise RuntimeError(f"where: {number} does not fit in {tensor.dtype}")
    return _where(condition, _beside(condition, a), _beside(condition, b))


def _beside(condition: Tensor, x: Operand) -> Operand:
    """A tensor without dimensions follows the condition to its device."""
    return (
        x.to(condition.device) if isinstance(x, Tensor) and x._backend is not condition._backend and not x.ndim else x
    )


def _where_method(self: Tensor, condition: Tensor, other: Operand) -> Tensor:
    """Return this tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, self, other)


bind("where", _where_method)
