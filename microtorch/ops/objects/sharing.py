"""Tensors in memory that processes share. `multiprocessing` sends them as handles, and others as copies."""

import ctypes
import gc
import mmap
import multiprocessing.resource_sharer  # noqa: F401  A queue's thread would import it, and a fork then could hang
import os
import sys
import tempfile
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import DupFd, ForkingPickler
from typing import Any

import numpy as np

from microtorch.backends import CPU
from microtorch.core.attributes import layout
from microtorch.core.tensor import Tensor, wrap
from microtorch.ops.binding import method
from microtorch.ops.objects.exchange import from_numpy
from microtorch.ops.objects.protocols import _rebuild

ALIGNMENT = 64


class SharedPages(mmap.mmap):
    """A file that has no name, mapped into memory. It lasts while any process holds it."""

    descriptor: int
    start: int


def _mapped(descriptor: int, size: int) -> SharedPages:
    pages = SharedPages(descriptor, size)
    pages.descriptor, pages.start = descriptor, np.frombuffer(pages, np.uint8).ctypes.data
    weakref.finalize(pages, os.close, descriptor).atexit = False
    kinds = [Tensor]
    for kind in kinds:  # a pickler looks for a value's exact class
        ForkingPickler.register(kind, _sent)
        kinds += kind.__subclasses__()
    return pages


def _new_pages(size: int) -> SharedPages:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("microtorch")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, size)
    return _mapped(descriptor, size)


def _pages_of(x: Tensor) -> SharedPages | None:
    owner: Any = x._array
    while owner is not None and not isinstance(owner, SharedPages):
        owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
    return owner


def _placed(pages: SharedPages, storage: range, offset: int, shape: Any, strides: Any, dtype: np.dtype) -> Tensor:
    """A view of a storage that lies at these bytes of the pages. As with NumPy's memory, others may write to it."""
    whole = from_numpy(np.frombuffer(pages, np.uint8, len(storage), storage.start))
    whole.data = wrap(np.ndarray(shape, dtype, whole._array, offset, strides), CPU)
    return whole


def _received_pages(handle: Any, size: int) -> SharedPages:
    return _mapped(handle.detach(), size)


def _received(kind: type[Tensor], requires_grad: bool, *place: Any) -> Tensor:
    return _rebuild(kind, _placed(*place), "", requires_grad)


def _sent(x: Tensor) -> Any:
    if x.layout is not layout.strided or (pages := _pages_of(x)) is None or not x._array.size:
        return x.__reduce_ex__(2)
    storage, array = CPU.storage(x._array), x._array
    where = range(storage.start - pages.start, storage.stop - pages.start), CPU.address(array) - storage.start
    return (
        _received,
        (type(x), x.requires_grad, pages, *where, array.shape, array.strides, array.dtype),
        x.__getstate__(),
    )


ForkingPickler.register(SharedPages, lambda pages: (_received_pages, (DupFd(pages.descriptor), len(pages))))


def _is_movable(x: Any) -> bool:
    is_dense = issubclass(type(x), Tensor) and x._backend is CPU and x.layout is layout.strided
    return is_dense and x._array.size > 0 and x._batch is None and _pages_of(x) is None


def share(tensors: Sequence[Tensor]) -> None:
    """Move these tensors' storages into shared memory. Every tensor that views one of them moves too."""
    if sparse := [x for x in tensors if x.layout is not layout.strided]:
        raise NotImplementedError(f"share_memory_: not implemented for {sparse[0].layout} tensors")
    moving, starts, size = [x for x in tensors if _is_movable(x)], dict[range, int](), 0
    for x in moving:
        if (storage := CPU.storage(x._array)) not in starts:
            starts[storage], size = size, size + -(-len(storage) // ALIGNMENT) * ALIGNMENT
    if not size:
        return
    # Nothing lists the views of a storage, so where there may be some, all of Python's objects are searched.
    if any(x._array.base is not None or sys.getrefcount(x._array) > 2 for x in moving):
        moving = [x for x in gc.get_objects() if _is_movable(x) and CPU.storage(x._array) in starts]
    pages, olds = _new_pages(size), [x._array for x in moving]
    for storage, start in starts.items():
        ctypes.memmove(pages.start + start, storage.start, len(storage))
    for x, old in zip(moving, olds):
        storage = CPU.storage(old)
        place, offset = range(starts[storage], starts[storage] + len(storage)), CPU.address(old) - storage.start
        x.data = _placed(pages, place, offset, old.shape, old.strides, old.dtype)


@method
def share_memory_(self: Tensor) -> Tensor:
    """Move the storage into memory that child processes share. A GPU's tensor stays as it is."""
    share([self])
    return self


@method
def is_shared(self: Tensor) -> bool:
    """Return whether the storage is in shared memory."""
    return _pages_of(self) is not None
