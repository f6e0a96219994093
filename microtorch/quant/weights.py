"""Choosing scales and zero points for a tensor, and rounding it."""

import operator

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.fused import FORMATS, Format
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.fused.operands import QuantizedTensor, TypeLike, codes_of, name_of

FLOAT32 = FORMATS["float32"]
BLOCK = 1 << 16  # elements rounded at a time, which bounds the temporaries and keeps them in cache


def low_bit_format(op: str, dtype: TypeLike) -> Format:
    choices = {name: form for name, form in FORMATS.items() if form.bits <= 8}
    name = name_of(dtype)
    if name not in choices:
        raise ValueError(f"{op}: dtype is {dtype!r}, not one of {', '.join(choices)}")
    return choices[name]


def group_length(op: str, group_size: int | None, columns: int) -> int:
    if group_size is not None and operator.index(group_size) < 1:
        raise ValueError(f"{op}: group_size must be positive or None, got {group_size}")
    return max(1, columns if group_size is None else min(int(group_size), columns))


def _round_rows(backend: Backend, rows: Array, form: Format, group: int) -> tuple[Array, Array, Array]:
    """Codes, scales and zero points. A group's range takes in zero, so that zero is exact and no range is empty."""
    xp, (count, columns) = backend.xp, rows.shape
    groups = -(-columns // group)
    x = xp.zeros((count, groups * group), np.float64)
    x[:, :columns] = rows
    x = x.reshape(count, groups, group)
    low, high = xp.minimum(x.min(-1, keepdims=True), 0), xp.maximum(x.max(-1, keepdims=True), 0)
    span = high - low if form.lowest == 0 else xp.maximum(high, -low)
    most = FLOAT32.highest / form.highest * (1 - 2**-23)  # any more, and the largest code would stand for infinity
    scale = xp.where(span > 0, xp.clip(span / form.highest, FLOAT32.least_binade, most), 1).astype(np.float32)
    zero = xp.minimum(xp.rint(-low / scale), form.highest) if form.lowest == 0 else xp.zeros_like(low)
    x = xp.clip(x / scale + zero, -form.highest, form.highest).reshape(count, groups * group)[:, :columns]
    return codes_of(backend, x, form), scale[..., 0], zero[..., 0].astype(np.uint8)


def _round(backend: Backend, weight: Array, form: Format, group: int) -> tuple[Array, ...]:
    *batch, columns = weight.shape
    rows = weight.reshape(int(np.prod(batch)), columns)
    step = max(1, BLOCK // max(1, columns))
    blocks = [_round_rows(backend, rows[i : i + step], form, group) for i in range(0, max(1, len(rows)), step)]
    return tuple(backend.xp.concatenate(parts).reshape(*batch, parts[0].shape[1]) for parts in zip(*blocks))


def _is_in_range(backend: Backend, x: Array) -> bool:
    return not x.size or all(abs(float(extreme)) <= FLOAT32.highest for extreme in (x.min(), x.max()))


_rounded = Primitive("Quantize", _round, labelled=True)
_fits = Primitive("FitsFloat32", _is_in_range, labelled=True, inspects=True, opaque=True)


def quantize_as(op: str, weight: Tensor, dtype: TypeLike, group_size: int | None) -> QuantizedTensor:
    form = low_bit_format(op, dtype)
    if not isinstance(weight, Tensor):
        raise TypeError(f"{op}: expected a Tensor, not {type_name(weight)}")
    if not weight.dtype.is_floating_point or not weight.ndim or weight.layout is not layout.strided:
        raise ValueError(f"{op}: expected a dense floating-point tensor with one axis or more, got {describe(weight)}")
    group = group_length(op, group_size, weight.shape[-1])
    if not _fits(op, weight):
        raise ValueError(f"{op}: {describe(weight)} holds NaN, an infinity, or a number too large for float32")
    data, scale, zero = _rounded(op, weight, form, group)
    zero_point = zero if form.lowest == 0 else None
    return QuantizedTensor(data, scale, zero_point, dtype=form.name, shape=weight.shape, group_size=group)


def quantize(weight: Tensor, dtype: TypeLike, group_size: int | None = None) -> QuantizedTensor:
    """Round a tensor to 8 or 4 bits, with a float32 scale for each `group_size` elements of its last axis.

    By default a group is a whole row. `dtype` is "int8", "uint8", "int4", "uint4", "float8_e4m3fn", "float8_e5m2",
    "float4_e2m1" or "float4_e3m0". The unsigned types have zero points; the others are symmetric about zero.
    """
    return quantize_as("quantize", weight, dtype, group_size)


_straight_through = Primitive("FakeQuantize", lambda backend, x, rounded: rounded.astype(x.dtype), x=lambda grad: grad)


def fake_quantize(input: Tensor, dtype: TypeLike, group_size: int | None = None) -> Tensor:
    """Return `quantize(input, dtype, group_size).dequantize()` in the input's dtype, with the identity's gradient."""
    return _straight_through(input, quantize_as("fake_quantize", input, dtype, group_size).dequantize())
