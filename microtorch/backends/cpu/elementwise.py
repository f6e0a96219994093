"""Formulas, sums, casts and optimiser steps on the CPU's chain evaluator."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from microtorch._kernels.borrowed import share_out
from microtorch._kernels.elementwise import chains, compiled, loops, updates
from microtorch._kernels.jobs import Accelerated, Job
from microtorch.backends.common.arrays import Array, Shape, along
from microtorch.backends.reference.elementwise.formulas import evaluate
from microtorch.formulas import Formula, arithmetic, losses

COPY = chains.Chain(1, (), [], False)
SLOW, PIECE = 20, 1 << 14  # a formula's cost, and the elements on which that takes some hundreds of microseconds
SHORTEST_CAST = 1024  # elements: on fewer, NumPy has finished before a job is prepared
# Released programs may call `view` on these results, so they keep NumPy's layout where their operands' disagree.
# So do all results that are not of float32 or float64.
LAID_OUT_BY_NUMPY = {"where", "remainder", "fmod", "atan2", "binary_cross_entropy", "binary_cross_entropy_with_logits"}


class _NoKernel(Exception):
    pass


def _flattened(formula: Formula) -> tuple[tuple[float, ...], list[tuple[str, tuple[Any, ...]]]]:
    """The constants and calls of a formula in terms of compiled ones. A value is a pair of its kind and its number."""
    constants: dict[str, float] = {}
    calls: dict[tuple[str, tuple[Any, ...]], int] = {}

    def call(callee: Formula, *operands: Any) -> tuple[str, Any]:
        if not callee.is_compiled or callee.name not in compiled.NAMES:
            if callee.body is None:
                raise _NoKernel
            return callee.program.run(operands, call)
        constants.update({repr(x): x for x in operands if not isinstance(x, tuple)})
        values = tuple(x if isinstance(x, tuple) else ("constant", repr(x)) for x in operands)
        return "result", calls.setdefault((callee.name, values), len(calls))

    call(formula, *[("input", i) for i in range(len(formula.parameters))])
    return tuple(constants.values()), list(calls)


@cache
def chain_of(formula: Formula) -> chains.Chain | None:
    """None where an opcode has no kernel, or the formula is larger than a chain can be."""
    if formula is arithmetic.copy:
        return COPY
    try:
        constants, calls = _flattened(formula)
    except _NoKernel:
        return None
    known = [*[("input", i) for i in range(len(formula.parameters))], *[("constant", repr(x)) for x in constants]]
    slots = {value: slot for slot, value in enumerate(known)}
    last_uses = {value: i for i, (_, values) in enumerate(calls) for value in values}
    free = list(reversed(range(len(known), chains.MOST_PLACES)))
    steps = []
    for i, (name, values) in enumerate(calls):  # a buffer is used again once its value has been read for the last time
        free += [slots[value] for value in dict.fromkeys(values) if value[0] == "result" and last_uses[value] == i]
        if not free or len(formula.parameters) > chains.MOST_INPUTS:
            return None
        slots["result", i] = free.pop()
        steps.append((name, tuple(slots[value] for value in (*values, ("result", i)))))
    follows_first = not formula.is_truth and formula.name.removeprefix("weighted_") not in LAID_OUT_BY_NUMPY
    return chains.Chain(len(formula.parameters), constants, steps, formula.is_truth, follows_first)


def _loop_for(formula: Formula) -> Callable[..., Job | None] | None:
    if formula is arithmetic.where:
        return loops.where
    function = getattr(np, formula.numpy, None) if isinstance(formula.numpy, str) else None
    return loops.UfuncLoop(function, formula.cost) if isinstance(function, np.ufunc) else None


@cache
def _is_slow(formula: Formula) -> bool:
    """Whether its reference form takes so long that threads pay, even though they must take turns at the GIL."""
    calls = formula.program.calls if formula.numpy is None else ()
    return formula.cost >= SLOW or any(_is_slow(callee) for callee, _ in calls)


def _in_pieces(formula: Formula, *operands: Any, out: Array = None) -> Array:
    """The reference form. A large result of a slow formula is computed a piece at a time, on our threads."""
    largest: Array = max(operands, key=np.size) if out is None and _is_slow(formula) else None
    if getattr(largest, "size", 0) < 2 * PIECE or np.broadcast(*operands).shape != largest.shape:
        return evaluate(np, formula, *operands, out=out)
    axis = max(range(-largest.ndim, 0), key=lambda i: (largest.shape[i] > 1, abs(largest.strides[i])))

    def part(x: Any, start: int, stop: int) -> Any:
        is_cut = np.ndim(x) >= -axis and x.shape[axis] > 1
        return x[along(x.ndim + axis, slice(start, stop))] if is_cut else x

    def compute(start: int) -> None:
        evaluate(np, formula, *[part(x, start, start + step) for x in operands], out=part(result, start, start + step))

    result = np.empty_like(largest, evaluate(np, formula, *[part(x, 0, 0) for x in operands]).dtype)
    step = max(1, largest.shape[axis] * PIECE // largest.size)
    share_out(compute, range(0, largest.shape[axis], step))
    return result


def _call_by_call(formula: Formula, *operands: Any, out: Array = None) -> Array:
    """For a formula of other formulas that no chain takes. On whole numbers, each of its calls has a threaded loop."""
    if out is not None or not all(type(x) is int or (type(x) is np.ndarray and x.dtype.kind in "iu") for x in operands):
        return _in_pieces(formula, *operands, out=out)
    result = formula.program.run(operands, lambda callee, *values: _elementwise(callee)(*values))
    shape = np.broadcast_shapes(*map(np.shape, operands)) if len(operands) > 1 else result.shape
    return result if result.shape == shape else np.broadcast_to(result, shape).copy()


@cache
def _elementwise(formula: Formula) -> Callable[..., Array]:
    """Real floats go to the chain, other types to NumPy's loop, and the rest to the reference."""
    function: Any = partial(_call_by_call if formula.numpy is None else _in_pieces, formula)
    for prepare in (_loop_for(formula), chain_of(formula)):
        function = function if prepare is None else Accelerated(prepare, function)
    return function


def cast(array: Array, dtype: np.dtype) -> Job | None:
    return assign(np.empty_like(array, dtype), array) if array.size > SHORTEST_CAST else None


def assign(destination: Array, source: Array) -> Job | None:
    return COPY(source, out=destination)


def sum_of(
    formula: Formula, operands: Sequence[Any], axes: Shape, keepdims: bool, divisor: int, dtype: Any = None
) -> Job | None:
    chain = chain_of(formula)
    return None if chain is None else chain.sum(tuple(operands), axes, keepdims, divisor, dtype)


def check_probabilities(x: Array) -> tuple[()] | None:
    """The reference names a wrong one, if there is any."""
    counting = sum_of(losses.is_improbable, [x], tuple(range(x.ndim)), False, 1, np.dtype(np.float64))
    return () if counting and not counting.run() else None


def _scale(arrays: Sequence[Array], factor: Array) -> tuple[()] | None:
    """Most steps clip nothing, which only the CPU can learn without waiting."""
    return () if factor == 1 else None


sum, update = COPY.sum_of_one, updates.update
