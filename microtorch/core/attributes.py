"""A tensor's attributes other than its dtype: shape, device and layout."""

import math
import re
from enum import Enum
from importlib import import_module
from numbers import Integral
from typing import Any

from microtorch.backends import Backend, backend_for
from microtorch.core import dtypes

DEVICE_TYPES = "cpu|cuda|meta|hpu|mps|mtia|xla|xpu"  # programs name the later ones to compare with, and none is here


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return Size(item) if type(index) is slice else item

    def __add__(self, other: Any) -> "Size":
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: Any) -> Any:
        if not isinstance(other, tuple):
            return NotImplemented
        joined = (*other, *self)
        return Size(joined) if all(isinstance(n, Integral) for n in other) else joined

    def __mul__(self, count: Any) -> "Size":
        return Size(tuple.__mul__(self, count)) if hasattr(count, "__index__") else NotImplemented

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"{dtypes.PRINTED_PACKAGE}.Size({list(self)})"


class device:
    """Where a tensor lives: `device("cpu")`, `device("cuda")`, `device("cuda:1")` or `device("meta")`.

    Inside `with device(...)`, this thread makes new tensors there.
    """

    type: str
    index: int | None

    def __init__(self, type: "str | int | device", index: int | None = None) -> None:
        if isinstance(type, str) and type == "cpu" and index is None:  # scripts ask for this at every step
            self.type, self.index = "cpu", None
            return
        if not isinstance(type, str | int | device):
            raise TypeError(f"device: expected a string, an index or a device, got {type!r}")
        text = f"cuda:{type}" if isinstance(type, int) else str(type)
        match = re.fullmatch(rf"({DEVICE_TYPES})(?::(\d+))?", text if index is None else f"{text}:{index}")
        if not match:
            raise RuntimeError(f"device: expected 'cpu', 'cuda', 'cuda:N' or 'meta', got {type!r}")
        self.type = match[1]
        self.index = None if match[2] is None else int(match[2])

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"device(type={self.type!r}" + (")" if self.index is None else f", index={self.index})")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device) and self.type == other.type and self.index == other.index

    def __hash__(self) -> int:
        return hash(str(self))

    def __enter__(self) -> "device":
        import_module("microtorch.overrides")._DefaultDevice(self).__enter__()
        return self

    def __exit__(self, *_exception: object) -> None:
        import_module("microtorch.overrides")._DefaultDevice(self).__exit__()


DeviceLike = device | str | int | None


def backend_of(where: DeviceLike) -> Backend:
    """The backend that a `device=` argument names. None is the CPU."""
    if where is None or (isinstance(where, str) and where == "cpu"):
        return backend_for("cpu", None)
    where = where if isinstance(where, device) else device(where)
    return backend_for(where.type, where.index)


class _Named(Enum):
    def __repr__(self) -> str:
        return f"{dtypes.PRINTED_PACKAGE}.{self.name}"

    __str__ = __repr__


class layout(_Named):
    """How a tensor's elements are stored."""

    strided = 0
    sparse_coo = 1
    sparse_csr = 2
    sparse_csc = 3
    sparse_bsr = 4
    sparse_bsc = 5


class memory_format(_Named):
    """The order of a copy's elements in memory."""

    contiguous_format = 0
    preserve_format = 1
    channels_last = 2
    channels_last_3d = 3


CHANNELS_LAST = {memory_format.channels_last: 4, memory_format.channels_last_3d: 5}  # each with the rank that it is for
