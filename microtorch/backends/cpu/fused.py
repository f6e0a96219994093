"""Fused and quantised products on the CPU's kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch._kernels.fused import floats, lowbit
from microtorch._kernels.jobs import Job
from microtorch._kernels.products.dense import has_pairs
from microtorch._kernels.runtime import get_instruction_set
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.fused import SHORTEST_GROUP, Coded, Finish, Grouped, float_type, integer_group, plain
from microtorch.backends.cpu import CPU
from microtorch.backends.cpu.elementwise import assign
from microtorch.backends.cpu.staging import Staging


def fused_matmul(src: Coded, weights: Coded, finish: Finish, round_src: bool) -> Job | tuple[Array, Array] | None:
    """Where an operand has to be converted or packed for this call alone, the job cannot be rerun, so it runs now."""
    job, as_given = _prepare(src, weights, finish, round_src)
    return job if as_given or job is None else job.run()


def prepare_ahead(src: Coded, weights: Coded, finish: Finish, round_src: bool) -> Job | None:
    """The job, if it can be run again."""
    job, as_given = _prepare(src, weights, finish, round_src)
    return job if as_given else None


def coded_linear(src: Array, weights: Any, bias: Array, round_src: bool) -> Job | None:
    key = get_instruction_set(), round_src
    if key not in weights.kept:
        group = integer_group(plain(src), weights, True) if round_src else weights.group(-2) or weights.shape[-2]
        weights.kept[key] = _once(_records, weights, group, round_src, False) if group else None
    records = weights.kept[key]
    return None if records is None else records.linear(src, bias)


def _prepare(src: Coded, weights: Coded, finish: Finish, round_src: bool) -> tuple[Job | None, bool]:
    """The job, and whether it reads only the operands' own arrays and weights that are kept."""
    kept, unscaled = weights.kept is not None, not (src.scale or src.zero)
    if weights.format.is_integer and (round_src or src.format.is_integer):
        if group := integer_group(src, weights, round_src):
            job = _multiply_integers(src, weights, finish, round_src, group)
            if round_src:
                return job, kept and unscaled and src.codes.dtype == np.float32
            one_scale = not src.scale or (src.scale.values.size == 1 and src.scale.values.dtype == np.float32)
            return job, kept and src.format.bits == 8 and one_scale and (not src.zero or _is_one_byte(src.zero))
        if round_src:
            src, unscaled = CPU.round_rows(src, weights.group(-2)), False
    dtype = float_type(src, weights)
    # The driver widens 16-bit floats itself, as it packs them.
    a = src.codes if src.format.bits == 16 and dtype is np.float32 and unscaled else CPU.dequantize(src, dtype)
    if weights.format.bits <= 8:
        # Records run along K. Where scales change at every few steps of it, those of the transpose are smaller.
        turned = 0 < weights.group(-2) < min(SHORTEST_GROUP, weights.group(-1) or weights.shape[-1]) or (
            weights.flipped and weights.group(-2) == 1
        )
        weights = weights.mT if turned else weights
        group = weights.group(-2) or max(1, weights.shape[-2])
        return _once(_records, weights, group, False, False).multiply(a, turned, finish), kept and a is src.codes
    if kept:
        exact = a.dtype == weights.codes.dtype and weights.format.name == "bfloat16" and not weights.scale
        in_pairs = dtype is np.float32 and (exact or finish.may_round) and has_pairs()
        return _once(_panels, weights, dtype, in_pairs).multiply(a, finish), a is src.codes
    if a.dtype == weights.codes.dtype and not weights.scale:
        return floats.multiply(a, weights.codes, finish), a is src.codes
    return floats.multiply(a.astype(dtype, copy=False), CPU.dequantize(weights, dtype), finish), False


def _multiply_integers(src: Coded, weights: Coded, finish: Finish, round_src: bool, group: int) -> Job | None:
    if round_src:
        records = _once(_records, weights, group, True, False)
        return records.multiply_integers(CPU.dequantize(src, np.float32), None, None, finish)
    codes = src.codes if src.format.bits == 8 else CPU.decode(src, np.int8)
    records = _once(_records, weights, group, True, bool(src.zero) or codes.dtype.kind == "u")
    staging = Staging()
    scale, zero = _by_row(staging, src, src.scale, group, np.float32), _by_row(staging, src, src.zero, group, np.int32)
    return staging.then(records.multiply_integers(codes, scale, zero, finish))


spread_over_bytes = lowbit.spread_over_bytes


def _is_one_byte(zero: Grouped) -> bool:
    """Such a zero point, as dynamic quantisation gives, is read only when the job runs."""
    return zero.values.size == 1 and zero.values.dtype == np.uint8


def _by_row(staging: Staging, src: Coded, grouped: Grouped | None, group: int, dtype: Any) -> Array:
    """The source's scales or zero points as one matrix, with a column for each group."""
    if grouped is None:
        return None
    if grouped.values.size == 1:
        value = grouped.values.reshape(())
        if not _is_one_byte(grouped):
            return value.astype(dtype, copy=False)
        wide = np.zeros(1, dtype)  # a job copies the byte to its low end, since none widens integers
        staging.add(assign(wide.view(np.uint8)[0, ...], value))
        return wide.reshape(())
    values = CPU.spread(grouped, src.shape, (1, group)).astype(dtype, copy=False)
    rows, groups = src.shape[:-1], values.shape[-1]
    return np.broadcast_to(values, (*rows, groups)).reshape(math.prod(rows), groups)


def _records(x: Coded, group: int, integers: bool, with_sums: bool) -> "lowbit.Records":
    scale, zero = (part and CPU.spread(part, x.shape, (group, 1)) for part in (x.scale, x.zero))
    layout = x.format, x.shape, x.packed_axis, group
    return lowbit.Records(x.codes, *layout, scale, zero, integers, with_sums)


def _panels(x: Coded, dtype: Any, in_pairs: bool) -> "floats.FloatPanels":
    return floats.FloatPanels(CPU.dequantize(x, dtype), in_pairs)


def _once(pack: Callable[..., Any], weights: Coded, *settings: Any) -> Any:
    """Pack weights, unless they are kept and have been packed this way before."""
    if weights.kept is None:
        return pack(weights, *settings)
    key = (get_instruction_set(), weights.flipped, settings)
    if key not in weights.kept:
        weights.kept[key] = pack(weights, *settings)
    return weights.kept[key]
