"""Multi-head attention."""

import math
from typing import Any

from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.tensor import Tensor, describe
from microtorch.nn import init
from microtorch.nn.modules.linear import Linear
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import Parameter
from microtorch.ops.arguments import check_tensors
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import empty
from microtorch.ops.making.sampling import dropout, follows_pytorch
from microtorch.ops.moving.joining import cat
from microtorch.ops.moving.mutation import is_differentiated
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.products import linear
from microtorch.ops.sequences.attention import attention_weights, scaled_dot_product_attention

__all__ = ["MultiheadAttention"]

SEPARATE_WEIGHTS = ("q_proj_weight", "k_proj_weight", "v_proj_weight")


def _as_bias(name: str, mask: Tensor, like: Tensor) -> Tensor:
    """What a mask adds to the scores. Here True hides a key."""
    if mask.dtype is dtypes.bool_:
        return where(mask, -math.inf, like.new_zeros(()))
    if not mask.dtype.is_floating_point:
        raise AssertionError(f"MultiheadAttention: {name} must be bool or floating-point, got {describe(mask)}")
    return mask.to(like.dtype)


def is_causal_mask(mask: Tensor | None) -> bool:
    """Whether a mask only hides later keys, so that it need not be read, nor the hidden scores computed."""
    if mask is None or mask.ndim != 2 or mask._batch is not None or is_differentiated(mask):
        return False
    return mask.equal(mask.new_full(mask.shape, -math.inf if mask.dtype.is_floating_point else True).triu(1))


class MultiheadAttention(Module):
    """Attention in `num_heads` heads, each on its own projection of the query, key and value. `out_proj` mixes them.

    `add_bias_kv` appends a learned key and value to every sequence, and `add_zero_attn` a zero one.
    """

    in_proj_weight: Parameter | None
    in_proj_bias: Parameter | None
    bias_k: Parameter | None
    bias_v: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        if embed_dim <= 0 or num_heads <= 0:
            raise ValueError(f"MultiheadAttention: sizes must be positive, got {embed_dim=} and {num_heads=}")
        if embed_dim % num_heads:
            raise AssertionError(f"MultiheadAttention: {embed_dim=} must be divisible by {num_heads=}")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def add(name: str, present: bool, *shape: int) -> None:
            self.register_parameter(name, Parameter(empty(shape, device=device, dtype=dtype)) if present else None)

        joined = self.kdim == self.vdim == embed_dim
        add("in_proj_weight", joined, 3 * embed_dim, embed_dim)
        for name, size in zip(SEPARATE_WEIGHTS, (embed_dim, self.kdim, self.vdim)):
            add(name, not joined, embed_dim, size)
        add("in_proj_bias", bias, 3 * embed_dim)
        add("bias_k", add_bias_kv, 1, 1, embed_dim)
        add("bias_v", add_bias_kv, 1, 1, embed_dim)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for fill, parameters in (
            (init.xavier_uniform_, [getattr(self, name) for name in ("in_proj_weight", *SEPARATE_WEIGHTS)]),
            (init.zeros_, [self.in_proj_bias, self.out_proj.bias]),
            (init.xavier_normal_, [self.bias_k, self.bias_v]),
        ):
            for parameter in parameters:
                if parameter is not None:
                    fill(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the result and the weights. Without `need_weights` those are None, and memory is linear in the length.

        Inputs are `(length, batch, width)`, with the first two swapped if `batch_first`, or `(length, width)`.
        `attn_mask` is `(L, S)` or `(batch * num_heads, L, S)`, and `key_padding_mask` is `(batch, S)`. Each is added
        to the scores, or is True where a key is hidden. `is_causal` promises that `attn_mask` is the causal mask.
        """
        axis = int(self.batch_first and query.ndim == 3)  # of the length
        self._check_inputs(query, key, value, axis)
        if is_causal and attn_mask is None:
            raise RuntimeError("MultiheadAttention: is_causal is a hint about attn_mask, which must be given too")
        q, k, v = (self._heads(x, axis) for x in self._projections(query, key, value))
        keys = k._shape[-2]
        masks = self._masks(attn_mask, key_padding_mask, q, keys)
        if self.bias_k is not None and self.bias_v is not None:
            k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if self.add_zero_attn:
            k, v = pad(k, (0, 0, 0, 1)), pad(v, (0, 0, 0, 1))
        added = k._shape[-2] - keys
        trusted = key_padding_mask is None and not need_weights  # elsewhere PyTorch reads the mask despite the hint
        causal, mask = bool(is_causal) and not added and (trusted or is_causal_mask(attn_mask)), None
        if causal:
            del masks["attn_mask"]
        for name, given in masks.items():
            mask = _as_bias(name, given, q) if mask is None else mask + _as_bias(name, given, q)
        if mask is not None and added:
            mask = pad(mask, (0, added))

        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = dropout(attention_weights(q, k, mask, causal, self.head_dim**-0.5), p)
            mixed, weights = weights @ v, weights.mean(-3) if average_attn_weights else weights
        else:
            mixed = scaled_dot_product_attention(q, k, v, mask, p, causal)
        if query.ndim == 3 and axis and self.training and follows_pytorch():
            # PyTorch's result has its steps outermost in memory, and a later dropout draws in that order.
            return self.out_proj(mixed.permute(2, 0, 1, 3).flatten(-2)).transpose(0, 1), weights
        merged = mixed.permute(2, 0, 1, 3) if query.ndim == 3 and not axis else mixed.transpose(-3, -2)
        return self.out_proj(merged.flatten(-2)), weights

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor, axis: int) -> None:
        if (
            not 2 <= query.ndim == key.ndim == value.ndim <= 3
            or [x._shape[-1] for x in (query, key, value)] != [self.embed_dim, self.kdim, self.vdim]
            or key._shape[:-1] != value._shape[:-1]
            or (query.ndim == 3 and query._shape[1 - axis] != key._shape[1 - axis])
        ):
            raise AssertionError(
                f"MultiheadAttention: expected one batch of widths {self.embed_dim}, {self.kdim} and {self.vdim}, with "
                f"a value for each key; got query {describe(query)}, key {describe(key)} and value {describe(value)}"
            )

    def _projections(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        joined, bias = self.in_proj_weight, self.in_proj_bias
        if joined is not None and query is key is value:
            return list(linear(query, joined, bias).chunk(3, -1))
        weights = [getattr(self, name) for name in SEPARATE_WEIGHTS] if joined is None else joined.chunk(3)
        return list(map(linear, (query, key, value), weights, [None] * 3 if bias is None else bias.chunk(3)))

    def _heads(self, x: Tensor, axis: int) -> Tensor:
        """A view of shape `(batch, num_heads, length, head_dim)`. Unbatched input has no first dimension."""
        x = x.view(*x._shape[:-1], self.num_heads, self.head_dim)
        return x.permute(1, 2, 0, 3) if x.ndim == 4 and not axis else x.transpose(-3, -2)

    def _extended(self, heads: Tensor, learned: Tensor) -> Tensor:
        return cat([heads, learned.view(self.num_heads, 1, -1).expand(*heads._shape[:-2], 1, -1)], -2)

    def _masks(self, attn_mask: Tensor | None, padding: Tensor | None, q: Tensor, keys: int) -> dict[str, Tensor]:
        """The masks that were given, in shapes that broadcast to the scores'."""
        masks, (*batch, heads, length, _) = {}, q._shape
        if attn_mask is not None:
            shapes = (length, keys), (math.prod(batch) * heads, length, keys)
            if attn_mask._shape not in shapes:
                raise RuntimeError(f"MultiheadAttention: expected attn_mask in {shapes}, got {describe(attn_mask)}")
            masks["attn_mask"] = attn_mask if attn_mask.ndim == 2 else attn_mask.reshape(*batch, heads, length, keys)
        if padding is not None:
            if padding._shape != (*batch, keys):
                raise AssertionError(
                    f"MultiheadAttention: expected key_padding_mask of shape {(*batch, keys)}, got {describe(padding)}"
                )
            masks["key_padding_mask"] = padding.reshape(*batch, 1, 1, keys)
        return masks


class _BorrowedAttention(MultiheadAttention):
    """The layer, over weights that it does not own. `static` has the keys and values that are projected already."""

    static: tuple[Tensor | None, ...]

    def __init__(self, **members: Any) -> None:
        vars(self).update(members)

    def _projections(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        return [
            x if heads is None else heads.transpose(0, 1).reshape(-1, *x._shape[1:])
            for x, heads in zip(super()._projections(query, key, value), self.static)
        ]


def multi_head_attention_forward(
    query: Tensor, key: Tensor, value: Tensor, embed_dim_to_check: int, num_heads: int, in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None, bias_k: Tensor | None, bias_v: Tensor | None, add_zero_attn: bool, dropout_p: float,
    out_proj_weight: Tensor, out_proj_bias: Tensor | None, training: bool = True,
    key_padding_mask: Tensor | None = None, need_weights: bool = True, attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False, q_proj_weight: Tensor | None = None, k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None, static_k: Tensor | None = None, static_v: Tensor | None = None,
    average_attn_weights: bool = True, is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    """`MultiheadAttention` as a function of its weights, for inputs of `(length, [batch,] width)`."""
    check_tensors("multi_head_attention_forward", query=query, key=key, value=value)
    if num_heads < 1 or embed_dim_to_check % num_heads:
        raise AssertionError(
            f"multi_head_attention_forward: {embed_dim_to_check} does not divide into {num_heads} heads"
        )
    layer = _BorrowedAttention(
        embed_dim=embed_dim_to_check, kdim=key.size(-1), vdim=value.size(-1), num_heads=num_heads, batch_first=False,
        head_dim=embed_dim_to_check // num_heads, dropout=dropout_p, training=training, add_zero_attn=add_zero_attn,
        in_proj_weight=None if use_separate_proj_weight else in_proj_weight, in_proj_bias=in_proj_bias,
        q_proj_weight=q_proj_weight, k_proj_weight=k_proj_weight, v_proj_weight=v_proj_weight, bias_k=bias_k,
        bias_v=bias_v, out_proj=lambda x: linear(x, out_proj_weight, out_proj_bias), static=(None, static_k, static_v),
    )  # fmt: skip
    return layer.forward(query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
