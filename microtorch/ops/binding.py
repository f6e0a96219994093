"""The one mechanism that points upward: ops become Tensor's methods and operators here."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from microtorch.core import remembering
from microtorch.core.shortcuts import Direct, in_place_form, operator_for, published
from microtorch.core.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])

BOUND: dict[str, Any] = {}  # every attribute given to Tensor, from which its stub is written and checked
OPERANDS = (Tensor, float, int, complex, np.generic, np.ndarray)


def bind(name: str, attribute: Any) -> None:
    BOUND[name] = attribute
    setattr(Tensor, name, attribute)


def method(function: F) -> F:
    """Make a function a method of Tensor, under its own name."""
    bind(function.__name__, function)
    return function


def attribute(function: F) -> F:
    """Make a function a read-only property of Tensor."""
    bind(function.__name__, property(function))
    return function


def op(
    *aliases: str,
    in_place: bool = False,
    operator: str = "",
    is_method: bool = True,
    direct: Direct | None = None,
    remembered: bool = False,
) -> Callable[[F], F]:
    """Make a function public: it takes `out=`, and is a method of Tensor under its name and any aliases.

    `in_place` adds the method `name_`. `operator="add"` adds `+`, in both orders, and `+=` with `in_place`. The usual
    calls of an op that has `direct` never reach its Python, and in place they need no temporary. Nor do the
    repeated calls of one that is `remembered`: see core/remembering.pyx for the ops that may be.
    """

    def publish(function: F) -> F:
        name, first = function.__name__, getattr(function, "__wrapped__", function).__code__.co_varnames[0]
        if direct:
            direct.read(getattr(function, "__wrapped__", function))
        function = remembering.remembered(function) if remembered else function
        public = published(function, first if function.__annotations__.get(first) is Tensor else None, direct)
        for each in (name, *aliases) if is_method else ():
            bind(each, public if direct or "dim" in function.__annotations__ else function)
            if in_place:
                change = in_place_form(f"{each}_", function, direct)
                bind(f"{each}_", remembering.remembered(change) if remembered else change)
        if operator:
            _bind_operator(operator, function, direct, BOUND.get(f"{name}_"))
        return public

    return publish


def _bind_operator(name: str, function: Callable[..., Any], direct: Direct | None, in_place: Any) -> None:
    """An operand of a type that we do not know is left to that type, as Python expects."""

    def forward(self: Tensor, other: Any) -> Tensor:
        return function(self, other) if isinstance(other, OPERANDS) else NotImplemented

    def reflected(self: Tensor, other: Any) -> Tensor:
        return function(other, self) if isinstance(other, OPERANDS) else NotImplemented

    def augmented(self: Tensor, other: Any) -> Tensor:
        return in_place(self, other)

    bind(f"__{name}__", operator_for(forward, direct, False) if direct else forward)
    if name not in ("eq", "ne", "lt", "le", "gt", "ge"):
        bind(f"__r{name}__", operator_for(reflected, direct, True) if direct else reflected)
        if in_place:
            bind(f"__i{name}__", augmented)
