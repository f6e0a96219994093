"""The passes that join calls: formulas into the product before them, and into chains."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import count
from typing import Any

import numpy as np

from microtorch._kernels.elementwise.chains import MOST_INPUTS
from microtorch.backends import CPU, Array
from microtorch.backends.common.fused import FORMATS, Finish, PostStep, plain
from microtorch.backends.cpu.elementwise import chain_of
from microtorch.backends.cpu.fused import prepare_ahead
from microtorch.formulas import Formula, arithmetic
from microtorch.formulas.post_ops import POST_OPS
from microtorch.graphs.graph import Call, Graph, Value, Writes
from microtorch.graphs.lowering import BOOL, as_formula, working_type

LONGEST_CHAIN = 32  # calls. Past this, one more saves nothing that can be measured
LEAST_FOR_EPILOGUE = 1 << 18  # elements: a smaller result is still in cache when the next call reads it
MOST_POST_OPS, MOST_AXES_OF_EPILOGUE = 8, 4
ADDEND, ALPHA, BETA = 2, 3, 4  # among a product's operands
EPILOGUES = set(POST_OPS.values())
_numbers = count()


def _absorb(product: Call, follower: Call) -> bool:
    """Take a scaling or an addition that follows a product into its `alpha * a @ b + beta * c`."""
    others = [x for x in follower.operands if x is not product.results[0]]
    if len(others) != 1:
        return False
    (other,), operands = others, product.operands
    if follower.formula is arithmetic.add and operands[ADDEND] is None and type(other) is Value:
        if other.form is None or other.form.dtype == BOOL:
            return False
        operands[ADDEND], operands[BETA] = other, 1
        return True
    divides = follower.formula is arithmetic.div and follower.operands[1] is other
    if not (divides or follower.formula is arithmetic.mul) or type(other) is Value:
        return False
    if not (2**-20 < abs(other) < 2**20 and operands[ALPHA] == 1 == operands[BETA]):
        return False  # a factor far from one might overflow or vanish where the two steps would not
    operands[ALPHA] = operands[BETA] = 1 / other if divides else other
    return True


def _post_op(follower: Call, sums: Value) -> tuple[PostStep, Value | None] | None:
    """The step of an epilogue that does what this call does to a product's sums, and its operand."""
    formula, operands = follower.formula, follower.operands
    if formula in (arithmetic.add, arithmetic.mul) and operands[1] is sums:
        operands = operands[::-1]
    if formula is None or formula not in EPILOGUES or formula.is_truth or operands[0] is not sums:
        return None
    operand = operands[1] if len(formula.variables) == 2 else None
    settings = operands[1 + (operand is not None) :]
    fits = operand is None or (type(operand) is Value and operand is not sums and operand.form is not None)
    if not fits or len(formula.variables) > 2 or len(settings) > 2 or any(type(x) is Value for x in settings):
        return None
    alpha, beta = (*settings, 0, 0)[:2]
    return None if operand and operand.form.dtype != sums.form.dtype else ((formula, alpha, beta), operand)


def _finished(multiply: Any, shape: Any, steps: Any, turned: bool, a: Array, b: Array, *rest: Array) -> Any:
    form, b = FORMATS[a.dtype.name], b.T if turned else b
    return multiply(plain(a), plain(b), Finish(shape, form, steps, rest), False)


def _wants_epilogue(product: Call) -> bool:
    a, b, _, alpha, beta, trans_a, _, batch = product.operands
    is_layer = b.form.ndim == 2 <= a.form.ndim <= MOST_AXES_OF_EPILOGUE and not trans_a and batch is None
    pays = product.results[0].form.size >= LEAST_FOR_EPILOGUE
    return product.backend is CPU and is_layer and pays and alpha == beta == 1 and a.form.size > 0


def _give_epilogue(product: Call, steps: list[tuple[PostStep, Value | None]]) -> None:
    a, b, addend, *_, trans_b, _ = product.operands
    steps = steps if addend is None else [((arithmetic.add, 0, 0), addend), *steps]
    settings = product.results[0].form.shape, [step for step, _ in steps], trans_b
    product.operands, product.results = [a, b, *[x for _, x in steps]], [*product.results, None]
    product.function, product.kernel = partial(_finished, CPU.fused_matmul, *settings), None
    product.prepare = partial(_finished, prepare_ahead, *settings)
    product.is_product, product.takes_out, product.is_tuple = False, False, True


def fold_into_products(graph: Graph) -> None:
    """A product moves to the place of each formula that it takes in, which must be the only reader of its result."""
    readers, writes, calls = graph.readers(), Writes(graph), list[Call | None](graph.calls)
    positions = {call: at for at, call in enumerate(graph.calls)}
    for product in [call for call in graph.calls if call.is_product]:
        steps: list[tuple[PostStep, Value | None]] = []
        while len(readers[sums := product.results[0]]) == 1 and len(steps) < MOST_POST_OPS and not writes.ever(sums):
            follower = readers[sums][0]
            if not follower or not follower.formula or follower.reduction or calls[positions[follower]] is not follower:
                break
            reads = product.reads() + [x for _, x in steps if x]
            if follower.written or writes.between(reads, positions[product], positions[follower]):
                break
            form = follower.results[0].form
            if (form.shape, form.dtype) != (sums.form.shape, sums.form.dtype) or not form.flags.c_contiguous:
                break
            if steps or not _absorb(product, follower):
                if not _wants_epilogue(product) or not (step := _post_op(follower, sums)):
                    break
                steps.append(step)
            calls[positions[product]], calls[positions[follower]] = None, product
            positions[product], product.results = positions[follower], follower.results
            product.labels += follower.labels
        if steps:
            _give_epilogue(product, steps)
    graph.calls = [call for call in calls if call]


@lru_cache(1024)
def _formula_of(inputs: int, conditions: int, steps: tuple[tuple[Formula, tuple[Any, ...]], ...]) -> Formula:
    """An operand of a step is a place among the inputs and the steps' results, or a constant in hexadecimal."""

    def body(**terms: Any) -> Any:
        values = list(terms.values())
        for formula, places in steps:
            values.append(formula(*[values[x] if type(x) is int else float.fromhex(x) for x in places]))
        return values[-1]

    names, is_truth = [f"x{i}" for i in range(inputs)], steps[-1][0].is_truth
    return Formula(f"chain_{next(_numbers)}", names, body, conditions=conditions, is_truth=is_truth)


def leaves_of(members: Sequence[Call]) -> list[Value]:
    inner = {x for call in members for x in call.results}
    return list(dict.fromkeys([x for call in members for x in call.reads() if x not in inner]))


def formula_for(members: Sequence[Call]) -> tuple[Formula, list[Value]] | None:
    """One formula for calls that are in order, and its operands. None if it is more than a chain can be."""
    leaves = leaves_of(members)
    truths = [x for x in leaves if x.form is not None and x.form.dtype == BOOL]
    leaves = truths + [x for x in leaves if x not in truths]
    places = {x: place for place, x in enumerate(leaves + [call.results[0] for call in members[:-1]])}
    steps: Any = tuple(
        (call.formula, tuple([places[x] if type(x) is Value else float(x).hex() for x in call.operands]))
        for call in members
    )
    steps = steps[:-1] if len(steps) > 1 and steps[-1][0] is arithmetic.copy else steps  # as in a plain sum
    is_one_call = len(steps) == 1 and steps[0][1] == tuple(range(len(leaves)))
    formula = steps[0][0] if is_one_call else _formula_of(len(leaves), len(truths), steps)
    return (formula, leaves) if chain_of(formula) else None


def _joined(members: list[Call]) -> list[Call]:
    if len(members) == 1 or not (joined := formula_for(members)):
        return members
    last = members[-1]
    last.labels = [label for call in members for label in call.labels]
    return [as_formula(last, *joined, last.reduction)]


def extent_of(call: Call) -> tuple[int, ...]:
    """The shape that a call's operands broadcast to."""
    return np.broadcast_shapes(*[x.form.shape for x in call.reads() if x.form is not None])


def fuse_chains(graph: Graph) -> None:
    """From the end, a formula joins the chain that alone reads its result, and so is computed in that chain's place."""
    readers, writes = graph.readers(), Writes(graph)
    ends: dict[Call | None, tuple[int, list[Call], Any]] = {}  # each call's chain: its position, members and kind
    for at, call in reversed(list(enumerate(graph.calls))):
        if call.formula is None:
            continue
        result = (call.results or call.written)[0]
        kind = extent_of(call), working_type(call.formula, call.operands, result)
        ends[call] = at, [call], kind
        if call.written or call.reduction or result.is_outside or writes.ever(result) or kind[0] != result.form.shape:
            continue
        chain = ends.get(readers[result][0]) if readers[result] else None
        if chain and all(ends.get(each) is chain for each in readers[result]) and chain[2] == kind:
            end, members, _ = chain
            fits = len(members) < LONGEST_CHAIN and len(leaves_of([call, *members])) <= MOST_INPUTS
            if fits and not writes.between(call.reads(), at, end):
                members.insert(0, call)
                ends[call] = chain
    calls = []
    for at, call in enumerate(graph.calls):
        end, members, _ = ends.get(call) or (at, [call], None)
        if end == at:
            calls += _joined(members)
    graph.calls = calls
