"""Elementwise functions of real floats, one launch each, and copies."""

import math
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array, Shape, deciding
from microtorch.backends.cuda import launching
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.launching import Launching, float_type, reach
from microtorch.backends.cuda.planning import broadcast_strides, contiguous_strides
from microtorch.formulas import Formula, arithmetic, sources

NUMBERS = (float, int, bool)
SAME, BOOLEAN, FLOAT = range(3)  # how an operand is stored, as in maps.cu


@cache
def map_kernel(formula: Formula, type: str) -> Kernel | None:
    """A formula's kernel, if CUDA can spell all its opcodes."""
    if (found := sources.translate(formula, sources.CUDA)) is None:
        return None
    arity = len(formula.parameters)
    source = f"struct Formula {{ template <class C> static DEVICE C of(const C *x) {{ {found[0]} }} }};"
    fields = f"q{launching.walk_field(arity + 1)}{arity}q{arity}Q{arity}dQ"
    return kernel(f"Map<{type}, {'bool' if formula.is_truth else type}, {arity}, Formula>", fields, source)


class MapLaunch(NamedTuple):
    kernel: Kernel
    blocks: int
    size: int
    walk: bytes
    storages: tuple[int, ...]
    shape: Shape
    dtype: np.dtype


class _Form(NamedTuple):
    """All of an array that a launch depends on."""

    dtype: np.dtype
    shape: Shape
    strides: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize


@lru_cache(maxsize=4096)
def plan(formula: Formula, out: Any, *operands: Any) -> MapLaunch | None:
    """A launch for arrays given as (dtype, shape, strides) and numbers as their types, if the kernel takes them."""
    if any(type(x) is not tuple and x not in NUMBERS for x in operands):
        return None
    forms = [_Form(*x) if type(x) is tuple else None for x in operands]
    arrays = [x for x in forms if x]
    main = deciding(arrays)
    storages = {FLOAT32: FLOAT, np.dtype(bool): BOOLEAN, main: SAME}
    if main is None or (name := float_type(main)) is None or any(x.dtype not in storages for x in arrays):
        return None
    dtype = np.dtype(bool) if formula.is_truth else main
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    result = _Form(*out or (dtype, shape, contiguous_strides(shape, dtype.itemsize)))
    layouts = [x[1:] if x else ((), ()) for x in (*forms, result)]
    steps = launching.walk(shape, *(broadcast_strides(*x, len(shape)) for x in layouts))
    if result[:2] != (dtype, shape) or steps is None or (found := map_kernel(formula, name)) is None:
        return None
    count, stored = math.prod(shape), tuple(storages[x.dtype] if x else SAME for x in forms)
    return MapLaunch(found, launching.blocks_for(count), count, steps, stored, shape, dtype)


_reach = lru_cache(maxsize=4096)(reach)


class Maps(Launching):
    def _elementwise(self, formula: Formula) -> Callable[..., Array]:
        reference, array, empty, address = super()._elementwise(formula), self.xp.ndarray, self.xp.empty, self.address
        if formula is arithmetic.copy:  # CuPy's keeps the layout, and every bit of a NaN
            return reference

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
            self.run(*found[:4], *found.storages, *pointers, *numbers, address(out))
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
