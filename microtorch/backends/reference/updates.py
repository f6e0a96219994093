"""Optimiser steps in reference form. A row is one parameter's arrays: the parameter, its gradient, then its state."""

from microtorch.backends.reference.arrays import Array, Arrays, widen


def real_parts(array: Array) -> list[Array]:
    """Optimisers treat a complex number as two real ones."""
    return [array.real, array.imag] if array.dtype.kind == "c" else [array]


class Updates(Arrays):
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
            p, g = widen(parameter), widen(-gradient if maximize else gradient)
            if weight_decay:
                g = g + weight_decay * p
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
                p, g = widen(parameter), widen(-gradient if maximize else gradient)
                if decoupled:
                    p = p * (1 - lr * weight_decay)
                elif weight_decay:
                    g = g + weight_decay * p
                m = mean[...] = beta1 * widen(mean) + (1 - beta1) * g
                v = square[...] = beta2 * widen(square) + (1 - beta2) * g * g
                if largest:
                    v = largest[0][...] = self.xp.maximum(widen(largest[0]), v)
                parameter[...] = p - lr / unbias1 * m / (self.xp.sqrt(v / unbias2) + eps)
