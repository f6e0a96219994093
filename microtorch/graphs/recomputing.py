"""Computing a large value again where it is needed, which costs less than storing it and reading it back.

Gradient rules save many such values, and each that is stored breaks a chain of formulas in two.
"""

from collections.abc import Collection
from functools import cache
from typing import NamedTuple

from microtorch.backends.cpu.elementwise import chain_of
from microtorch.core.primitive import Primitive
from microtorch.formulas import Formula
from microtorch.graphs.forms import has_form
from microtorch.graphs.fusing import extent_of, formula_for, leaves_of
from microtorch.graphs.graph import LARGEST_KEPT, Call, Graph, Value, Writes
from microtorch.graphs.lowering import as_formula

# In additions. A dearer call, such as `exp`, takes longer than writing an element to memory and reading it back.
MOST_COST_OF_A_CALL, MOST_COST = 2, 10


class Derivation(NamedTuple):
    """A value as a formula of others, of which only one is large."""

    formula: Formula
    leaves: list[Value]


def _is_large(value: Value) -> bool:
    return value.form is not None and value.form.nbytes > LARGEST_KEPT


def derivations(graph: Graph, stored: Collection[Value] = ()) -> dict[Value, Derivation]:
    """For the values that are read only by formulas, more than once, and that need not be `stored`."""
    readers, writes, last_uses = graph.readers(), Writes(graph), graph.last_uses()
    behind: dict[Value, list[Call]] = {}  # the calls that each would make again
    positions, found = {call: at for at, call in enumerate(graph.calls)}, {}
    for call in graph.calls:
        if not call.formula or call.reduction or call.written or not _is_large(value := call.results[0]):
            continue
        uses = [reader for reader in readers[value] if reader]
        if not uses or value in stored or value.is_outside or writes.ever(value):
            continue
        if not all(reader.formula and extent_of(reader) == value.form.shape for reader in uses):
            continue
        calls = list(dict.fromkeys([*[each for x in call.reads() for each in behind.get(x, ())], call]))
        large = [x for x in leaves_of(calls) if _is_large(x)]
        if len(large) != 1 or not has_form(large[0].form, value.form):
            continue
        if writes.between(leaves_of(calls), min(map(positions.__getitem__, calls)), last_uses[value] + 1):
            continue
        costs = [chain_of(each.formula).cost for each in calls]  # type: ignore[union-attr]
        if max(costs) <= MOST_COST_OF_A_CALL and sum(costs) <= MOST_COST and (joined := formula_for(calls)):
            behind[value] = calls
            if len(set(readers[value])) > 1:
                found[value] = Derivation(*joined)
    return found


def recompute_cheap_values(graph: Graph) -> None:
    """Give each reader but the first a value of its own, which can then join that reader's chain."""
    derived, calls = derivations(graph, graph.escaping()), []
    is_read = set[Value]()
    for call in graph.calls:
        for value in dict.fromkeys([x for x in call.reads() if x in derived]):
            if value in is_read:
                again = Value(value.form, value.backend)
                calls.append(as_formula(Call("again", value.backend, call.function, [], [again]), *derived[value]))
                call.operands = [again if x is value else x for x in call.operands]
            is_read.add(value)
        calls.append(call)
    graph.calls = calls


@cache
def primitive_for(formula: Formula) -> Primitive:
    return Primitive(f"{formula.name} again", formula, name="again")
