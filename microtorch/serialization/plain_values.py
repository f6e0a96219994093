"""What a pickle may name of Python's and NumPy's. Each name stands for a function of ours that only builds data."""

import math
import re
from argparse import Namespace
from collections import Counter, OrderedDict
from functools import partial
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from pickle import UnpicklingError
from typing import Any

import numpy as np

from microtorch.serialization.container import sizes
from microtorch.serialization.unpickling import Draft, Unpickler

# A Windows path can name no file here, so it comes back as a pure one.
PATHS: dict[str, type[PurePath]] = {"Path": Path, "PosixPath": Path, "PurePosixPath": PurePosixPath}
PATHS |= {"WindowsPath": PureWindowsPath, "PureWindowsPath": PureWindowsPath}


def _path(kind: type[PurePath], *parts: Any) -> PurePath:
    return kind(*map(str.__str__, parts))


def _dtype(code: Any, *flags: Any) -> Draft:
    if not re.fullmatch(r"[biufcSU]\d{1,8}", code):
        raise UnpicklingError(f"it has NumPy values of the type {code[:20]!r}, and only numbers and text are read")
    return Draft(lambda state: np.dtype(code).newbyteorder(state[1]))


def _array(data: Any, dtype: Any, shape: Any, order: Any = "C") -> np.ndarray:
    shape = sizes(shape)
    if type(data) is str and isinstance(dtype, np.dtype):  # Python 2 wrote bytes as strings, which have been decoded
        data = data.encode("latin1" if len(data) == math.prod(shape) * dtype.itemsize else "utf-8")
    if not (isinstance(dtype, np.dtype) and isinstance(data, bytes | bytearray)):
        raise ValueError("it is damaged: a NumPy value's description is not one")
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise ValueError(f"it is damaged: a NumPy value is {dtype} {shape}, but has {len(data)} bytes")
    array = np.frombuffer(data, np.uint8 if dtype.kind == "b" else dtype).astype(dtype.newbyteorder("="))
    if dtype.kind == "U" and array.view(np.uint32).max(initial=0) > 0x10FFFF:
        raise ValueError("it is damaged: a NumPy string is not Unicode")
    return array.reshape(shape, order=order)


def _array_of_state(state: Any) -> np.ndarray:
    _, shape, dtype, is_fortran, data = state
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _scalar(dtype: Any, data: Any) -> Any:
    return dtype.type() if isinstance(dtype, np.dtype) and not dtype.itemsize else _array(data, dtype, ())[()]


def known_to(unpickler: Unpickler) -> dict[str, Any]:
    """By name, what builds each kind of plain value."""

    def ordered_dict(pairs: Any = ()) -> OrderedDict[Any, Any]:  # Python 2 passed the items here
        if not isinstance(pairs, list | tuple) or not all(isinstance(pair, list | tuple) for pair in pairs):
            raise ValueError("it is damaged: an ordered dictionary's items are not pairs")
        return OrderedDict(zip(unpickler.keys([key for key, _ in pairs]), [value for _, value in pairs]))

    known: dict[str, Any] = {
        "collections.OrderedDict": ordered_dict,
        "collections.Counter": lambda counts: Counter(dict.copy(counts)),
        "_codecs.encode": lambda text, encoding: str.encode(text, "latin1"),
        "argparse.Namespace": lambda: Namespace(),
        "numpy.dtype": _dtype,
        "numpy.ndarray": None,  # which is only passed to `_reconstruct`
    }
    for module in "builtins", "__builtin__":
        known[f"{module}.complex"] = complex
        known[f"{module}.bytes"] = lambda: b""
        known[f"{module}.bytearray"] = lambda data=b"": bytearray(bytes.__bytes__(data))
        known[f"{module}.set"] = lambda items: set(unpickler.keys(list.copy(items)))
    for module in "numpy.core", "numpy._core":
        known[f"{module}.multiarray.scalar"] = _scalar
        known[f"{module}.multiarray._reconstruct"] = lambda *placeholders: Draft(_array_of_state)
        known[f"{module}.numeric._frombuffer"] = _array
    for module in "pathlib", "pathlib._local":
        known |= {f"{module}.{name}": partial(_path, kind) for name, kind in PATHS.items()}
    return known
