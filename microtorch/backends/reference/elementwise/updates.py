"""Optimiser steps in reference form. A row is one parameter's arrays: the parameter, its gradient, then its state."""

from collections.abc import Sequence
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array, widen
from microtorch.backends.reference.reducing.reductions import Reductions
from microtorch.formulas.elementary import square as squared


def real_parts(array: Array) -> list[Array]:
    """Optimisers treat a complex number as two real ones."""
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


def _decayed(parameter: Array, gradient: Array, weight_decay: float, maximize: bool) -> tuple[Array, Array]:
    """The parameter, and the gradient to descend, in the dtype that they are computed in."""
    p, g = widen(parameter), widen(-gradient if maximize else gradient)
    return p, g + weight_decay * p if weight_decay else g


class Updates(Reductions):
    def unscale(self, factor: Array, overflowed: Array, *gradients: Array) -> None:
        """Multiply gradients in place by a float32 `factor`, and set `overflowed` to 1 if any is not finite."""
        for gradient in gradients:
            wide = widen(gradient)
            overflowed[...] = self.xp.maximum(overflowed, ~self.xp.isfinite(wide).all())
            self.assign(gradient, wide * factor)

    def clip(self, limit: float, *arrays: Array) -> Array:
        """Scale arrays of one dtype in place, so that their joint Euclidean norm is within the limit. Return it."""
        parts, wide = [part for array in arrays for part in real_parts(array)], np.dtype(np.float64)
        norm = reduce(self.add, [self.sum_of(squared, [x], tuple(range(x.ndim)), False, 1, wide) for x in parts]) ** 0.5
        factor = self.xp.minimum(limit / (norm + 1e-6), 1)
        self._scale(parts, self.xp.asarray(factor, wide if parts[0].itemsize == 8 else np.float32))
        return self.xp.asarray(norm).astype(parts[0].dtype)

    def _scale(self, arrays: Sequence[Array], factor: Array) -> None:
        for array in arrays:
            self.mul(array, factor, out=array)

    def update(self, rule: str, groups: Sequence[tuple[Sequence[Any], int, int]], *arrays: Array) -> tuple[()]:
        """Step by the method of this name. Each group is its settings, its number of rows and their width."""
        rest = iter(arrays)
        for settings, count, width in groups:
            getattr(self, rule)([list(islice(rest, width)) for _ in range(count)], *settings)
        return ()

    def sgd(
        self,
        rows: list[list[Array]],
        lr: float,
        momentum: float,
        dampening: float,
        weight_decay: float,
        nesterov: bool,
        maximize: bool,
    ) -> None:
        for parameter, gradient, *velocity in rows:
            p, g = _decayed(parameter, gradient, weight_decay, maximize)
            if velocity:
                v = velocity[0][...] = momentum * widen(velocity[0]) + (1 - dampening) * g
                g = g + momentum * v if nesterov else v
            parameter[...] = p - lr * g

    def adam(
        self,
        rows: list[list[Array]],
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        weight_decay: float,
        decoupled: bool,
        maximize: bool,
    ) -> None:
        for *arrays, step in rows:
            step += 1
            unbias1, unbias2 = (1 - beta ** step.astype("float64") for beta in (beta1, beta2))
            for parameter, gradient, mean, square, *largest in zip(*map(real_parts, arrays)):
                p, g = _decayed(parameter, gradient, 0 if decoupled else weight_decay, maximize)
                if decoupled:
                    p = p * (1 - lr * weight_decay)
                m = mean[...] = beta1 * widen(mean) + (1 - beta1) * g
                v = square[...] = beta2 * widen(square) + (1 - beta2) * g * g
                if largest:
                    v = largest[0][...] = self.xp.maximum(widen(largest[0]), v)
                parameter[...] = p - lr / unbias1 * m / (self.xp.sqrt(v / unbias2) + eps)

    def rmsprop(
        self,
        rows: list[list[Array]],
        lr: float,
        alpha: float,
        eps: float,
        weight_decay: float,
        momentum: float,
        centered: bool,
        maximize: bool,
    ) -> None:
        for *arrays, step in rows:
            step += 1
            for parameter, gradient, square, *rest in zip(*map(real_parts, arrays)):
                p, g = _decayed(parameter, gradient, weight_decay, maximize)
                v = square[...] = alpha * widen(square) + (1 - alpha) * g * g
                if centered:
                    m = rest[-1][...] = alpha * widen(rest[-1]) + (1 - alpha) * g
                    v = v - m * m
                g = g / (self.xp.sqrt(v) + eps)
                if momentum:
                    g = rest[0][...] = momentum * widen(rest[0]) + g
                parameter[...] = p - lr * g

    def adagrad(
        self, rows: list[list[Array]], lr: float, lr_decay: float, eps: float, weight_decay: float, maximize: bool
    ) -> None:
        for *arrays, step in rows:
            rate = lr / (1 + step.astype("float64") * lr_decay)
            step += 1
            for parameter, gradient, total in zip(*map(real_parts, arrays)):
                p, g = _decayed(parameter, gradient, weight_decay, maximize)
                v = total[...] = widen(total) + g * g
                parameter[...] = p - rate * g / (self.xp.sqrt(v) + eps)

    def adadelta(
        self, rows: list[list[Array]], lr: float, rho: float, eps: float, weight_decay: float, maximize: bool
    ) -> None:
        for *arrays, step in rows:
            step += 1
            for parameter, gradient, square, change in zip(*map(real_parts, arrays)):
                p, g = _decayed(parameter, gradient, weight_decay, maximize)
                v = square[...] = rho * widen(square) + (1 - rho) * g * g
                delta = g * self.xp.sqrt((widen(change) + eps) / (v + eps))
                change[...] = rho * widen(change) + (1 - rho) * delta * delta
                parameter[...] = p - lr * delta
