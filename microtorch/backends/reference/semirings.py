"""Contractions in other algebras than the sum of products, in reference form."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from microtorch.backends.reference.arrays import FLOAT32, Array, Shape
from microtorch.backends.reference.products import Products

BLOCK = 1 << 18  # elements that are worked on at once, where the whole would be too many to hold
REUSED = 16  # terms for each element of an operand, from which a pass over the operand costs little


class Semiring(NamedTuple):
    plus: str  # the names of ufuncs
    times: str
    zero: float  # their identities
    one: float
    winner: str = ""  # finds the term that `plus` picks, where it picks one


SEMIRINGS = {
    "sum_product": Semiring("add", "multiply", 0, 1),
    "min_plus": Semiring("minimum", "add", math.inf, 0, "argmin"),
    "max_plus": Semiring("maximum", "add", -math.inf, 0, "argmax"),
    "max_product": Semiring("maximum", "multiply", 0, 1, "argmax"),
    "log": Semiring("logaddexp", "add", -math.inf, 0),
    "boolean": Semiring("logical_or", "logical_and", False, True),
}


class Index(NamedTuple):
    """An index into one dimension: `floor((sum(coordinate * step) + offset) / divisor)`."""

    steps: Shape
    offset: int = 0
    divisor: int = 1


class Factor(NamedTuple):
    """An array read through an index for each dimension. Outside it lies its edge with `clamps`, else zero."""

    array: Array
    indices: Sequence[Index]
    clamps: bool


class Factored(NamedTuple):
    """An operand that is the product of its factors."""

    shape: Shape
    factors: list


def blocks(shape: Sequence[int], budget: int) -> Iterator[tuple[slice, ...]]:
    """Cut a shape into boxes of at most `budget` elements, each a run of the row-major order, and in that order."""
    cuts = []
    for extent in reversed(shape):
        length = max(1, min(extent, budget))
        cuts.append([slice(start, min(start + length, extent)) for start in range(0, extent, length)])
        budget = budget // extent if extent else 0
    return itertools.product(*reversed(cuts))


def first_position(box: Sequence[slice], shape: Sequence[int]) -> int:
    return sum(cut.start * math.prod(shape[axis + 1 :]) for axis, cut in enumerate(box))


def count_terms(a: Array, b: Array) -> int:
    return math.prod(map(max, a.shape, b.shape))


class Semirings(Products):
    exp: Callable[..., Array]
    log: Callable[..., Array]

    def contract_in(self, semiring: str, a: Array, b: Array, out: Array, winners: Array = None) -> None:
        """`contract`, for arrays of one rank with no empty axis, and whose summed axes come last.

        `winners` gets the row-major position of each extremum among its terms: the first, and a NaN before all.
        """
        if semiring == "boolean":
            out[...] = self.contract(a.astype(FLOAT32), b.astype(FLOAT32), self.xp.empty(out.shape, FLOAT32)) > 0
        elif semiring != "log" or not self._log_by_products(a, b, out):
            self._reduce_terms(semiring, a, b, out, winners)

    def packs_factors(self, dtype: np.dtype, factors: Sequence[Factor]) -> bool:
        """Whether `contract_factored` can resolve these factors while it packs. Otherwise they are read by blocks."""
        return False

    def contract_factored(self, semiring: str, a: Array, b: Array, out: Array, winners: Array = None) -> None:
        """`contract_in`, where an operand may be `Factored`."""
        raise NotImplementedError("this device does not resolve operands while packing")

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
