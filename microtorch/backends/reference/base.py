"""What every part of a backend shares: the array module, and making, converting and viewing arrays."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array, Shape, is_half, widen
from microtorch.backends.reference.elementwise.formulas import evaluate
from microtorch.formulas import TABLE, Formula


def _function(name: str) -> "cached_property[Callable[..., Array]]":
    return cached_property(lambda backend: backend.elementwise(TABLE[name]))


class Arrays:
    deterministic = "off"  # or "warn" or "error": what every backend does about a sum in no fixed order

    def __init__(self, xp: Any, kind: str, index: int | None) -> None:
        self.xp, self.kind, self.index = xp, kind, index
        # This gives the function `(*operands, out=None)` that computes a formula on arrays and Python numbers.
        self.elementwise: Callable[[Formula], Callable[..., Array]] = cache(lambda formula: self._elementwise(formula))

    # The formulas that code on arrays calls by name.
    copy, add, sub, mul, div, add_product = map(_function, ("copy", "add", "sub", "mul", "div", "add_product"))
    pow, sqrt, exp, log, where = map(_function, ("pow", "sqrt", "exp", "log", "where"))

    def _elementwise(self, formula: Formula) -> Callable[..., Array]:
        """A device overrides this to put its own kernel in front."""
        return partial(evaluate, self.xp, formula)

    def first(self, array: Array, *_others: Any) -> Array:
        """For a primitive that is called only for the history that it records."""
        return array

    def from_host(self, array: np.ndarray) -> Array:
        return self.xp.asarray(array)

    def constant(self, array: np.ndarray) -> Array:
        """A small table from the host, which depends on no tensor's values and will only be read."""
        return self.from_host(array)

    def to_host(self, array: Array) -> np.ndarray:
        return array

    def address(self, array: Array) -> int:
        return array.__array_interface__["data"][0]

    def storage(self, array: Array) -> range:
        """The addresses of all the memory that an array is a view of. Of a borrowed array, only its own count."""
        while isinstance(array.base, np.ndarray):
            array = array.base
        return range(*np.lib.array_utils.byte_bounds(array))

    def overlaps(self, a: Any, b: Array) -> bool:
        """Whether two arrays may share memory, going by their bounds."""
        return self.xp.may_share_memory(a, b)

    def apart(self, x: Any, destination: Array) -> Any:
        """`x`, or a copy if writing to the destination might change it."""
        return x.copy() if self.overlaps(x, destination) else x

    def cast(self, array: Array, dtype: np.dtype) -> Array:
        """A copy in another dtype. A complex number loses its imaginary part."""
        if array.dtype.kind == "c" and dtype.kind not in "cb":
            array = array.real
        return array.astype(dtype)

    def assign(self, destination: Array, source: Array) -> None:
        """Copy and broadcast `source`, which may overlap `destination`."""
        if source.dtype != destination.dtype:
            source = self.cast(source, destination.dtype)
        self.copy(source, out=destination)

    def contiguous_copy(self, array: Array) -> Array:
        return self.copy(array, out=self.xp.empty(array.shape, array.dtype))

    def reshape(self, array: Array, shape: Sequence[int]) -> Array | None:
        """A view in another shape, or None where the strides allow none."""
        if array.flags.c_contiguous:
            return array.reshape(shape)
        runs = [(n, stride) for n, stride in zip(array.shape, array.strides) if n != 1]
        strides, left, stride = [], 1, array.itemsize
        for extent in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            while left % extent:
                if not runs or runs[-1][1] != left * stride:
                    return None
                left *= runs.pop()[0]
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return self.strided(array, shape, strides[::-1])

    def strided(self, array: Array, shape: Sequence[int], strides: Sequence[int]) -> Array:
        """A view from the array's first element. The caller answers for its staying within the array."""
        # NumPy's own as_strided cannot name the dtypes of ml_dtypes, so it is handed plain bytes.
        plain = array.view(f"u{array.itemsize}") if array.dtype.isbuiltin == 2 else array
        return self.xp.lib.stride_tricks.as_strided(plain, shape, strides).view(array.dtype)

    def grid(self, shape: Shape) -> tuple[Array, ...]:
        """Index arrays that broadcast to every position of a shape. CuPy's `indices` has no `sparse`."""
        return tuple(self.xp.arange(n).reshape(n, *[1] * (len(shape) - axis - 1)) for axis, n in enumerate(shape))

    def note_unordered_sum(self) -> None:
        if self.deterministic != "off" and self.kind != "cpu":
            message = f"use_deterministic_algorithms is on, but {self.kind} adds by index in no fixed order"
            if self.deterministic == "error":
                raise RuntimeError(message)
            warnings.warn(message, stacklevel=2)

    def scatter_add(self, destination: Array, index: Any, values: Array) -> None:
        """`destination[index] += values`, where a repeated index adds each time. 16-bit floats add in float32."""
        if destination.dtype.kind not in "biu":
            self.note_unordered_sum()
        if not is_half(destination.dtype):
            self.xp.add.at(destination, index, values)
            return
        sums = self.xp.empty(destination.shape, FLOAT32)  # only the named places are touched, however large it is
        sums[index] = destination[index]
        self.xp.add.at(sums, index, widen(values))
        destination[index] = sums[index]
