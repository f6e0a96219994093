"""Work that a captured step must not take for part of its graph."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from microtorch.core.tensor import current_recorder

F = TypeVar("F", bound=Callable[..., Any])


def _aside(function: Any, repeats: bool) -> Any:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        recorder = current_recorder()
        if recorder is None:
            return function(*arguments, **keywords)
        return recorder.run_aside(
            functools.partial(_by_name, function, tuple(keywords)), (*arguments, *keywords.values()), repeats
        )

    return call


def _by_name(function: Callable[..., Any], names: tuple[str, ...], *values: Any) -> Any:
    count = len(values) - len(names)
    return function(*values[:count], **dict(zip(names, values[count:])))


def once(function: F) -> F:
    """Decorate what sets up lasting state, such as an optimiser's moments. A replay leaves it out."""
    return _aside(function, False)


def repeated(function: F) -> F:
    """Decorate what changes Python's own state, such as a scheduler's step. A replay calls it again."""
    return _aside(function, True)
