"""Dense products in reference form."""

from collections.abc import Callable

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, narrow, widen
from microtorch.backends.reference.base import Arrays


def _is_composed(dtype: np.dtype) -> bool:
    """Whether a product in this dtype is made from others, which a device may have kernels for."""
    if dtype.kind == "b" or (dtype.itemsize == 1 and dtype.kind not in "iu"):
        raise NotImplementedError(f"not implemented for {dtype}")
    return dtype.kind == "c" or (dtype.kind in "iu" and dtype.itemsize < 4)


def _by_parts(product: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Four real products for complex numbers, or one in int32 for narrow integers."""
    if a.dtype.kind != "c":
        return product(a.astype(np.int32), b.astype(np.int32))
    result = product(a.real, b.real).astype(a.dtype)
    result.real -= product(a.imag, b.imag)
    result.imag = product(a.real, b.imag) + product(a.imag, b.real)
    return result


class Products(Arrays):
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
        """`alpha * a' @ b' + beta * addend` for ranks of 2 or more, summed over the batch axes that `batch` lacks."""
        if _is_composed(a.dtype):
            product = _by_parts(lambda x, y: self.matmul(x, y, trans_a, trans_b, batch), a, b)
            return self._scale_and_add(product, addend, alpha, beta).astype(a.dtype, copy=False)
        left, right = widen(a), widen(b)
        product = (left.swapaxes(-1, -2) if trans_a else left) @ (right.swapaxes(-1, -2) if trans_b else right)
        if batch is not None:
            shape = batch + product.shape[-2:]
            product = self._sum_to(product, shape)
        return narrow(self._scale_and_add(product, addend, alpha, beta), a)

    def gemm(
        self,
        a: Array,
        b: Array,
        c: Array,
        alpha: complex,
        beta: complex,
        trans_a: bool,
        trans_b: bool,
        batch: Shape | None,
    ) -> Array:
        """`matmul` at any rank. A vector is promoted and its axis dropped again, and it has no transpose."""
        if a.ndim > 1 and b.ndim > 1:
            return self.matmul(a, b, trans_a, trans_b, batch, c, alpha, beta)
        if not a.ndim or not b.ndim:
            raise ValueError("both operands need at least one dimension")
        rank = max(a.ndim, b.ndim) - 1
        if c is not None and c.ndim > rank:
            raise ValueError(f"cannot broadcast {c.shape} to a result with {rank} dimensions")
        if b.ndim == 1:
            c = None if c is None else c[..., None]
            return self.gemm(a, b[:, None], c, alpha, beta, trans_a, False, batch)[..., 0]
        c = c[..., None, :] if c is not None and c.ndim else c
        return self.gemm(a[None], b, c, alpha, beta, False, trans_b, batch)[..., 0, :]

    def contract(
        self, a: Array, b: Array, out: Array, addend: Array = None, alpha: complex = 1, beta: complex = 1
    ) -> Array:
        """Set `out` to `alpha * (a * b) + beta * addend`, summing the product over axes where `out` has size 1."""
        if _is_composed(a.dtype):
            product = _by_parts(lambda x, y: self.contract(x, y, self.xp.empty(out.shape, x.dtype)), a, b)
            out[...] = self._scale_and_add(product, addend, alpha, beta)
            return out
        rank = max(a.ndim, b.ndim, out.ndim)
        shape = (1,) * (rank - out.ndim) + out.shape
        kept = [axis for axis in range(rank) if shape[axis] != 1]
        left, right = (widen(x).reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
        product = self.xp.einsum(left, list(range(rank)), right, list(range(rank)), kept, optimize=True)
        product = self.xp.broadcast_to(product, [shape[axis] for axis in kept]).reshape(out.shape)
        out[...] = self._scale_and_add(product, addend, alpha, beta)
        return out

    def _sum_to(self, array: Array, shape: Shape) -> Array:
        padded = (1,) * (array.ndim - len(shape)) + shape
        axes = tuple(axis for axis in range(-array.ndim, 0) if padded[axis] == 1)
        summed = array.sum(axes, dtype=array.dtype, keepdims=True)
        return self.xp.broadcast_to(summed, padded).reshape(shape).copy()

    def _scale_and_add(self, product: Array, addend: Array, alpha: complex, beta: complex) -> Array:
        if alpha != 1:
            product = alpha * product
        if addend is None:
            return product
        addend = self.xp.broadcast_to(widen(addend), product.shape)
        return product if beta == 0 else product + beta * addend
