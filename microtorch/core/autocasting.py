"""The state of `amp.autocast`, for ops that check or compose before they reach a primitive."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from microtorch.core import dtypes
from microtorch.core.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])
CASTABLE = (dtypes.float16, dtypes.bfloat16, dtypes.float32)


class _State(threading.local):
    def __init__(self) -> None:
        self.dtypes = {"cpu": dtypes.bfloat16, "cuda": dtypes.float16}
        self.enabled: frozenset[str] = frozenset()  # kinds of device
        self.blocks: list[Any] = []


state = _State()


def converted(value: Any, lower: bool) -> Any:
    """A tensor, or each of several, in autocast's dtype or in float32, if autocast is on for its device."""
    if isinstance(value, tuple | list) and any(isinstance(x, Tensor) for x in value):
        return getattr(value, "_make", type(value))([converted(x, lower) for x in value])
    if not isinstance(value, Tensor) or value.dtype not in CASTABLE:
        return value
    kind = value._backend.kind
    return value.to(state.dtypes[kind] if lower else dtypes.float32) if kind in state.enabled else value


def _converting(function: F, lower: bool) -> F:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if state.enabled:
            args, kwargs = tuple(converted(x, lower) for x in args), {k: converted(x, lower) for k, x in kwargs.items()}
        return function(*args, **kwargs)

    return cast(F, call)


def autocast_lowers(function: F) -> F:
    """Under autocast, give the function its tensors in 16 bits."""
    return _converting(function, True)


def autocast_raises(function: F) -> F:
    """Under autocast, give the function its tensors in float32."""
    return _converting(function, False)


def autocast_promotes(function: F) -> F:
    """Under autocast, give the function its tensors in one dtype, and on the CPU lower nothing within it."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not (enabled := state.enabled):
            return function(*args, **kwargs)
        found = {x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.dtype in CASTABLE}
        if len(found) > 1:
            args, kwargs = converted(args, False), {key: converted(x, False) for key, x in kwargs.items()}
        state.enabled = enabled - {"cpu"}
        try:
            return function(*args, **kwargs)
        finally:
            state.enabled = enabled

    return cast(F, call)
