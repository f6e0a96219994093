"""Elementwise functions of real floats, one launch each, and copies."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends.cuda import launching
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.launching import Launching, float_type, reach
from microtorch.backends.cuda.tracing import trace
from microtorch.backends.reference.arrays import Array, Shape
from microtorch.backends.reference.formulas import Formula

NUMBERS = (float, int, bool)


def map_kernel(formula: Formula, arity: int, type: str) -> tuple[Kernel, bool] | None:
    """A formula's kernel, and whether it gives truth values."""
    if (traced := trace(formula, arity)) is None:
        return None
    source, is_truth = traced
    fields = f"q{launching.walk_field(arity + 1)}{arity}Q{arity}dQ"
    return kernel(f"Map<{type}, {'bool' if is_truth else type}, {arity}, Formula>", fields, source), is_truth


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    size: int
    walk: bytes
    shape: Shape
    dtype: np.dtype


@lru_cache(maxsize=4096)
def plan(formula: Formula, out: Any, *operands: Any) -> Plan | None:
    """A launch for arrays given as (dtype, shape, strides) and numbers as their types, if the kernel takes them."""
    arrays = [x for x in operands if x not in NUMBERS]
    if not arrays or any(type(x) is not tuple or x[0] != arrays[0][0] for x in arrays):
        return None
    name = float_type(arrays[0][0])
    if name is None or (found := map_kernel(formula, len(operands), name)) is None:
        return None
    dtype = np.dtype(bool) if found[1] else arrays[0][0]
    shape = np.broadcast_shapes(*(x[1] for x in arrays))
    out = out or (dtype, shape, launching.contiguous_strides(shape, dtype.itemsize))
    if out[:2] != (dtype, shape):
        return None
    layouts: list[Any] = [((), ()) if x in NUMBERS else x[1:] for x in (*operands, out)]
    steps = launching.walk(shape, *(launching.broadcast_strides(x[0], x[1], len(shape)) for x in layouts))
    count = math.prod(shape)
    return None if steps is None else Plan(found[0], launching.blocks_for(count), count, steps, shape, dtype)


_reach = lru_cache(maxsize=4096)(reach)


class Maps(Launching):
    def elementwise(self, name: str, formula: Formula) -> Callable[..., Array]:
        reference, array, empty, address = (
            super().elementwise(name, formula),
            self.xp.ndarray,
            self.xp.empty,
            self.address,
        )

        def apply(*operands: Any, out: Array = None) -> Array:
            if out is not None:  # an element must not be written before another thread has read it
                operands = tuple(x.copy() if x is not out and self.overlaps(x, out) else x for x in operands)
            forms: list[Any] = [(x.dtype, x.shape, x.strides) if type(x) is array else type(x) for x in operands]
            found = plan(formula, None if out is None else (out.dtype, out.shape, out.strides), *forms)
            if found is None:
                return reference(*operands, out=out)
            if out is None:
                out = empty(found.shape, found.dtype)
            pointers = [address(x) if type(x) is array else 0 for x in operands]
            numbers = [0.0 if type(x) is array else float(x) for x in operands]
            self.run(found.kernel, found.blocks, found.size, found.walk, *pointers, *numbers, address(out))
            return out

        return apply

    def overlaps(self, a: Any, b: Array) -> bool:
        """Whether two arrays may share memory, going by their bounds."""
        if type(a) is not type(b):
            return False
        (a_start, a_end), (b_start, b_end) = (
            _reach(a.shape, a.strides, a.itemsize),
            _reach(b.shape, b.strides, b.itemsize),
        )
        return a_start - b_end < self.address(b) - self.address(a) < a_end - b_start

    def assign(self, destination: Array, source: Array) -> None:
        if source.dtype != destination.dtype:
            source = self.cast(source, destination.dtype)
        elif self.overlaps(source, destination):  # CuPy would hand like layouts to memcpy, overlapping or not
            source = source.copy()
        destination[...] = source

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
