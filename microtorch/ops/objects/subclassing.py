"""Making instances of Tensor's subclasses. As in PyTorch, a tensor gets its contents in `__new__`."""

import functools
from importlib import import_module
from typing import Any, NoReturn, TypeVar

from microtorch.core.overriding import DisableTorchFunction, is_overriding, plain_call
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_tensors
from microtorch.ops.binding import method
from microtorch.ops.making import creation  # noqa: F401  (gives Tensor the `__init__` that is moved below)
from microtorch.ops.moving.mutation import STRIDED
from microtorch.ops.objects.protocols import _rebuild, allocate

Kind = TypeVar("Kind", bound=type[Tensor])


def _only_keeps_class(kind: Any) -> bool:
    """Whether the class's `__torch_function__` is Tensor's own."""
    return getattr(kind.__torch_function__, "__func__", None) is __torch_function__


def filled_in_new(base: Kind) -> Kind:
    """Move the work of a class's `__init__` to `__new__`, so that what a subclass passes there stands.

    A subclass may instead pass the contents to `super().__init__`. PyTorch has no such way, but release 0.1.0 had only
    that one, and its ops gave plain tensors. They still do for such a class, whose methods may need its attributes.
    """
    fill: Any = base.__init__

    @functools.wraps(fill)
    def new(kind: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(kind)
        try:
            plain_call(fill, (), (tensor, *args), kwargs)
        except (TypeError, ValueError, RuntimeError):
            if kind.__new__ is not new or kind.__init__ is init:
                raise
            return allocate(kind)  # the arguments are the subclass's own, and its `__init__` gives the contents
        return tensor

    @functools.wraps(fill)
    def init(self: Tensor, /, *args: Any, **kwargs: Any) -> None:
        kind: Any = type(self)
        if kind.__init__ is not init and (args or kwargs or self._array is None):
            if _only_keeps_class(kind):
                kind.__torch_function__ = plain_call
            fill(self.detach_(), *args, **kwargs)

    for name, function in ("__new__", staticmethod(new)), ("__init__", init):
        setattr(base, name, function)
    return base


def _check_subclass(op: str, kind: Any) -> None:
    if not (isinstance(kind, type) and issubclass(kind, Tensor)):
        raise TypeError(f"{op}: cls must be Tensor or a subclass of it, not {kind!r}")


@method
def as_subclass(self: Tensor, cls: Any) -> Any:
    """Return an instance of `cls` with this tensor's memory and history."""
    _check_subclass("as_subclass", cls)
    with DisableTorchFunction():
        view = self.view(self._shape) if self.layout is STRIDED else self
    twin = _rebuild(cls, view, "", False)
    if self.layout is STRIDED and type(twin).__basicsize__ == Tensor.__basicsize__:
        view.__class__ = cls  # so that it stays a view, and a change in place reaches its base's history
        return view
    twin._take_history(view)
    return twin


def _make_subclass(cls: Any, data: Tensor, require_grad: bool = False) -> Any:
    """Return a leaf of the class `cls` that shares the memory of `data`. Subclasses for PyTorch call this by name."""
    _check_subclass("_make_subclass", cls)
    check_tensors("_make_subclass", data=data)
    return _rebuild(cls, data, "", require_grad)


def _make_wrapper_subclass(cls: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(f"{cls.__name__}: a wrapper subclass needs __torch_dispatch__, which microtorch lacks")


def _converted(result: Any, kind: type[Tensor]) -> Any:
    if isinstance(result, Tensor):
        return result if isinstance(result, kind) else as_subclass(result, kind)
    if isinstance(result, tuple | list) and any(isinstance(part, Tensor | tuple | list) for part in result):
        return getattr(result, "_make", type(result))([_converted(part, kind) for part in result])
    return result


def __torch_function__(cls: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Make the call, and give the tensors that it returns this class, unless an argument has an unrelated one."""
    if all(issubclass(cls, kind) for kind in types):
        return _converted(plain_call(func, types, args, kwargs), cls)
    if all(map(_only_keeps_class, types)) and not any(all(issubclass(a, b) for b in types) for a in types):
        return plain_call(func, types, args, kwargs)  # no class would take it, and 0.1.0 let any two mix
    return NotImplemented


def __init_subclass__(cls: Any, **options: Any) -> None:
    super(Tensor, cls).__init_subclass__(**options)
    if is_overriding(cls):
        import_module("microtorch.overrides")._install_gates()


_OF_THE_CLASS: tuple[Any, ...] = (
    staticmethod(_make_subclass), staticmethod(_make_wrapper_subclass), classmethod(__torch_function__),
    classmethod(__init_subclass__),
)  # fmt: skip
for _function in _OF_THE_CLASS:
    setattr(Tensor, _function.__name__, _function)
filled_in_new(Tensor)
