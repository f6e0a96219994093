"""A tensor's memory as an object. A storage is a vector of bytes, so all its work is done by ops on tensors."""

import mmap
import os
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from microtorch.core import attributes, dtypes
from microtorch.core.caching import borrow
from microtorch.core.tensor import Tensor, describe, wrap
from microtorch.ops.binding import method
from microtorch.ops.making.creation import construct, empty
from microtorch.ops.moving.strides import storage_span
from microtorch.ops.objects.exchange import from_numpy

__all__ = ["TypedStorage", "UntypedStorage"]


class UntypedStorage:
    """The bytes that tensors are views of. Give the number of bytes, or the bytes themselves."""

    _elements: Tensor

    def __init__(self, *data: Any, device: attributes.DeviceLike = None) -> None:
        self._elements = construct(data, dtypes.uint8, device)

    @classmethod
    def _of(cls, elements: Tensor) -> Self:
        storage = cls.__new__(cls)
        storage._elements = elements
        return storage

    @classmethod
    def from_file(cls, filename: Any, shared: bool = False, nbytes: int = 0) -> Self:
        """Map a file's first `nbytes`. If `shared`, changes reach the file, which is made or lengthened as needed."""
        if nbytes < 0:
            raise ValueError(f"from_file: nbytes must not be negative, got {nbytes}")
        with open(filename, "a+b" if shared else "rb") as file:
            if (length := os.fstat(file.fileno()).st_size) < nbytes:
                if not shared:
                    raise RuntimeError(f"from_file: {filename} has {length} bytes, and {nbytes} were asked for")
                file.truncate(nbytes)
            if not nbytes:
                return cls()
            pages = mmap.mmap(file.fileno(), nbytes, access=mmap.ACCESS_WRITE if shared else mmap.ACCESS_COPY)
        return cls._of(from_numpy(np.frombuffer(pages, np.uint8)))

    @property
    def device(self) -> attributes.device:
        return self._elements.device

    @property
    def is_cuda(self) -> bool:
        return self._elements.is_cuda

    def size(self) -> int:
        return len(self._elements)

    __len__ = size

    def nbytes(self) -> int:
        return self._elements.nbytes

    def element_size(self) -> int:
        return self._elements.itemsize

    def data_ptr(self) -> int:
        return self._elements.data_ptr() if self.size() and not self._elements.is_meta else 0

    def untyped(self) -> "UntypedStorage":
        return UntypedStorage._of(self._elements.view(dtypes.uint8))

    def tolist(self) -> list[Any]:
        return self._elements.tolist()

    def clone(self) -> Self:
        return self._of(self._elements.clone())

    def to(self, *, device: attributes.DeviceLike, non_blocking: bool = False) -> Self:
        moved = self._elements.to(device)
        return self if moved is self._elements else self._of(moved)

    def cpu(self) -> Self:
        return self.to(device="cpu")

    def copy_(self, src: "UntypedStorage", non_blocking: bool = False) -> Self:
        if src.size() != self.size():
            raise RuntimeError(f"copy_: cannot copy a storage of {src.size()} elements into one of {self.size()}")
        self._elements.copy_(src._elements)
        return self

    def fill_(self, value: Any) -> Self:
        self._elements.fill_(value)
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())

    def __getitem__(self, index: int | slice) -> Any:
        """An element, or a slice. That shares the memory, but is all the storage that its tensors see."""
        part = self._elements[index]
        if not isinstance(index, slice):
            return part.item()
        if index.step not in (None, 1):
            raise RuntimeError(f"a storage can only be sliced in steps of 1, not {index.step}")
        return self._of(wrap(borrow(part._array), part._backend) if part.is_cpu else part)

    def __setitem__(self, index: int | slice, value: Any) -> None:
        self._elements[index] = value

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {describe(self._elements)}>"


class TypedStorage(UntypedStorage):
    """The older kind of storage, whose elements have a dtype."""

    def __init__(
        self,
        *data: Any,
        wrap_storage: UntypedStorage | None = None,
        dtype: dtypes.dtype | None = None,
        device: attributes.DeviceLike = None,
    ) -> None:
        dtype = dtype or dtypes.get_default_dtype()
        if wrap_storage is None:
            self._elements = construct(data, dtype, device)
        else:
            self._elements = empty(0, dtype=dtype, device=wrap_storage.device).set_(wrap_storage)

    @property
    def dtype(self) -> dtypes.dtype:
        return self._elements.dtype


def is_storage(obj: object) -> bool:
    """Return whether `obj` is a storage."""
    return isinstance(obj, UntypedStorage)


@method
def storage(self: Tensor) -> TypedStorage:
    """Return all of the memory that this tensor is a view of, as elements of its dtype."""
    if self.layout is not attributes.layout.strided or self._batch is not None:
        raise NotImplementedError(f"storage: {describe(self)} is sparse or batched, so it has no one storage")
    plain = self._alias()
    return TypedStorage._of(plain.as_strided([len(storage_span(self)) // self.itemsize], [1], 0))


@method
def untyped_storage(self: Tensor) -> UntypedStorage:
    """Return all of the memory that this tensor is a view of, as bytes."""
    return storage(self).untyped()
