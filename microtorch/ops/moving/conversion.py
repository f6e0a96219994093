"""Changing a tensor's dtype or device."""

from typing import Any

from microtorch.backends import CPU, Backend
from microtorch.core import attributes, dtypes
from microtorch.core.attributes import CHANNELS_LAST, DeviceLike, backend_of, memory_format as formats
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.ops.binding import bind, method

PRESERVE = formats.preserve_format  # looking a member up takes as long as a small op

# The engine gives a gradient its tensor's dtype and device, which is all that these two need.
_cast = Primitive("To", lambda backend, x, dtype: backend.cast(x, dtype._numpy), x=lambda grad: grad)
_move = Primitive(
    "Move", lambda backend, x, target: target.from_host(backend.to_host(x)), name="To", moves=True, x=lambda grad: grad
)


def parse_to(args: tuple[Any, ...], device: DeviceLike, dtype: Any) -> tuple[Backend | None, dtypes.dtype | None]:
    """The backend and dtype asked for by `to(dtype)`, `to(device, dtype)` or `to(other)`."""
    for argument in args[:2]:
        if isinstance(argument, Tensor):
            device, dtype = argument.device, argument.dtype
        elif isinstance(argument, dtypes.dtype | type):
            dtype = argument
        elif argument is not None and not isinstance(argument, bool):
            device = argument
    return None if device is None else backend_of(device), None if dtype is None else dtypes.as_dtype("to", dtype)


@method
def to(
    self: Tensor,
    *args: Any,
    device: DeviceLike = None,
    dtype: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: formats = formats.preserve_format,
) -> Tensor:
    """Return the tensor with another dtype, on another device, or with those of another tensor.

    If nothing changes this is the tensor itself, unless `copy` is set.
    """
    only = args[0] if len(args) == 1 and device is None and dtype is None else None
    if type(only) is dtypes.dtype:
        backend, dtype = None, only
    elif isinstance(only, Tensor):
        backend, dtype = only._backend, only.dtype
    elif type(only) is str or type(only) is attributes.device:
        backend = backend_of(only)
    else:
        backend, dtype = parse_to(args, device, dtype)
        copy = copy or (len(args) > 2 and [flag for flag in args if isinstance(flag, bool)][1:] == [True])
    result = self if dtype is None or dtype is self.dtype else _cast(self, dtype)
    if backend is not None and backend is not self._backend:
        result = _move(result, backend)
    if result is self and copy:
        return self.clone(memory_format=memory_format)
    if memory_format is PRESERVE or memory_format is None:
        return result
    if result is self and memory_format not in CHANNELS_LAST and not any(map(self.is_contiguous, CHANNELS_LAST)):
        return self  # as in PyTorch, a mere transpose or slice counts as having the contiguous format
    return result.contiguous(memory_format)


@method
def cpu(self: Tensor, memory_format: formats = PRESERVE) -> Tensor:
    """Return the tensor on the CPU."""
    if memory_format is not PRESERVE:
        return to(self, "cpu", memory_format=memory_format)
    return self if self._backend is CPU else _move(self, CPU)


@method
def cuda(
    self: Tensor, device: DeviceLike = None, non_blocking: bool = False, memory_format: formats = PRESERVE
) -> Tensor:
    """Return the tensor on a GPU."""
    return to(self, "cuda" if device is None else device, memory_format=memory_format)


@method
def to_dense(self: Tensor) -> Tensor:
    """Return the tensor in the strided layout."""
    return self


@method
def pin_memory(self: Tensor) -> Tensor:
    """Return this CPU tensor itself: no memory is pinned, and every copy to a GPU is complete when it returns."""
    if self._backend is not CPU:
        raise RuntimeError(f"pin_memory: expected a tensor on the CPU, got one on {self.device}")
    return self


@method
def is_pinned(self: Tensor) -> bool:
    """Return False: no memory is pinned."""
    return False


@method
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """Return the tensor with another's dtype and device."""
    return to(self, other)


def _bind_cast(name: str, dtype: dtypes.dtype) -> None:
    def cast(self: Tensor, *, memory_format: formats = PRESERVE) -> Tensor:
        if memory_format is not PRESERVE:
            return to(self, dtype, memory_format=memory_format)
        return self if self.dtype is dtype else _cast(self, dtype)

    cast.__name__, cast.__doc__ = name, f"Return the tensor as {dtype._name}."
    bind(name, cast)


for _name, _dtype in {
    "bool": dtypes.bool_, "byte": dtypes.uint8, "char": dtypes.int8, "short": dtypes.int16, "int": dtypes.int32,
    "long": dtypes.int64, "half": dtypes.float16, "bfloat16": dtypes.bfloat16, "float": dtypes.float32,
    "double": dtypes.float64, "cfloat": dtypes.complex64, "cdouble": dtypes.complex128,
}.items():  # fmt: skip
    _bind_cast(_name, _dtype)
