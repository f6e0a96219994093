"""Recurrent layers and attention on the CPU's kernels."""

import math

import numpy as np

from microtorch._kernels.sequences import attention, recurrent
from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.common.sequences import Operands, Settings, State, Trace
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend


def run_steps(
    mode: str, steps: np.ndarray, weight: Array, bias: Array, trace: Trace, state: State, output: Array
) -> tuple[()]:
    if _worth_packing(weight, len(output)):
        bias_row = np.ascontiguousarray(bias)[None]
        recurrent.forward(mode, steps, weight, bias_row, tuple(trace), state, output)
    else:
        Backend.run_steps(CPU, mode, steps, weight, bias, trace, state, output)
    return ()


def run_steps_backward(
    mode: str, steps: np.ndarray, weight: Array, trace: Trace, state: State, grad: Array, slopes: State
) -> tuple[()]:
    if _worth_packing(weight, len(grad)):
        recurrent.backward(mode, steps, weight, tuple(trace), state, np.ascontiguousarray(grad), *slopes)
    else:
        Backend.run_steps_backward(CPU, mode, steps, weight, trace, state, grad, slopes)
    return ()


def attend(operands: Operands, settings: Settings) -> tuple[Array, Array]:
    query, key, value = operands[:3]
    if not attention.supports(query, key, value):
        return Backend.attend(CPU, operands, settings)
    shape = (*operands.batch, query.shape[-2])
    result, statistics = _laid_out_like(query, (*shape, value.shape[-1])), np.empty((*shape, 2), query.dtype)
    attention.attend((*operands, result, statistics), *settings)
    return result, statistics


def attend_backward(
    operands: Operands, settings: Settings, result: Array, statistics: Array, grad: Array, for_mask: bool
) -> tuple[Array, Array, Array, Array]:
    query, key, value = operands[:3]
    if for_mask or not attention.supports(query, key, value):
        return Backend.attend_backward(CPU, operands, settings, result, statistics, grad, for_mask)
    # A task owns one item's gradients. Where items are few, each is cut into parts that have sums of their own.
    batch = result.shape[:-2]
    parts = max(1, min(4 // math.prod(batch), query.shape[-2] // 128))
    query_grad = _laid_out_like(query, batch + query.shape[-2:])
    sums = [_laid_out_like(x, (parts, *batch, *x.shape[-2:])) for x in (key, value)]
    attention.differentiate((*operands, result, statistics), *settings, grad, query_grad, *sums)
    key_grad, value_grad = (x[0] if parts == 1 else x.sum(0) for x in sums)
    return query_grad, key_grad, value_grad, None


def _worth_packing(weight: Array, rows: int) -> bool:
    """Large weights that meet only a few rows are better read where they lie."""
    return recurrent.supports(weight) and (rows > 4 or weight.size < 1 << 18)


def _laid_out_like(array: Array, shape: Shape) -> Array:
    """An empty batch of matrices. If the array's heads lie within its rows, so do these: merging them is then free."""
    heads = 0
    while heads < array.ndim - 2 and 0 < array.strides[-3 - heads] < array.strides[-2]:
        heads += 1
    outer, rank = len(shape) - 2 - heads, len(shape)
    stored = np.empty((*shape[:outer], shape[-2], *shape[outer:-2], shape[-1]), array.dtype)
    return stored.transpose(*range(outer), *range(outer + 1, rank - 1), outer, rank - 1) if heads else stored
