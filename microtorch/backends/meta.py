"""The meta device, whose tensors have shapes, strides and dtypes, and no values.

Its arrays lie on pages that are never written, and so take no memory. A kernel's job knows its result's form once it is
prepared, so here jobs are prepared and not run. The few ops that have no kernel compute on zeros.
"""

import math
import mmap
import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any, NoReturn

import numpy as np

from microtorch._kernels.jobs import Accelerated, Job
from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.cpu import CPU, METHODS
from microtorch.backends.reference import Backend
from microtorch.formulas import Formula

UNRESERVED = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def blank(shape: Shape, dtype: Any) -> Array:
    """Zeros that take no memory, however many they are."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < mmap.PAGESIZE or min(shape) < 0:  # NumPy explains a negative size
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, mmap.mmap(-1, size, UNRESERVED))


def _blank_like(result: Any, operands: list[Array]) -> Any:
    """What a job would give. Its new arrays are exchanged for blank ones, whose axes lie in the same order."""
    if type(result) in (tuple, list):
        return type(result)(_blank_like(part, operands) for part in result)
    if not isinstance(result, np.ndarray) or any(result is x or np.may_share_memory(result, x) for x in operands):
        return result
    order = np.argsort([-abs(stride) for stride in result.strides], kind="stable")
    return blank(tuple(result.shape[axis] for axis in order), result.dtype).transpose(np.argsort(order))


def _unrun(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    result = None
    while result is None and isinstance(function, Accelerated):
        result, function = function.prepare(*arguments, **keywords), function.reference
    result = function(*arguments, **keywords) if result is None else result
    operands = [x for x in (*arguments, *keywords.values()) if isinstance(x, np.ndarray)]
    return _blank_like(result.result if isinstance(result, Job) else result, operands)


def _skip(*_arguments: Any, **_keywords: Any) -> None:
    pass


def _make(*arguments: Any, **_keywords: Any) -> Array:
    _backend, dtype, shape, *_rest = arguments
    return blank(shape, dtype)


def _refuse(*_arguments: Any, **_keywords: Any) -> NoReturn:
    raise NotImplementedError("a tensor on the meta device has no values; give a module some with to_empty()")


class Meta(Backend):
    """It gains each method that the CPU has a kernel for, but for those below."""

    def _plan(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        return _unrun(Accelerated(getattr(CPU, name).prepare, getattr(super(), name)), *arguments, **keywords)

    def _elementwise(self, formula: Formula) -> Callable[..., Array]:
        return lambda *operands, out=None: _unrun(CPU.elementwise(formula), *operands) if out is None else out

    def from_host(self, array: np.ndarray) -> Array:
        return _blank_like(array, [])

    def constant(self, array: np.ndarray) -> Array:
        return array

    assign = redraw = _skip
    empty = full = draw_reals = draw_integers = draw_trials = _make  # a generator does not advance
    to_host = argwhere = pick = repeated_indices = runs = tally = _refuse  # these shapes depend on values

    def dropout_mask(self, source: Any, shape: Shape, dtype: np.dtype, p: float) -> Array:
        return blank(shape, dtype)

    def draw_choices(self, weights: Array, source: Any, samples: int) -> Array:
        return blank((*weights.shape[:-1], samples), np.int64)

    def permutation(self, source: Any, count: int) -> Array:
        return blank((count,), np.int64)


for _name in {*" ".join(METHODS.values()).split()} - {*vars(Meta)}:
    setattr(Meta, _name, partialmethod(Meta._plan, _name))
META = Meta(np, "meta", None)
