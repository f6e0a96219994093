"""`torch.load` and the rest of `torch.serialization`. The safe reader is that of `microtorch.load`."""

import codecs
import io
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from microtorch._stand_in.saving import path_of
from microtorch.core.attributes import layout
from microtorch.core.tensor import Tensor
from microtorch.nn.parameter import Parameter
from microtorch.ops.objects.subclassing import _make_subclass
from microtorch.serialization import files
from microtorch.serialization.pytorch import Contents, storage_classes
from microtorch.serialization.tensors import MapLocation, finished, view_of
from microtorch.serialization.unpickling import Unpickler

DEFAULT_PROTOCOL = 2
LARGEST_PICKLE = 1 << 40  # NumPy's arrays lie within it. Its size is still held in proportion to the file's
PYTHON_2_NAMES = {"builtins.int": "__builtin__.long", "builtins.str": "__builtin__.unicode"}  # which protocol 2 uses
_allowed: list[Any] = []  # classes and functions, each alone or with the path by which a pickle names it


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let `load` call these functions, and make instances of these classes, with whatever a file says."""
    _allowed.extend(safe_globals)


def get_safe_globals() -> list[Any]:
    return list(dict.fromkeys(_allowed))


def clear_safe_globals() -> None:
    _allowed.clear()


@contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """`add_safe_globals` for one block."""
    add_safe_globals(added := list(safe_globals))
    try:
        yield
    finally:
        for each in added:
            if each in _allowed:
                _allowed.remove(each)


def _by_path() -> dict[str, Any]:
    pairs = [x if isinstance(x, tuple) else (x, path_of(x) or f"{x.__module__}.{x.__qualname__}") for x in _allowed]
    older = {path: PYTHON_2_NAMES.get(path, path.replace("builtins.", "__builtin__.")) for _, path in pairs}
    return {spelling: value for value, path in pairs for spelling in (path, older[path])}


def _set_state(target: Any, state: Any) -> Any:
    if hasattr(target, "__setstate__"):
        target.__setstate__(state)
        return target
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        setattr(target, name, value)
    return target


def _rebuild_from_type_v2(build: Any, kind: Any, arguments: Any, state: Any) -> Tensor:
    data = build(*arguments)
    return _set_state(data if kind is Tensor else _make_subclass(kind, data, data.requires_grad), state)


class Allowing(Unpickler):
    """The reader of plain data, which also makes instances of the classes that the user allows."""

    allowed: list[Any]

    def allows(self, kind: Any) -> bool:
        return isinstance(kind, type) and any(kind is each for each in self.allowed)

    def find(self, name: str) -> Any:
        if name not in self.known:
            raise pickle.UnpicklingError(
                f"it needs {name[:100]}, which could run code. If you trust the file, allow that with "
                "torch.serialization.safe_globals, or pass weights_only=False"
            )
        return self.known[name]

    def apply(self, name: str, argument: Any) -> None:
        if name == "NEWOBJ" and self.allows(self.stack[-2]):
            self.spend(self.top(tuple))
            kind, arguments = self.take("TUPLE2")
            self.stack.append(kind.__new__(kind, *arguments))
        elif name == "BUILD" and self.allows(type(self.stack[-2])):
            self.spend(self.stack[-1:])
            _set_state(self.stack[-2], self.stack.pop())
        else:
            super().apply(name, argument)


class Guarded(Contents):
    reader, largest_pickle = Allowing, LARGEST_PICKLE
    unpickler: Allowing
    encoding: str

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        allowed = _by_path()
        self.unpickler.allowed, self.unpickler.known = list(allowed.values()), allowed | self.unpickler.known
        self.unpickler.encoding = self.encoding

    def tensor_with_attributes(self, build: Any, kind: Any, arguments: Any, attributes: Any) -> Tensor:
        if not (self.unpickler.allows(kind) and issubclass(kind, Tensor)):
            return super().tensor_with_attributes(build, kind, arguments, attributes)
        return _rebuild_from_type_v2(super().tensor_with_attributes, kind, (build, None, arguments, {}), attributes)


class Trusted(Contents):
    """Python's own unpickler, or that of another module, which runs whatever the file names."""

    module: Any
    options: dict[str, Any]
    largest_pickle = LARGEST_PICKLE

    def load(self) -> Any:
        known, contents, classes = self.unpickler.known, self, storage_classes()

        class Reader(self.module.Unpickler):  # type: ignore[name-defined]
            def find_class(self, module: str, name: str) -> Any:
                path = f"{module}.{name}"
                is_builder = path in contents.builders and name.startswith("_rebuild") and "tensor" in name
                return known[path] if is_builder or path in classes else super().find_class(module, name)

            def persistent_load(self, identity: Any) -> Any:
                is_class = identity[0] == "module"  # the older format has a module's class with its source
                return identity[1] if is_class else contents.unpickler.load_persistent(identity)

        try:
            return Reader(io.BytesIO(self.unpickler.data), **self.options).load()
        except Exception as error:
            raise RaisedByCode(error) from None


class RaisedByCode(Exception):
    """Carries an error past the handlers that would put it down to a damaged file."""


def load(
    f: files.File,
    map_location: MapLocation = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Read what `save` wrote. Only with `weights_only=False` can the file run code that `safe_globals` does not list.

    Tensors are read into memory, whatever `mmap` says.
    """
    is_forced = os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")
    given = {"encoding": "utf-8", **pickle_load_args}
    if weights_only is not False or is_forced:
        if weights_only and pickle_module is not None:
            raise RuntimeError("load: a pickle_module cannot be used with weights_only=True")
        if others := sorted(given.keys() - {"encoding"}):
            raise TypeError(f"load: unexpected argument {others[0]!r}; an unpickler's own need weights_only=False")

        class Decoding(Guarded):
            encoding = codecs.lookup(given["encoding"]).name

        return files.read(f, map_location, Decoding)

    class Given(Trusted):
        module, options = pickle_module or pickle, given

    try:
        return files.read(f, map_location, Given)
    except RaisedByCode as carrier:
        error = carrier.args[0]
    raise error


# A pickle that PyTorch's tensors wrote by themselves, outside `save`, needs these. Its storages become vectors.


class OneStorage(Contents):
    def value(self) -> Tensor:
        return self.whole(self.load())


def _load_from_bytes(data: bytes) -> Tensor:
    return files.read(io.BytesIO(data), None, OneStorage)


def _rebuild_tensor_v2(
    storage: Tensor, offset: int, shape: Any, strides: Any, requires_grad: bool, *rest: Any
) -> Tensor:
    return finished(view_of(storage, offset, shape, strides), False, requires_grad)


def _rebuild_parameter(data: Tensor, requires_grad: bool, hooks: Any, state: Any = None) -> Tensor:
    return _set_state(Parameter(data, requires_grad), state)


def _get_layout(name: str) -> layout:
    return layout[name.removeprefix("torch.")]
