"""The names of arrays and shapes, and how their element types widen."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

Array = Any  # a NumPy or a CuPy array
Shape = tuple[int, ...]
FLOAT32 = np.dtype(np.float32)


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def widen(value: Any) -> Any:
    """A 16-bit float array as float32, which is what it is computed in. Anything else is left alone."""
    return value.astype(FLOAT32) if hasattr(value, "dtype") and is_half(value.dtype) else value


def narrow(result: Array, like: Array) -> Array:
    """Undo `widen(like)` on a result computed from it."""
    return result.astype(like.dtype) if result.dtype == FLOAT32 and is_half(like.dtype) else result


def along(axis: int, index: object) -> tuple[object, ...]:
    """The index that applies to one axis."""
    return (*[slice(None)] * axis, index)


def is_real_float(dtype: np.dtype) -> bool:
    return dtype.kind not in "biuc"  # ml_dtypes's kinds are no guide


def deciding(operands: Sequence[Any]) -> np.dtype | None:
    """The dtype of a formula's result: that of its widest float, where those with dimensions come first.

    None leaves it to NumPy, which is for when no operand is a real float, or one is complex.
    """
    arrays = [x for x in operands if hasattr(x, "dtype")]
    floats = [x for x in arrays if is_real_float(x.dtype)]
    if not floats or any(x.dtype.kind == "c" for x in arrays):
        return None
    return max(floats, key=lambda x: (x.ndim > 0, x.itemsize)).dtype


def contiguous_strides(shape: Sequence[int], itemsize: int = 1) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
