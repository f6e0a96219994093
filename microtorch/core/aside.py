"""Work that a captured step must not take for part of its graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from microtorch.core.tensor import current_recorder

F = TypeVar("F", bound=Callable[..., Any])


def _aside(function: Any, kind: str) -> Any:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if (recorder := current_recorder()) is None:
            return function(*arguments, **keywords)
        count, names = len(arguments), tuple(keywords)

        @functools.wraps(function)
        def by_position(*values: Any) -> Any:
            return function(*values[:count], **dict(zip(names, values[count:])))

        return recorder.run_aside(by_position, (*arguments, *keywords.values()), kind)

    return call


def once(function: F) -> F:
    """Decorate what sets up lasting state, such as an optimiser's moments. A replay leaves it out."""
    return _aside(function, "once")


def constant(function: F) -> F:
    """Like `once`, for a function that returns tensors which will never change. The step may read their values."""
    return _aside(function, "constant")


def repeated(function: F) -> F:
    """Decorate what changes Python's own state, such as a scheduler's step. A replay calls it again."""
    return _aside(function, "repeated")
