"""Makes the modules `torch` and `torch.*`. Each is a face on some of ours, and finds a name when it is first asked."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from microtorch import _missing, set_num_threads
from microtorch._stand_in import names
from microtorch._stand_in.placeholders import refusing

SITE = os.path.join(os.path.dirname(__file__), "site")
UNPATCHED: dict[tuple[ModuleType, str], Any] = {}  # what a name was before a program first assigned to it


def _by_path(table: dict[Any, str]) -> dict[str, Any]:
    return {f"torch.{path}": key for key, paths in table.items() for path in paths.split()}


SOURCES, INERT = _by_path(names.MODULES), _by_path(names.INERT)
DEFINED = {f"torch.{path}": home for path, home in names.DEFINED.items()}
DEFINED |= {path: f"{home.strip('.')}.{path.rpartition('.')[2]}" for path, home in _by_path(names.HOMES).items()}
REFUSING = {f"torch.{path}" for path in names.REFUSING.split()}
FAMILIES = tuple(f"torch.{path}." for path in names.REFUSING_FAMILIES.split())
# A module also exists if the tables have anything inside it.
LISTED = {*SOURCES} | {
    path.rsplit(".", depth)[0]
    for path in [*SOURCES, *INERT, *DEFINED, *REFUSING, *FAMILIES]
    for depth in range(1, path.count(".") + 1)
}


@cache
def _twin(path: str) -> list[str]:
    """Our module at the same path, if there is one and it means the same."""
    parent = path.rpartition(".")[0]
    if parent and (path.removeprefix("torch.") in names.UNRELATED.split() or _is_in_family(path) or not _twin(parent)):
        return []
    try:
        return [f"micro{path}"] if find_spec(f"micro{path}") else []
    except (ModuleNotFoundError, ValueError):  # the parent is a file, or the module is made without one
        return []


def _sources(path: str) -> list[ModuleType]:
    listed = [f"microtorch.{name}".rstrip(".") for name in SOURCES.get(path, "").split()]
    return [import_module(name) for name in listed + _twin(path)]


def _is_in_family(path: str) -> bool:
    return f"{path}.".startswith(FAMILIES)


def _find(module: str, name: str) -> Any:
    path = f"{module}.{name}"
    if path in INERT:
        return INERT[path]
    if path in DEFINED:
        home, _, attribute = DEFINED[path].rpartition(".")
        return getattr(import_module(f"microtorch.{home}".rstrip(".")), attribute)
    if name == "__all__":
        return [each for each in dir(sys.modules[module]) if not each.startswith("_") and _is_starred(module, each)]
    if not name.startswith("__") and path not in LISTED:
        for source in _sources(module):
            if not isinstance(found := getattr(source, name, source), ModuleType):
                return found
    if path in LISTED or (not name.startswith("__") and _twin(path)):
        return import_module(path)
    if path in REFUSING or (_is_in_family(path) and not name.startswith("__")):
        return refusing(path)
    raise _missing.error(f"module {module!r}, for which microtorch stands in,", name)


def _is_starred(module: str, name: str) -> bool:
    return any(name in getattr(source, "__all__", vars(source)) for source in _sources(module))


_found_in = vars(ModuleType)["__dict__"].__get__  # the names that a face has been asked for so far


class Face(ModuleType):
    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """Programs look layers and optimisers up by name in `vars(module)`, so that asks for them all."""
        for name in dir(self):
            if not _twin(f"{self.__name__}.{name}"):  # a module, as in PyTorch, is there only once it is imported
                getattr(self, name, None)
        return _found_in(self)

    def __getattr__(self, name: str) -> Any:
        return _found_in(self).setdefault(name, _find(self.__name__, name))

    def __setattr__(self, name: str, value: Any) -> None:
        """A program that sets a switch or patches a function means the library's own code to see that."""
        if isinstance(value, Face) and value.__name__ in DEFINED:
            return  # a function keeps its name when the file of the same name is imported
        if not name.startswith("__") and not isinstance(value, ModuleType):
            for twin in map(import_module, _twin(self.__name__)):
                if name in vars(twin) and vars(twin)[name] is getattr(self, name, None):
                    UNPATCHED.setdefault((self, name), vars(twin)[name])
                    setattr(twin, name, value)
        _found_in(self)[name] = value

    def __delattr__(self, name: str) -> None:
        """This is how `mock.patch` ends, for a name that it did not find among the module's own."""
        if (self, name) in UNPATCHED:
            setattr(self, name, UNPATCHED[self, name])
        super().__delattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return import_module, (self.__name__,)  # cloudpickle knows only plain modules

    def __dir__(self) -> list[str]:
        listed = (path.rpartition(".") for path in [*LISTED, *INERT, *DEFINED])
        found = {name for source in _sources(self.__name__) for name in dir(source) if not name.startswith("_")}
        own = {name for module, _, name in listed if module == self.__name__}
        return sorted({*_found_in(self), *own, *(found - {*names.UNRELATED.split()})})


class Finder:
    """Stands first among Python's finders, so an installed PyTorch is never reached."""

    def __init__(self) -> None:
        self.threads = os.environ.get("OMP_NUM_THREADS")

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != "torch" or not (name in LISTED or _twin(name) or _is_in_family(name)):
            return None
        spec = ModuleSpec(name, self, origin=os.path.join(SITE, "torch.py"), is_package=True)  # type: ignore[arg-type]
        spec.has_location = name == "torch"
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Face(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Scripts limit threads just before they import torch, and by then we have already read that variable."""
        threads = os.environ.get("OMP_NUM_THREADS", "")
        if module.__name__ == "torch" and threads != self.threads and threads.isdecimal() and int(threads):
            set_num_threads(int(threads))
