"""A tensor as a Python object: its sizes, its values as numbers, copying and pickling."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from microtorch.backends import CPU
from microtorch.core import dtypes
from microtorch.core.hooks import RemovableHandle
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, wrap
from microtorch.ops.arguments import axis_of
from microtorch.ops.binding import attribute, bind, method, op
from microtorch.ops.moving.mutation import STRIDED

__all__ = ["is_complex", "is_floating_point", "is_tensor", "numel"]

_item = Primitive("item", lambda backend, x: backend.to_host(x).item(), inspects=True, opaque=True)
_nested_lists = Primitive("tolist", lambda backend, x: backend.to_host(x).tolist(), inspects=True, opaque=True)


def is_tensor(obj: object) -> bool:
    """Return whether `obj` is a Tensor."""
    return isinstance(obj, Tensor)


@op("nelement")
def numel(input: Tensor) -> int:
    """Return the number of elements."""
    return math.prod(input._shape)


@op()
def is_floating_point(input: Tensor) -> bool:
    """Return whether the dtype is a real floating-point one."""
    return input.dtype.is_floating_point


@op()
def is_complex(input: Tensor) -> bool:
    """Return whether the dtype is complex."""
    return input.dtype.is_complex


@method
def dim(self: Tensor) -> int:
    """Return the number of dimensions."""
    return self.ndim


bind("ndimension", dim)
Tensor._grad = Tensor.grad  # type: ignore[attr-defined]  # scripts that share gradients between models assign to it


def _along(op: str, values: tuple[int, ...], dim: int | None) -> Any:
    if dim is not None and not values:
        raise IndexError(f"{op}: got dimension {dim}, but the tensor has none")
    return values if dim is None else values[axis_of(op, dim, len(values))]


@method
def size(self: Tensor, dim: int | None = None) -> Any:
    """Return the shape, or the size of one dimension."""
    if type(dim) is int and -self.ndim <= dim < self.ndim:
        return self._shape[dim]
    return self.shape if dim is None else _along("size", self._shape, dim)


@method
def stride(self: Tensor, dim: int | None = None) -> Any:
    """Return the steps, in elements, between neighbours along each dimension, or along one."""
    itemsize = self.dtype.itemsize
    return _along("stride", tuple([step // itemsize for step in self._form.strides]), dim)


@method
def element_size(self: Tensor) -> int:
    """Return the bytes in one element."""
    return self.dtype.itemsize


@attribute
def itemsize(self: Tensor) -> int:
    """The bytes in one element."""
    return self.dtype.itemsize


@attribute
def nbytes(self: Tensor) -> int:
    """The bytes in all the elements."""
    return numel(self) * self.dtype.itemsize


@method
def data_ptr(self: Tensor) -> int:
    """Return the address of the first element."""
    return self._backend.address(self._array)


@attribute
def is_cuda(self: Tensor) -> bool:
    """Whether the tensor is on a GPU."""
    return self._backend.kind == "cuda"


@attribute
def is_cpu(self: Tensor) -> bool:
    """Whether the tensor is on the CPU."""
    return self._backend is CPU


@attribute
def is_meta(self: Tensor) -> bool:
    """Whether the tensor is on the meta device, where it has no values."""
    return self._backend.kind == "meta"


@method
def get_device(self: Tensor) -> int:
    """Return the GPU's index, or -1 on the CPU."""
    return -1 if self._backend.index is None else self._backend.index


@method
def requires_grad_(self: Tensor, requires_grad: bool = True) -> Tensor:
    """Set whether ops on this tensor are recorded."""
    self.requires_grad = requires_grad
    return self


@method
def register_hook(self: Tensor, hook: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
    """Call `hook(grad)` when this tensor's gradient is complete. What it returns, unless None, takes its place."""
    return RemovableHandle(self._hooks(False), hook)


@method
def register_post_accumulate_grad_hook(self: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook(leaf)` each time `backward` has updated this leaf's `grad`."""
    return RemovableHandle(self._hooks(True), hook)


@method
def item(self: Tensor) -> Any:
    """Return the only element as a Python number."""
    if self._shape and math.prod(self._shape) != 1:
        raise RuntimeError(f"item: expected one element, got {describe(self)}")
    return _item(self if self.layout is STRIDED else self.to_dense())


@method
def tolist(self: Tensor) -> Any:
    """Return the elements as nested lists of Python numbers."""
    return _nested_lists(self) if self.layout is STRIDED else self.numpy(force=True)  # which refuses, and says why


def _scalar(kind: str, self: Tensor) -> Any:
    if not self._shape and self.layout is STRIDED:
        return _item(self)
    if math.prod(self._shape) != 1:
        raise ValueError(f"{kind}: only a tensor with one element converts to a number, not {describe(self)}")
    return item(self)


@method
def __float__(self: Tensor) -> float:
    return float(_scalar("float", self))


@method
def __int__(self: Tensor) -> int:
    return int(_scalar("int", self))


@method
def __complex__(self: Tensor) -> complex:
    return complex(_scalar("complex", self))


@method
def __bool__(self: Tensor) -> bool:
    if self._shape and math.prod(self._shape) != 1:
        raise RuntimeError(f"bool: the truth value of {describe(self)} is ambiguous; use any() or all()")
    return bool(item(self))


@method
def __index__(self: Tensor) -> int:
    if math.prod(self._shape) != 1 or self.dtype._category >= dtypes.FLOATING:
        raise TypeError(f"only an integer tensor with one element converts to an index, not {describe(self)}")
    return int(item(self))


@method
def __len__(self: Tensor) -> int:
    if not self._shape:
        raise TypeError("len() of a tensor without dimensions")
    return self._shape[0]


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self._shape:
        raise TypeError("iteration over a tensor without dimensions")
    if self.requires_grad:  # one node for all the rows, or each would make a gradient of the whole size
        return iter(self.unbind())
    return (self[i] for i in range(len(self)))


@method
def __reversed__(self: Tensor) -> Tensor:
    return self.flip(0)


@method
def __contains__(self: Tensor, element: Any) -> bool:
    return bool((self == element).any())


def allocate(kind: type[Tensor]) -> Tensor:
    """An instance with no contents yet, made without running any constructor."""
    if callable(getattr(getattr(kind, "__torch_dispatch__", None), "__func__", None)):
        raise NotImplementedError(f"{kind.__name__}: microtorch has no __torch_dispatch__; use __torch_function__")
    return super(Tensor, kind).__new__(kind)


def _rebuild(kind: type[Tensor], data: Any, device: str, requires_grad: bool) -> Tensor:
    tensor = allocate(kind)
    tensor._share(data if isinstance(data, Tensor) else wrap(data, CPU).to(device))
    tensor.requires_grad = requires_grad
    return tensor


@method
def __reduce__(self: Tensor) -> tuple[Any, ...]:
    return _rebuild, (type(self), self.numpy(force=True), str(self.device), self.requires_grad), self.__getstate__()


@method
def __copy__(self: Tensor) -> Tensor:
    twin = _rebuild(type(self), self.detach(), "", self.requires_grad)
    twin.__dict__.update(self.__dict__)
    return twin


@method
def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    from copy import deepcopy

    if not self.is_leaf:
        raise RuntimeError(f"deepcopy: only leaves can be copied, but this tensor was made by {self.grad_fn}")
    twin = memo[id(self)] = _rebuild(type(self), self.detach().clone(), "", self.requires_grad)
    twin.grad = None if self.grad is None else self.grad.detach().clone()
    twin.__dict__.update(deepcopy(self.__dict__, memo))
    return twin
