"""Sums (a bias's gradient is one), softmax and cross-entropy."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array, Shape, is_half
from microtorch.backends.cuda.compiling import Kernel, kernel
from microtorch.backends.cuda.faults import LABEL, Faults
from microtorch.backends.cuda.launching import float_type, team, walk, walk_field

BUSY = 1024  # blocks that keep a large GPU busy: a sum with fewer is split
LEAST_TERMS = 32  # for each thread, below which a second launch costs more than a split saves


def sum_kernel(type: str, out: str) -> Kernel:
    return kernel(f"Sum<{type}, {out}>", f"2Q5q{walk_field(1)}{walk_field(1)}")


def line_kernel(name: str, type: str) -> Kernel:
    fields = {"Softmax": "q2Q", "SoftmaxBackward": "q3Q", "CrossEntropy": "3Qq2Q"}[name]
    return kernel(f"{name}<{type}>", f"5q{fields}")


@lru_cache(maxsize=4096)
def _plan_sum(shape: Shape, strides: Shape, axes: Shape, keepdims: bool, may_split: bool) -> Any:
    """The result's shape, the splits, the blocks and the kernel's last arguments; None if there are too many axes."""
    kept = [axis for axis in range(len(shape)) if axis not in axes]
    summed = sorted(axes, key=lambda axis: -abs(strides[axis]))
    walks = [walk([shape[i] for i in group], [strides[i] for i in group]) for group in (kept, summed)]
    if None in walks:
        return None
    outputs, terms = (math.prod(shape[i] for i in group) for group in (kept, summed))
    closest = min((i for i, n in enumerate(shape) if n > 1), key=lambda i: abs(strides[i]), default=None)
    size, apart, blocks = team(outputs, terms, closest in axes)
    splits = max(min(BUSY // max(blocks, 1), terms // (size * LEAST_TERMS)), 1) if may_split else 1
    result = tuple(1 if i in axes else n for i, n in enumerate(shape) if keepdims or i not in axes)
    return result, splits, blocks * splits, (outputs, terms, splits, size, apart, *walks)


@lru_cache(maxsize=4096)
def _lines(shape: Shape, axis: int) -> Shape:
    """The blocks, then the fields of a `Lines`."""
    length, inner = shape[axis], math.prod(shape[axis + 1 :])
    count = math.prod(shape[:axis]) * inner
    size, apart, blocks = team(count, length, inner == 1)
    return blocks, count, length, inner, size, apart


class CudaReductions(Faults):
    def sum(self, x: Array, axes: Shape, keepdims: bool) -> Array:
        type = float_type(x.dtype)
        if type is None or (plan := _plan_sum(x.shape, x.strides, tuple(axes), keepdims, True)) is None:
            return super().sum(x, axes, keepdims)
        shape, splits, blocks, arguments = plan
        out = self.xp.empty(shape, x.dtype)
        if splits > 1:
            whole, x = x, self.xp.empty((out.size, splits), np.float64)
            self.run(sum_kernel(type, "double"), blocks, self.address(whole), self.address(x), *arguments)
            _, _, blocks, arguments = _plan_sum(x.shape, x.strides, (1,), False, False)
        first = "double" if splits > 1 else type
        self.run(sum_kernel(first, type), blocks, self.address(x), self.address(out), *arguments)
        return out

    def _along(self, name: str, type: str, axis: int, log: bool, *operands: Array) -> Array:
        arrays = [*map(self.dense, operands), self.xp.empty(operands[0].shape, operands[0].dtype)]
        self.run(
            line_kernel(name, type), *_lines(arrays[0].shape, axis % arrays[0].ndim), log, *map(self.address, arrays)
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
        rows = xp.moveaxis(logits, 1, -1)
        flat = rows.reshape(labels.size, -1), labels.ravel()
        losses, slope = self._cross_entropy_of_rows(type, *flat, ignore_index, reduction == "mean")
        loss = losses.reshape(labels.shape) if reduction == "none" else self.sum(losses, (0,), False)
        return loss.astype(logits.dtype, copy=False), xp.moveaxis(slope.reshape(rows.shape), -1, 1)

    def _cross_entropy_of_rows(
        self, type: str, logits: Array, labels: Array, ignore_index: int, mean: bool
    ) -> tuple[Array, Array]:
        xp, address = self.xp, self.address
        logits, labels, counted = self.dense(logits), self.dense(labels), xp.empty((), np.int64) if mean else None
        self.check_range(LABEL, labels, 0, logits.shape[1] - 1, ignore_index, counted)
        dtype = FLOAT32 if is_half(logits.dtype) else logits.dtype
        losses, slope = xp.empty(labels.shape, dtype), xp.empty(logits.shape, dtype)
        inputs = address(logits), address(labels), address(counted) if mean else 0, ignore_index
        self.run(line_kernel("CrossEntropy", type), *_lines(logits.shape, 1), *inputs, address(losses), address(slope))
        return losses, slope
