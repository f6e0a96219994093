"""What attention and recurrent layers hand to a backend."""

from typing import NamedTuple

import numpy as np

from microtorch.backends.common.arrays import Array, Shape


class Operands(NamedTuple):
    """Batches of matrices, which broadcast. `seeds` has the whole batch's shape, and an int32 for each query."""

    query: Array
    key: Array
    value: Array
    mask: Array
    seeds: Array

    @property
    def batch(self) -> Shape:
        shapes = {array.shape[:-2] for array in self[:3]}
        return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


class Settings(NamedTuple):
    causal: bool
    scale: float
    dropout: float


State = tuple[Array, Array]  # the hidden state, and the cell or None: a row for each sequence


class Trace(NamedTuple):
    """What the gradient needs of each row."""

    gates: Array
    previous: Array  # the hidden state before the step
    extra: Array  # an LSTM's cell before the step, the hidden share of a GRU's new gate, or None
