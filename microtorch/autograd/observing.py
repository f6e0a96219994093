"""Who watches this thread's backward passes: anomaly detection, a profiler, or both."""

import threading
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from microtorch.core.tensor import Node

Observer = Callable[[Node, Callable[[], list[Any]]], list[Any]]


def _nested(inner: Observer, outer: Observer) -> Observer:
    return lambda node, run: outer(node, partial(inner, node, run))


class _Observers(threading.local):
    """The engine calls `combined(node, run)`, unless it is None, in place of each node's `run()`."""

    members: tuple[Observer, ...] = ()
    combined: Observer | None = None

    def switch(self, observer: Observer, on: bool) -> None:
        self.members = (*(member for member in self.members if member != observer), *[observer] * on)
        self.combined = reduce(_nested, self.members) if self.members else None


observers = _Observers()
