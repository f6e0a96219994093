"""One step of a contraction: two labelled operands, and the labels of their result."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from microtorch.backends import Backend
from microtorch.backends.common.semirings import SEMIRINGS
from microtorch.contraction.dense import filled, sum_products
from microtorch.contraction.operands import Virtual, grid, read, tensors_of
from microtorch.contraction.semirings import log_sums, reduce_terms
from microtorch.contraction.spec import Extents, distinct, without
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.ops.arguments import Shape
from microtorch.ops.moving.mutation import is_differentiated

Cuts = dict[str, slice]  # a label that it lacks is taken whole
Result = tuple[Tensor, Any]  # values, and where they were asked for, the winners' positions among the summed labels


class Labelled(NamedTuple):
    value: Any  # a Tensor, with distinct labels, or a Virtual, with any
    labels: str

    @property
    def is_virtual(self) -> bool:
        return isinstance(self.value, Virtual)


class Pair(NamedTuple):
    """Each label is in at least two of `left`, `right` and `output`, and none is empty."""

    left: Labelled
    right: Labelled
    output: str
    extents: Extents
    semiring: str
    dtype: dtypes.dtype
    backend: Backend

    @property
    def terms(self) -> tuple[Labelled, Labelled]:
        return self.left, self.right

    @property
    def inputs(self) -> tuple[str, str]:
        return distinct(self.left.labels), distinct(self.right.labels)

    @property
    def summed(self) -> str:
        return without(self.left.labels + self.right.labels, self.output)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_of(self.left.value, self.right.value)

    @property
    def is_tracked(self) -> bool:
        return any(map(is_differentiated, self.tensors))

    def shape(self, labels: Iterable[str]) -> Shape:
        return tuple(self.extents[label] for label in labels)

    def size(self, labels: Iterable[str]) -> int:
        return math.prod(self.shape(distinct(labels)))

    def reducing(self, term: Labelled, output: str) -> "Pair":
        """The sum of one term over the labels that `output` lacks, as its product with the semiring's one."""
        lone = without(term.labels, output)
        one = filled(self.backend, (), SEMIRINGS[self.semiring].one, self.dtype)
        return self._replace(left=term, right=Labelled(one.expand(self.shape(lone)), lone), output=output)

    def cuts(self, box: Cuts, labels: str) -> tuple[slice, ...]:
        return tuple(box.get(label, slice(0, self.extents[label])) for label in labels)

    def coordinates(self, box: Cuts, labels: str) -> dict[str, Tensor]:
        return dict(zip(labels, grid(self.cuts(box, labels), self.backend)))

    def read(self, term: Labelled, coordinates: dict[str, Tensor]) -> Tensor:
        """A term's values where each label has these coordinates."""
        start = filled(self.backend, (), 0, dtypes.int64)  # of a broadcast axis
        values = read(term.value, [coordinates.get(label, start) for label in term.labels])
        return values.to(start.device, self.dtype)

    def within(self, box: Cuts) -> "Pair":
        """The part of the pair that lies in a box, as tensors."""

        def part(term: Labelled, labels: str) -> Labelled:
            cuts = self.cuts(box, labels)
            if not term.is_virtual:
                return Labelled(term.value[cuts], labels)
            values = self.read(term, self.coordinates(box, labels))
            return Labelled(values.expand([cut.stop - cut.start for cut in cuts]), labels)

        left, right = map(part, self.terms, self.inputs)
        return self._replace(left=left, right=right)

    def unravel(self, winners: Tensor) -> dict[str, Tensor]:
        """The coordinate of each summed label, from positions among them all."""
        coordinates = {}
        for label in reversed(self.summed[1:]):
            coordinates[label], winners = winners % self.extents[label], winners // self.extents[label]
        return coordinates | dict.fromkeys(self.summed[:1], winners)


def contract_tensors(pair: Pair, indexed: bool = False) -> Result:
    """Contract a pair of tensors. Only sums record a gradient."""
    arguments = pair.left.value, pair.right.value, (pair.left.labels, pair.right.labels), pair.output
    if pair.semiring == "sum_product":
        return sum_products(*arguments), None
    if pair.semiring == "log":
        return log_sums(*arguments), None
    return reduce_terms(*arguments, pair.semiring, indexed)
