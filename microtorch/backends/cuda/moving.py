"""Copying, joining and scattering, where CuPy's own way would give a wrong answer or could not be captured."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, along, widen
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.elementwise import Maps
from microtorch.backends.cuda.faults import PLACE, Faults
from microtorch.backends.cuda.launching import blocks_for, check_count, walk, walk_field
from microtorch.backends.reference import Backend

SCATTERED = {"float32": "float, unsigned", "float64": "double, Word", "int32": "int, unsigned", "int64": "Index, Word"}
REDUCTIONS = ("multiply", "maximum", "minimum")  # as in moving.cu


def scatter_kernel(dtype: str) -> Kernel:
    return kernel(f"ScatterReduce<{SCATTERED[dtype]}>", f"4q{walk_field(3)}3Q")


class CudaMoving(Maps, Faults):
    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        if self.capture is None:
            return super().concatenate(parts, axis)
        # For many parts, CuPy would copy a table of their addresses from the host.
        ends, shape = list(accumulate(part.shape[axis] for part in parts)), parts[0].shape
        whole = self.xp.empty((*shape[:axis], ends[-1], *shape[axis + 1 :]), parts[0].dtype)
        for part, end in zip(parts, ends):
            whole[along(axis, slice(end - part.shape[axis], end))] = part
        return whole

    def assign(self, destination: Array, source: Array) -> None:
        if source.dtype != destination.dtype:
            source = self.cast(source, destination.dtype)
        destination[...] = self.apart(source, destination)  # CuPy hands like layouts to memcpy, overlapping or not

    def take(self, x: Array, axis: int, index: Array, wraps: bool = False) -> Array:
        if math.prod(x.shape[:axis]) > 1:
            check_count("each slice of a selection", index.size * math.prod(x.shape[axis + 1 :]))
        return super().take(x, axis, index, wraps)

    def put(self, x: Array, values: Array, indices: tuple[Any, ...], adds: bool) -> None:
        super().put(x, self.apart(values, x), tuple([self.apart(index, x) for index in indices]), adds)

    def assign_at(self, x: Array, places: tuple[Any, ...], values: Array) -> None:
        is_contested = self.deterministic != "off" and values.size > 1
        x[places] = self.last_for_each_place(x, places, values) if is_contested else values

    def last_for_each_place(self, x: Array, places: tuple[Any, ...], values: Array) -> Array:
        """Any write to a repeated place may win, so give each of them the value that the CPU would keep."""
        xp, targets = self.xp, 0  # which element of `x` each value goes to, counted in row-major order
        for size, positions in zip(x.shape, self.grid(x.shape)):
            targets = targets * size + xp.broadcast_to(positions, x.shape)[places]
        targets = xp.asarray(targets)
        last = xp.empty(x.size, np.int64)  # only the targets are touched, however large it is
        last[targets] = 0
        self.scatter_reduce(last, 0, targets.ravel(), xp.arange(targets.size), "maximum")
        spread = xp.empty(targets.shape, values.dtype)
        spread[...] = values
        return spread.ravel()[last[targets]]

    def contiguous_copy(self, array: Array) -> Array:
        return array.copy()

    def scatter_add(self, destination: Array, index: Any, values: Array) -> None:
        kind, itemsize = destination.dtype.kind, destination.itemsize
        if kind == "c":
            self.scatter_add(destination.real, index, values.real)
            self.scatter_add(destination.imag, index, values.imag)
        elif itemsize < 4:  # CuPy's add.at lacks these but for float16, which would round at every addition
            wide = destination.astype(np.int32 if kind in "biu" else np.float32)
            super().scatter_add(wide, index, values)
            destination[...] = wide.astype(destination.dtype)
        else:
            super().scatter_add(destination, index, values)

    def scatter_reduce(self, x: Array, axis: int, index: Array, values: Array, how: str) -> None:
        """CuPy has no product by index, and its extremes round float64 to float32 and drop NaNs."""
        self.check_range(PLACE, index, 0, x.shape[axis] - 1)
        wide = x.astype(np.int32) if x.itemsize < 4 and x.dtype.kind in "biu" else widen(x)
        index = index.astype(np.int64, copy=False)
        values = self.xp.broadcast_to(values.astype(wide.dtype, copy=False), index.shape)
        steps = walk(index.shape, (*wide.strides[:axis], 0, *wide.strides[axis + 1 :]), index.strides, values.strides)
        if wide.dtype.name not in SCATTERED or steps is None:  # complex numbers are too wide to swap atomically
            host = self.to_host(wide)
            Backend(np, "cpu", None).scatter_reduce(host, axis, self.to_host(index), self.to_host(values), how)
            wide = self.from_host(host)
        else:
            if how == "multiply" and x.dtype.kind not in "biu":
                self.note_unordered_sum()
            fields = index.size, REDUCTIONS.index(how), x.shape[axis], wide.strides[axis], steps
            found = scatter_kernel(wide.dtype.name)
            self.run(found, blocks_for(index.size), *fields, *self.pointers(wide, index, values))
        if wide is not x:
            self.assign(x, wide)
