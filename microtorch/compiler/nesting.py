"""Arrays that travel inside a primitive's other arguments, as a quantised tensor's scales do."""

import gc
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from microtorch.backends import Backend
from microtorch.backends.common.fused import Coded, Format
from microtorch.core.tensor import Tensor
from microtorch.graphs.graph import is_array
from microtorch.graphs.lowering import PLAIN

UNSEARCHED = (*PLAIN, Format, Backend, type, FunctionType, ModuleType)
DEEPEST = 8  # of objects inside each other


class Place(int):
    """Stands for the array at this position among a call's extra operands."""


def arrays_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The arrays that any object holds, which the garbage collector's own links lead to."""
    if isinstance(value, UNSEARCHED) or depth > DEEPEST or hasattr(type(value), "never_changes"):
        return
    if isinstance(value, Tensor) or is_array(value):
        yield value._array if isinstance(value, Tensor) else value
    else:
        for part in value if type(value) is tuple else gc.get_referents(value):
            yield from arrays_in(part, depth + 1)


def replaced(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy in which each array or place is changed. Arrays in objects that we cannot copy stay as they are."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([replaced(x, change) for x in value])
    if type(value) is Coded and value.kept is None:
        codes, scale, zero = replaced((value.codes, value.scale, value.zero), change)
        return Coded(codes, value.format, value.shape, value.packed_axis, scale, zero, None, value.flipped)
    return change(value) if type(value) is Place or is_array(value) else value


def with_places_filled(function: Callable[..., Any], templates: dict[int, Any], count: int, *operands: Any) -> Any:
    """Call a function on the first `count` operands, with the rest put in the places of these templates."""
    arguments = list(operands[:count])
    for position, template in templates.items():
        arguments[position] = replaced(template, lambda place: operands[count + place])
    return function(*arguments)
