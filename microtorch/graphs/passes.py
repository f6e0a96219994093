"""The passes over a graph that make less work of it. Each keeps every result, but for rounding."""

from typing import Any

import numpy as np

from microtorch.formulas import arithmetic
from microtorch.graphs.executor import evaluate
from microtorch.graphs.forms import has_form, is_dense
from microtorch.graphs.fusing import fold_into_products, fuse_chains
from microtorch.graphs.graph import LARGEST_KEPT, Call, Effect, Graph, Value, Writes
from microtorch.graphs.recomputing import recompute_cheap_values


def _rename(call: Call, names: dict[Value, Value]) -> None:
    if names:
        call.operands = [names.get(x, x) if type(x) is Value else x for x in call.operands]
        call.written = [names.get(x, x) for x in call.written]
        for x in call.makes():
            x.root = x.root if x.root is x else names.get(x.root, x.root).root


def undo_writes(graph: Graph) -> None:
    """So that it can be fused, make a formula in place give a new value, if no other shares the old one's memory."""
    viewed = {x.root for x in graph.values() if x.root is not x}
    names: dict[Value, Value] = {}
    for call in graph.calls:
        old = call.written[0] if call.formula and call.written else None
        _rename(call, names)
        if old is not None and old.memory is old and old not in viewed and is_dense(old.form):
            names[old] = Value(old.form, old.backend)
            call.results, call.written, call.effect = [names[old]], [], Effect.NONE
    graph.outputs = [names.get(x, x) for x in graph.outputs]


def fold_constants(graph: Graph) -> None:
    """Compute now what depends on no input. A result is kept if it is small, or no larger than what it is made from."""
    writes, escaping, calls = Writes(graph), graph.escaping(), []
    for call in graph.calls:
        reads, makes = call.reads(), call.makes()
        if call.effect < Effect.ACTS and all(x.constant is not None for x in reads):
            room = max(LARGEST_KEPT, sum(x.form.nbytes for x in reads))
            if all(
                x.root is not x or not (x.is_outside or x in escaping or writes.ever(x) or x.form.nbytes > room)
                for x in makes
            ):
                arrays = [x.constant if type(x) is Value else x for x in call.operands]
                for value, array in zip(call.results, evaluate(call, tuple(arrays))):
                    if value is not None:
                        value.constant = array
                continue
        calls.append(call)
    graph.calls = calls


def _is_one(x: Any) -> bool:
    if type(x) is not Value:
        return x == 1
    return isinstance(x.constant, np.ndarray) and x.form.size == 1 and x.constant.item() == 1


def _copied_by(call: Call) -> Any:
    """The operand that a call only copies, or multiplies by one as a backward pass does at its start."""
    if call.reduction or not call.results:
        return None
    if call.formula is arithmetic.mul:
        a, b = call.operands
        return a if _is_one(b) else b if _is_one(a) else None
    return call.operands[0] if call.formula is arithmetic.copy else None


def drop_copies(graph: Graph) -> None:
    writes, escaping, last_uses, calls = Writes(graph), graph.escaping(), graph.last_uses(), []
    names: dict[Value, Value] = {}
    for at, call in enumerate(graph.calls):
        _rename(call, names)
        source = _copied_by(call)
        if type(source) is Value and source.form is not None and has_form(source.form, (copy := call.results[0]).form):
            is_spare = source.memory is source and source.constant is None and source not in escaping
            is_changed = copy.is_outside or writes.ever(copy) or writes.between([source], at, last_uses[copy] + 1)
            if not is_changed and (is_spare or copy not in escaping):
                names[copy] = source
                escaping.update([source] if copy in escaping else [])
                continue
        calls.append(call)
    graph.calls, graph.outputs = calls, [names.get(x, x) for x in graph.outputs]


def drop_dead_calls(graph: Graph) -> None:
    needed, calls = set(graph.outputs), []
    for call in reversed(graph.calls):
        if call.effect or not needed.isdisjoint(call.results):
            needed.update(call.reads() + call.written)
            calls.append(call)
    graph.calls = calls[::-1]


PASSES = (
    undo_writes, drop_dead_calls, fold_constants, drop_copies, fold_into_products, recompute_cheap_values, fuse_chains,
)  # fmt: skip


def optimized(graph: Graph) -> Graph:
    for rewrite in PASSES:
        rewrite(graph)
    return graph
