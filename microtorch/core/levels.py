"""The calls of `vmap`, and the levels of forward mode, that are open in this thread."""

import threading
from typing import Any


class _Open(threading.local):
    def __init__(self) -> None:
        self.batches: list[Any] = []
        self.tangents: list[Any] = []


levels = _Open()


def is_transforming() -> bool:
    """Whether a tensor may now stand for a batch, or carry a tangent."""
    return bool(levels.batches or levels.tangents)
