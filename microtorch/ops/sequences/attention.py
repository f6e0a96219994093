"""Scaled dot-product attention: fused, in memory linear in the lengths, and composed, where the weights are wanted."""

import math
from typing import Any

import numpy as np

from microtorch.backends.common.sequences import AttentionOptions
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import Shape, broadcasts_to, check_floating, check_tensors, narrowed, widened
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import arange
from microtorch.ops.making.sampling import dropout, follows_pytorch, randint
from microtorch.ops.recomputation import Optionals, composed_gradients

OP = "scaled_dot_product_attention"
# Queries are the lanes of the gradient's kernel. So few are faster as plain products, and their scores take little
# memory, once the keys have enough elements to outweigh the further calls.
FEW_QUERIES, MANY_KEYS = 2, 1 << 17

# The second result is each query's statistics, which take no gradient.
_attend = Primitive("Attention", "attend(query, key, value, mask, seeds, options)")
_attend_backward = Primitive(
    "AttentionBackward", "attend_backward(query, key, value, mask, seeds, options, result, statistics, grad, for_mask)"
)
_survival = Primitive("AttentionDropout", "survival(seeds, keys, p, dtype)")


@_attend.gradient("query", "key", "value", "mask")
def _gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seeds: Tensor | None,
    options: AttentionOptions,
    result: tuple[Tensor, Tensor],
    needs: list[bool],
) -> Optionals:
    if not is_grad_enabled():
        return _attend_backward(query, key, value, mask, seeds, options, *result, grad, needs[3])
    return composed_gradients(
        lambda q, k, v, bias: [_composed(q, k, v, bias, seeds, options)], (query, key, value, mask), [grad], needs
    )


def attention_weights(query: Tensor, key: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Return the softmax of the masked scores. A query that sees no key has zeros."""
    scores = (query * scale) @ key.mT
    if mask is not None:
        scores = scores + (where(mask, scores.new_zeros(()), -math.inf) if mask.dtype is dtypes.bool_ else mask)
    if causal:
        rows, columns = (arange(count, device=query.device) for count in scores._shape[-2:])
        scores = where(columns <= rows.unsqueeze(1), scores, -math.inf)
    if mask is None:
        return scores.softmax(-1)
    blind = (scores == -math.inf).all(-1, True)
    return where(blind, 0, where(blind, 0, scores).softmax(-1))


def _composed(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, seeds: Tensor | None, options: AttentionOptions
) -> Tensor:
    weights = attention_weights(widened(query), widened(key), widened(mask), options.causal, options.scale)
    if seeds is not None:
        weights = weights * _survival(seeds, key._shape[-2], options.dropout, weights.dtype._numpy)
    return narrowed(weights @ widened(value), value)


def _batch_of(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> Shape:
    """Check the three operands, and return the result's batch dimensions."""

    def refuse(reason: str) -> RuntimeError:
        return RuntimeError(f"{OP}: {reason}: query {describe(query)}, key {describe(key)}, value {describe(value)}")

    if not query.dtype is key.dtype is value.dtype:
        raise refuse("the dtypes differ")
    if min(query.ndim, key.ndim, value.ndim) < 2 + grouped:
        raise refuse(f"expected {2 + grouped} dimensions or more")
    if query._shape[-1] != key._shape[-1] or key._shape[-2] != value._shape[-2]:
        raise refuse("a key must be as wide as a query, and have one value")
    batch, others = query._shape[:-2], [key._shape[:-2], value._shape[:-2]]
    if batch == others[0] == others[1]:
        return batch
    if grouped:
        if any(not shape[-1] or batch[-1] % shape[-1] for shape in others):
            raise refuse("the heads of key and value must divide those of query")
        others = [(*shape[:-1], 1) for shape in others]
    try:
        return np.broadcast_shapes(batch, *others)
    except ValueError:
        raise refuse("the batch dimensions do not broadcast") from None


def _checked_mask(mask: Tensor, query: Tensor, scores: Shape) -> Tensor:
    check_tensors(OP, attn_mask=mask)
    if mask.dtype not in (dtypes.bool_, dtypes.float32, query.dtype):
        raise RuntimeError(f"{OP}: attn_mask must be bool, float32 or {query.dtype}, got {describe(mask)}")
    if not broadcasts_to(mask, scores):
        raise RuntimeError(f"{OP}: cannot broadcast attn_mask, {describe(mask)}, to the scores' shape {scores}")
    if mask.dtype is dtypes.float32 and query.dtype is dtypes.float64:
        mask = mask.double()
    return mask if mask.ndim > 1 else mask.view(1, mask.numel())


def _in_groups(x: Tensor, heads: int, groups: int) -> Tensor:
    """Give the head dimension two, group and member, so that a head that serves a group broadcasts over it."""
    if x.ndim < 3 or x._shape[-3] in (1, groups):
        return x.unsqueeze(-3)
    *outer, own, rows, columns = x._shape
    if own != heads:  # key and value have different numbers of heads
        x = x.unsqueeze(-3).expand(*outer, own, heads // own, rows, columns)
    return x.reshape(*outer, groups, heads // groups, rows, columns)


@composite("scaled_dot_product_attention")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `dropout(softmax(scale * query @ key.mT + mask)) @ value`, without ever holding all the scores.

    The shapes are `(..., L, E)`, `(..., S, E)` and `(..., S, V)`, and `scale` defaults to `1 / sqrt(E)`. `attn_mask`
    broadcasts to `(..., L, S)`, and is either added or True where a key is seen. `is_causal` also hides from query `i`
    the keys after `i`. A query that sees no key gives zeros. With `enable_gqa`, each head of `key` and `value`
    (dimension -3) serves a group of the query's heads.
    """
    if not (isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)):
        check_tensors(OP, query=query, key=key, value=value)
    check_floating(OP, query)
    batch = _batch_of(query, key, value, bool(enable_gqa))
    if not 0 <= dropout_p <= 1:
        raise RuntimeError(f"{OP}: dropout_p must be between 0 and 1, got {dropout_p}")
    (length, depth), mask, seeds = query._shape[-2:], attn_mask, None
    differentiable = query.requires_grad or key.requires_grad or value.requires_grad
    if mask is not None:
        mask = _checked_mask(mask, query, (*batch, length, key._shape[-2]))
        differentiable |= mask.requires_grad
    scale = (depth or 1) ** -0.5 if scale is None else float(scale)
    if dropout_p and follows_pytorch() and query.is_cpu:  # its mask comes from one stream, for all the weights at once
        if enable_gqa:
            key, value = (x.repeat_interleave(batch[-1] // x._shape[-3], -3) for x in (key, value))
        weights = attention_weights(widened(query), widened(key), widened(mask), bool(is_causal), scale)
        return narrowed(dropout(weights.contiguous(), dropout_p) @ widened(value), value)
    if dropout_p:
        seeds = randint(-(2**31), 2**31, (*batch, length, 1), dtype=dtypes.int32, device=query.device)
    options = AttentionOptions(bool(is_causal), scale, float(dropout_p), differentiable and is_grad_enabled())

    if not enable_gqa or batch[-1] == key._shape[-3] == value._shape[-3]:
        if options.differentiable and length <= FEW_QUERIES and key.numel() >= MANY_KEYS and key.dtype.itemsize > 2:
            return _composed(query, key, value, mask, seeds, options)
        return _attend(query, key, value, mask, seeds, options)[0]
    operands: list[Any] = [query, key, value, mask, seeds]
    operands = [x if x is None else _in_groups(x, batch[-1], key._shape[-3]) for x in operands]
    if length != 1 or is_causal or key._shape[-3] != value._shape[-3]:
        return _attend(*operands, options)[0].flatten(-4, -3)
    # The lone queries of a group become the rows of one matrix, for which its keys are read once.
    operands = [x if x is None or place in (1, 2) else x.transpose(-3, -2) for place, x in enumerate(operands)]
    return _attend(*operands, options)[0].transpose(-3, -2).flatten(-4, -3)
