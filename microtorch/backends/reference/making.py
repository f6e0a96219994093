"""New arrays in reference form. Random numbers are drawn on the host, from a NumPy generator."""

from __future__ import annotations  # naming numpy.random would import it

import math
from importlib import import_module
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array, Shape
from microtorch.backends.reference.base import Arrays
from microtorch.formulas import TABLE

INT64, FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)


class Making(Arrays):
    def empty(self, dtype: np.dtype, shape: Shape) -> Array:
        return self.xp.empty(shape, dtype)

    def full(self, dtype: np.dtype, shape: Shape, number: complex) -> Array:
        if isinstance(number, complex) and dtype.kind != "c":
            raise ValueError(f"cannot convert {number} to {dtype}")
        array = self.xp.empty(shape, dtype)
        array.fill(dtype.type(number))
        return array

    def eye(self, dtype: np.dtype, rows: int, columns: int) -> Array:
        return self.xp.eye(rows, columns, dtype=dtype)

    def ramp(self, dtype: np.dtype, start: complex, step: complex, count: int, last: complex | None) -> Array:
        """`start + step * i` for each `i` below `count`, computed in 64 bits. `last` replaces the final one."""
        values = start + step * self.xp.arange(count)
        if last is not None:
            values[-1:] = last
        return values.astype(dtype, copy=False)

    def draw_reals(self, dtype: np.dtype, shape: Shape, source: np.random.Generator, uniform: bool) -> Array:
        """Uniform or normal numbers, in any dtype that has fractions."""
        if dtype.kind in "biu":
            raise NotImplementedError(f"not implemented for {dtype}")
        if dtype.kind == "c":
            parts = self.draw_reals(np.finfo(dtype).dtype, (*shape, 2), source, uniform)
            return (parts if uniform else self.mul(parts, math.sqrt(0.5), out=parts)).view(dtype)[..., 0]
        values = (self.uniform if uniform else self.normal)(source, shape, dtype if dtype.itemsize >= 4 else FLOAT32)
        if uniform and dtype.itemsize < 4:  # cut to the digits that the dtype has, so that nothing rounds up to 1
            step = float(import_module("ml_dtypes").finfo(dtype.type).eps) / 2
            values = values // step * step
        return values.astype(dtype, copy=False)

    def redraw(self, destination: Array, source: np.random.Generator, distribution: str, a: Any, b: Any) -> None:
        """Fill a real array. "uniform" and "normal" numbers are multiplied by `a`, and `b` is added.

        "integers" go from `a` up to `b`, "trials" have the probability `a`, and "exponential" numbers that rate.
        "lone normal" numbers are normal ones that a `Twister` makes one at a time.
        """
        dtype, shape = destination.dtype, destination.shape
        if distribution == "integers":
            values = self.draw_integers(dtype, shape, source, a, b)
        elif distribution == "trials":
            values = self.draw_trials(dtype, shape, source, a)
        elif distribution == "exponential":  # half the least step stands in for a zero, which has no logarithm
            values = self.xp.asarray(self.xp.maximum(self.draw_reals(FLOAT64, shape, source, True), 2.0**-54))
            self.div(self.log(values, out=values), -a, out=values)
        else:
            values = self.draw_reals(dtype, shape, source, distribution == "uniform")
            self.add(self.mul(values, a, out=values), b, out=values)
            if distribution == "uniform":  # one that has rounded up to the end of the range is taken for its start
                end = float(dtype.type(a + b))
                self.where(self.elementwise(TABLE["ge"])(values, end), b, values, out=values)
        self.assign(destination, values)

    def draw_integers(self, dtype: np.dtype, shape: Shape, source: np.random.Generator, low: int, high: int) -> Array:
        if dtype.kind not in "biuc" and low < high:  # as in PyTorch, an end moves in if rounding would pass it
            first, last = np.array([low, high - 1], FLOAT64).astype(dtype)
            start = int(np.nextafter(first, dtype.type(math.inf))) if float(first) < low else low
            stop = int(np.nextafter(last, dtype.type(-math.inf))) if float(last) >= high else high
            if start < stop:
                return self.draw_integers(INT64, shape, source, start, stop).astype(dtype)
            raise ValueError(f"{dtype} has too few digits for the integers from {low} up to {high}")
        least, most = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else (0, 1)
        if low >= high or (dtype.kind in "biu" and not (least <= low and high - 1 <= most)):
            raise ValueError(f"cannot draw {dtype} numbers from {low} up to {high}")
        return self.integers(source, shape, low, high).astype(dtype, copy=False)

    def draw_choices(self, weights: Array, source: np.random.Generator, samples: int) -> Array:
        """For each row, indices that are drawn with replacement, in proportion to its weights."""
        xp, width, running = self.xp, weights.shape[-1], self.cast(weights, FLOAT64).cumsum(-1)
        totals = running[..., -1:]
        if not ((weights >= 0).all() & ((totals > 0) & (totals < math.inf)).all()):
            raise ValueError("the weights hold inf, nan or an element < 0, or a row sums to zero")
        shares, shape = running / totals, (*weights.shape[:-1], samples)
        found = xp.zeros(shape, INT64)
        if found.size:  # a binary search in all rows at once, for how many running shares each draw reaches
            draws = self.draw_reals(FLOAT64, shape, source, True)
            while width > 1:
                found += width // 2 * (xp.take_along_axis(shares, found + (width // 2 - 1), -1) <= draws)
                width -= width // 2
        return found

    def draw_trials(self, dtype: np.dtype, shape: Shape, source: np.random.Generator, p: Array | float) -> Array:
        """One with probability `p`, which broadcasts, and otherwise zero."""
        if isinstance(p, int | float):
            valid, shown = 0 <= p <= 1, p
        else:
            p = self.cast(p, FLOAT64)
            wrong = p[~((p >= 0) & (p <= 1))]
            valid, shown = not wrong.size, float(wrong[0]) if wrong.size else 0
            p = self.xp.broadcast_to(p, shape)
        if not valid:
            raise ValueError(f"probabilities must be between 0 and 1, got {shown}")
        return self.cast(self.xp.asarray(self.draw_reals(FLOAT64, shape, source, True) < p), dtype)

    def uniform(self, source: np.random.Generator, shape: Shape, dtype: np.dtype) -> Array:
        """Float32 or float64 numbers in [0, 1)."""
        return self.from_host(source.random(shape, dtype))

    def normal(self, source: np.random.Generator, shape: Shape, dtype: np.dtype) -> Array:
        """Float32 or float64 numbers from the standard normal distribution."""
        return self.from_host(source.standard_normal(shape, dtype))

    def integers(self, source: np.random.Generator, shape: Shape, low: int, high: int) -> Array:
        return self.from_host(source.integers(low, high, shape, np.int64))

    def permutation(self, source: np.random.Generator, count: int) -> Array:
        return self.from_host(source.permutation(count))

    def dropout_mask(self, source: np.random.Generator, shape: Shape, dtype: np.dtype, p: float) -> Array:
        """Zero with probability `p`, which is below 1, and otherwise `1 / (1 - p)`."""
        kept = self.uniform(source, shape, np.dtype(np.float32)) >= p
        return self.xp.asarray(kept * np.asarray(1 / (1 - p), dtype)[()], dtype)
