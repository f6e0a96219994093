"""Fused and quantised products on the CPU's kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch._kernels.fused import floats, lowbit
from microtorch._kernels.runtime import get_instruction_set
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.fused import SHORTEST_GROUP, Finish, Grouped, Operand, float_type, integer_group
from microtorch.backends.cpu import CPU


def fused_matmul(src: Operand, weights: Operand, finish: Finish, round_src: bool) -> tuple[Array, Array]:
    if weights.format.is_integer and (round_src or src.format.is_integer):
        if group := integer_group(src, weights, round_src):
            return _multiply_integers(src, weights, finish, round_src, group)
        if round_src:
            src = CPU.round_rows(src, weights.group(-2))
    dtype = float_type(src, weights)
    # The driver widens 16-bit floats itself, as it packs them.
    a = src.codes if src.format.bits == 16 and dtype is np.float32 and not src.scale else CPU.dequantize(src, dtype)
    if weights.format.bits <= 8:
        # Records run along K. Where scales change at every few steps of it, those of the transpose are smaller.
        turned = 0 < weights.group(-2) < min(SHORTEST_GROUP, weights.group(-1) or weights.shape[-1]) or (
            weights.flipped and weights.group(-2) == 1
        )
        weights = weights.mT if turned else weights
        group = weights.group(-2) or max(1, weights.shape[-2])
        return _once(_records, weights, group, False, False).multiply(a, turned, finish)
    if weights.kept is not None:
        return _once(_panels, weights, dtype).multiply(a, finish)
    if a.dtype == weights.codes.dtype and not weights.scale:
        return floats.multiply(a, weights.codes, finish)
    return floats.multiply(a.astype(dtype, copy=False), CPU.dequantize(weights, dtype), finish)


def _multiply_integers(
    src: Operand, weights: Operand, finish: Finish, round_src: bool, group: int
) -> tuple[Array, Array]:
    if round_src:
        records = _once(_records, weights, group, True, False)
        return records.multiply_integers(CPU.dequantize(src, np.float32), None, None, finish)
    codes = src.codes if src.format.bits == 8 else CPU.decode(src, np.int8)
    records = _once(_records, weights, group, True, bool(src.zero) or codes.dtype.kind == "u")
    scale, zero = _by_row(src, src.scale, group, np.float32), _by_row(src, src.zero, group, np.int32)
    return records.multiply_integers(codes, scale, zero, finish)


def spread_over_bytes(x: Array) -> tuple[Array, Array, Array]:
    return lowbit.spread_over_bytes(x)


def _by_row(src: Operand, grouped: Grouped | None, group: int, dtype: Any) -> Array:
    """The source's scales or zero points as one matrix, with a column for each group."""
    if grouped is None:
        return None
    if grouped.values.size == 1:
        return grouped.values.reshape(()).astype(dtype)
    values = CPU.spread(grouped, src.shape, (1, group)).astype(dtype, copy=False)
    rows, groups = src.shape[:-1], values.shape[-1]
    return np.broadcast_to(values, (*rows, groups)).reshape(math.prod(rows), groups)


def _records(x: Operand, group: int, integers: bool, with_sums: bool) -> "lowbit.Records":
    scale, zero = (part and CPU.spread(part, x.shape, (group, 1)) for part in (x.scale, x.zero))
    layout = x.format, x.shape, x.packed_axis, group
    return lowbit.Records(x.codes, *layout, scale, zero, integers, with_sums)


def _panels(x: Operand, dtype: Any) -> "floats.FloatPanels":
    return floats.FloatPanels(CPU.dequantize(x, dtype))


def _once(pack: Callable[..., Any], weights: Operand, *settings: Any) -> Any:
    """Pack weights, unless they are kept and have been packed this way before."""
    if weights.kept is None:
        return pack(weights, *settings)
    key = (get_instruction_set(), weights.flipped, settings)
    if key not in weights.kept:
        weights.kept[key] = pack(weights, *settings)
    return weights.kept[key]
