"""Sums (a bias's gradient is one), softmax and cross-entropy."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array, Shape, is_half, is_real_float, widen
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.elementwise import Maps, layout_of, source_for
from microtorch.backends.cuda.faults import LABEL, Faults
from microtorch.backends.cuda.launching import check_count, float_type, splits_for, team, walk, walk_field
from microtorch.formulas import Formula, arithmetic

FLOAT64 = np.dtype(np.float64)


def sum_kernel(formula: Formula, type: str, out: str) -> Kernel:
    arity = len(formula.parameters)
    fields = f"5q{walk_field(arity) * 2}d{arity}q{arity}QQ"
    return kernel(f"Sum<{type}, {out}, {arity}, Formula>", fields, source_for(formula))


def line_kernel(name: str, type: str) -> Kernel:
    fields = {"Softmax": "q2Q", "SoftmaxBackward": "q3Q", "CrossEntropy": "3Qq2Q"}[name]
    return kernel(f"{name}<{type}>", f"5q{fields}")


@lru_cache(maxsize=4096)
def _plan_sum(
    formula: Formula, axes: Shape, keepdims: bool, divisor: int, dtype: Any, may_split: bool, *operands: Any
) -> Any:
    """The result's shape and dtype, the splits, and a launch but for its addresses; None if no kernel takes the sum."""
    if (read := layout_of(formula, operands)) is None:
        return None
    shape, dtype = read.shape, read.dtype if dtype is None else dtype
    steps = [max(map(abs, each)) for each in zip(*read.strides)]
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    groups = kept, sorted(axes, key=lambda axis: -steps[axis])
    walks = [walk(*([each[i] for i in group] for each in (shape, *read.strides))) for group in groups]
    if None in walks or (out := float_type(dtype)) is None:
        return None
    outputs, terms = (math.prod(shape[i] for i in group) for group in groups)
    closest = min((i for i, n in enumerate(shape) if n > 1), key=steps.__getitem__, default=None)
    size, apart, blocks = team(outputs, terms, closest in axes)
    splits = splits_for(terms, size, blocks) if may_split else 1
    result = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
    out, divisor = ("double", 1) if splits > 1 else (out, divisor)  # the second launch divides and rounds
    fields = outputs, terms, splits, size, apart, *walks, divisor, *read.storages
    return result, dtype, splits, (sum_kernel(formula, read.type, out), blocks * splits, *fields)


@lru_cache(maxsize=4096)
def lines_of(shape: Shape, axis: int) -> Shape:
    """The blocks, then the fields of a `Lines`."""
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    count = math.prod(shape[:axis]) * inner
    size, apart, blocks = team(count, length, inner == 1)
    return blocks, count, length, inner, size, apart


class CudaReductions(Maps, Faults):
    short_row = math.inf  # CuPy's partition does not take NaN for the largest number

    def _sum(
        self,
        formula: Formula,
        operands: Sequence[Any],
        axes: Shape,
        keepdims: bool,
        divisor: int,
        dtype: Any,
        may_split: bool = True,
    ) -> Array | None:
        plan = _plan_sum(formula, tuple(axes), keepdims, divisor, dtype, may_split, *self.forms(operands))
        if plan is None:
            return None
        shape, dtype, splits, launch = plan
        out = self.xp.ndarray(shape, dtype) if splits == 1 else self.xp.ndarray((*shape, splits), FLOAT64)
        self.run(*launch, *self.given(operands), self.address(out))
        return out if splits == 1 else self._sum(arithmetic.copy, [out], (len(shape),), False, divisor, dtype, False)

    def sum(self, x: Array, axes: Shape, keepdims: bool) -> Array:
        total = self._sum(arithmetic.copy, [x], axes, keepdims, 1, None)
        return super().sum(x, axes, keepdims) if total is None else total

    def sum_of(
        self, formula: Formula, operands: Sequence[Any], axes: Shape, keepdims: bool, divisor: int, dtype: Any = None
    ) -> Array:
        total = self._sum(formula, operands, axes, keepdims, divisor, dtype)
        return super().sum_of(formula, operands, axes, keepdims, divisor, dtype) if total is None else total

    def extreme(self, x: Array, axes: Shape, keepdims: bool, largest: bool) -> tuple[Array, Array]:
        values, places = super().extreme(x, axes, keepdims, largest)
        if is_real_float(x.dtype):  # of several NaNs, CuPy does not find the first
            first = self.xp.isnan(widen(x)).argmax(axes[0] if len(axes) == 1 else None, keepdims=keepdims)
            places = self.xp.where(self.xp.isnan(widen(values)), first, places)
        return values, places

    def scan(self, x: Array, axis: int, multiplies: bool, backwards: bool) -> Array:
        check_count("a running sum or product", x.size)
        return super().scan(x, axis, multiplies, backwards)

    def _along(self, name: str, type: str, axis: int, log: bool, *operands: Array) -> Array:
        arrays = [*map(self.dense, operands), self.xp.ndarray(operands[0].shape, operands[0].dtype)]
        self.run(
            line_kernel(name, type), *lines_of(arrays[0].shape, axis % arrays[0].ndim), log, *map(self.address, arrays)
        )
        return arrays[-1]

    def softmax(self, x: Array, axis: int, log: bool) -> Array:
        type = float_type(x.dtype)
        return self._along("Softmax", type, axis, log, x) if type else super().softmax(x, axis, log)

    def softmax_backward(self, grad: Array, result: Array, axis: int, log: bool) -> Array:
        type = float_type(result.dtype)
        if type is None or (grad.dtype, grad.shape) != (result.dtype, result.shape):
            return super().softmax_backward(grad, result, axis, log)
        return self._along("SoftmaxBackward", type, axis, log, grad, result)

    def cross_entropy(
        self, logits: Array, labels: Array, weight: Array, ignore_index: int, reduction: str, smoothing: float
    ) -> tuple[Array, Array]:
        type, xp = float_type(logits.dtype), self.xp
        if type is None or weight is not None or smoothing or labels.dtype != np.int64 or not logits.size:
            return super().cross_entropy(logits, labels, weight, ignore_index, reduction, smoothing)
        if logits.ndim == 2:
            losses, slope = self._cross_entropy_of_rows(type, logits, labels, ignore_index, reduction == "mean")
        else:
            rows = xp.moveaxis(logits, 1, -1)
            flat = rows.reshape(labels.size, -1), labels.ravel()
            losses, slope = self._cross_entropy_of_rows(type, *flat, ignore_index, reduction == "mean")
            slope = xp.moveaxis(slope.reshape(rows.shape), -1, 1)
        loss = losses.reshape(labels.shape) if reduction == "none" else self.sum(losses, (0,), False)
        return loss.astype(logits.dtype, copy=False), slope

    def _cross_entropy_of_rows(
        self, type: str, logits: Array, labels: Array, ignore_index: int, mean: bool
    ) -> tuple[Array, Array]:
        xp, address = self.xp, self.address
        logits, labels, counted = self.dense(logits), self.dense(labels), xp.ndarray((), np.int64) if mean else None
        self.check_range(LABEL, labels, 0, logits.shape[1] - 1, ignore_index, counted)
        dtype = FLOAT32 if is_half(logits.dtype) else logits.dtype
        losses, slope = xp.ndarray(labels.shape, dtype), xp.ndarray(logits.shape, dtype)
        inputs = address(logits), address(labels), address(counted) if mean else 0, ignore_index
        self.run(
            line_kernel("CrossEntropy", type), *lines_of(logits.shape, 1), *inputs, address(losses), address(slope)
        )
        return losses, slope
