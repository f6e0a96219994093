"""Carrying out one pair in any semiring, whatever its operands are."""

from microtorch import ops
from microtorch.backends.common.semirings import SEMIRINGS
from microtorch.contraction.dense import aligned, counting, relabel
from microtorch.contraction.operands import Routed, Scaled, Virtual
from microtorch.contraction.pair import Labelled, Pair, Result, contract_tensors
from microtorch.contraction.spec import among, distinct, without
from microtorch.contraction.virtual import contract_virtual
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor
from microtorch.ops.linking import FILLS_A_TILE, has_linked_kernel, linked_product

ROW = "#"  # the label of the rows that are routed to one matrix
SMALL_MATRIX = 1 << 16  # elements, which are packed in less time than a product takes to call
MOST_GROWTH = 16  # of a routed pair's rows over its operand and result, as when each row takes several routes


def contract_pair(pair: Pair, indexed: bool = False) -> Result:
    if (side := routed_side(pair, indexed)) is not None:
        return (_by_links if _is_linked(pair, side) else _by_groups)(pair, side, indexed)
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


def _is_linked(pair: Pair, side: int) -> bool:
    """Whether the tiles can follow the routes themselves. They pack each matrix, which few rows would not repay."""
    own, other = pair.terms[side], pair.terms[1 - side]
    stack, routes = own.value._parts
    if pair.semiring != "sum_product" or not isinstance(stack, Tensor) or not has_linked_kernel(other.value):
        return False
    inner = own.labels[routes.ndim :]
    rows = pair.size(without(own.labels + other.labels, inner))
    repaid = pair.size(inner) <= SMALL_MATRIX or rows >= FILLS_A_TILE * min(stack._shape[0], routes.numel())
    return repaid and not among(among(inner, other.labels), pair.output)


def _by_links(pair: Pair, side: int, _indexed: bool) -> Result:
    """Multiply each row by its matrix, where both lie."""
    own, other = pair.terms[side], pair.terms[1 - side]
    stack, routes = own.value._parts
    rows, inner = own.labels[: routes.ndim], own.labels[routes.ndim :]
    picked, m = among(rows, other.labels), without(other.labels, own.labels)
    k, n = among(inner, other.labels), without(inner, other.labels)

    def merged(x: Tensor, labels: str, *groups: str) -> Tensor:
        return relabel(x, labels, "".join(groups)).reshape(-1, *map(pair.size, groups[1:]))

    sources = None
    if picked != rows:  # several routes take the same row
        numbers = counting(pair.backend, 0, pair.size(picked), pair.shape(picked))
        sources = aligned(numbers, picked, rows).expand(routes._shape).reshape(-1)
    # The stack's axes stay in their order, so that its gradient is laid out as it is.
    order, labels = ((n, k), "pnk") if inner == n + k else ((k, n), "pkn")
    a, b = merged(other.value, other.labels, picked, m, k), merged(stack.to(pair.dtype), ROW + inner, ROW, *order)
    values = linked_product(a, sources, b, routes.reshape(-1), None, routes.numel(), ("pmk", labels, "pmn"))
    return _as_output(pair, Labelled(values.reshape(pair.shape(rows + m + n)), rows + m + n)), None


def _as_output(pair: Pair, by_route: Labelled) -> Tensor:
    if without(by_route.labels, pair.output):
        return contract_pair(pair.reducing(by_route, pair.output))[0]
    return by_route.value if by_route.labels == pair.output else relabel(*by_route, pair.output).clone()


def _by_groups(pair: Pair, side: int, indexed: bool) -> Result:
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
    winners = relabel(restored([winners for _, winners in parts]), rows + kept, pair.output) if indexed else None
    return _as_output(pair, Labelled(values, rows + kept)), winners
