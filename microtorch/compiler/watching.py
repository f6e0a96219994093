"""What a traced step asks of modules and optimisers, which a replay must find unchanged or follow."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from microtorch.core.tensor import Tensor
from microtorch.optim import Optimizer


@contextmanager
def watched(kind: type, name: str, note: Callable[[Any, bool], None]) -> Iterator[None]:
    """Call `note(instance, is_set)` before each use of an attribute. At other times it costs no more than any other."""

    def read(instance: Any) -> Any:
        if name not in vars(instance):
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
        note(instance, False)
        return vars(instance)[name]

    def write(instance: Any, value: Any) -> None:
        note(instance, True)
        vars(instance)[name] = value

    setattr(kind, name, property(read, write))
    try:
        yield
    finally:
        delattr(kind, name)


def settings_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """A copy of the groups that compares equal for as long as nothing in them is changed."""
    groups = vars(optimizer)["param_groups"]
    return [{key: x.copy() if type(x) is list else x for key, x in group.items()} for group in groups]


def counts_of(optimizer: Optimizer) -> dict[Any, Any]:
    """The plain numbers in an optimiser's state, which only its Python can change."""
    entries = [(id(key), entry) for key, entry in optimizer.state.items() if isinstance(entry, dict)]
    return {(key, name): x for key, entry in entries for name, x in entry.items() if isinstance(x, int | float)}


def are_same(a: Any, b: Any) -> bool:
    """Equality of settings, in which a tensor equals only itself."""
    if a is b or isinstance(a, Tensor) or isinstance(b, Tensor):
        return a is b
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(are_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(are_same, a, b))
    return bool(a == b)


def update_groups(optimizer: Optimizer, layout: list[tuple[int, int, int]]) -> tuple[Any, ...] | None:
    """What an update primitive takes for the present settings, or None if they need other rows than those traced.

    `layout` has, for each run of rows, the number of its parameter group, the count of rows and their width.
    """
    batches = [optimizer._batch({**group, "params": []}) for group in vars(optimizer)["param_groups"]]
    fits = all(batches[number][1] == width for number, _, width in layout)
    return tuple([(batches[number][0], count, width) for number, count, width in layout]) if fits else None
