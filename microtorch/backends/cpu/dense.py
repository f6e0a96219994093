"""Products and softmax on the CPU's kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from microtorch._kernels import products, softmax
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array, Shape, widen


class Dense(Backend):
    def __init__(self, xp: Any, kind: str, index: int | None) -> None:
        super().__init__(xp, kind, index)
        self.gemm = products.in_front_of(super().gemm)  # type: ignore[method-assign]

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
