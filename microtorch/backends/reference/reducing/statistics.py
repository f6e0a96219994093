"""Variances, norms and distances in reference form. Each is rescaled, so that its powers stay in range."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from microtorch.backends.common.arrays import Array, Shape, widen
from microtorch.backends.reference.reducing.losses import Losses

DIFFERENCES_AT_ONCE = 1 << 22  # between elements of rows: few calls, and yet little memory


class Deviations(NamedTuple):
    """How the groups of `x * factor` lie about their means, or about zero. The reduced axes are kept, at size 1."""

    factor: Array  # a power of two for each group, so that multiplying by it rounds nothing
    mean: Array
    rest: Array  # what rounding took from the mean
    values: Array
    squares: Array  # the sum of the squared deviations


class Statistics(Losses):
    """The operands are real floats, and the results are in float32 at least."""

    def variance(self, x: Array, axes: Shape, keepdims: bool, divisor: float, root: bool) -> tuple[Array, Array, Array]:
        """The summed squared deviations over the divisor, or the root of that; the mean; and the mean's lost digits."""
        factor, mean, rest, _, squares = self._deviations(widen(x), axes, True)
        variance = self.div(squares, divisor)
        scaled = self.sqrt(variance) if root else self.div(variance, factor)
        spread, mean, rest = (self.div(each, factor) for each in (scaled, mean, rest))
        return (spread, mean, rest) if keepdims else (spread.squeeze(axes), mean.squeeze(axes), rest.squeeze(axes))

    def norm(self, x: Array, axes: Shape, keepdims: bool, order: float) -> Array:
        xp, x = self.xp, widen(x)
        if order == 2:
            factor, *_, squares = self._deviations(x, axes, False)
            norm = self.div(self.sqrt(squares), factor)
        elif order in (0, 1) or not x.size:
            norm = self.sum(xp.asarray(abs(x) if order else (x != 0).astype(x.dtype)), axes, True)
        elif math.isinf(order):
            norm = self.reduce(xp.asarray(abs(x)), axes, True, "max" if order > 0 else "min")
        else:  # in units of the element with the largest power, the powers neither overflow nor all vanish
            unit = self.norm(x, axes, True, math.copysign(math.inf, order))
            unit = xp.where((unit > 0) & (unit < math.inf), unit, x.dtype.type(1))
            powers = self.sum(self.pow(self.div(xp.asarray(abs(x)), unit), order), axes, True)
            norm = self.mul(self.pow(powers, 1 / order), unit)
        return norm if keepdims else norm.squeeze(axes)

    def distances(self, a: Array, b: Array, order: float) -> Array:
        """The norm of the difference of each row of `a` and each of `b`. Both have a batch axis, which broadcasts."""
        parts = [self.norm(differences, (3,), False, order) for _, differences in self._differences(a, b)]
        return self.xp.concatenate(parts, 1)

    def distances_backward(
        self, grad: Array, a: Array, b: Array, result: Array, order: float, may_multiply: bool, needs: Sequence[bool]
    ) -> tuple[Array, Array]:
        """Those of the gradients of `a` and `b` that are needed, for each matrix of the batch.

        With `may_multiply`, a backend may use matrix products where that costs only a few bits.
        """
        return (
            self._pulls(grad, a, b, result, order) if needs[0] else None,
            self._pulls(grad.swapaxes(1, 2), b, a, result.swapaxes(1, 2), order) if needs[1] else None,
        )

    def _pulls(self, grad: Array, a: Array, b: Array, result: Array, order: float) -> Array:
        xp, parts = self.xp, []
        for rows, differences in self._differences(a, b):
            sizes, norms = abs(differences), result[:, rows, :, None]
            if order in (0, 1):
                slopes = 1
            else:
                slopes = sizes == norms if order == math.inf else self.pow(self.div(sizes, norms), order - 1)
            terms = xp.where((sizes == 0) | (order == 0), 0, xp.sign(differences) * slopes * grad[:, rows, :, None])
            parts.append(self.sum(terms.astype(a.dtype, copy=False), (2,), False))
        return xp.concatenate(parts, 1)

    def _differences(self, a: Array, b: Array) -> Iterator[tuple[slice, Array]]:
        step = max(DIFFERENCES_AT_ONCE // max(len(a) * math.prod(b.shape[1:]), b.size, 1), 1)
        for start in range(0, max(a.shape[1], 1), step):
            yield (rows := slice(start, start + step)), self.sub(a[:, rows, None], b[:, None])

    def _deviations(self, x: Array, axes: Shape, centred: bool, least: float = 0) -> Deviations:
        """The factor brings a group's largest element, or `least` if that is larger, close to 1."""
        xp, limit = self.xp, -np.finfo(x.dtype).minexp
        one = xp.ones((), x.dtype)
        largest = xp.maximum(self.norm(x, axes, True, math.inf), least) if x.size else one
        factor = xp.asarray(xp.ldexp(one, -xp.clip(xp.frexp(largest)[1], -limit, limit)))
        x, mean = self.mul(x, factor), xp.zeros((), x.dtype)
        rest = mean
        if centred:
            # A rounded mean can be further from the true one than the elements are. What is left of them corrects it.
            rough = self._mean(x, axes)
            error = self._mean(self.sub(x, rough, out=x), axes)
            self.sub(x, error, out=x)
            mean = xp.where(error == error, rough + error, rough)  # an infinite mean has a NaN for its error
            rest = xp.asarray((rough - mean) + error)
        return Deviations(factor, mean, rest, x, self.sum(self.mul(x, x), axes, True))

    def _mean(self, x: Array, axes: Shape) -> Array:
        return self.div(self.sum(x, axes, True), math.prod(x.shape[axis] for axis in axes))
