"""Copying, joining, gathering and adding by index on the CPU's kernels."""

from microtorch._kernels.moving import indexed as moving
from microtorch.backends.common.arrays import Array
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend


def _whole_slices(x: Array, axis: int, index: Array) -> Array | None:
    """If a valid index is one vector, expanded across all the other axes of `x`: that vector."""
    if index.strides.count(0) != x.ndim - 1 or not index.strides[axis] or not index.size or x.ndim == 1:
        return None
    if (*x.shape[:axis], index.shape[axis], *x.shape[axis + 1 :]) != index.shape or not x.flags.c_contiguous:
        return None
    vector = index[(0,) * axis + (slice(None),) + (0,) * (x.ndim - axis - 1)]
    return vector if vector.min() >= 0 and vector.max() < x.shape[axis] else None


def take(x: Array, axis: int, index: Array, wraps: bool = False) -> Array:
    result = moving.take(x, axis, index, wraps)
    return Backend.take(CPU, x, axis, index, wraps) if result is None else result


def add_slices(destination: Array, axis: int, index: Array, values: Array, wraps: bool = False) -> tuple[()]:
    if not moving.add_slices(destination, axis, index, values, wraps):
        Backend.add_slices(CPU, destination, axis, index, values, wraps)
    return ()


def gather(x: Array, axis: int, index: Array) -> Array:
    vector = _whole_slices(x, axis, index)
    return moving.gather(x, axis, index) if vector is None else CPU.take(x, axis, vector)


def add_elements(destination: Array, axis: int, index: Array, values: Array) -> tuple[()]:
    if (vector := _whole_slices(destination, axis, index)) is not None:
        CPU.add_slices(destination, axis, vector, values)
    elif not moving.add_elements(destination, axis, index, values):
        Backend.add_elements(CPU, destination, axis, index, values)
    return ()


contiguous_copy, concatenate = moving.contiguous_copy, moving.concatenate
