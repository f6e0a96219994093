"""What stands for the parts of PyTorch that microtorch lacks: things that do nothing, and things that refuse."""

from contextlib import ContextDecorator
from functools import cache
from typing import Any, NoReturn


def nothing(*args: Any, **options: Any) -> None:
    """Do nothing."""


def false(*args: Any, **options: Any) -> bool:
    """Return False."""
    return False


def no_keys(*args: Any) -> frozenset[Any]:
    """Return an empty set."""
    return frozenset()


def unchanged(target: Any = None, *args: Any, **options: Any) -> Any:
    """Return the function, class or module itself. Given only options, return a decorator that does."""
    return unchanged if target is None or isinstance(target, bool) else target


def registering(*args: Any, **options: Any) -> Any:
    """Return a decorator that leaves its function as it is."""
    return unchanged


class InertBlock(ContextDecorator):
    """A `with` block, or a decorator, that changes nothing."""

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    def __enter__(self) -> "InertBlock":
        return self

    def __exit__(self, *error: object) -> None:
        pass


class Refusing(type):
    """A class can be imported, named in an annotation, inherited from and asked for its instances, as libraries do."""

    path: str

    def __call__(cls, *args: Any, **options: Any) -> NoReturn:
        raise NotImplementedError(f"{cls.path} is not in microtorch, which is standing in for PyTorch")

    def __getattr__(cls, name: str) -> "Refusing":
        is_private = name.startswith("__" if cls.path.startswith("torch.ops.") else "_")  # many an op's name has one
        if is_private or "path" not in vars(cls):  # a program's own subclass has only what it defines
            raise AttributeError(f"{cls.path} is not in microtorch, so it has no attribute {name!r}")
        return refusing(f"{cls.path}.{name}")

    def __getitem__(cls, parameters: Any) -> "Refusing":
        return cls


@cache
def refusing(path: str) -> Refusing:
    module, _, name = path.rpartition(".")
    return Refusing(name, (), {"path": path, "__module__": module})
