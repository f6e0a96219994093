"""Sharing memory with NumPy and, through DLPack, with other libraries."""

from typing import Any

import numpy as np

from microtorch.backends import CPU, backend_for
from microtorch.core.attributes import layout
from microtorch.core.caching import borrow, lend
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, is_grad_enabled, wrap
from microtorch.ops.binding import method

__all__ = ["from_dlpack", "from_numpy"]

ON_GPU = (2, 13)  # DLPack's codes for CUDA's device memory and its managed memory
_lend = Primitive("numpy", lambda backend, x: lend(x), inspects=True, opaque=True)


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """Return a tensor that shares an array's memory. Any strides will do, and so will a read-only array."""
    if not isinstance(ndarray, np.ndarray):
        raise TypeError(f"from_numpy: expected a NumPy array, got {type(ndarray).__name__}")
    if not ndarray.dtype.isnative or not ndarray.flags.aligned:
        raise ValueError(f"from_numpy: the {ndarray.dtype.str} array is byte-swapped or misaligned; tensor() copies it")
    # Each side holds its own view, so that setting the shape or dtype of one array cannot reach the other.
    return wrap(borrow(ndarray), CPU)


def _exported(op: str, tensor: Tensor) -> Any:
    if tensor.requires_grad and is_grad_enabled():
        raise RuntimeError(f"{op}: the tensor requires grad; call detach() on it first")
    if tensor.layout is not layout.strided:
        raise TypeError(f"{op}: the tensor is sparse; call to_dense() on it first")
    return _lend(tensor)


@method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """Return an array that shares this tensor's memory. `force` detaches first, and copies from a GPU."""
    if force:
        self = self.detach().cpu()
    if self._backend is not CPU:
        raise TypeError(f"numpy: the tensor is {describe(self)}; call cpu() on it first")
    return _exported("numpy", self)


@method
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(numpy(self), dtype, copy=copy)


@method
def __array_wrap__(self: Tensor, array: np.ndarray, context: Any = None, return_scalar: bool = False) -> Tensor:
    """A NumPy function of a tensor gives a tensor."""
    return from_numpy(np.asarray(array))


@method
def __dlpack__(self: Tensor, **options: Any) -> Any:
    if self.requires_grad:
        raise BufferError("__dlpack__: the tensor requires grad; call detach() on it first")
    array = _exported("__dlpack__", self)
    if any(stride < 0 and n > 1 for n, stride in zip(array.shape, array.strides)):  # PyTorch aborts on these
        raise BufferError(f"__dlpack__: {describe(self)} has negative strides; call contiguous() on it first")
    return array.__dlpack__(**options)


@method
def __dlpack_device__(self: Tensor) -> tuple[int, int]:
    return self._array.__dlpack_device__()


def from_dlpack(ext_tensor: Any) -> Tensor:
    """Return a tensor that shares the memory of any object that speaks DLPack."""
    if isinstance(ext_tensor, Tensor):
        return ext_tensor.detach()
    if not hasattr(ext_tensor, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(ext_tensor).__name__} has no __dlpack__ method")
    kind, index = ext_tensor.__dlpack_device__()
    if kind not in ON_GPU:
        return from_numpy(np.from_dlpack(ext_tensor))
    # CuPy hands the producer our stream, to wait on. A view tells the engine that the memory is not ours to reuse.
    backend = backend_for("cuda", index if kind == ON_GPU[0] else None)
    return wrap(backend.xp.from_dlpack(ext_tensor).view(), backend)
