"""Carrying out one pair in any semiring, whatever its operands are."""

from microtorch import ops
from microtorch.backends.common.semirings import SEMIRINGS
from microtorch.contraction.dense import aligned, relabel
from microtorch.contraction.operands import Routed, Scaled, Virtual
from microtorch.contraction.pair import Labelled, Pair, Result, contract_tensors
from microtorch.contraction.spec import among, distinct, without
from microtorch.contraction.virtual import contract_virtual
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor

ROW = "#"  # the label of the rows that are routed to one matrix
MOST_GROWTH = 16  # of a routed pair's rows over its operand and result, as when each row takes several routes


def contract_pair(pair: Pair, indexed: bool = False) -> Result:
    if (side := routed_side(pair, indexed)) is not None:
        return _by_routes(pair, side, indexed)
    contract = contract_virtual if pair.left.is_virtual or pair.right.is_virtual else contract_tensors
    if not (SEMIRINGS[pair.semiring].winner and pair.is_tracked):
        return contract(pair, indexed)
    # An extremum is its winning term, so that term is formed again with ops, and the gradient follows it.
    with no_grad():
        winners = contract(pair, True)[1]
    coordinates = pair.coordinates({}, pair.output) | pair.unravel(winners)
    a, b = (pair.read(term, coordinates) for term in pair.terms)
    values = a + b if SEMIRINGS[pair.semiring].times == "add" else a * b
    return values if values.shape == winners.shape else values.expand(winners.shape).clone(), winners


def routed_side(pair: Pair, indexed: bool) -> int | None:
    """Which operand, if either, lets the pair run as one product for each of its matrices."""
    for side, (own, other) in enumerate((pair.terms, pair.terms[::-1])):
        if not isinstance(own.value, Routed) or other.is_virtual or own.labels != distinct(own.labels):
            continue
        stack, routes = own.value._parts
        rows = own.labels[: routes.ndim]
        splits = isinstance(stack, Tensor) or (
            isinstance(stack, Scaled) and not any(isinstance(part, Virtual) for part in stack._parts)
        )
        grouped = pair.size(rows + other.labels) + pair.size(rows + pair.output)
        fits = grouped <= MOST_GROWTH * (pair.size(other.labels) + pair.size(pair.output))
        if splits and fits and not (indexed and among(rows, pair.summed)):
            return side
    return None


def _by_routes(pair: Pair, side: int, indexed: bool) -> Result:
    """Sort the rows by route, multiply each group by its matrix, and put the rows back."""
    own, other = pair.terms[side], pair.terms[1 - side]
    stack, routes = own.value._parts
    rows, inner = own.labels[: routes.ndim], own.labels[routes.ndim :]
    rest, kept = without(other.labels, rows), without(pair.output, rows)
    chosen = routes.reshape(-1)
    order, counts = chosen.argsort(stable=True), chosen.bincount(minlength=stack.shape[0]).tolist()
    by_row = aligned(other.value, other.labels, rows + rest).expand(pair.shape(rows + rest))
    groups = by_row.reshape(-1, *pair.shape(rest)).index_select(0, order).split(counts)

    matrices, parts = stack.unbind() if isinstance(stack, Tensor) else stack._unbind(), []
    for count, group, matrix in zip(counts, groups, matrices):
        if count:
            terms = [Labelled(group, ROW + rest)]
            terms.insert(side, Labelled(matrix.to(pair.dtype) if isinstance(matrix, Tensor) else matrix, inner))
            extents = pair.extents | {ROW: count}
            part = pair._replace(left=terms[0], right=terms[1], output=ROW + kept, extents=extents)
            parts.append(contract_pair(part, indexed))
    places = order.argsort()

    def restored(pieces: list[Tensor]) -> Tensor:
        return ops.cat(pieces).index_select(0, places).reshape(pair.shape(rows + kept))

    values = restored([values for values, _ in parts])
    if among(rows, pair.summed):
        return contract_pair(pair.reducing(Labelled(values, rows + kept), pair.output))
    winners = relabel(restored([winners for _, winners in parts]), rows + kept, pair.output) if indexed else None
    return values if rows + kept == pair.output else relabel(values, rows + kept, pair.output).clone(), winners
