"""Elementwise functions of real floats, one launch each, and copies."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, contiguous_strides, deciding
from microtorch.backends.cuda import launching
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.launching import Launching, float_type, reach, stored_as
from microtorch.backends.cuda.planning import broadcast_strides
from microtorch.formulas import Formula, arithmetic, sources

NUMBERS = (float, int, bool)
SAME, NUMBER = -1, -2  # as in maps.cu
MOST_OPERANDS = 32  # so that a kernel's arguments fit in 4 KiB
_DOUBLE, _WORD = struct.Struct("=d"), struct.Struct("=Q")


@cache
def source_for(formula: Formula) -> str | None:
    """A formula as the struct `Formula`, if CUDA can spell all its opcodes."""
    if len(formula.parameters) > MOST_OPERANDS or (found := sources.translate(formula, sources.CUDA)) is None:
        return None
    return f"struct Formula {{ template <class C> static DEVICE C of(const C *x) {{ {found[0]} }} }};"


def map_kernel(formula: Formula, type: str) -> Kernel:
    arity, out = len(formula.parameters), "bool" if formula.is_truth else type
    fields = f"q{launching.walk_field(arity + 1)}{arity}q{arity}QQ"
    return kernel(f"Map<{type}, {out}, {arity}, Formula>", fields, source_for(formula))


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


class OperandLayout(NamedTuple):
    """How a kernel reads a formula's operands."""

    dtype: np.dtype  # that decides the result's
    type: str
    shape: Shape
    strides: list[Shape]
    storages: list[int | None]


def layout_of(formula: Formula, operands: Sequence[Any]) -> OperandLayout | None:
    """For arrays given as (dtype, shape, strides) and numbers as their types, if a kernel can take them."""
    if any(type(x) is not tuple and x not in NUMBERS for x in operands):
        return None
    forms = [_Form(*x) if type(x) is tuple else None for x in operands]
    if (main := deciding(forms)) is None or (name := float_type(main)) is None or source_for(formula) is None:
        return None
    shape = np.broadcast_shapes(*(x.shape for x in forms if x))
    strides = [broadcast_strides(*x[1:], len(shape)) if x else (0,) * len(shape) for x in forms]
    storages = [NUMBER if x is None else SAME if x.dtype == main else stored_as(x.dtype) for x in forms]
    return None if None in storages else OperandLayout(main, name, shape, strides, storages)


class MapPlan(NamedTuple):
    shape: Shape  # of the result, with its axes in the order in which they lie in memory
    dtype: np.dtype
    order: Shape | None  # that transposes it to the true shape, unless it has that
    launch: tuple[Any, ...] | None  # but for its addresses; None if there are too many axes


@lru_cache(maxsize=4096)
def _plan(formula: Formula, out: tuple[Any, ...], *operands: Any) -> MapPlan | None:
    """As on the CPU, a new result is laid out like its first full-sized operand."""
    if (read := layout_of(formula, operands)) is None:
        return None
    dtype = np.dtype(bool) if formula.is_truth else read.dtype
    if out and out[:2] != (dtype, read.shape):
        return None
    long = [axis for axis, n in enumerate(read.shape) if n > 1]
    model = next((each for each in [*out[2:], *read.strides] if all(each[axis] for axis in long)), None)
    by_stride = iter(sorted(long, key=lambda axis: -abs(model[axis])) if model else long)
    axes = [next(by_stride) if axis in long else axis for axis in range(len(read.shape))]
    shape, *strides = (tuple(each[axis] for axis in axes) for each in (read.shape, *read.strides, *out[2:]))
    steps = launching.walk(shape, *strides, *[contiguous_strides(shape, dtype.itemsize)] * (not out))
    count, order = math.prod(shape), None if axes == sorted(axes) else tuple(map(axes.index, sorted(axes)))
    launch = map_kernel(formula, read.type), launching.blocks_for(count), count, steps, *read.storages
    return MapPlan(shape, dtype, order, None if steps is None else launch)


def _fmod_of_integers(xp: Any, a: Any, b: Any) -> Array:
    rest = xp.remainder(a, b)
    return xp.where((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


_whole_fmod = Formula("fmod", ("a", "b"), numpy=_fmod_of_integers)


class Maps(Launching):
    def forms(self, operands: Sequence[Any]) -> list[Any]:
        array = self.xp.ndarray
        return [(x.dtype, x.shape, x.strides) if type(x) is array else type(x) for x in operands]

    def given(self, operands: Sequence[Any]) -> list[int]:
        """For a kernel's `Operands`: each array's address, and each number's bits."""
        array, address = self.xp.ndarray, self.address
        return [address(x) if type(x) is array else _WORD.unpack(_DOUBLE.pack(float(x)))[0] for x in operands]

    def _elementwise(self, formula: Formula) -> Callable[..., Array]:
        reference, xp = super()._elementwise(formula), self.xp
        if formula is arithmetic.copy:
            return partial(self._copy, reference)
        if formula is arithmetic.fmod:  # CuPy's goes through floats
            reference = super()._elementwise(_whole_fmod)

        def apply(*operands: Any, out: Array = None) -> Array:
            if out is not None:  # an element must not be written before another thread has read it
                operands = tuple([x if x is out else self.apart(x, out) for x in operands])
            found = _plan(formula, () if out is None else (out.dtype, out.shape, out.strides), *self.forms(operands))
            if found is None:
                return reference(*operands, out=out)
            shape, dtype, order, launch = found
            if launch is None:  # the axes of contiguous copies merge into one
                shape = shape if order is None else tuple(shape[axis] for axis in order)
                # An array with no axes stays so, or it would gain a say in the result's dtype.
                whole = apply(*[xp.broadcast_to(x, shape).copy() if getattr(x, "ndim", 0) else x for x in operands])
                return whole if out is None else self.copy(whole, out=out)
            if out is None:
                out = xp.ndarray(shape, dtype) if order is None else xp.ndarray(shape, dtype).transpose(order)
            self.run(*launch, *self.given(operands), self.address(out))
            return out

        return apply

    def _copy(self, reference: Callable[..., Array], x: Any, out: Array = None) -> Array:
        """CuPy's keeps the layout, and every bit of a NaN."""
        if out is None or type(x) is not type(out):
            return reference(x, out=out)
        self.assign(out, x)
        return out

    def overlaps(self, a: Any, b: Array) -> bool:
        if type(a) is not type(b):
            return False
        a_start, a_end = reach(a.shape, a.strides, a.itemsize)
        b_start, b_end = reach(b.shape, b.strides, b.itemsize)
        return a_start - b_end < self.address(b) - self.address(a) < a_end - b_start
