"""The one mechanism that points upward: ops become Tensor's methods and operators here."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar, cast

import numpy as np

from microtorch.core.tensor import Tensor, type_name

F = TypeVar("F", bound=Callable[..., Any])

BOUND: dict[str, Any] = {}  # every attribute given to Tensor, from which its stub is written and checked
NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
OPERANDS = (Tensor, float, int, complex, np.generic, np.ndarray)


def bind(name: str, attribute: Any) -> None:
    BOUND[name] = attribute
    setattr(Tensor, name, attribute)


class _Deferred:
    def __init__(self, package: str, name: str) -> None:
        self.package, self.name = package, name

    def __get__(self, instance: Tensor | None, owner: type) -> Any:
        import_module(self.package)
        return BOUND[self.name].__get__(instance, owner)


def defer(package: str, names: str) -> None:
    """Let the first use of any of these attributes import the package that binds them."""
    for name in names.split():
        setattr(Tensor, name, _Deferred(package, name))


def method(function: F) -> F:
    """Make a function a method of Tensor, under its own name."""
    bind(function.__name__, function)
    return function


def attribute(function: F) -> F:
    """Make a function a read-only property of Tensor."""
    bind(function.__name__, property(function))
    return function


def op(*aliases: str, in_place: bool = False, operator: str = "", is_method: bool = True) -> Callable[[F], F]:
    """Make a function public: it takes `out=`, and is a method of Tensor under its name and any aliases.

    `in_place` adds the method `name_`. `operator="add"` adds `+`, in both orders, and `+=` with `in_place`.
    """

    def publish(function: F) -> F:
        name = function.__name__
        first = getattr(function, "__wrapped__", function).__code__.co_varnames[0]
        takes_tensor = function.__annotations__.get(first) is Tensor

        @functools.wraps(function)
        def public(*args: Any, out: Any = None, **kwargs: Any) -> Any:
            if kwargs:
                kwargs = {NUMPY_SPELLINGS.get(key, key): value for key, value in kwargs.items()}
            if takes_tensor and args and not isinstance(args[0], Tensor):
                raise TypeError(f"{name}: {first} must be a Tensor, not {type_name(args[0])}")
            result = function(*args, **kwargs)
            if out is None:
                return result
            if isinstance(result, Tensor):
                return result._copy_to(out, name)
            for part, destination in zip(result, out, strict=True):
                part._copy_to(destination, name)
            return out

        for each in (name, *aliases) if is_method else ():
            bind(each, public if "dim" in function.__annotations__ else function)
            if in_place:
                bind(f"{each}_", _in_place(f"{each}_", function))
        if operator:
            bind_operator(operator, function, BOUND.get(f"{name}_"))
        return cast(F, public)

    return publish


def _in_place(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def change(self: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        return self._change(name, function, args, kwargs)

    change.__name__, change.__doc__ = name, f"`{function.__name__}`, in place."
    return change


def bind_operator(name: str, function: Callable[..., Any], in_place: Callable[..., Any] | None = None) -> None:
    """An operand of a type that we do not know is left to that type, as Python expects."""

    def forward(self: Tensor, other: Any) -> Tensor:
        return function(self, other) if isinstance(other, OPERANDS) else NotImplemented

    def reflected(self: Tensor, other: Any) -> Tensor:
        return function(other, self) if isinstance(other, OPERANDS) else NotImplemented

    def augmented(self: Tensor, other: Any) -> Tensor:
        return in_place(self, other)  # type: ignore[misc]

    bind(f"__{name}__", forward)
    if name not in ("eq", "ne", "lt", "le", "gt", "ge"):
        bind(f"__r{name}__", reflected)
        if in_place:
            bind(f"__i{name}__", augmented)
