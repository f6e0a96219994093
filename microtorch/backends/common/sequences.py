"""What attention and recurrent layers hand to a backend."""

from collections.abc import Sequence
from typing import NamedTuple

GATE_COUNTS = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class AttentionOptions(NamedTuple):
    causal: bool
    scale: float
    dropout: float
    differentiable: bool  # whether to keep the statistics that the gradient needs


class Unrolling(NamedTuple):
    """How a recurrent layer goes through packed sequences.

    A step is a run of rows, with one for each sequence that is long enough, longest first.
    """

    mode: str
    sizes: Sequence[int]  # the rows of each step, never increasing
    reverse: bool = False
