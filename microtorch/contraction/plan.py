"""The order in which a contraction's operands are taken, a pair at a time."""

from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import NamedTuple

from microtorch.contraction.spec import Extents, Labelling, among, distinct, parse, without
from microtorch.ops.arguments import Shape

MOST_PLANS = 1024


class Pairing(NamedTuple):
    """Reduce one value, or contract two. The operands are numbered first, and each step's result takes the next."""

    sources: tuple[int, ...]
    inputs: tuple[str, ...]  # each without repeated labels
    output: str


class Schedule(NamedTuple):
    spec: Labelling
    steps: tuple[Pairing, ...]
    plain: bool  # no operand has a diagonal or a broadcast axis
    empty: bool  # some label has no elements


@lru_cache(maxsize=MOST_PLANS)
def plan_for(op: str, text: str, *shapes: Shape) -> Schedule:
    spec = parse(op, text, shapes)
    live = dict(enumerate(map(distinct, spec.inputs)))
    plain = tuple(live.values()) == spec.inputs
    steps: list[Pairing] = []

    def take(*sources: int) -> int:
        inputs = tuple(live.pop(source) for source in sources)
        kept = among("".join(inputs), spec.output + "".join(live.values()))
        # Labels that both have go first, as the batch axes of a matrix product do.
        output = distinct(among(among(kept, inputs[0]), inputs[-1]) + kept) if live else spec.output
        live[result := len(shapes) + len(steps)] = output
        steps.append(Pairing(sources, inputs, output))
        return result

    def lone(source: int) -> str:
        return without(live[source], spec.output + "".join(live[other] for other in live if other != source))

    queue = [take(source) if lone(source) or len(shapes) == 1 else source for source in list(live)]
    for positions in _order([live[source] for source in queue], spec.output, spec.extents):
        result, *others = reversed([queue.pop(position) for position in sorted(positions, reverse=True)])
        for other in others:
            result = take(result, other)
        queue.append(result)
    return Schedule(spec, tuple(steps), plain, 0 in spec.extents.values())


def _order(inputs: list[str], output: str, extents: Extents) -> Sequence[Sequence[int]]:
    """Positions in a queue, from which each group is removed, and to which its result is appended."""
    if len(inputs) < 3:
        return [range(len(inputs))]
    sizes = {label: max(n, 1) for label, n in extents.items()}
    return import_module("opt_einsum.paths").auto([frozenset(labels) for labels in inputs], frozenset(output), sizes)
