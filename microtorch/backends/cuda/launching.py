"""What the CUDA backend asks of a device, and the arithmetic of launches.

All but `gpu.py` is written against `Launching`, so it can be tested on host memory, with no GPU.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.cuda.compiling import FLOAT_TYPES, RANK, THREADS, Kernel
from microtorch.backends.cuda.planning import LARGEST_INT, BlasCall
from microtorch.backends.reference import Backend

if TYPE_CHECKING:
    from microtorch.backends.cuda.capturing import Capture

MOST_BLOCKS = 1 << 16  # enough to fill any GPU; beyond that a thread takes several elements
BUSY = 1024  # blocks that keep a large GPU busy: a sum with fewer is split
LEAST_TERMS = 32  # for each thread, below which a second launch costs more than a split saves
STORAGES = (*FLOAT_TYPES, "bool", "uint8", "int8", "int16", "int32", "int64")  # as in common.cu's `load_as`


class Launching(Backend):
    capture: "Capture | None" = None  # the graph that is being recorded

    def launch(self, kernel: Kernel, blocks: int, arguments: bytes) -> None:
        raise NotImplementedError

    def call_blas(self, call: BlasCall, dtype: np.dtype, a: int, b: int, c: int, alpha: complex, beta: complex) -> None:
        raise NotImplementedError

    def upload(self, table: bytes) -> Array:
        """Bytes on the device, ready for any stream at once. It works during a capture, and is no part of the graph."""
        raise NotImplementedError

    def run(self, kernel: Kernel, blocks: int, *arguments: Any) -> None:
        if blocks:
            self.launch(kernel, blocks, kernel.pack(*arguments))

    def pointers(self, *arrays: Array) -> list[int]:
        return [0 if array is None else self.address(array) for array in arrays]

    def dense(self, array: Array) -> Array:
        """The array, or a contiguous copy. Keep it in a variable until the launch that reads it is queued."""
        return array if array is None or array.flags.c_contiguous else self.contiguous_copy(array)

    @cached_property
    def _uploaded(self) -> Callable[[bytes], Array]:
        return lru_cache(maxsize=256)(self.upload)

    def stored(self, table: bytes) -> Array:
        """A table that only kernels read. The latest stay on the device, as do those that a graph uses."""
        array = self._uploaded(table)
        if self.capture is not None:
            self.capture.kept.append(array)
        return array

    def constant(self, array: np.ndarray) -> Array:
        return self.stored(array.tobytes()).view(array.dtype).reshape(array.shape)


@cache
def float_type(dtype: np.dtype) -> str | None:
    """The kernels' name for a real floating-point dtype."""
    return FLOAT_TYPES.get(dtype.name)


@cache
def stored_as(dtype: np.dtype) -> int | None:
    """How a kernel that takes any real dtype is told of this one."""
    return STORAGES.index(dtype.name) if dtype.name in STORAGES else None


def check_count(what: str, count: int) -> None:
    """Some of CuPy's kernels count elements in 32 bits, and beyond that give wrong answers with no error."""
    if count > LARGEST_INT:
        raise NotImplementedError(f"on a GPU, {what} must have fewer than 2**31 elements, not {count}")


def blocks_for(count: int) -> int:
    return min(-(-count // THREADS), MOST_BLOCKS)


@lru_cache(maxsize=4096)
def reach(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The bytes that an array can touch, from its first element's address: the start, and one past the end."""
    spans = [(n - 1) * stride for n, stride in zip(shape, strides)]
    return sum(span for span in spans if span < 0), sum(span for span in spans if span > 0) + itemsize


def walk(shape: Sequence[int], *strides: Sequence[int]) -> bytes | None:
    """A `Walk` over arrays with these strides, or None if too many axes remain after neighbours are merged."""
    axes: list[list[int]] = []  # innermost first: a size, then each array's stride
    for n, *steps in reversed(list(zip(shape, *strides))):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= n
        elif n != 1:
            axes.append([n, *steps])
    if len(axes) > RANK:
        return None
    padded = axes + [[0] * (len(strides) + 1)] * (RANK - len(axes))
    values = [len(axes), *(value for column in zip(*padded) for value in column)]
    return struct.pack(f"={len(values)}q", *values)


def walk_field(arrays: int) -> str:
    return f"{8 * (1 + RANK + RANK * arrays)}s"


def team(jobs: int, length: int, adjacent: bool) -> tuple[int, int, int]:
    """A `Team` for jobs of `length` elements each, `adjacent` in memory or not: its two fields, and the blocks."""
    size = min(1 << (max(length - 1, 0) // 4).bit_length(), THREADS)  # a member takes four elements or so
    if not adjacent:  # leave a warp's worth of threads for neighbouring jobs
        size = min(size, THREADS // min(1 << max(jobs - 1, 0).bit_length(), 32))
    return size, 1 if adjacent else THREADS // size, -(-jobs // (THREADS // size))


def splits_for(length: int, size: int, blocks: int) -> int:
    """How many teams of this size should share each sum, where one for each would take so many blocks."""
    return max(min(BUSY // max(blocks, 1), length // (size * LEAST_TERMS)), 1)
