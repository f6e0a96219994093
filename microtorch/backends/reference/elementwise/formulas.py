"""Formulas in reference form: a call of NumPy's or CuPy's for each opcode."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import deciding
from microtorch.formulas import Formula

NUMBERS = (bool, int, float, complex)
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")


def _is_unsigned(x: Any) -> bool:
    return hasattr(x, "dtype") and x.dtype.kind == "u"


def _call(xp: Any, formula: Formula, *operands: Any) -> Any:
    if formula.numpy is None:
        return formula.program.run(operands, partial(_call, xp))
    if all(type(x) in NUMBERS for x in operands):  # a NumPy scalar would turn float32 into float64
        return _call(np, formula, *map(np.asarray, operands)).item()
    if formula.conditions and type(operands[0]) in NUMBERS:  # CuPy's `where` takes no number there
        operands = xp.full((), operands[0]), *operands[1:]
    if callable(formula.numpy):
        return formula.numpy(xp, *operands)
    package, _, name = formula.numpy.rpartition(".")
    if package:  # SciPy and CuPy's twin of it are slow to import, so that waits for their first use
        xp = import_module(f"{'scipy' if xp.__name__ == 'numpy' else 'cupyx.scipy'}.{package}")
    return getattr(xp, name)(*operands)


def evaluate(xp: Any, formula: Formula, *operands: Any, out: Any = None) -> Any:
    """A formula's values, for operands that are arrays and Python numbers."""
    dtype = deciding(operands)
    if dtype is not None and formula.name != "copy":
        work = dtype if dtype.itemsize > 2 else np.dtype(np.float32)
        operands = tuple(x.astype(work, copy=False) if hasattr(x, "dtype") else x for x in operands)
    elif any(hasattr(x, "dtype") and x.dtype.kind == "c" for x in operands):
        operands = tuple(complex(x) if type(x) in NUMBERS else x for x in operands)  # so that log(-1) is not NaN
    elif formula.name in BITWISE and (sizes := [x.itemsize for x in operands if _is_unsigned(x)]):
        span = 256 ** sizes[0]  # a negative number is a mask, in two's complement
        operands = tuple(x + span if type(x) is int and -span < x < 0 else x for x in operands)
    result = xp.asarray(_call(xp, formula, *operands))
    if out is None and formula.numpy is None and len(operands) > 1:  # its calls need not read every operand
        shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
        result = result if result.shape == shape else xp.broadcast_to(result, shape).copy()
    if out is None:
        return result if dtype is None or formula.is_truth else result.astype(dtype, copy=False)
    out[...] = result
    return out
