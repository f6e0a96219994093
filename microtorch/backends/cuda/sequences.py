"""Attention and recurrent layers: cuBLAS's products, with one launch between each two."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, narrow
from microtorch.backends.common.sequences import GATE_COUNTS, AttentionOptions, Unrolling
from microtorch.backends.cuda.compiling import FLOAT_TYPES, Kernel, kernel
from microtorch.backends.cuda.launching import blocks_for, stored_as, walk, walk_field
from microtorch.backends.cuda.planning import broadcast_strides
from microtorch.backends.cuda.products import CudaProducts
from microtorch.backends.cuda.reducing import lines_of
from microtorch.backends.reference.sequences.recurrent import steps_of

MOST_SCORES = 1 << 26  # at once, so that memory stays linear in the lengths


@cache
def attention_kernel(dtype: np.dtype) -> Kernel:
    return kernel(f"AttentionWeights<{FLOAT_TYPES[dtype.name]}>", f"9qQ3q{walk_field(1)}2Qd3Q")


@cache
def gates_kernel(name: str, dtype: np.dtype) -> Kernel:
    return kernel(f"{name}<{FLOAT_TYPES[dtype.name]}>", "4q8Q")


def _suits(query: Array, key: Array, value: Array, options: AttentionOptions) -> bool:
    """Keys that no query sees are left to the reference form, which does not read them."""
    return bool(query.size and key.size and value.size) and not (options.causal and key.shape[-2] > query.shape[-2])


def _query_blocks(shape: Shape, keys: int) -> Iterator[slice]:
    step = max(MOST_SCORES // (math.prod(shape[:-1]) * keys), 1)
    return (slice(start, min(start + step, shape[-1])) for start in range(0, shape[-1], step))


class CudaSequences(CudaProducts):
    def _wide(self, x: Array) -> Array:
        """Contiguous too, since cuBLAS takes one batch axis, and each product would otherwise copy it."""
        return x.astype(np.promote_types(x.dtype, np.float32), "C", copy=False)

    def _weights(
        self,
        query: Array,
        key: Array,
        mask: Array,
        seeds: Array,
        options: AttentionOptions,
        shape: Shape,
        rows: slice,
        slopes: Array = None,
        statistics: Array = None,
    ) -> Array:
        """Those of these rows, of all the queries' `shape`. It also turns their gradients into those of the scores."""
        scores = self.matmul(query[..., rows, :], key, False, True, shape[:-1], alpha=options.scale)
        masking: tuple[Any, ...] = 0, 0, 0, 0, b""
        if mask is not None:
            mask = mask if mask.shape[-2] == 1 else mask[..., rows, :]
            *strides, step = broadcast_strides(mask.shape, mask.strides, scores.ndim)
            if (mask_rows := walk(scores.shape[:-1], strides)) is None:  # there are too many axes
                mask = self.xp.broadcast_to(mask, scores.shape).copy()
                mask_rows, step = walk(scores.shape[:-1], mask.strides[:-1]), mask.itemsize
            masking = self.address(mask), stored_as(mask.dtype), mask.dtype.kind == "b", step, mask_rows
        p, seeds = options.dropout, self.dense(seeds)
        dropout = *self.pointers(seeds), min(int(p * 2**32), 2**32 - 1), 1 / (1 - p) if p < 1 else 0
        place = *lines_of(scores.shape, scores.ndim - 1), scores.shape[-2], rows.start, shape[-1], options.causal
        found = attention_kernel(scores.dtype)
        self.run(found, *place, *masking, *dropout, *self.pointers(scores, slopes, statistics))
        return scores

    def attend(
        self, query: Array, key: Array, value: Array, mask: Array, seeds: Array, options: AttentionOptions
    ) -> tuple[Array, Array]:
        if not _suits(query, key, value, options):
            return super().attend(query, key, value, mask, seeds, options)
        like, (query, key, value) = query, map(self._wide, (query, key, value))
        shape = (*np.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2]), query.shape[-2])
        statistics = self.xp.ndarray((*shape, 2), query.dtype) if options.differentiable else None
        parts = [
            self.matmul(self._weights(query, key, mask, seeds, options, shape, rows, None, statistics), value)
            for rows in _query_blocks(shape, key.shape[-2])
        ]
        return narrow(self._joined(parts), like), statistics

    def attend_backward(
        self,
        query: Array,
        key: Array,
        value: Array,
        mask: Array,
        seeds: Array,
        options: AttentionOptions,
        result: Array,
        statistics: Array,
        grad: Array,
        for_mask: bool,
    ) -> tuple[Array, Array, Array, Array]:
        if for_mask or not _suits(query, key, value, options):
            return super().attend_backward(query, key, value, mask, seeds, options, result, statistics, grad, for_mask)
        like, (query, key, value, grad) = query, map(self._wide, (query, key, value, grad))
        groups = np.broadcast_shapes(key.shape[:-2], value.shape[:-2], (1,) * (grad.ndim - 2))
        to_queries, to_key, to_value = [], None, None
        for rows in _query_blocks(grad.shape[:-1], key.shape[-2]):
            slopes = self.matmul(grad[..., rows, :], value, False, True)
            weights = self._weights(query, key, mask, seeds, options, grad.shape[:-1], rows, slopes)
            to_queries.append(self.matmul(slopes, key, alpha=options.scale))
            to_key = self.matmul(slopes, query[..., rows, :], True, False, groups, to_key, options.scale)
            to_value = self.matmul(weights, grad[..., rows, :], True, False, groups, to_value)
        return narrow(self._joined(to_queries), like), narrow(to_key, like), narrow(to_value, like), None

    def _joined(self, blocks: list[Array]) -> Array:
        return blocks[0] if len(blocks) == 1 else self.concatenate(blocks, blocks[0].ndim - 2)

    def _gate(self, name: str, run: Unrolling, hidden: Array, rows: slice, pointers: list[int]) -> None:
        count, width, mode = rows.stop - rows.start, hidden.shape[1], list(GATE_COUNTS).index(run.mode)
        found = gates_kernel(name, hidden.dtype)
        self.run(found, blocks_for(count * width), rows.start, count, mode, width, *pointers)

    def run_steps(
        self, run: Unrolling, weight: Array, bias: Array, all_gates: Array, hidden: Array, cell: Array
    ) -> tuple[Array, ...]:
        shape, dtype, bias = (len(all_gates), weight.shape[1]), weight.dtype, self.dense(bias)
        hidden, cell = self._copied_state(run, weight, hidden, cell)
        output, previous, sums = (self.xp.ndarray(each, dtype) for each in (shape, shape, (len(hidden), len(weight))))
        extra = self.xp.ndarray(shape, dtype) if GATE_COUNTS[run.mode] > 1 else None
        pointers = self.pointers(all_gates, previous, extra, hidden, cell, sums, bias, output)
        for rows, present in steps_of(run, False):
            self.multiply_into(sums, hidden[present], weight, True)
            self._gate("Gates", run, hidden, rows, pointers)
        return output, hidden, cell, all_gates, previous, extra

    def run_steps_backward(
        self,
        run: Unrolling,
        weight: Array,
        all_gates: Array,
        previous: Array,
        extra: Array,
        grad: Array,
        hidden: Array,
        cell: Array,
    ) -> tuple[Array, ...]:
        (hidden, cell), grad = self._copied_state(run, weight, hidden, cell), self.dense(grad)
        slopes = self.xp.empty_like(all_gates)
        hidden_slopes = self.xp.empty_like(slopes) if run.mode == "GRU" else slopes
        pointers = self.pointers(all_gates, previous, extra, hidden, cell, grad, slopes, hidden_slopes)
        for rows, _ in steps_of(run, True):
            self._gate("GatesBackward", run, hidden, rows, pointers)
            self.multiply_into(hidden, hidden_slopes[rows], weight, False, adds=run.mode == "GRU")
        return slopes, hidden_slopes, hidden, cell
