"""Normalisation on the CPU's fused kernels, and statistics that are rescaled only where they must be."""

from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch._kernels.reducing import normalization, ranking, softmax as rows_kernels
from microtorch.backends.common.arrays import Array, Shape, widen
from microtorch.backends.common.reducing import Deviations, Grouping
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend

SHORTEST_RUN = 4  # the kernels' vectors lie along a run, and below this most of their lanes are idle


def _is_in_range(found: Deviations, axes: Shape) -> bool:
    """Whether no square overflowed, and none that underflowed would have counted."""
    limits, squares = np.finfo(found.squares.dtype), found.squares
    least = limits.tiny / limits.eps * (found.values.size // squares.size)
    if not squares.max() < np.inf:
        return False
    if squares.min() >= least:
        return True
    small_groups = np.moveaxis(found.values, axes, range(-len(axes), 0))[(squares < least).squeeze(axes)]
    return not small_groups.any()  # groups of zeros are common, and exact


def deviations(x: Array, axes: Shape, centred: Shape | None, least: float = 0) -> Deviations:
    # Rescaling takes three more passes. A GPU would have to stop to learn that it can do without them.
    plain = CPU._deviations_of_scaled(x, np.ones((), x.dtype), axes, centred)
    return plain if not x.size or _is_in_range(plain, axes) else Backend.deviations(CPU, x, axes, centred, least)


def normalize(x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, Array, Array]:
    found = _run_kernel(normalization.forward, [x], [weight, bias], grouping)
    return Backend.normalize(CPU, x, weight, bias, grouping) if found is None else found


def normalize_backward(grad: Array, x: Array, weight: Array, grouping: Grouping) -> tuple[Array, Array, Array]:
    found = _run_kernel(normalization.backward, [grad, x], [weight], grouping)
    if found is None:
        return Backend.normalize_backward(CPU, grad, x, weight, grouping)
    slope, parts = found
    return slope, CPU.sum(parts[0], (0,), False), CPU.sum(parts[1], (0,), False)


def _run_kernel(kernel: Callable[..., Any], data: list[Array], affine: list[Array], grouping: Grouping) -> Any:
    """The kernel's results, or None if it does not apply. Where a batch's runs are short, its samples serve."""
    samples, _, _, run = grouping.shape
    turned = grouping.across and run < SHORTEST_RUN
    if not data[0].size or (samples if turned else run) < SHORTEST_RUN:
        return None
    data = [CPU.contiguous_copy(array.swapaxes(0, 3)) for array in data] if turned else data
    found = kernel(*data, *affine, grouping.across, grouping.centred, grouping.eps)
    return (CPU.contiguous_copy(found[0].swapaxes(0, 3)), *found[1:]) if found and turned else found


def softmax(x: Array, axis: int, log: bool) -> Array:
    return rows_kernels.softmax(x, log) if rows_kernels.supports(x, axis) else Backend.softmax(CPU, x, axis, log)


def softmax_backward(grad: Array, result: Array, axis: int, log: bool) -> Array:
    if rows_kernels.supports(result, axis):
        return rows_kernels.softmax(result, log, grad)
    return Backend.softmax_backward(CPU, grad, result, axis, log)


def cross_entropy(logits: Array, labels: Array, ignore_index: int, mean: bool) -> tuple[Array, Array]:
    if rows_kernels.supports(logits, 1) or rows_kernels.supports(logits := widen(logits), 1):
        return rows_kernels.cross_entropy(logits, labels, ignore_index, mean)
    return Backend.cross_entropy(CPU, logits, labels, ignore_index, mean)


def top(x: Array, axis: int, k: int, largest: bool) -> Array:
    if x.dtype.char not in "fd" or not 0 < k <= ranking.MOST_KEPT or not x.size:
        return Backend.top(CPU, x, axis, k, largest)
    rows = np.ascontiguousarray(x.swapaxes(axis, -1))
    chosen = ranking.top(rows.reshape(-1, rows.shape[-1]), k, largest)
    return np.ascontiguousarray(chosen.reshape(*rows.shape[:-1], k).swapaxes(axis, -1))
