"""Fused products in reference form: composed of whole-array steps, in the order and precision of the kernels."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends.reference.arrays import Array, Shape
from microtorch.backends.reference.formats import FORMATS, Format, Formats, Grouped, Operand
from microtorch.backends.reference.formulas import SQRT_2_OVER_PI, Formula, normal_cdf
from microtorch.backends.reference.products import Products

Step = tuple[str, float, float]  # a post-op's name, alpha and beta
SHORTEST_GROUP = 8  # scaling shorter runs of an integer sum one by one would cost more than the sum
DROPOUT, ROUNDING = 1, 2  # streams of random numbers


class Finish(NamedTuple):
    """What becomes of a product's sums. `operands` has an array, or None, for each step."""

    shape: Shape
    format: Format
    steps: Sequence[Step]
    operands: Sequence[Array]
    seed: int = 0
    stochastic: bool = False


def _logistic(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _comparison(name: str) -> Formula:
    return lambda xp, x, y, a, b: getattr(xp, name)(x, y).astype(x.dtype)


# Functions of the array module, the values so far, an operand, alpha and beta.
POST_OPS: dict[str, Formula] = {
    "relu": lambda xp, x, y, a, b: xp.maximum(x, 0),
    "leaky_relu": lambda xp, x, y, a, b: xp.where(x > 0, x, a * x),
    "elu": lambda xp, x, y, a, b: xp.where(x > 0, x, a * xp.expm1(x)),
    "tanh": lambda xp, x, y, a, b: xp.tanh(x),
    "logistic": lambda xp, x, y, a, b: _logistic(xp, x),
    "gelu_erf": lambda xp, x, y, a, b: x * normal_cdf(xp, x),
    "gelu_tanh": lambda xp, x, y, a, b: x * _logistic(xp, 2 * SQRT_2_OVER_PI * x * (1 + 0.044715 * x * x)),
    "swish": lambda xp, x, y, a, b: x * _logistic(xp, a * x),
    "mish": lambda xp, x, y, a, b: x * xp.tanh(xp.logaddexp(x, 0)),
    "soft_relu": lambda xp, x, y, a, b: xp.logaddexp(a * x, 0) / a,
    "hardsigmoid": lambda xp, x, y, a, b: xp.clip(a * x + b, 0, 1),
    "hardswish": lambda xp, x, y, a, b: x * xp.clip(a * x + b, 0, 1),
    "abs": lambda xp, x, y, a, b: abs(x),
    "exp": lambda xp, x, y, a, b: xp.exp(x),
    "log": lambda xp, x, y, a, b: xp.log(x),
    "sqrt": lambda xp, x, y, a, b: xp.sqrt(x),
    "square": lambda xp, x, y, a, b: x * x,
    "round": lambda xp, x, y, a, b: xp.rint(x),
    "linear": lambda xp, x, y, a, b: a * x + b,
    "pow": lambda xp, x, y, a, b: a * xp.power(x, b),
    "clip": lambda xp, x, y, a, b: xp.clip(x, a, b),
    "add": lambda xp, x, y, a, b: x + y,
    "sub": lambda xp, x, y, a, b: x - y,
    "mul": lambda xp, x, y, a, b: x * y,
    "div": lambda xp, x, y, a, b: x / y,
    "min": lambda xp, x, y, a, b: xp.minimum(x, y),
    "max": lambda xp, x, y, a, b: xp.maximum(x, y),
    "eq": _comparison("equal"),
    "ne": _comparison("not_equal"),
    "lt": _comparison("less"),
    "le": _comparison("less_equal"),
    "gt": _comparison("greater"),
    "ge": _comparison("greater_equal"),
    "prelu": lambda xp, x, y, a, b: xp.where(x > 0, x, x * y),
    "sum": lambda xp, x, y, a, b: x + a * (y - b),
    "dropout": lambda xp, x, y, a, b: xp.where(y, x * b, 0),
}


def integer_group(src: Operand, weights: Operand, round_src: bool) -> int:
    """How many steps of K an integer product sums in int32 at a time, or 0 if it has to be summed in float64."""
    k = max(1, weights.shape[-2])
    group = math.gcd(0 if round_src else src.group(-1), weights.group(-2)) or k
    longest = group if round_src or src.scale or weights.scale else k
    fits = longest * (127 if round_src else src.reach) * weights.reach < 2**31
    return group if fits and group >= min(k, SHORTEST_GROUP) else 0


def float_type(src: Operand, weights: Operand) -> Any:
    """What a product is summed in, unless that is int32. Float64 holds any sum of integers that can occur."""
    wide = (src.format.is_integer and weights.format.is_integer) or 64 in (src.format.bits, weights.format.bits)
    return np.float64 if wide else np.float32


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
    def fused_matmul(self, src: Operand, weights: Operand, finish: Finish, round_src: bool) -> tuple[Array, Array]:
        """The finished product, and its dropout mask or None. With `round_src`, the source is first made int8."""
        integers = weights.format.is_integer and (round_src or src.format.is_integer)
        group = integer_group(src, weights, round_src) if integers else 0
        if round_src:
            src = self.round_rows(src, weights.group(-2))
        if group:
            return self._finish(self._sum_integers(src, weights, group), finish)
        dtype = float_type(src, weights)
        return self._finish(self.matmul(self.dequantize(src, dtype), self.dequantize(weights, dtype)), finish)

    def round_rows(self, x: Operand, group: int) -> Operand:
        """Round to [-127, 127], with a scale for each group of a row. It is NaN for a group that is not finite."""
        xp, values, k = self.xp, self.dequantize(x, np.float32), x.shape[-1]
        length = group or max(1, k)
        sizes = xp.zeros((*x.shape[:-1], max(1, -(-k // length)) * length), np.float32)
        sizes[..., :k] = abs(values)
        size = sizes.reshape(*x.shape[:-1], sizes.shape[-1] // length, length).max(-1) / 127
        scale = Grouped(xp.where(size >= 2.0**-126, size, 1) + size * 0, (1, group))
        codes = self.round_to(values * (1 / self.spread(scale, x.shape)), FORMATS["int8"])
        return Operand(codes.astype(np.int8), FORMATS["int8"], x.shape, scale=scale)

    def spread_over_bytes(self, x: Array) -> tuple[Array, Array, Array]:
        """Codes of uint8 for float32 values, and the scale and zero point that spread them and 0 over all 256."""
        xp, form = self.xp, FORMATS["uint8"]
        numbers = xp.append(xp.where(x == x, x, 0), xp.zeros(1, np.float32))
        low, high = numbers.min(), numbers.max()
        scale = xp.where(high > low, (high - low) / 255, np.float32(1))
        zero = self.round_to(-low / scale, form)
        return self.round_to(xp.rint(x / scale) + zero, form).astype(np.uint8), scale, zero.astype(np.uint8)

    def _sum_integers(self, src: Operand, weights: Operand, group: int) -> Array:
        def centred(x: Operand) -> Array:
            return self.decode(x, np.float64) - (self.spread(x.zero, x.shape) if x.zero else 0)

        def scales(x: Operand, unit: tuple[int, int]) -> Array:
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
        for (name, alpha, beta), operand in zip(finish.steps, finish.operands):
            if name == "dropout":
                operand = mask = self._noise(finish, DROPOUT, dtype) >= alpha
            elif operand is not None:
                operand = operand.astype(dtype)
            x = POST_OPS[name](self.xp, x, operand, alpha, beta)
        if form.storage != dtype:
            noise = self._noise(finish, ROUNDING, dtype) if finish.stochastic else None
            x = self.encode(self.round_to(x, form, noise), form)
        return x, mask
