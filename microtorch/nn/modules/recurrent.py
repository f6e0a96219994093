"""Recurrent layers and their cells."""

import warnings
from collections.abc import Sequence
from typing import Any

from microtorch.backends.common.sequences import GATE_COUNTS, Unrolling
from microtorch.core import dtypes
from microtorch.core.attributes import DeviceLike
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.shared import start_uniform, unusual
from microtorch.nn.parameter import Parameter
from microtorch.nn.utils.rnn import PackedSequence, step_sizes
from microtorch.ops.arguments import Shape, check_tensors
from microtorch.ops.making.creation import empty
from microtorch.ops.making.sampling import dropout
from microtorch.ops.moving.joining import cat, stack
from microtorch.ops.sequences.recurrent import recur

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")


def _mode_of(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"RNN: nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
    return f"RNN_{nonlinearity.upper()}"


@composite("rnn_weights")
def _as_used(weights: list[Any]) -> list[Any]:
    """The weights themselves, unless autocast converts them as it did the input."""
    return weights


class _Recurrent(Module):
    """What layers and cells share: their weights, and the checks of their input and state."""

    mode: str
    input_size: int
    hidden_size: int
    bias: bool

    def _shapes(self, gates: int, input_size: int, proj_size: int) -> list[Shape | None]:
        """The shapes of one direction's `WEIGHTS`."""
        rows = gates * self.hidden_size
        bias, projection = (rows,) if self.bias else None, (proj_size, self.hidden_size) if proj_size else None
        return [(rows, input_size), (rows, proj_size or self.hidden_size), bias, bias, projection]

    def reset_parameters(self) -> None:
        start_uniform(self.parameters(), self.hidden_size)

    def _weights(self, suffix: str, input: Tensor, proj_size: int) -> list[Tensor | None]:
        """One direction's `WEIGHTS`, checked, because they may have been replaced."""
        shapes, owner = self._shapes(GATE_COUNTS[self.mode], input._shape[-1], proj_size), type(self).__name__
        weights: list[Any] = [shape and getattr(self, name + suffix) for name, shape in zip(WEIGHTS, shapes)]
        weights = _as_used(weights)
        for name, weight, shape in zip(WEIGHTS, weights, shapes):
            if shape and (weight._shape != shape or weight.dtype is not input.dtype):
                error = ValueError if weight._shape == shape and isinstance(self, RNNBase) else RuntimeError
                raise error(f"{owner}: the input, {describe(input)}, does not suit {name}{suffix}, {describe(weight)}")
        return weights

    def _initial(self, hx: Any, input: Tensor, leading: Shape, proj_size: int) -> Sequence[Tensor]:
        """The initial hidden state and, for an LSTM, cell."""
        owner, shapes = type(self).__name__, [(*leading, proj_size or self.hidden_size)]
        if self.mode == "LSTM":
            shapes.append((*leading, self.hidden_size))
        if hx is None:
            return [input.new_zeros(shape) for shape in shapes]
        state = hx if self.mode == "LSTM" else [hx]
        if not isinstance(state, tuple | list) or len(state) != len(shapes):
            raise RuntimeError(f"{owner}: hx must be a pair, the hidden state and the cell")
        for part, shape in zip(state, shapes):
            check_tensors(owner, hx=part)
            if part._shape != shape or part.dtype is not input.dtype:
                raise RuntimeError(f"{owner}: expected a {input.dtype} state of shape {shape}, got {describe(part)}")
        return state

    def _check_rank(self, input: Tensor, batched: int) -> None:
        check_tensors(type(self).__name__, input=input)
        if input.ndim not in (batched - 1, batched):
            raise ValueError(
                f"{type(self).__name__}: expected a {batched - 1}-D or {batched}-D input, got {describe(input)}"
            )


class RNNBase(_Recurrent):
    """A stack of recurrent layers. `forward(input, hx=None)` returns the last layer's outputs and the final state.

    `input` is `(length, batch, input_size)`, with the first two swapped if `batch_first`, or `(length, input_size)`,
    or a `PackedSequence`. A state is `(num_layers * directions, batch, hidden_size)`, and zero by default.
    `dropout` acts between layers. Parameters start uniform within `1 / sqrt(hidden_size)` of zero.
    """

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        owner = type(self).__name__
        if mode not in GATE_COUNTS:
            raise ValueError(f"{owner}: mode must be one of {', '.join(GATE_COUNTS)}, not {mode!r}")
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"{owner}: dropout must be a number between 0 and 1, got {dropout}")
        if min(input_size, hidden_size, num_layers) <= 0:
            raise ValueError(
                f"{owner}: sizes and num_layers must be positive, got {input_size, hidden_size, num_layers}"
            )
        if not 0 <= proj_size < (hidden_size if mode == "LSTM" else 1):
            raise ValueError(f"{owner}: proj_size must be 0 or, in an LSTM, below hidden_size; got {proj_size}")
        if dropout and num_layers == 1:
            warnings.warn(f"{owner}: dropout acts between layers, so with num_layers=1 it does nothing", stacklevel=3)
        self.mode, self.input_size, self.hidden_size, self.num_layers = mode, input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, float(dropout)
        self.bidirectional, self.proj_size = bidirectional, proj_size
        for layer in range(num_layers):
            suffixes = self._suffixes(layer)
            width = len(suffixes) * (proj_size or hidden_size) if layer else input_size
            shapes = self._shapes(GATE_COUNTS[mode], width, proj_size)
            for suffix in suffixes:
                for name, shape in zip(WEIGHTS, shapes):
                    if shape:
                        self.register_parameter(name + suffix, Parameter(empty(shape, device=device, dtype=dtype)))
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + bool(self.bidirectional)]

    @property
    def all_weights(self) -> list[list[Parameter]]:
        """The parameters of each layer and direction."""
        suffixes = [suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer)]
        return [[getattr(self, name + end) for name in WEIGHTS if hasattr(self, name + end)] for end in suffixes]

    def flatten_parameters(self) -> None:
        """Do nothing: the weights need not be adjacent in memory."""

    @composite("rnn")
    def forward(self, input: Tensor | PackedSequence, hx: Any = None) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            sizes = step_sizes(type(self).__name__, input)
            if input.data.ndim != 2:
                raise RuntimeError(f"{type(self).__name__}: packed data must be a matrix, got {describe(input.data)}")
            state = self._layer_states(hx, input.data, (sizes[0],))
            if input.sorted_indices is not None:
                state = [part.index_select(1, input.sorted_indices) for part in state]
            rows, state = self._run_layers(input.data, sizes, state)
            if input.unsorted_indices is not None:
                state = [part.index_select(1, input.unsorted_indices) for part in state]
            return input._replace(data=rows), tuple(state) if self.mode == "LSTM" else state[0]

        self._check_rank(input, 3)
        swaps = self.batch_first and input.ndim == 3
        steps = input.transpose(0, 1) if swaps else input
        if not len(steps):
            raise RuntimeError(f"{type(self).__name__}: a sequence must have a step or more, got {describe(input)}")
        state = self._layer_states(hx, input, steps._shape[1:-1])
        if input.ndim == 2:
            output, state = self._run_layers(input, [1] * len(input), [part.unsqueeze(1) for part in state])
            state = [part.squeeze(1) for part in state]
        else:
            length, batch, _ = steps._shape
            rows, state = self._run_layers(steps.flatten(0, 1), [batch] * length, state)
            output = rows.view(length, batch, rows._shape[1])
        return output.transpose(0, 1) if swaps else output, tuple(state) if self.mode == "LSTM" else state[0]

    def _layer_states(self, hx: Any, input: Tensor, batch: Shape) -> Sequence[Tensor]:
        return self._initial(hx, input, (self.num_layers * (1 + bool(self.bidirectional)), *batch), self.proj_size)

    def _run_layers(self, rows: Tensor, sizes: list[int], state: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor]]:
        initial, final = zip(*[part.unbind() for part in state]), []
        for layer in range(self.num_layers):
            if layer:
                rows = dropout(rows, self.dropout, self.training)
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                weights = self._weights(suffix, rows, self.proj_size)
                output, *last = recur(Unrolling(self.mode, sizes, bool(reverse)), rows, next(initial), weights)
                outputs.append(output)
                final.append(last)
            rows = cat(outputs, 1) if self.bidirectional else outputs[0]
        return rows, [stack(parts) for parts in zip(*final)]

    def extra_repr(self) -> str:
        rest = unusual(
            vars(self), proj_size=0, num_layers=1, bias=True, batch_first=False, dropout=0, bidirectional=False
        )
        return f"{self.input_size}, {self.hidden_size}{rest}"


class RNN(RNNBase):
    """Elman layers: `h = f(W_ih x + b_ih + W_hh h + b_hh)`, where `f` is tanh or ReLU. See `RNNBase`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(_mode_of(nonlinearity), input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    """Gated recurrent units. The weights' rows are the reset, update and new gates `r, z, n`. See `RNNBase`.

    `n = tanh(W_in x + b_in + r * (W_hn h + b_hn))`, and `h = (1 - z) * n + z * h`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class LSTM(RNNBase):
    """Long short-term memory. The weights' rows are the input, forget, cell and output gates `i, f, g, o`.

    `c = f * c + i * g`, and `h = o * tanh(c)`, which `proj_size` then projects to that size. The state is the pair
    `(h, c)`. See `RNNBase`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)


class RNNCellBase(_Recurrent):
    """The weights of a cell, with `num_chunks * hidden_size` rows. A subclass defines `forward`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        for name, shape in zip(WEIGHTS[:4], self._shapes(num_chunks, input_size, 0)):
            self.register_parameter(name, Parameter(empty(shape, device=device, dtype=dtype)) if shape else None)
        self.reset_parameters()

    def extra_repr(self) -> str:
        rest = unusual({"nonlinearity": "tanh", **vars(self)}, bias=True, nonlinearity="tanh")
        return f"{self.input_size}, {self.hidden_size}{rest}"


class _Cell(RNNCellBase):
    """One step of the recurrent layer that `mode` names."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, GATE_COUNTS[self.mode], device, dtype)

    @composite("rnn_cell")
    def forward(self, input: Tensor, hx: Any = None) -> Any:
        """Return the next state, which is `([batch,] hidden_size)` for an input of `([batch,] input_size)`."""
        self._check_rank(input, 2)
        weights, state = self._weights("", input, 0), self._initial(hx, input, input._shape[:-1], 0)
        if input.ndim == 2:
            state = recur(Unrolling(self.mode, [len(input)]), input, state, weights)[1:]
        else:
            state = recur(Unrolling(self.mode, [1]), input.unsqueeze(0), [part.unsqueeze(0) for part in state], weights)
            state = [part.squeeze(0) for part in state[1:]]
        return tuple(state) if self.mode == "LSTM" else state[0]


class RNNCell(_Cell):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        self.mode, self.nonlinearity = _mode_of(nonlinearity), nonlinearity
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    """One step of `GRU`."""

    mode = "GRU"


class LSTMCell(_Cell):
    """One step of `LSTM`. The state is the pair `(h, c)`."""

    mode = "LSTM"
