"""Nested tuples, lists and dictionaries, whose leaves are anything else."""

import copy
from collections.abc import Callable, Collection, Iterable
from typing import Any

from microtorch.core.tensor import Tensor, type_name

# Other containers, by class. One function gives the children and a context, and the other makes a container of those.
REGISTERED: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {}


def children_of(tree: Any) -> Collection[Any] | None:
    """None for a leaf."""
    if type(tree) in REGISTERED and not isinstance(tree, dict):
        return list(REGISTERED[type(tree)][0](tree)[0])
    if type(tree) in (tuple, list) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return tree
    return tree.values() if isinstance(tree, dict) else None


def leaves(tree: Any) -> list[Any]:
    if isinstance(tree, Tensor) or (children := children_of(tree)) is None:
        return [tree]
    return [leaf for child in children for leaf in leaves(child)]


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Tensor) or (children := children_of(tree)) is None:
        return function(tree)
    items = [mapped(function, child) for child in children]
    if not isinstance(tree, dict):
        if type(tree) in REGISTERED:
            flatten, unflatten = REGISTERED[type(tree)]
            return unflatten(items, flatten(tree)[1])
        return getattr(tree, "_make", type(tree))(items)
    twin = copy.copy(tree)
    for key, item in zip(tree, items):  # a subclass's `update` may add to the values, or be refused
        twin[key] = item
    return twin


def rebuilt(tree: Any, items: Iterable[Any]) -> Any:
    """The same containers, with these leaves."""
    remaining = iter(items)
    return mapped(lambda _: next(remaining), tree)


def matched(op: str, name: str, given: Any, tree: Any, spreads: bool = False) -> list[Any]:
    """What `given` has for each leaf of `tree`. With `spreads`, one of its leaves may serve a whole branch."""
    ours, theirs = children_of(given), children_of(tree)
    if ours is None and (theirs is None or spreads):
        return [given] * len(leaves(tree))
    alike = ours is not None and theirs is not None and isinstance(given, dict) == isinstance(tree, dict)
    if alike and not isinstance(tree, dict):
        given, tree = ours, theirs
    if not alike or (given.keys() != tree.keys() if isinstance(tree, dict) else len(given) != len(tree)):
        outline, expected = (mapped(lambda _: ..., each) for each in (given, tree))
        error = ValueError if spreads else RuntimeError
        raise error(f"{op}: the structure of {name} is {outline}, where {expected} is needed".replace("Ellipsis", "*"))
    keys = tree if isinstance(tree, dict) else range(len(tree))
    return [leaf for key in keys for leaf in matched(op, name, given[key], tree[key], spreads)]


def tensors_in(op: str, name: str, tree: Any) -> list[Tensor]:
    """The leaves, which must be tensors."""
    found = leaves(tree)
    wrong = [type_name(x) for x in found if not isinstance(x, Tensor)]
    if wrong or not found:
        raise RuntimeError(f"{op}: expected {name} to hold only tensors, got {wrong[0] if wrong else 'none'}")
    return found
