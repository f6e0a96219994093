"""Handles that remove hooks."""

from itertools import count
from typing import Any, Self


class RemovableHandle:
    """Adds a hook to a dictionary of them. `remove()`, or leaving its `with` block, takes the hook out."""

    _ids = count()

    def __init__(self, hooks: dict[int, Any], hook: Any = None, prepend: bool = False) -> None:
        self._hooks = hooks
        self.id = next(number for number in self._ids if number not in hooks)  # unpickled hooks come with their own
        others = list(hooks) if prepend else []
        if hook is not None:  # otherwise the caller adds it under `id`, as with PyTorch's
            hooks[self.id] = hook
        for key in others:
            hooks[key] = hooks.pop(key)

    def remove(self) -> None:
        self._hooks.pop(self.id, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
