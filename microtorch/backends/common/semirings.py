"""The algebras of contractions, and operands that are products of factors."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from microtorch.backends.common.arrays import Array, Shape

BLOCK = 1 << 18  # elements that are worked on at once, where the whole would be too many to hold
MOST_FACTOR_RANK = 16  # the CPU's kernel has tables on the stack for this many dimensions of a factor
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
    """An operand that is the product of its factors.

    If it `is_affine`, each factor has one element and one index, and the operand is the sum of each element times its
    index. That is worked out in float64.
    """

    shape: Shape
    factors: list
    is_affine: bool = False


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
