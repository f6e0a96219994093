"""Exporting any formula: by its own emitter where it has one, and otherwise call by call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from microtorch.core import dtypes
from microtorch.core.seam import OPERATIONS
from microtorch.formulas import Formula
from microtorch.onnx.building import Builder
from microtorch.onnx.emitters import EMITTERS, emitter
from microtorch.onnx.tracing import Wire
from microtorch.ops.elementwise.primitives import SUMS, key_of


def _can_emit(formula: Formula) -> bool:
    if key_of(formula) in EMITTERS:
        return True
    return formula.numpy is None and all(_can_emit(callee) for callee, _ in formula.program.calls)


def _named(g: Builder, name: str, dtype: dtypes.dtype) -> Wire:
    """A value in the midst of a formula. The trace's own are numbered from zero."""
    g.names[number := -1 - len(g.names)] = name
    return Wire(number, dtype, ())


def _call(g: Builder, dtype: dtypes.dtype, formula: Formula, *operands: Any) -> Wire:
    if key_of(formula) not in EMITTERS:
        return formula.program.run(operands, partial(_call, g, dtype))
    if not any(isinstance(x, Wire) for x in operands):
        operands = (_named(g, g.operand(operands[0], dtype), dtype), *operands[1:])
    result = Wire(0, dtypes.bool_ if formula.is_truth else dtype, ())
    return _named(g, EMITTERS[key_of(formula)](g, result, *operands), result.dtype)


def _values(g: Builder, formula: Formula, dtype: dtypes.dtype, operands: tuple[Any, ...]) -> Wire:
    """A formula's values, for a result of this dtype. As in our kernels, 16-bit floats are computed in float32."""
    kinds = {x.dtype for x in operands[formula.conditions :] if isinstance(x, Wire)}
    if len(kinds) == 1 and (key_of(formula) in EMITTERS or dtype.itemsize > 2 or not dtype.is_floating_point):
        return _call(g, kinds.pop(), formula, *operands)
    wide = [
        _named(g, g.cast(x, dtypes.float32), dtypes.float32) if isinstance(x, Wire) and x.dtype.itemsize == 2 else x
        for x in operands
    ]
    return _call(g, dtypes.float32, formula, *wide)


def _emit(formula: Formula, g: Builder, y: Wire, *operands: Any) -> str:
    return g.cast(_values(g, formula, y.dtype, operands), y.dtype)


def _emit_sum(formula: Formula, g: Builder, y: Wire, axes: Any, keep: bool, divisor: Any, *operands: Any) -> str:
    values = _values(g, formula, y.dtype, operands)
    total = g.reduce("ReduceSum", values, axes, keep)
    return g.cast(total if divisor == 1 else g.add("Div", total, g.operand(divisor, values.dtype)), y.dtype)


@emitter("ActivatedGemm")
def _activated(g: Builder, y: Wire, *arguments: Any) -> str:
    *of_gemm, activation = arguments
    return _emit(activation, g, y, _named(g, EMITTERS["Gemm"](g, y, *of_gemm, None), y.dtype))


def emitter_for(key: str) -> Callable[..., Any] | None:
    """How to write the primitive of this key, if there is a way."""
    summed = next((formula for formula, primitive in SUMS.items() if primitive.key == key), None)
    formula = summed or getattr(OPERATIONS.get(key), "formula", None)
    if formula is None or not _can_emit(formula):
        return EMITTERS.get(key)
    return partial(_emit_sum if summed else _emit, formula)
