"""Contractions in other algebras than the sum of products, in reference form."""

import math
import operator

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array
from microtorch.backends.common.semirings import BLOCK, REUSED, SEMIRINGS, Factored, blocks, count_terms, first_position
from microtorch.backends.reference.products.dense import Products


class Semirings(Products):
    def contract_in(self, semiring: str, a: Array, b: Array, out: Array, winners: Array = None) -> None:
        """`contract`, for arrays of one rank with no empty axis, and whose summed axes come last.

        `winners` gets the row-major position of each extremum among its terms: the first, and a NaN before all.
        """
        if semiring == "boolean":
            out[...] = self.contract(a.astype(FLOAT32), b.astype(FLOAT32), self.xp.empty(out.shape, FLOAT32)) > 0
        elif semiring != "log" or not self._log_by_products(a, b, out):
            self._reduce_terms(semiring, a, b, out, winners)

    def contract_factored(self, semiring: str, a: Array, b: Array, out: Array, winners: Array = None) -> None:
        """`contract_in`, where an operand may be `Factored`. This form holds such an operand whole."""
        a, b = (self._resolved(x, out.dtype) if isinstance(x, Factored) else x for x in (a, b))
        if semiring == "sum_product":
            self.contract(a, b, out)
        else:
            self.contract_in(semiring, a, b, out, winners)

    def _resolved(self, x: Factored, dtype: np.dtype) -> Array:
        grid, values = self.grid(x.shape), self.xp.ones(x.shape, dtype)
        if x.is_affine:
            terms = (
                c.astype(np.float64) * (sum(map(operator.mul, grid, i.steps)) + i.offset) for c, (i,), _ in x.factors
            )
            return (values * sum(terms)).astype(dtype)
        for array, indices, clamps in x.factors:
            wanted = [(sum(map(operator.mul, grid, steps)) + offset) // divisor for steps, offset, divisor in indices]
            nearest = [self.xp.clip(index, 0, extent - 1) for index, extent in zip(wanted, array.shape)]
            part = array[tuple(nearest)].astype(dtype)
            for index, edge in () if clamps else zip(wanted, nearest):
                part = self.xp.where(index == edge, part, 0)
            values *= part
        return values

    def merge(self, semiring: str, total: Array, part: Array, winners: Array = None, in_part: Array = None) -> None:
        """Add later terms to a total in place, and put their winners among the total's where they beat it."""
        merged = getattr(self.xp, SEMIRINGS[semiring].plus)(total, part)
        if winners is not None:
            winners[...] = self.xp.where((merged != total) & (total == total), in_part, winners)
        total[...] = merged

    def _reduce_terms(self, semiring: str, a: Array, b: Array, out: Array, winners: Array) -> None:
        xp, algebra = self.xp, SEMIRINGS[semiring]
        a, b = xp.broadcast_arrays(a, b)
        kept = next((axis for axis in range(out.ndim) if out.shape[axis] == 1), out.ndim)
        out[...] = algebra.zero
        if winners is not None:
            winners[...] = 0
        for box in blocks(a.shape, BLOCK):
            place = (*box[:kept], ...)
            total = out[place]
            terms = xp.asarray(getattr(xp, algebra.times)(a[box], b[box])).reshape(total.size, -1)
            if semiring == "log":
                shift = self._finite(terms.max(1))
                part = shift + xp.log(xp.exp(terms - shift[:, None]).sum(1))
            else:
                found = getattr(terms, algebra.winner)(1)
                part = terms[xp.arange(total.size), found]
            if winners is None:
                self.merge(semiring, total, part.reshape(total.shape))
            else:
                found = found.reshape(total.shape) + first_position(box[kept:], a.shape[kept:])
                self.merge(semiring, total, part.reshape(total.shape), winners[place], found)

    def _finite(self, x: Array) -> Array:
        return self.xp.where(self.xp.isfinite(x), x, 0)

    def _log_by_products(self, a: Array, b: Array, out: Array) -> bool:
        """Try `log(exp(a) @ exp(b))`, with each row and column shifted. It serves unless a sum is near underflow."""
        terms, limits = count_terms(a, b), np.finfo(out.dtype)
        if terms < max(BLOCK // 4, REUSED * max(a.size, b.size, out.size)):
            return False
        summed = tuple(axis for axis in range(out.ndim) if out.shape[axis] == 1)
        of_a, of_b = (x.max(summed, keepdims=True) for x in (a, b))
        shift = of_a + of_b
        if not (shift < math.inf).all():
            return False
        self.contract(self.exp(a - self._finite(of_a)), self.exp(b - self._finite(of_b)), out)
        if not ((out >= terms // out.size * float(limits.tiny / limits.eps)) | (shift == -math.inf)).all():
            return False
        self.add(self.log(out), shift, out=out)
        return True
