"""Calling a module with other tensors in place of its own."""

from collections.abc import MutableMapping, Sequence
from typing import Any

from microtorch.core.tensor import Tensor, type_name
from microtorch.nn.modules.module import Module

__all__ = ["functional_call"]

Tensors = MutableMapping[str, Any]
Place = tuple[Tensors, str]  # a table of a module's members, and a key in it


def _places(module: Module) -> dict[str, Place]:
    """Where each parameter and buffer is kept, by its dotted name."""
    return {
        f"{path}.{key}" if path else key: (table, key)
        for path, each in module.named_modules(remove_duplicate=False)
        for table in (each._parameters, each._buffers)
        for key in table
    }


def _merged(given: Tensors | Sequence[Tensors]) -> dict[str, Tensors]:
    """The dictionary that has each name."""
    tables = given if isinstance(given, Sequence) else [given]
    if not all(isinstance(table, MutableMapping) for table in tables):
        raise ValueError(f"functional_call: expected a dictionary of tensors, or several, got {type_name(given)}")
    owners = {name: table for table in tables for name in table}
    if len(owners) < sum(map(len, tables)):
        repeated = [name for name in owners if sum(name in table for table in tables) > 1]
        raise ValueError(f"functional_call: {repeated} are in more than one of the dictionaries")
    return owners


def _tie(values: dict[str, Any], places: dict[str, Place]) -> None:
    """Give each tensor's replacement to its other names too."""
    own = {name: id(table[key]) for name, (table, key) in places.items() if table[key] is not None}
    chosen: dict[int, str] = {}
    for name in values:
        if name in own and values[first := chosen.setdefault(own[name], name)] is not values[name]:
            raise ValueError(f"functional_call: {first!r} and {name!r} are tied; give one tensor, or tie_weights=False")
    values.update({name: values[chosen[tensor]] for name, tensor in own.items() if tensor in chosen})


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Tensors | Sequence[Tensors],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Return `module(*args, **kwargs)`, with these tensors in place of the parameters and buffers of their names.

    The module is as it was afterwards: a change to a buffer reaches the dictionary instead. With `tie_weights`, a
    tensor that has several names is replaced under all. With `strict`, the names must be exactly the module's.
    """
    if not isinstance(module, Module):
        raise TypeError(f"functional_call: expected a Module, got {type_name(module)}")
    owners, places = _merged(parameter_and_buffer_dicts), _places(module)
    values = {name: table[name] for name, table in owners.items()}
    if wrong := [name for name, x in values.items() if x is not None and not isinstance(x, Tensor)]:
        raise TypeError(f"functional_call: {wrong[0]!r} must be a Tensor, not {type_name(values[wrong[0]])}")
    if tie_weights:
        _tie(values, places)
    unexpected = sorted(values.keys() - places.keys())
    if strict:
        missing = [name for name, (table, key) in places.items() if name not in values and table[key] is not None]
        if missing or unexpected:
            raise RuntimeError(f"functional_call: missing {missing}, and unexpected {unexpected}")
    for name in unexpected:  # a plain attribute, which may be new
        path, _, key = name.rpartition(".")
        places[name] = vars(module.get_submodule(path)), key
    before = {name: places[name][0].get(places[name][1], ...) for name in values}
    try:
        for name, value in values.items():
            places[name][0][places[name][1]] = value
        values = {name: places[name][0][places[name][1]] for name in owners}
        return module(*(() if args is None else args if isinstance(args, tuple) else (args,)), **(kwargs or {}))
    finally:
        for name, table in owners.items():
            if (latest := places[name][0].get(places[name][1])) is not values[name]:
                table[name] = latest
        for name, value in before.items():
            if value is ...:
                places[name][0].pop(places[name][1], None)
            else:
                places[name][0][places[name][1]] = value
