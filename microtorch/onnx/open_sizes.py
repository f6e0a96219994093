"""Numbers that stand in for open sizes while a model runs, and report what Python does with them.

Each holds its value in this run, and beside it an array of the values that it would have at a great many other sizes
of the open axes. Arithmetic is done on both. So one run shows at which other sizes a comparison would go the other way.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Values = np.ndarray | None  # in float64, with NaN where there is no answer; None if they are not known


class Listener(Protocol):
    is_listening: bool

    def computed(self, function: Callable[..., Any], operands: list[Any]) -> Values:
        """Apply a NumPy function to arrays of values and to numbers."""

    def decided(self, outcomes: Values, outcome: bool) -> None:
        """Python has branched on a comparison."""

    def converted(self, values: Values, value: Any) -> None:
        """Python has taken the plain number, which cannot be followed further."""


class OpenNumber:
    value: Any
    values: Values
    listener: Listener

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """This lets it pass `isinstance(n, int)`. A true subclass of int would be read by `range` without a report."""
        return type(self.value)

    def taken(self) -> Any:
        if self.listener.is_listening:
            self.listener.converted(self.values, self.value)
        return self.value

    def item(self) -> Any:
        """`arange` is the one op that rounds the number that it gets this way, so there it stays open."""
        return self if sys._getframe(1).f_code.co_qualname.startswith("arange") else self.taken()

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(*plain(operands, OpenNumber.taken), **options)

    def __array_function__(self, function: Any, types: Any, operands: Any, options: Any) -> Any:
        return function(*plain(operands, OpenNumber.taken), **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.taken(), name)

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self: Any, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __round__(self, digits: int | None = None) -> Any:
        return _apply(round, np.rint, self) if digits is None else round(self.taken(), digits)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.taken(),)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)

    __str__ = __repr__


class OpenInteger(OpenNumber, np.int64):  # type: ignore[misc]
    """Ops take a NumPy scalar wherever they take a number."""

    dtype: Any = np.dtype(np.int64)


class OpenReal(OpenNumber, np.longdouble):  # type: ignore[misc]
    """It is no `np.float64`, since that is a true subclass of float."""

    dtype: Any = np.dtype(np.float64)


def is_open(item: Any) -> bool:
    return issubclass(type(item), OpenNumber)


def opened(value: Any, values: Values, listener: Listener) -> Any:
    number = (OpenInteger if isinstance(value, int) else OpenReal)(value)
    number.__dict__.update(value=value, values=values, listener=listener)
    return number


def plain(item: Any, read: Callable[[Any], Any] = operator.attrgetter("value")) -> Any:
    """The same item, with ordinary numbers in place of the open ones inside it."""
    if isinstance(item, slice):
        return slice(*plain((item.start, item.stop, item.step), read))
    if isinstance(item, tuple | list):
        return getattr(item, "_make", type(item))([plain(part, read) for part in item])
    return read(item) if is_open(item) else item


def _apply(on_numbers: Callable[..., Any], on_arrays: Callable[..., Any], *operands: Any) -> Any:
    if not all(isinstance(x, int | float | np.integer | np.floating) for x in operands):
        if isinstance(operands[0], tuple | list | str) or isinstance(operands[-1], tuple | list | str):
            return on_numbers(*(x.taken() if is_open(x) else x for x in operands))
        return on_numbers(*plain(operands))  # a tensor's op records the number for itself
    result = on_numbers(*(x.value if is_open(x) else x.item() if isinstance(x, np.generic) else x for x in operands))
    live = [is_open(x) and x.listener.is_listening for x in operands]  # a model may have kept one from an earlier run
    if not any(live):
        return result
    listener = operands[live.index(True)].listener
    values = listener.computed(on_arrays, [x.values if is_live else plain(x) for x, is_live in zip(operands, live)])
    if isinstance(result, bool):
        listener.decided(values, result)
        return result
    return result if values is not None and not values.ndim else opened(result, values, listener)


def _define(name: str, on_numbers: Callable[..., Any], on_arrays: Callable[..., Any], reflects: bool = False) -> None:
    setattr(OpenNumber, f"__{name}__", lambda *operands: _apply(on_numbers, on_arrays, *operands))
    if reflects:
        setattr(OpenNumber, f"__r{name}__", lambda self, other: _apply(on_numbers, on_arrays, other, self))


def _on_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*(np.asarray(x).astype(np.int64) for x in operands)) + 0 * sum(operands)


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _define(_name, getattr(operator, _name), getattr(operator, _name), reflects=True)
for _name in ("and", "or", "xor", "lshift", "rshift"):
    _define(_name, getattr(operator, f"__{_name}__"), _on_integers(getattr(operator, f"__{_name}__")), reflects=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs"):
    _define(_name, getattr(operator, _name), getattr(operator, _name))
for _name in ("floor", "ceil", "trunc"):
    _define(_name, getattr(math, _name), getattr(np, _name))
_define("invert", operator.invert, lambda values: -values - 1)
for _conversion in (int, float, complex, hash, operator.index):
    setattr(OpenNumber, f"__{_conversion.__name__}__", lambda self, convert=_conversion: convert(self.taken()))


def _stand_in(kind: type, convert: Callable[[Any], Any]) -> type:
    class Like(type):
        def __instancecheck__(cls, item: Any) -> bool:
            return isinstance(item, kind)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return convert(args[0]) if len(args) == 1 and is_open(args[0]) else kind(*args, **kwargs)

    return Like(kind.__name__, (kind,), {})


# Python makes these built-ins return plain numbers. Their stand-ins keep a size open.
STAND_INS = {
    "int": _stand_in(int, math.trunc),
    "float": _stand_in(float, lambda n: n * 1.0),
    "len": lambda item: item._shape[0] if getattr(item, "_shape", None) and hasattr(item, "_array") else len(item),
}
