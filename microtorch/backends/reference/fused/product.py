"""Fused products in reference form: composed of whole-array steps, in the order and precision of the kernels."""

import math
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.fused import (
    FORMATS,
    Coded,
    Finish,
    Grouped,
    float_type,
    integer_group,
    plain,
)
from microtorch.backends.reference.fused.formats import Formats
from microtorch.backends.reference.products.dense import Products
from microtorch.formulas import arithmetic

DROPOUT, ROUNDING = 1, 2  # streams of random numbers


def _advance(state: Any, count: Array) -> Array:
    """Output number `count` of the generator SplitMix64."""
    state = state + count * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ state >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ state >> 27) * np.uint64(0x94D049BB133111EB)
    return state ^ state >> 31


def _scramble(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


class FusedProducts(Formats, Products):
    def fused_matmul(self, src: Coded, weights: Coded, finish: Finish, round_src: bool) -> tuple[Array, Array]:
        """The finished product, and its dropout mask or None. With `round_src`, the source is first made int8."""
        integers = weights.format.is_integer and (round_src or src.format.is_integer)
        group = integer_group(src, weights, round_src) if integers else 0
        if round_src:
            src = self.round_rows(src, weights.group(-2))
        if group:
            return self._finish(self._sum_integers(src, weights, group), finish)
        dtype = float_type(src, weights)
        return self._finish(self.matmul(self.dequantize(src, dtype), self.dequantize(weights, dtype)), finish)

    def coded_linear(self, src: Array, weights: Coded, bias: Array, round_src: bool) -> Array:
        """`fused_matmul` in float32, with no more than a bias, by a matrix of 8 or 4 bits that is kept."""
        steps = [] if bias is None else [(arithmetic.add, 0, 0)]
        finish = Finish((*src.shape[:-1], weights.shape[-1]), FORMATS["float32"], steps, [bias] * len(steps))
        return self.fused_matmul(plain(src), weights, finish, round_src)[0]

    def round_rows(self, x: Coded, group: int) -> Coded:
        """Round to [-127, 127], with a scale for each group of a row. It is NaN for a group that is not finite."""
        xp, values, k = self.xp, self.dequantize(x, np.float32), x.shape[-1]
        length = group or max(1, k)
        sizes = xp.zeros((*x.shape[:-1], max(1, -(-k // length)) * length), np.float32)
        sizes[..., :k] = abs(values)
        size = sizes.reshape(*x.shape[:-1], sizes.shape[-1] // length, length).max(-1) / 127
        scale = Grouped(xp.where(size >= 2.0**-126, size, 1) + size * 0, (1, group))
        codes = self.round_to(values * (1 / self.spread(scale, x.shape)), FORMATS["int8"])
        return Coded(codes.astype(np.int8), FORMATS["int8"], x.shape, scale=scale)

    def spread_over_bytes(self, x: Array) -> tuple[Array, Array, Array]:
        """Codes of uint8 for float32 values, and the scale and zero point that spread them and 0 over all 256."""
        xp, form = self.xp, FORMATS["uint8"]
        numbers = xp.append(xp.where(x == x, x, 0), xp.zeros(1, np.float32))
        low, high = numbers.min(), numbers.max()
        scale = xp.where(high > low, (high - low) / 255, np.float32(1))
        zero = self.round_to(-low / scale, form)
        return self.round_to(xp.rint(x / scale) + zero, form).astype(np.uint8), scale, zero.astype(np.uint8)

    def _sum_integers(self, src: Coded, weights: Coded, group: int) -> Array:
        def centred(x: Coded) -> Array:
            return self.decode(x, np.float64) - (self.spread(x.zero, x.shape) if x.zero else 0)

        def scales(x: Coded, unit: tuple[int, int]) -> Array:
            values = self.spread(x.scale, x.shape, unit) if x.scale else self.xp.ones((1, 1))
            blocks = [-(-extent // size) for extent, size in zip(x.shape[-2:], unit)]
            return self.xp.broadcast_to(values.astype(np.float32), (*x.shape[:-2], *blocks))

        a, b = centred(src), centred(weights)
        if not (src.scale or weights.scale):
            return self.matmul(a, b).astype(np.int32)
        a_scales, b_scales = scales(src, (1, group)), scales(weights, (group, 1))
        total = self.matmul(a[..., :0], b[..., :0, :]).astype(np.float32)
        for g, k in enumerate(range(0, a.shape[-1], group)):
            sums = self.matmul(a[..., k : k + group], b[..., k : k + group, :]).astype(np.float32)
            total += sums * (a_scales[..., g, None] * b_scales[..., g, None, :])
        return total

    def _noise(self, finish: Finish, stream: int, dtype: Any) -> Array:
        """Numbers in [0, 1) that depend on the seed and on their positions alone."""
        xp = self.xp
        start = _advance(np.uint64(finish.seed), xp.full(1, stream, np.uint64))
        keys = _advance(start, xp.arange(math.prod(finish.shape[:-1]), dtype=np.uint64))[:, None]
        bits = _scramble(xp.arange(finish.shape[-1], dtype=np.uint32) ^ keys.astype(np.uint32))
        bits = _scramble(bits + (keys >> 32).astype(np.uint32))
        return (bits >> 8).astype(dtype).reshape(finish.shape) * 2.0**-24

    def _finish(self, sums: Array, finish: Finish) -> tuple[Array, Array]:
        form, mask = finish.format, None
        dtype = np.float64 if sums.dtype == np.float64 or form.name in ("float64", "int32") else np.float32
        x = self.xp.broadcast_to(sums, finish.shape).astype(dtype, order="C")
        for (formula, alpha, beta), operand in zip(finish.steps, finish.operands):
            if formula.name == "dropout":
                operand = self._noise(finish, DROPOUT, dtype)
                mask = operand >= alpha
            given = (x, alpha, beta) if operand is None else (x, operand.astype(dtype), alpha, beta)
            x = self.elementwise(formula)(*given[: len(formula.parameters)]).astype(dtype, copy=False)
        if form.storage != dtype:
            noise = self._noise(finish, ROUNDING, dtype) if finish.stochastic else None
            x = self.encode(self.round_to(x, form, noise), form)
        return x, mask
