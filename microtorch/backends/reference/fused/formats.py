"""The number formats of fused products, and operands that are stored in them with scales and zero points."""

import math
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.common.fused import Coded, Format, Grouped
from microtorch.backends.reference.base import Arrays


class Formats(Arrays):
    def pack_pairs(self, codes: Array) -> Array:
        """Put the low 4 bits of integers two to a byte along the last axis, the even index in the low half."""
        codes = codes.astype(np.uint8) & 15
        packed = codes[..., ::2].copy()
        packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
        return packed

    def decode(self, x: Coded, dtype: Any) -> Array:
        """The numbers that an operand's codes stand for, before zero points and scales."""
        if x.format.bits > 8 or (x.format.bits == 8 and x.format.is_integer):
            return x.codes.astype(dtype, copy=False)
        codes = x.codes.view(np.uint8)
        if x.format.bits == 4:
            codes = codes.swapaxes(x.packed_axis, -1)
            codes = self.xp.stack([codes & 15, codes >> 4], -1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
            codes = codes[..., : x.shape[x.packed_axis]].swapaxes(x.packed_axis, -1)
        return self.constant(x.format.values.astype(dtype))[codes]

    def spread(self, grouped: Grouped, shape: Shape, unit: tuple[int, int] = (1, 1)) -> Array:
        """Values that broadcast to one for each `unit` of rows and columns, in matrices of this shape."""
        values = grouped.values
        for axis in (-2, -1):
            if grouped.sizes[axis] not in (0, unit[axis]):
                values = values.take(self.xp.arange(0, shape[axis], unit[axis]) // grouped.sizes[axis], axis)
        return values

    def dequantize(self, x: Coded, dtype: Any) -> Array:
        """An operand's values as float32 or float64. They may be its codes themselves."""
        values = self.decode(x, dtype)
        if x.zero:
            values = values - self.spread(x.zero, x.shape).astype(dtype)
        return values * self.spread(x.scale, x.shape).astype(dtype) if x.scale else values

    def round_to(self, x: Array, form: Format, noise: Array = None) -> Array:
        """Round to a narrower format's values: to nearest even, or given uniform noise, up as often as is fair.

        What is too large becomes infinite if it can, and else saturates. NaN becomes 0 where it has no code.
        """
        xp = self.xp
        binade = xp.clip(xp.ldexp(xp.full_like(x, 0.5), xp.frexp(x)[1]), form.least_binade, form.last_binade)
        exact = x / binade * 2**form.mantissa
        whole = xp.rint(exact) if noise is None else xp.floor(exact) + (noise < exact - xp.floor(exact))
        x = whole / 2**form.mantissa * binade
        if form.has_infinity:
            return xp.where(abs(x) > form.highest, x * math.inf, x)
        x = xp.clip(x, form.lowest, form.highest)
        return x if form.has_nan else xp.where(x == x, x, 0)

    def encode(self, x: Array, form: Format) -> Array:
        """The array of `form.storage` that holds these values of the format."""
        xp = self.xp
        if form.is_integer:
            return x.astype(np.int32).astype(form.storage)
        if form.bits > 8:
            return x.astype(form.storage)
        sign = 1 << (form.bits - 1)
        sizes = form.values[:sign]
        codes = xp.searchsorted(self.constant(sizes[sizes == sizes].astype(x.dtype)), abs(x)) + sign * xp.signbit(x)
        return xp.where(x == x, codes, sign - 1).astype(np.uint8).view(form.storage)
