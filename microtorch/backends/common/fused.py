"""The number formats of fused products, their operands, and what becomes of their sums."""

import math
from collections.abc import Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends.common.arrays import Array, Shape
from microtorch.formulas import Formula


class Format:
    """A binade is the span from one power of two to the next. Integers count as having one, with no mantissa."""

    def __init__(
        self,
        name: str,
        bits: int,
        lowest: float,
        highest: float,
        mantissa: int = 0,
        least_binade: float = 1,
        is_integer: bool = False,
        has_infinity: bool = False,
        has_nan: bool = False,
    ) -> None:
        self.name, self.bits, self.lowest, self.highest = name, bits, lowest, highest
        self.mantissa, self.least_binade = mantissa, least_binade
        self.is_integer, self.has_infinity, self.has_nan = is_integer, has_infinity, has_nan

    def __reduce__(self) -> tuple[Any, ...]:
        return format_named, (self.name,)

    @cached_property
    def last_binade(self) -> float:
        return 1.0 if self.is_integer else 2.0 ** (math.frexp(self.highest)[1] - 1)

    @cached_property
    def storage(self) -> np.dtype:
        """The dtype of an array with one number to an element. A 4-bit one is in the low half of a byte."""
        if self.bits == 4:
            return np.dtype(np.uint8)
        return np.dtype(getattr(np if hasattr(np, self.name) else import_module("ml_dtypes"), self.name))

    @cached_property
    def values(self) -> np.ndarray:
        """What each code means, in a format of 8 bits or fewer."""
        codes = np.arange(1 << self.bits)
        if self.is_integer:
            return np.where(codes > self.highest, codes - len(codes), codes).astype(np.float32)
        exponent, fraction = np.divmod(codes[: len(codes) // 2] / (1 << self.mantissa), 1)
        sizes = np.where(exponent, (1 + fraction) * 2 ** (exponent - 1), fraction) * self.least_binade
        finite = int((sizes <= self.highest).sum())
        sizes[finite:] = np.nan
        sizes[finite : finite + self.has_infinity] = np.inf
        return np.concatenate([sizes, -sizes]).astype(np.float32)


def _float(name: str, bits: int, mantissa: int, least_exponent: int, highest: float, specials: int) -> Format:
    return Format(name, bits, -highest, highest, mantissa, 2.0**least_exponent, False, specials > 1, specials > 0)


FORMATS = {
    form.name: form
    for form in (
        _float("float64", 64, 52, -1022, float(np.finfo(np.float64).max), 2),
        _float("float32", 32, 23, -126, float(np.finfo(np.float32).max), 2),
        _float("float16", 16, 10, -14, 65504, 2),
        _float("bfloat16", 16, 7, -126, 255 * 2.0**120, 2),
        _float("float8_e5m2", 8, 2, -14, 57344, 2),
        _float("float8_e4m3fn", 8, 3, -6, 448, 1),
        _float("float4_e2m1", 4, 1, 0, 6, 0),
        _float("float4_e3m0", 4, 0, -2, 16, 0),
        Format("int32", 32, -(2**31), 2**31 - 1, is_integer=True),
        Format("int8", 8, -128, 127, is_integer=True),
        Format("uint8", 8, 0, 255, is_integer=True),
        Format("int4", 4, -8, 7, is_integer=True),
        Format("uint4", 4, 0, 15, is_integer=True),
    )
}


def format_named(name: str) -> Format:
    return FORMATS[name]


class Grouped(NamedTuple):
    """Scales or zero points: matrices with a value for each block of `sizes` rows and columns, 0 being all of them."""

    values: Array
    sizes: tuple[int, int]

    @property
    def mT(self) -> "Grouped":
        return Grouped(self.values.swapaxes(-1, -2), self.sizes[::-1])


class Coded:
    """Matrices of `(codes - zero) * scale`. Codes of 4 bits lie in pairs along `packed_axis`."""

    def __init__(
        self,
        codes: Array,
        format: Format,
        shape: Shape,
        packed_axis: int = -1,
        scale: Grouped | None = None,
        zero: Grouped | None = None,
        kept: dict[Any, Any] | None = None,  # where a device may keep what it packs, if these weights are used again
        flipped: bool = False,  # whether this is the transpose of the operand that `kept` came with
    ) -> None:
        self.codes, self.format, self.shape, self.packed_axis = codes, format, shape, packed_axis
        self.scale, self.zero, self.kept, self.flipped = scale, zero, kept, flipped

    @property
    def mT(self) -> "Coded":
        codes, shape = self.codes.swapaxes(-1, -2), (*self.shape[:-2], self.shape[-1], self.shape[-2])
        scale, zero = self.scale and self.scale.mT, self.zero and self.zero.mT
        return Coded(codes, self.format, shape, -3 - self.packed_axis, scale, zero, self.kept, not self.flipped)

    def group(self, axis: int) -> int:
        """The length of the runs along axis -1 or -2 that share a scale and a zero point, or 0 for the whole axis."""
        return math.gcd(self.scale.sizes[axis] if self.scale else 0, self.zero.sizes[axis] if self.zero else 0)

    @cached_property
    def reach(self) -> int:
        """A bound on the distance of an integer code from its zero point."""
        low = high = 0
        if self.zero and self.zero.values.size:
            zero = self.zero.values
            if zero.itemsize > 1:
                low, high = int(zero.min()), int(zero.max())
            else:
                low, high = (0, 255) if zero.dtype.kind == "u" else (-128, 127)
        return int(max(self.format.highest - low, high - self.format.lowest))


def plain(array: Array) -> Coded:
    return Coded(array, FORMATS[array.dtype.type.__name__], array.shape)


PostStep = tuple[Formula, float, float]  # a post-op's formula, alpha and beta
SHORTEST_GROUP = 8  # scaling shorter runs of an integer sum one by one would cost more than the sum


class Finish(NamedTuple):
    """What becomes of a product's sums. `operands` has an array, or None, for each step."""

    shape: Shape
    format: Format
    steps: Sequence[PostStep]
    operands: Sequence[Array]
    seed: int = 0
    stochastic: bool = False
    may_round: bool = False  # whether float factors may be rounded to bfloat16 before they are summed


def integer_group(src: Coded, weights: Coded, round_src: bool) -> int:
    """How many steps of K an integer product sums in int32 at a time, or 0 if it has to be summed in float64."""
    k = max(1, weights.shape[-2])
    group = math.gcd(0 if round_src else src.group(-1), weights.group(-2)) or k
    longest = group if round_src or src.scale or weights.scale else k
    fits = longest * (127 if round_src else src.reach) * weights.reach < 2**31
    return group if fits and group >= min(k, SHORTEST_GROUP) else 0


def float_type(src: Coded, weights: Coded) -> Any:
    """What a product is summed in, unless that is int32. Float64 holds any sum of integers that can occur."""
    wide = (src.format.is_integer and weights.format.is_integer) or 64 in (src.format.bits, weights.format.bits)
    return np.float64 if wide else np.float32
