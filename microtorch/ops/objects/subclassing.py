"""Making instances of Tensor's subclasses. As in PyTorch, a tensor gets its contents in `__new__`."""

import functools
from typing import Any, TypeVar

from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_tensors
from microtorch.ops.binding import method
from microtorch.ops.making import creation  # noqa: F401  (gives Tensor the `__init__` that is moved below)
from microtorch.ops.objects.protocols import _rebuild, allocate

Kind = TypeVar("Kind", bound=type[Tensor])


def filled_in_new(base: Kind) -> Kind:
    """Move the work of a class's `__init__` to `__new__`, so that what a subclass passes there stands.

    A subclass with no `__new__` of its own may instead pass the contents to `super().__init__`.
    """
    fill: Any = base.__init__

    def only_overrides_init(kind: Any) -> bool:
        return kind.__new__ is new and kind.__init__ is not init

    @functools.wraps(fill)
    def new(kind: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(kind)
        try:
            fill(tensor, *args, **kwargs)
        except (TypeError, ValueError, RuntimeError):
            if not only_overrides_init(kind):
                raise
            return allocate(kind)  # the arguments are the subclass's own, and its `__init__` gives the contents
        return tensor

    @functools.wraps(fill)
    def init(self: Tensor, /, *args: Any, **kwargs: Any) -> None:
        if (args or kwargs) and only_overrides_init(type(self)):
            fill(self.detach_(), *args, **kwargs)
        elif self._array is None:
            raise TypeError(f"{type(self).__name__}: its arguments make no {base.__name__}; pass the data in __new__")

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
    twin = _rebuild(cls, self, "", False)
    if self.requires_grad:
        twin._take_history(self.view(self.shape))
    return twin


def _make_subclass(cls: Any, data: Tensor, require_grad: bool = False) -> Any:
    """Return a leaf of the class `cls` that shares the memory of `data`. Subclasses for PyTorch call this by name."""
    _check_subclass("_make_subclass", cls)
    check_tensors("_make_subclass", data=data)
    return _rebuild(cls, data, "", require_grad)


Tensor._make_subclass = staticmethod(_make_subclass)  # type: ignore[attr-defined]
filled_in_new(Tensor)
