"""Pairs with an operand that is not stored: resolved while the driver packs it, or else a block at a time."""

import math
from collections.abc import Iterator
from typing import Any

from microtorch.backends import CPU, Array, Backend
from microtorch.backends.common.arrays import contiguous_strides
from microtorch.backends.common.semirings import (
    BLOCK,
    MOST_FACTOR_RANK,
    SEMIRINGS,
    Factored,
    Index,
    blocks,
    first_position,
)
from microtorch.contraction.dense import filled, relabelled
from microtorch.contraction.layout import View, lay_out
from microtorch.contraction.operands import rebuilt
from microtorch.contraction.pair import Cuts, Labelled, Pair, Result, contract_tensors
from microtorch.contraction.semirings import reciprocal_in_logs
from microtorch.contraction.spec import among, without
from microtorch.core import dtypes
from microtorch.core.engine import run_backward
from microtorch.core.grad_mode import enable_grad, no_grad
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, is_grad_enabled


def is_packed(pair: Pair) -> bool:
    """Whether the pair's operands are resolved while they are packed, which the CPU's driver alone can do."""
    virtual = [term.value for term in pair.terms if term.is_virtual]
    if any(x._coefficients is not None and x.dtype is not pair.dtype for x in virtual):
        return False  # packing would leave out the rounding of its values to its own dtype
    if len(virtual) == 2 and not pair.tensors:
        return False  # a primitive takes its device from a tensor
    return (pair.backend is CPU and pair.dtype in (dtypes.float32, dtypes.float64)) and all(
        factors is not None and all(f.array.ndim <= MOST_FACTOR_RANK for f in factors)
        for factors in (x._factors() for x in virtual)
    )


def contract_virtual(pair: Pair, indexed: bool = False) -> Result:
    """Contract a pair without holding a virtual operand whole. Only sums record a gradient."""
    with no_grad():
        values, winners = _packed(pair, indexed, *pair.tensors) if is_packed(pair) else _by_blocks(pair, indexed)
    return _recorded(values, pair, *pair.tensors) if pair.is_tracked else values, winners


def _contract_packed(backend: Backend, pair: Pair, indexed: bool, *stored: Array) -> tuple[Array, Array]:
    dtype, supply = pair.dtype._numpy, iter(stored)
    terms = [Labelled(rebuilt(term.value, supply), term.labels) for term in pair.terms]
    arrays, geometry = [], []
    for term, labels in zip(terms, pair.inputs):
        array = term.value._view(backend) if term.is_virtual else term.value
        array = None if array is None or array.dtype != dtype else relabelled(backend, array, term.labels, labels)
        arrays.append(array)
        geometry += [pair.shape(labels), contiguous_strides(pair.shape(labels)) if array is None else array.strides]
    layout = lay_out(pair.inputs, pair.output, *geometry, indexed)

    def operand(term: Labelled, array: Array, view: View) -> Any:
        if array is not None:
            return view.of(array)

        def along_axes(index: Index) -> Index:
            steps = [sum(s for s, own in zip(index.steps, term.labels) if own == label) for label in layout.axes]
            return index._replace(steps=tuple(steps))

        factors = [f._replace(indices=[*map(along_axes, f.indices)]) for f in term.value._factors()]
        return Factored(view.shape, factors, term.value._coefficients is not None)

    out, winners = layout.allocate(backend, dtype), layout.allocate(backend, "int64") if indexed else None
    a, b = map(operand, terms, arrays, (layout.left, layout.right))
    backend.contract_factored(pair.semiring, a, b, out, winners)
    return layout.result.of(out), None if winners is None else layout.result.of(winners)


_packed = Primitive("ContractPacked", _contract_packed, name="Contract")
_merged = Primitive(
    "MergeTerms",
    "merge(semiring, total, part, winners, in_part)",
    writes=lambda _, total, part, winners, in_part: [x for x in (total, winners) if x is not None],
)


def _boxes(pair: Pair, budget: int) -> Iterator[Cuts]:
    """Cover the pair with boxes that hold at most `budget` elements of each virtual operand. Sums run in order."""
    kept = [among(term.labels, pair.output) for term in pair.terms if term.is_virtual]
    depth = max(math.isqrt(budget), budget // max(map(pair.size, kept)))

    def refine(box: Cuts, remaining: list[str]) -> Iterator[Cuts]:
        if not remaining:
            yield box
            return
        taken = math.prod(cut.stop - cut.start for label, cut in box.items() if label in remaining[0] + pair.summed)
        free = without(remaining[0], "".join(box))
        for cuts in blocks(pair.shape(free), budget // taken):
            yield from refine(box | dict(zip(free, cuts)), remaining[1:])

    for cuts in blocks(pair.shape(pair.summed), depth):
        yield from refine(dict(zip(pair.summed, cuts)), kept)


def _by_blocks(pair: Pair, indexed: bool) -> Result:
    shape = pair.shape(pair.output)
    out = filled(pair.backend, shape, SEMIRINGS[pair.semiring].zero, pair.dtype)
    winners = filled(pair.backend, shape, 0, dtypes.int64) if indexed else None
    for box in _boxes(pair, BLOCK):
        place, (part, found) = (*pair.cuts(box, pair.output), ...), contract_tensors(pair.within(box), indexed)
        start = first_position(pair.cuts(box, pair.summed), pair.shape(pair.summed))
        winning = (None, None) if winners is None else (winners[place], found + start)
        _merged(pair.semiring, out[place], part, *winning)
    return out, winners


_recorded = Primitive("ContractVirtual", lambda backend, values, pair, *tensors: values)


@_recorded.gradient("tensors")
def _gradients(grad: Tensor, pair: Pair, tensors: tuple[Tensor, ...], needs: list[bool]) -> list[Tensor | None]:
    grads: list[Tensor | None] = [None] * len(tensors)
    if pair.semiring == "sum_product" and not pair.dtype.is_complex:  # a stored operand's is another such pair
        for position, own, other in ((0, *pair.terms), (-1, *pair.terms[::-1])):
            if needs[position] and not own.is_virtual:
                backward = pair._replace(left=Labelled(grad, pair.output), right=other, output=own.labels)
                grads[position] = contract_virtual(backward)[0]
    wanted = [i for i, needed in enumerate(needs) if needed and grads[i] is None]
    if wanted:
        for i, found in zip(wanted, _gradients_by_blocks(grad, pair, wanted)):
            grads[i] = found
    return grads


def _gradients_by_blocks(grad: Tensor, pair: Pair, wanted: list[int]) -> list[Tensor | None]:
    """Resolve each block again, with ops, and send its share of the gradient back through them."""
    recording = is_grad_enabled()
    shares = reciprocal_in_logs(contract_virtual(pair)[0]) if pair.semiring == "log" else None
    with enable_grad():
        # Fresh nodes, so that a tensor that appears twice, or that another was made from, is not counted twice.
        tensors = [
            x.view_as(x) if recording else x.detach().requires_grad_(i in wanted) for i, x in enumerate(pair.tensors)
        ]
    supply = iter(tensors)
    left, right = (Labelled(rebuilt(term.value, supply), term.labels) for term in pair.terms)
    pair, inputs = pair._replace(left=left, right=right), [tensors[i] for i in wanted]

    totals: list[Tensor | None] = [None] * len(wanted)
    # Every block gives whole gradients, so blocks of their size keep the time linear and add no order of memory.
    for box in _boxes(pair, max(BLOCK, *(x.numel() for x in inputs))):
        with enable_grad():
            part = contract_tensors(pair.within(box))[0]
        if not part.requires_grad:
            continue
        place = pair.cuts(box, pair.output)
        seed = grad[place] if shares is None else grad[place] * (part + shares[place]).exp()
        for i, found in enumerate(run_backward([part], [seed], inputs, recording, recording, False)):
            total = totals[i]
            totals[i] = found if total is None else total if found is None else total + found
    return totals
