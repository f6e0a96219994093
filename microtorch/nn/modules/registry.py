"""How a module keeps track of its parameters, buffers and submodules."""

import warnings
import weakref
from collections.abc import Callable, Iterator, MutableMapping
from operator import attrgetter
from typing import Any

from microtorch.core.lookup import bypass_getattr
from microtorch.core.tensor import Tensor, is_pytorchs, type_name
from microtorch.nn.parameter import Buffer, Parameter

TABLES = ("_parameters", "_buffers", "_modules")
REGISTRATION_HOOKS: dict[str, dict[int, Callable[..., Any]]] = {table: {} for table in TABLES}  # for every module


def dotted(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _learns(value: Any) -> bool:
    parts = value.parameters() if hasattr(value, "parameters") else [value]
    return any(getattr(part, "requires_grad", False) for part in parts)


def _has_attribute(owner: object, name: str) -> bool:
    """Like `hasattr`, but an overridden `__getattr__` is not asked: it may need the very member that is being set."""
    try:
        object.__getattribute__(owner, name)
    except AttributeError:
        return False
    return True


class Table(dict[str, Any]):
    """One kind of a module's members. Scripts write to PyTorch's `_modules` and its kin, so the attributes follow."""

    def __init__(self, owner: "Registry", members: Any = ()) -> None:
        super().__init__(members)
        self.owner = weakref.ref(owner)  # a cycle would delay the freeing of a model

    def __setitem__(self, name: str, member: Any) -> None:
        super().__setitem__(name, member)
        getattr(self.owner(), "__dict__", {})[name] = member

    def __delitem__(self, name: str) -> None:
        super().__delitem__(name)
        getattr(self.owner(), "__dict__", {}).pop(name, None)

    def pop(self, name: str, *default: Any) -> Any:
        if name not in self:
            return super().pop(name, *default)
        member = self[name]
        del self[name]
        return member

    def popitem(self) -> tuple[str, Any]:
        name = next(reversed(self), "")
        return name, self.pop(name)

    update, clear, setdefault = MutableMapping.update, MutableMapping.clear, MutableMapping.setdefault

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())  # the owner's copy makes a table of it again


class Registry:
    """Each member is listed by kind, and is also a plain attribute, so that `self.weight` costs one lookup.

    Private methods have two underscores, so that a subclass may use any name for its own attributes.
    """

    _parameters: dict[str, Any]
    _buffers: dict[str, Any]
    _modules: dict[str, Any]
    _non_persistent_buffers_set: set[str]

    def __init__(self) -> None:
        self.__dict__.update({table: Table(self) for table in TABLES}, _non_persistent_buffers_set=set())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Even a shallow copy has its own attributes, so it needs its own tables."""
        tables = {table: Table(self, state[table]) for table in TABLES}
        self.__dict__.update(state, **tables, _non_persistent_buffers_set=set(state["_non_persistent_buffers_set"]))

    def __getattr__(self, name: str) -> Any:
        """Return a member. This is for overrides to call, and a class that has none never comes here."""
        for table in TABLES:
            if name in self.__dict__.get(table, ()):
                return self.__dict__[table][name]
        if later := getattr(super(), "__getattr__", None):
            return later(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not any(
            {"__getattr__", "__getattribute__"} & vars(base).keys() for base in cls.__mro__[:-1] if base is not Registry
        ):
            bypass_getattr(cls)

    def __register(self, table: str, name: str, value: Any, kind: type) -> None:
        owner = type(self).__name__
        if table not in self.__dict__:
            raise AttributeError(f"{owner}: cannot assign {name!r} before Module.__init__() is called")
        if value is not None and not isinstance(value, kind):
            expected = "Module" if kind is Registry else kind.__name__
            raise TypeError(f"{owner}: {name!r} must be a {expected} or None, not {type_name(value)}")
        if not isinstance(name, str):
            raise TypeError(f"{owner}: a member's name must be a string, not {type(name).__name__}")
        if not name or "." in name:
            raise KeyError(f"{owner}: a member's name cannot be empty or contain '.', got {name!r}")
        if name not in self.__dict__[table] and _has_attribute(self, name):
            raise KeyError(f"{owner}: attribute {name!r} already exists")
        for hook in list(REGISTRATION_HOOKS[table].values()) if value is not None else ():
            value = value if (changed := hook(self, name, value)) is None else changed
        if (old := self.__dict__[table].get(name)) is not None and old is not value:
            for tensor in [old] if isinstance(old, Tensor) else [*old.parameters(), *old.buffers()]:
                tensor._note_replacement()  # a captured step that used it must be traced again
        self.__dict__[table][name] = self.__dict__[name] = value

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Add a parameter, or with None keep its name."""
        self.__register("_parameters", name, param, Parameter)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not learned. It moves with the module, and is in `state_dict` if `persistent`."""
        self.__register("_buffers", name, tensor, Tensor)
        (self._non_persistent_buffers_set.discard if persistent else self._non_persistent_buffers_set.add)(name)

    def add_module(self, name: str, module: Any) -> None:
        """Add a submodule."""
        self.__register("_modules", name, module, Registry)

    def register_module(self, name: str, module: Any) -> None:
        """Add a submodule."""
        self.add_module(name, module)

    def __assign(self, table: str, name: str, value: Any) -> None:
        """As in PyTorch, assignment goes through the two methods that libraries override to see new tensors."""
        if table == "_parameters":
            self.register_parameter(name, value)
        elif table == "_modules":
            self.__register(table, name, value, Registry)
        elif value.persistent if isinstance(value, Buffer) else name not in self._non_persistent_buffers_set:
            self.register_buffer(name, value)
        else:
            self.register_buffer(name, value, persistent=False)

    def __setattr__(self, name: str, value: Any) -> None:
        for table, kind in (("_parameters", Parameter), ("_modules", Registry), ("_buffers", Buffer)):
            if name in self.__dict__.get(table, ()):
                if table == "_parameters" or not isinstance(value, Parameter):
                    return self.__assign(table, name, value)
            elif isinstance(value, kind):
                if name in self.__dict__:
                    delattr(self, name)
                return self.__assign(table, name, value)
        if is_pytorchs(value) and _learns(value):
            warnings.warn(
                f"{type(self).__name__}: {name!r} will not be trained: it is {type_name(value)}", stacklevel=2
            )
        return super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        for table in TABLES:
            self.__dict__[table].pop(name, None)
        self._non_persistent_buffers_set.discard(name)

    def named_modules(
        self, memo: set[Any] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        """Yield this module and all below it, each with its dotted name."""
        memo = set() if memo is None else memo
        if self in memo:
            return
        if remove_duplicate:
            memo.add(self)
        yield prefix, self
        for name, module in self._modules.items():
            if module is not None:
                yield from module.named_modules(memo, dotted(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Any]:
        """Yield this module and all below it, each once."""
        return (module for _, module in self.named_modules())

    def named_children(self) -> Iterator[tuple[str, Any]]:
        """Yield the modules directly below this one, each once, with their names."""
        return self.__members(lambda module: module._modules, "", False, True)

    def children(self) -> Iterator[Any]:
        """Yield the modules directly below this one, each once."""
        return (module for _, module in self.named_children())

    def __members(
        self, table: Callable[[Any], dict[str, Any]], prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        for path, module in self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]:
            for name, member in table(module).items():
                if member is not None and not (remove_duplicate and id(member) in seen):
                    seen.add(id(member))
                    yield dotted(path, name), member

    def _named_members(
        self,
        get_members_fn: Callable[[Any], Any],
        prefix: str = "",
        recurse: bool = True,
        remove_duplicate: bool = True,
    ) -> Iterator[tuple[str, Any]]:
        """Libraries written for PyTorch call this by name. The function gives a module's pairs of name and member."""
        return self.__members(lambda module: dict(get_members_fn(module)), prefix, recurse, remove_duplicate)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yield the parameters with their dotted names. A tied one comes once."""
        return self.__members(lambda module: module._parameters, prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yield the parameters. A tied one comes once."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the buffers with their dotted names."""
        return self.__members(lambda module: module._buffers, prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yield the buffers."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def get_submodule(self, target: str) -> Any:
        """Return the module with this dotted name."""
        return self.__find(target, Registry) if target else self

    def set_submodule(self, target: str, module: Any, strict: bool = False) -> None:
        """Put a module at this dotted name. With `strict` there must be one there already."""
        path, _, name = target.rpartition(".")
        parent = self.get_submodule(path)
        if strict:
            parent.get_submodule(name)
        parent.add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """Return the parameter with this dotted name."""
        return self.__find(target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        """Return the buffer with this dotted name."""
        return self.__find(target, Tensor)

    def __find(self, target: str, kind: type) -> Any:
        found = attrgetter(target)(self)
        if not isinstance(found, kind):
            raise AttributeError(f"{type(self).__name__}: {target!r} is a {type(found).__name__}")
        return found
