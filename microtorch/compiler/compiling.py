"""`compile`, which puts a function or a module under a recorder that defers its ops."""

import functools
from collections.abc import Callable
from inspect import get_annotations
from types import MethodType
from typing import Any

from microtorch.graphs.deferring import Deferral
from microtorch.nn import Module


class Wrapper:
    """Stands for a function or any other callable, whose attributes it shares. It can be a method, and be pickled."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        binds = instance is not None and hasattr(self.__wrapped__, "__get__")
        return MethodType(self, instance) if binds else self  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("__wrapped__"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith("__") or any(name in get_annotations(kind) for kind in type(self).__mro__):
            vars(self)[name] = value
        else:
            setattr(self.__wrapped__, name, value)

    def _pickled(self, wrap: Callable[..., Any]) -> Any:
        """A decorated function is found by its name, which leads to this wrapper."""
        scope, name = getattr(self.__wrapped__, "__globals__", {}), getattr(self.__wrapped__, "__qualname__", "")
        return name if scope.get(name) is self else (wrap, (self.__wrapped__,))


class Compiled(Wrapper):
    _deferral: Deferral

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._deferral = Deferral()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._deferral(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return self._pickled(compile)


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: Any = "inductor",
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    disable: bool = False,
    **others: Any,
) -> Any:
    """Make a module or function faster by fusing its ops, forward and backward. Also a decorator.

    Its Python still runs at every call, so it does just what it did before, but for rounding. A module is compiled in
    place and returned. With `disable` nothing is done; PyTorch's other options choose among ways to compile, and here
    there is one.
    """
    if model is None:
        return functools.partial(compile, disable=disable)
    if disable or isinstance(model, type | Compiled) or not callable(model):
        return model
    if isinstance(model, Module):
        model.compile()
        return model
    return Compiled(model)


compile.__module__ = "microtorch"  # a pickle names it, so it must be a name that is kept
