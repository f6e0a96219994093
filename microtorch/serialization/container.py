"""The safetensors format: the header's length, a JSON header, then each array's bytes, little-endian and in C order.

Arrays go to and from the file one at a time, so that neither direction holds a second copy of a model.
"""

import json
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

import numpy as np

from microtorch.core import dtypes
from microtorch.ops.arguments import Shape

LARGEST_HEADER = 100_000_000  # bytes: the format's own limit
CHUNK = 1 << 24
METADATA = "__metadata__"
CODES = {
    "bool": "BOOL", "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64", "int8": "I8", "int16": "I16",
    "int32": "I32", "int64": "I64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float16": "F16",
    "bfloat16": "BF16", "float32": "F32", "float64": "F64", "complex64": "C64",
}  # fmt: skip
NAMES = {code: name for name, code in CODES.items()}

Arrays = dict[str, Callable[[], np.ndarray]]  # for each name, a function that reads the array


class Entry(NamedTuple):
    """An array to write. `fetch` brings it to the host when its turn comes."""

    dtype: np.dtype
    shape: Shape
    fetch: Callable[[], np.ndarray]


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def encode(entries: dict[str, Entry], metadata: dict[str, str]) -> Iterator[memoryview]:
    """The pieces of a file. The widest dtypes come first, which leaves every array aligned."""
    order = sorted(entries, key=lambda name: -entries[name].dtype.itemsize)
    header: dict[str, Any] = {METADATA: metadata, **dict.fromkeys(entries)}
    offset = 0
    for name in order:
        dtype, shape, _ = entries[name]
        end = offset + math.prod(shape) * dtype.itemsize
        code, shape = ("F64", (*shape, 2)) if dtype.name == "complex128" else (CODES[dtype.name], shape)
        header[name], offset = {"dtype": code, "shape": shape, "data_offsets": (offset, end)}, end
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > LARGEST_HEADER:
        raise ValueError(f"save: plain values take {len(text)} bytes, past {LARGEST_HEADER}; keep bulk data in tensors")
    opening = memoryview(len(text).to_bytes(8, "little") + text)
    return chain([opening], (_bytes_of(entries[name].fetch()) for name in order))


def read_array(file: Any, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Read an array whose size the caller has checked against the file's."""
    array = np.empty(shape, dtype)
    left = _bytes_of(array)
    while left:
        if not (count := file.readinto(left[:CHUNK])):
            raise ValueError("it is truncated")
        left = left[count:]
    return array.view(np.uint8).astype(bool) if dtype.kind == "b" else array  # a bool's byte must be 0 or 1


def sizes(values: Any) -> Shape:
    """A file's list of sizes, strides or offsets, checked."""
    if not isinstance(values, list | tuple) or len(values) > 64:
        raise ValueError(f"it is damaged: expected up to 64 sizes, got a {type(values).__name__}")
    if not all(type(n) is int and 0 <= n < 2**63 for n in values):
        raise ValueError("it is damaged: a size or an offset is not a whole number in range")
    return tuple(values)


class Reader:
    """A file whose header has been checked."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        length = int.from_bytes(file.read(8), "little")
        if length > LARGEST_HEADER:
            raise ValueError(f"its header is too large: it claims {length} bytes, and the limit is {LARGEST_HEADER}")
        if length > size - 8:
            raise ValueError(f"it is truncated: its header claims {length} bytes, and {size - 8} follow")
        try:
            header = json.loads(file.read(length).decode())
        except (ValueError, RecursionError) as error:
            raise ValueError(f"its header is not valid JSON: {error}") from None
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        self.arrays: Arrays = {}
        start, spans = file.tell(), []
        for name, entry in header.items():
            if (kind := NAMES.get(entry["dtype"])) is None:
                raise ValueError(f"{name!r} has the dtype {entry['dtype']!r}, which is not supported")
            dtype = dtypes.named(kind)._numpy if kind in dtypes.BY_NAME else np.dtype(kind)
            shape, (begin, end) = sizes(entry["shape"]), sizes(entry["data_offsets"])
            if end - begin != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"it is damaged: {name!r} is {kind} {shape}, but has {end - begin} bytes")
            spans.append((begin, end))
            self.arrays[name] = partial(self._read, file, start + begin, shape, dtype)
        reached = 0
        for begin, end in sorted(spans):
            if begin != reached:
                raise ValueError(f"it is damaged: its tensors overlap or leave a gap at byte {begin} of the data")
            reached = end
        if 8 + length + reached > size:
            raise ValueError(f"it is truncated: it should have {8 + length + reached} bytes, and has {size}")
        self.end = start + reached

    @staticmethod
    def _read(file: IO[bytes], at: int, shape: Shape, dtype: np.dtype) -> np.ndarray:
        file.seek(at)
        return read_array(file, shape, dtype)
