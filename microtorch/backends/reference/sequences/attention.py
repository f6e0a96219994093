"""Scaled dot-product attention in reference form, a block of queries at a time."""

import math
from collections.abc import Iterator

import numpy as np

from microtorch.backends.common.arrays import Array, narrow, widen
from microtorch.backends.common.sequences import AttentionOptions
from microtorch.backends.reference.products.dense import Products

QUERY_BLOCK = 128  # queries at once: enough for efficient products, and few enough that their scores take little memory


class Attention(Products):
    def attend(
        self, query: Array, key: Array, value: Array, mask: Array, seeds: Array, options: AttentionOptions
    ) -> tuple[Array, Array]:
        """Return the result and, if it is to be differentiable, the two statistics that give a query's weights.

        The operands are batches of matrices, which broadcast. `seeds` has an int32 for each query of the whole batch.
        A weight is `exp(score - shift) * scale`. A query that sees no key has a scale of zero.
        """
        xp, like, (query, key, value) = self.xp, query, map(widen, (query, key, value))
        shape = (*np.broadcast_shapes(*[x.shape[:-2] for x in (query, key, value)]), query.shape[-2])
        result, statistics = xp.zeros((*shape, value.shape[-1]), query.dtype), xp.zeros((*shape, 2), query.dtype)
        for rows, keys, scores in self._score_blocks(query, key, mask, options):
            shift = scores.max(-1, keepdims=True)
            shift = xp.where(shift == -math.inf, 0, shift)
            weights = xp.exp(scores - shift)
            total = weights.sum(-1, keepdims=True)
            scale = xp.where(total == 0, total, 1 / total)
            if seeds is not None:
                weights = weights * self.survival(seeds[rows], scores.shape[-1], options.dropout, query.dtype)
            result[rows] = self.matmul(weights, value[keys]) * scale
            statistics[rows] = xp.concatenate([shift, scale], -1)
        return narrow(result, like), statistics if options.differentiable else None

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
        """Return the gradients of the query, key, value and if asked the mask. Broadcast axes may be left to sum."""
        xp, like, (query, key, value, result, grad) = self.xp, query, map(widen, (query, key, value, result, grad))
        groups = np.broadcast_shapes(key.shape[:-2], value.shape[:-2], (1,) * (grad.ndim - 2))
        query_grad = xp.zeros(grad.shape[:-2] + query.shape[-2:], query.dtype)
        key_grad, value_grad = (xp.zeros(groups + x.shape[-2:], x.dtype) for x in (key, value))
        mask_grad = xp.zeros(mask.shape, query.dtype) if for_mask else None
        for rows, keys, scores in self._score_blocks(query, key, mask, options):
            weights = xp.exp(scores - statistics[rows][..., :1]) * statistics[rows][..., 1:]
            survival = 1 if seeds is None else self.survival(seeds[rows], scores.shape[-1], options.dropout, key.dtype)
            slopes = self.matmul(grad[rows], value[keys], False, True) * survival
            slopes = weights * (slopes - (grad[rows] * result[rows]).sum(-1, keepdims=True))
            query_grad[rows] = self.matmul(slopes, key[keys], alpha=options.scale)
            key_grad[keys] += self.matmul(slopes, query[rows], True, batch=groups, alpha=options.scale)
            value_grad[keys] += self.matmul(weights * survival, grad[rows], True, batch=groups)
            if for_mask:
                block = _block_of(mask_grad, rows, keys)
                block += self._sum_to(slopes, block.shape)
        return narrow(query_grad, like), narrow(key_grad, like), narrow(value_grad, like), mask_grad

    def survival(self, seeds: Array, keys: int, dropout: float, dtype: np.dtype) -> Array:
        """Dropout's factor for each query and key. It is a hash, so that it need not be kept for the gradient."""
        x = seeds.astype(np.uint32) + self.xp.arange(keys, dtype=np.uint32) * np.uint32(0x9E3779B9)
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ x >> np.uint32(shift)) * np.uint32(multiplier)
        kept = x >= np.uint32(min(int(dropout * 2**32), 2**32 - 1))
        return kept.astype(dtype) * (1 / (1 - dropout) if dropout < 1 else 0)

    def _score_blocks(
        self, query: Array, key: Array, mask: Array, options: AttentionOptions
    ) -> Iterator[tuple[tuple, tuple, Array]]:
        """Yield the index of a block of queries, the index of the keys that it sees, and their masked scores."""
        xp = self.xp
        for start in range(0, query.shape[-2] if key.shape[-2] else 0, QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, query.shape[-2])
            rows, keys = np.s_[..., start:stop, :], np.s_[..., : stop if options.causal else None, :]
            scores = self.matmul(query[rows], key[keys], False, True, alpha=options.scale)
            if mask is not None:
                bias = widen(_block_of(mask, rows, keys))
                scores = scores + (xp.where(bias, 0, -math.inf).astype(key.dtype) if bias.dtype == bool else bias)
            if options.causal:
                scores = xp.where(xp.arange(scores.shape[-1]) <= xp.arange(start, stop)[:, None], scores, -math.inf)
            yield rows, keys, scores


def _block_of(mask: Array, rows: tuple, keys: tuple) -> Array:
    return (mask if mask.shape[-2] == 1 else mask[rows])[..., keys[1]]
