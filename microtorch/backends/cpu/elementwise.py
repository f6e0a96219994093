"""Formulas, sums, casts and optimiser steps on the CPU's chain evaluator."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from microtorch._kernels import chains, compiled, updates
from microtorch._kernels.jobs import Accelerated
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array, Shape
from microtorch.formulas import Formula, arithmetic, losses

COPY = chains.Chain(1, (), [], False)
SHORTEST_CAST = 1024  # elements: on fewer, NumPy has finished before a job is prepared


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
    return chains.Chain(len(formula.parameters), constants, steps, formula.is_truth)


def _cast(array: Array, dtype: np.dtype) -> Any:
    return (
        COPY(array, out=np.empty_like(array, dtype))
        if dtype.kind not in "biuc" and array.size > SHORTEST_CAST
        else None
    )


class Chains(Backend):
    def __init__(self, xp: Any, kind: str, index: int | None) -> None:
        super().__init__(xp, kind, index)
        self.cast = Accelerated(_cast, super().cast)  # type: ignore[method-assign]
        self.update = Accelerated(updates.update, super().update)  # type: ignore[method-assign]
        self.sum = Accelerated(COPY.sum_of_one, super().sum)  # type: ignore[method-assign]

    def _elementwise(self, formula: Formula) -> Callable[..., Array]:
        chain, reference = chain_of(formula), super()._elementwise(formula)
        return reference if chain is None else Accelerated(chain, reference)

    def sum_of(
        self, formula: Formula, operands: Sequence[Any], axes: Shape, keepdims: bool, divisor: int, dtype: Any = None
    ) -> Array:
        job = (chain := chain_of(formula)) and chain.sum(tuple(operands), axes, keepdims, divisor, dtype)
        return super().sum_of(formula, operands, axes, keepdims, divisor, dtype) if job is None else job.run()

    def assign(self, destination: Array, source: Array) -> None:
        job = COPY(source, out=destination)
        if job is None or job.run() is None:
            super().assign(destination, source)

    def check_probabilities(self, x: Array) -> None:
        if self.sum_of(losses.is_improbable, [x], tuple(range(x.ndim)), False, 1, np.dtype(np.float64)):
            super().check_probabilities(x)

    def _scale(self, arrays: Sequence[Array], factor: Array) -> None:
        if factor != 1:
            super()._scale(arrays, factor)
