"""Dense products in reference form."""

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, narrow, widen
from microtorch.backends.reference.base import Arrays


def _is_composed(dtype: np.dtype) -> bool:
    """Whether a product in this dtype is made from others, which a device may have kernels for."""
    if dtype.kind == "b" or (dtype.itemsize == 1 and dtype.kind not in "iu"):
        raise NotImplementedError(f"not implemented for {dtype}")
    return dtype.kind == "c" or (dtype.kind in "iu" and dtype.itemsize < 4)


def _pairs(x: Array) -> Array:
    """A view of complex numbers as a last axis of two real ones."""
    return x[..., None].view(x.real.dtype)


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
            if a.dtype.kind == "c":
                product = self._complex_matmul(a.mT if trans_a else a, b.mT if trans_b else b, batch)
            else:
                product = self.matmul(a.astype(np.int32), b.astype(np.int32), trans_a, trans_b, batch)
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
            product = self.xp.empty(out.shape, a.dtype if a.dtype.kind == "c" else np.int32)
            if a.dtype.kind == "c":
                large, small = (a, b) if a.size >= b.size else (b, a)
                self.contract(_pairs(large)[..., None], self._as_blocks(small), _pairs(product)[..., None, :])
            else:
                self.contract(a.astype(np.int32), b.astype(np.int32), product)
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

    def linked_matmul(
        self, a: Array, a_index: Array, b: Array, b_index: Array, index: Array, count: int, labels: tuple[str, str, str]
    ) -> Array:
        """Add the product of `a[a_index]` and `b[b_index]` to `result[index]`, each indexed along its axis "p"."""
        axes = [part.index("p") for part in labels]
        a, b = (x if at is None else x.take(at, axis) for x, at, axis in zip((a, b), (a_index, b_index), axes))
        each = self.xp.einsum("{},{}->p{}".format(*labels[:2], labels[2].replace("p", "")), a, b)
        result = self.xp.zeros((count, *each.shape[1:]), each.dtype)
        self.scatter_add(result, self.xp.arange(count) if index is None else index, each)
        return self.xp.ascontiguousarray(self.xp.moveaxis(result, 0, axes[2]))

    def _as_blocks(self, x: Array) -> Array:
        """Each complex number as the real 2 by 2 matrix by which it multiplies a row of two parts."""
        both = self.xp.empty((2, *x.shape), x.dtype)
        self.copy(x, out=both[0, ...])
        self.mul(x, 1j, out=both[1, ...])
        return self.xp.moveaxis(_pairs(both), 0, -2)

    def _complex_matmul(self, a: Array, b: Array, batch: Shape | None) -> Array:
        """One real product, for which the smaller factor is doubled."""
        if b.size > 2 * a.size:
            return self.contiguous_copy(self._complex_matmul(b.mT, a.mT, batch).mT)
        if a.shape[-1] != b.shape[-2]:
            raise ValueError("the inner sizes differ")  # said here, since they are about to be doubled
        both = self.xp.empty((*b.shape[:-1], 2, b.shape[-1]), b.dtype)
        self.copy(b, out=both[..., 0, :])
        self.mul(b, 1j, out=both[..., 1, :])
        rows, real = a if a.flags.c_contiguous else self.contiguous_copy(a), a.real.dtype
        both = both.reshape(*b.shape[:-2], 2 * b.shape[-2], b.shape[-1])
        return self.matmul(rows.view(real), both.view(real), False, False, batch).view(a.dtype)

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
