"""The tensors that a module learns or keeps."""

from collections.abc import Sequence
from typing import Any, NoReturn

from microtorch.core.attributes import DeviceLike
from microtorch.core.overriding import is_overriding, plain_call
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import check_tensors
from microtorch.ops.making.creation import empty
from microtorch.ops.objects.subclassing import _make_subclass, filled_in_new


class ParameterKind(type):
    """Gains `_is_marked` as its `__instancecheck__` when that is first needed, since having one slows `isinstance`."""


def _is_marked(kind: type, value: object) -> bool:
    is_marked = kind is Parameter and isinstance(value, Tensor) and getattr(value, "_is_param", False)
    return is_marked or type.__instancecheck__(kind, value)


@filled_in_new
class Parameter(Tensor, metaclass=ParameterKind):
    """A tensor that a `Module` lists among its parameters when it is set as an attribute. It shares `data`'s memory.

    Made from a subclass that has a `__torch_function__`, it has that class, and is only marked as a parameter.
    """

    __torch_function__ = plain_call

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        data = empty(0) if data is None else data
        check_tensors("Parameter", data=data)
        self._share(data)
        self.requires_grad = requires_grad
        if type(self) is Parameter and is_overriding(type(data)):
            ParameterKind.__instancecheck__ = _is_marked  # type: ignore[method-assign]
            self.__class__ = type(data)  # type: ignore[assignment]
            vars(self).update(vars(data), _is_param=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """As in PyTorch, a copy of a model starts without gradients."""
        twin = super().__deepcopy__(memo)
        twin.grad = None
        return twin

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class Buffer(Tensor):
    """A tensor that a `Module` lists among its buffers when it is set as an attribute. It shares `data`'s memory."""

    persistent = True
    __torch_function__ = plain_call

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        data = empty(0) if data is None else data
        buffer = _make_subclass(cls, data, data.requires_grad)
        buffer.persistent = persistent
        return buffer


class UninitializedTensorMixin(Tensor):
    """A tensor whose shape is not known yet. It has no elements until `materialize` makes it a `cls_to_become`."""

    cls_to_become: type[Tensor]
    __torch_function__ = plain_call

    def materialize(self, shape: Sequence[int], device: DeviceLike = None, dtype: Any = None) -> None:
        """Take memory of this shape, whose values are yet to be set."""
        self.data = empty(shape, device=self.device if device is None else device, dtype=dtype or self.dtype)
        self.__class__ = self.cls_to_become  # type: ignore[assignment]

    def _unknown(self, *args: Any) -> NoReturn:
        raise RuntimeError(f"an {type(self).__name__} has no shape yet: call its module once, or load a state into it")

    shape, size, numel = property(_unknown), _unknown, _unknown  # type: ignore[assignment]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return _make_subclass(type(self), self.detach().to(*args, **kwargs), self.requires_grad)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


class UninitializedParameter(UninitializedTensorMixin, Parameter):
    """A parameter whose shape a lazy module will find from its first input."""

    cls_to_become = Parameter

    def __new__(cls, requires_grad: bool = True, device: DeviceLike = None, dtype: Any = None) -> Any:
        return _make_subclass(cls, empty(0, device=device, dtype=dtype), requires_grad)


class UninitializedBuffer(UninitializedTensorMixin, Buffer):
    """A buffer whose shape a lazy module will find from its first input."""

    cls_to_become = Buffer

    def __new__(
        cls, requires_grad: bool = False, device: DeviceLike = None, dtype: Any = None, persistent: bool = True
    ) -> Any:
        return Buffer.__new__(
            cls, empty(0, device=device, dtype=dtype).requires_grad_(requires_grad), persistent=persistent
        )


def is_lazy(param: Any) -> bool:
    """Return whether this is a parameter or a buffer whose shape is not known yet."""
    return isinstance(param, UninitializedTensorMixin)
