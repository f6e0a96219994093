"""Scaled dot-product attention in reference form, a block of queries at a time."""

import math
from collections.abc import Iterator

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sequences import Operands, Settings
from microtorch.backends.reference.products.dense import Products

QUERY_BLOCK = 128


class Attention(Products):
    def attend(self, operands: Operands, settings: Settings) -> tuple[Array, Array]:
        """Return the result and, for each query, the two statistics that give its weights from its scores.

        A weight is `exp(score - shift) * scale`. A query that sees no key has a scale of zero.
        """
        xp, (query, _, value, _, seeds) = self.xp, operands
        shape = (*operands.batch, query.shape[-2])
        result, statistics = xp.zeros((*shape, value.shape[-1]), query.dtype), xp.zeros((*shape, 2), query.dtype)
        for rows, keys, scores in self._score_blocks(operands, settings):
            shift = scores.max(-1, keepdims=True)
            shift = xp.where(shift == -math.inf, 0, shift)
            weights = xp.exp(scores - shift)
            total = weights.sum(-1, keepdims=True)
            scale = xp.where(total == 0, total, 1 / total)
            if seeds is not None:
                weights = weights * self.survival(seeds[rows], scores.shape[-1], settings.dropout, query.dtype)
            result[rows] = self.matmul(weights, value[keys]) * scale
            statistics[rows] = xp.concatenate([shift, scale], -1)
        return result, statistics

    def attend_backward(
        self, operands: Operands, settings: Settings, result: Array, statistics: Array, grad: Array, for_mask: bool
    ) -> tuple[Array, Array, Array, Array]:
        """Return the gradients of the query, key and value, each for the whole batch, and if asked the mask's."""
        xp, (query, key, value, mask, seeds) = self.xp, operands
        query_grad, key_grad, value_grad = (xp.zeros(grad.shape[:-2] + x.shape[-2:], x.dtype) for x in operands[:3])
        mask_grad = xp.zeros(mask.shape, mask.dtype) if for_mask else None
        for rows, keys, scores in self._score_blocks(operands, settings):
            weights = xp.exp(scores - statistics[rows][..., :1]) * statistics[rows][..., 1:]
            survival = 1 if seeds is None else self.survival(seeds[rows], scores.shape[-1], settings.dropout, key.dtype)
            slopes = self.matmul(grad[rows], value[keys], False, True) * survival
            slopes = weights * (slopes - (grad[rows] * result[rows]).sum(-1, keepdims=True))
            query_grad[rows] = self.matmul(slopes, key[keys], alpha=settings.scale)
            key_grad[keys] += self.matmul(slopes, query[rows], True, alpha=settings.scale)
            value_grad[keys] += self.matmul(weights * survival, grad[rows], True)
            if for_mask:
                block = _block_of(mask_grad, rows, keys)
                block += self._sum_to(slopes, block.shape)
        return query_grad, key_grad, value_grad, mask_grad

    def survival(self, seeds: Array, keys: int, dropout: float, dtype: np.dtype) -> Array:
        """Dropout's factor for each query and key. It is a hash, so that it need not be kept for the gradient."""
        x = seeds.astype(np.uint32) + self.xp.arange(keys, dtype=np.uint32) * np.uint32(0x9E3779B9)
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            x = (x ^ x >> np.uint32(shift)) * np.uint32(multiplier)
        kept = x >= np.uint32(min(int(dropout * 2**32), 2**32 - 1))
        return kept.astype(dtype) * (1 / (1 - dropout) if dropout < 1 else 0)

    def _score_blocks(self, operands: Operands, settings: Settings) -> Iterator[tuple[tuple, tuple, Array]]:
        """Yield the index of a block of queries, the index of the keys that it sees, and their masked scores."""
        xp, (query, key, _, mask, _) = self.xp, operands
        for start in range(0, query.shape[-2] if key.shape[-2] else 0, QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, query.shape[-2])
            rows, keys = np.s_[..., start:stop, :], np.s_[..., : stop if settings.causal else None, :]
            scores = self.matmul(query[rows], key[keys], False, True, alpha=settings.scale)
            if mask is not None:
                bias = _block_of(mask, rows, keys)
                scores = scores + (xp.where(bias, 0, -math.inf).astype(key.dtype) if bias.dtype == bool else bias)
            if settings.causal:
                scores = xp.where(xp.arange(scores.shape[-1]) <= xp.arange(start, stop)[:, None], scores, -math.inf)
            yield rows, keys, scores


def _block_of(mask: Array, rows: tuple, keys: tuple) -> Array:
    return (mask if mask.shape[-2] == 1 else mask[rows])[..., keys[1]]
