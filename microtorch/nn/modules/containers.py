"""Modules that hold other modules.

Their methods call one another just as PyTorch's do, since a subclass that overrides one relies on which those are.
"""

import operator
from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from itertools import groupby
from typing import Any, Self

from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.nn.modules.fusion import run_in_turn
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import Parameter

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


def _as_parameter(value: Any) -> Any:
    return value if value is None or isinstance(value, Parameter) else Parameter(value)


def _position(container: Any, index: int) -> int:
    index, count = operator.index(index), len(container)
    if not -count <= index < count:
        raise IndexError(f"{type(container).__name__}: index {index} is out of range for {count} members")
    return index % count


def _sliced(container: Module, plain: type, members: Any) -> Any:
    """A container of the same class for these members, or a plain one if its constructor takes other arguments."""
    try:
        return type(container)(members)  # type: ignore[call-arg]
    except TypeError:
        return plain(members)


def _list_parameters(container: Module) -> str:
    return "\n".join(f"({name}): {describe(x)}" for name, x in container._parameters.items() if x is not None)


class _Ordered(Module):
    """The list methods that `Sequential` and `ModuleList` share."""

    def _name_at(self, index: int) -> str:
        return str(_position(self, index))

    def _renumber(self, modules: list[Module]) -> Self:
        if wrong := [type_name(module) for module in modules if not isinstance(module, Module | None)]:
            raise TypeError(f"{type(self).__name__}: expected a Module, got {wrong[0]}")
        for name in list(self._modules):
            del self._modules[name]
        self._modules.update((str(number), module) for number, module in enumerate(modules))
        return self

    def _add_at_end(self, modules: Iterable[Module]) -> Self:
        for module in list(modules):
            number = len(self._modules)
            while str(number) in self._modules:  # a slice of a Sequential keeps its old numbers
                number += 1
            self.add_module(str(number), module)
        return self

    def __len__(self) -> int:
        return len(self._modules)

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules.values())

    def __setitem__(self, index: int, module: Module) -> None:
        self.add_module(self._name_at(index), module)

    def __delitem__(self, index: int | slice) -> None:
        modules = list(self._modules.values())
        del modules[index]
        self._renumber(modules)

    def append(self, module: Module) -> Self:
        """Add a module at the end."""
        return self._add_at_end([module])

    def extend(self, modules: Iterable[Module]) -> Self:
        """Add modules at the end."""
        return self._add_at_end(modules)

    def insert(self, index: int, module: Module) -> Self:
        """Add a module before this position."""
        modules = list(self._modules.values())
        modules.insert(index, module)
        return self._renumber(modules)

    def pop(self, key: int | slice) -> Module:
        """Remove the module at this position, or a slice of them, and return it."""
        module = self[key]  # type: ignore[index]
        del self[key]
        return module


class Sequential(_Ordered):
    """Passes its input through modules in turn. Give them one by one, or by name in one dictionary."""

    def __init__(self, *args: Any) -> None:
        super().__init__()
        named = args[0].items() if len(args) == 1 and isinstance(args[0], Mapping) else enumerate(args)
        for name, module in named:
            self.add_module(str(name), module)

    def _name_at(self, index: int) -> str:
        return list(self._modules)[_position(self, index)]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _sliced(self, Sequential, OrderedDict(list(self._modules.items())[index]))
        return self._modules[self._name_at(index)]

    def extend(self, sequential: Iterable[Module]) -> Self:
        """Add modules at the end."""
        for module in list(sequential):
            self.append(module)
        return self

    def __iadd__(self, other: Iterable[Module]) -> Self:
        return self._add_at_end(other)

    def __add__(self, other: "Sequential") -> "Sequential":
        return Sequential(*self, *other)

    def _repeats(self, times: int) -> list[Module]:
        if operator.index(times) < 1:
            raise ValueError(f"{type(self).__name__}: can only be repeated a positive number of times, not {times}")
        return list(self) * times

    def __mul__(self, other: int) -> "Sequential":
        return Sequential(*self._repeats(other))

    __rmul__ = __mul__

    def __imul__(self, other: int) -> Self:
        return self._add_at_end(self._repeats(other)[len(self) :])

    def forward(self, input: Any) -> Any:
        return run_in_turn(self._modules.values() if type(self) is Sequential else self, input)


class ModuleList(_Ordered):
    """A list whose modules are registered."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self += modules

    def __iadd__(self, modules: Iterable[Module]) -> Self:
        self.extend(modules)
        return self

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _sliced(self, ModuleList, list(self._modules.values())[index])
        return self._modules[self._name_at(index)]

    def __add__(self, other: Iterable[Module]) -> "ModuleList":
        return ModuleList([*self, *other])

    def _listed_children(self) -> list[str]:
        """Neighbours that look alike are shown once."""
        lines = []
        for text, run in groupby(enumerate(map(repr, self._modules.values())), operator.itemgetter(1)):
            first, *rest = [place for place, _ in run]
            lines.append(f"({first}-{rest[-1]}): {len(rest) + 1} x {text}" if rest else f"({first}): {text}")
        return lines


class _Keyed(Module):
    """The dictionary methods that `ModuleDict` and `ParameterDict` share."""

    _table: str

    @property
    def _members(self) -> dict[str, Any]:
        return getattr(self, self._table)

    def __getitem__(self, key: str) -> Any:
        return self._members[key]

    def __delitem__(self, key: str) -> None:
        del self._members[key]

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[str]:
        return iter(self._members)

    def __contains__(self, key: str) -> bool:
        return key in self._members

    def keys(self) -> KeysView[str]:
        return self._members.keys()

    def values(self) -> ValuesView[Any]:
        return self._members.values()

    def items(self) -> ItemsView[str, Any]:
        return self._members.items()

    def pop(self, key: str) -> Any:
        value = self[key]
        del self[key]
        return value

    def clear(self) -> None:
        for key in list(self._members):
            del self[key]


class ModuleDict(_Keyed):
    """A dictionary whose modules are registered, in the order of their insertion."""

    _table = "_modules"

    def __init__(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)

    def __setitem__(self, key: str, module: Module) -> None:
        self.add_module(key, module)

    def clear(self) -> None:
        self._modules.clear()

    def update(self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]]) -> None:
        for key, module in dict(modules).items():
            self[key] = module


class ParameterDict(_Keyed):
    """A dictionary whose tensors are parameters. As in PyTorch, a plain `dict` is taken in sorted order."""

    _table = "_parameters"

    def __init__(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]] | None = None) -> None:
        super().__init__()
        if parameters is not None:
            self.update(parameters)

    def __setitem__(self, key: str, value: Tensor) -> None:
        self.register_parameter(key, _as_parameter(value))

    def get(self, key: str, default: Any = None) -> Any:
        """Return the parameter, or `default` if there is none of that name."""
        return self._members.get(key, default)

    def update(self, parameters: Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]) -> None:
        given = dict(parameters)
        for key in sorted(given) if type(parameters) is dict else given:
            self[key] = given[key]

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Return the parameter, after making `default` that parameter if there is none of that name."""
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        """Remove the parameter that was added last, and return it with its name."""
        if not self._members:
            raise KeyError("ParameterDict.popitem: it is empty")
        key = next(reversed(self))
        return key, self.pop(key)

    def copy(self) -> "ParameterDict":
        """Return another dictionary of the same parameters."""
        return ParameterDict(self.items())

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> "ParameterDict":
        """Return a new dictionary that has `default` under each of these names."""
        return ParameterDict((key, default) for key in keys)

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._members)

    def __or__(self, other: Any) -> "ParameterDict":
        return self.copy().__ior__(other)

    def __ror__(self, other: Any) -> Any:
        joined = other.copy()
        joined.update(self)
        return joined

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def extra_repr(self) -> str:
        return _list_parameters(self)


class ParameterList(Module):
    """A list whose tensors are registered as parameters."""

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        if values is not None:
            self += values

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return _sliced(self, ParameterList, list(self._parameters.values())[index])
        return self._parameters[str(_position(self, index))]

    def __setitem__(self, index: int, value: Tensor) -> None:
        self.register_parameter(str(_position(self, index)), _as_parameter(value))

    def __len__(self) -> int:
        return len(self._parameters)

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._parameters.values())

    def append(self, value: Tensor) -> Self:
        """Add a parameter at the end."""
        name = str(len(self._parameters))
        self._parameters[name] = None  # the place that the assignment fills
        try:
            self[int(name)] = value
        except BaseException:
            del self._parameters[name]
            raise
        return self

    def extend(self, values: Iterable[Tensor]) -> Self:
        """Add parameters at the end."""
        for value in list(values):
            self.append(value)
        return self

    def __iadd__(self, values: Iterable[Tensor]) -> Self:
        self.extend(values)
        return self

    def extra_repr(self) -> str:
        return _list_parameters(self)
