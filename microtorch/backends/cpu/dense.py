"""Elementwise functions, products, sums, softmax and optimiser steps on the CPU's kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from microtorch._kernels import elementwise, products, softmax, sums, updates
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array, Shape, widen
from microtorch.backends.reference.formulas import Formula


class Dense(Backend):
    def __init__(self, xp: Any, kind: str, index: int | None) -> None:
        super().__init__(xp, kind, index)
        self.gemm = products.in_front_of(super().gemm)  # type: ignore[method-assign]
        self.sum = sums.in_front_of(super().sum)  # type: ignore[method-assign]

    def elementwise(self, name: str, formula: Formula) -> Callable[..., Array]:
        reference = super().elementwise(name, formula)
        return elementwise.Elementwise(name, reference) if name in elementwise.NAMES else reference

    def matmul(
        self,
        a: Array,
        b: Array,
        trans_a: bool = False,
        trans_b: bool = False,
        batch: Shape | None = None,
        addend: Array = None,
        alpha: complex = 1,
        beta: complex = 1,
    ) -> Array:
        result = products.matmul(a, b, trans_a, trans_b, batch, addend, alpha, beta)
        if result is not None:
            return result
        result = _by_parts(partial(products.matmul, trans_a=trans_a, trans_b=trans_b, batch=batch), a, b)
        return self._scale_and_add(result, addend, alpha, beta).astype(a.dtype, copy=False)

    def contract(
        self, a: Array, b: Array, out: Array, addend: Array = None, alpha: complex = 1, beta: complex = 1
    ) -> Array:
        if products.contract(a, b, out, addend, alpha, beta) is None:
            result = _by_parts(lambda x, y: products.contract(x, y, np.empty(out.shape, x.dtype)), a, b)
            out[...] = self._scale_and_add(result, addend, alpha, beta)
        return out

    def softmax(self, x: Array, axis: int, log: bool) -> Array:
        return softmax.softmax(x, log) if softmax.supports(x, axis) else super().softmax(x, axis, log)

    def softmax_backward(self, grad: Array, result: Array, axis: int, log: bool) -> Array:
        if softmax.supports(result, axis):
            return softmax.softmax(result, log, grad)
        return super().softmax_backward(grad, result, axis, log)

    def cross_entropy(self, logits: Array, labels: Array, ignore_index: int, mean: bool) -> tuple[Array, Array]:
        if softmax.supports(logits, 1) or softmax.supports(logits := widen(logits), 1):
            return softmax.cross_entropy(logits, labels, ignore_index, mean)
        return super().cross_entropy(logits, labels, ignore_index, mean)

    def sgd(self, rows: list[list[Array]], *settings: Any) -> None:
        if left := updates.sgd(rows, *settings):
            super().sgd(left, *settings)

    def adam(self, rows: list[list[Array]], *settings: Any) -> None:
        if left := updates.adam(rows, *settings):
            super().adam(left, *settings)

    def clip(self, arrays: list[Array], limit: float) -> Array:
        if (squares := updates.sum_of_squares(arrays)) is None:
            return super().clip(arrays, limit)
        if not (factor := limit / (squares**0.5 + 1e-6)) >= 1:
            for array in arrays:
                self.mul(array, factor, out=array)
        return np.array(squares**0.5, arrays[0].dtype)

    def rmsprop(self, rows: list[list[Array]], *settings: Any) -> None:
        if left := updates.rmsprop(rows, *settings):
            super().rmsprop(left, *settings)

    def adagrad(self, rows: list[list[Array]], *settings: Any) -> None:
        if left := updates.adagrad(rows, *settings):
            super().adagrad(left, *settings)

    def adadelta(self, rows: list[list[Array]], *settings: Any) -> None:
        if left := updates.adadelta(rows, *settings):
            super().adadelta(left, *settings)


def _by_parts(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """A product in a dtype that has no kernels: four real ones for complex numbers, int32 for narrow integers."""
    if a.dtype.kind in "iu":
        return product(a.astype(np.int32), b.astype(np.int32))
    if a.dtype.kind != "c":
        raise NotImplementedError(f"not implemented for {a.dtype}")
    result = product(a.real, b.real).astype(a.dtype)
    result.real -= product(a.imag, b.imag)
    result.imag = product(a.real, b.imag) + product(a.imag, b.real)
    return result
