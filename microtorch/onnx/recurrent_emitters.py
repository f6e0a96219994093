"""The emitters of recurrent layers and cells, which become ONNX's RNN, GRU and LSTM."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from microtorch.nn import RNNBase
from microtorch.onnx.building import Builder
from microtorch.onnx.emitters import emitter
from microtorch.onnx.operators.sequences import GATE_ORDERS
from microtorch.onnx.tracing import Wire


def _layer(g: Builder, mode: str, x: str, directions: Sequence[Sequence[Wire]], state: Sequence[str]) -> list[str]:
    """One node. The weights keep their names and our order of gates, and a runtime rearranges them when it loads."""
    kind, size = mode.partition("_")[0], directions[0][1].shape[1]
    rows = g.constant(
        np.argsort(GATE_ORDERS[kind]).repeat(size) * size + np.tile(np.arange(size), len(GATE_ORDERS[kind]))
    )

    def joined(first: int, count: int) -> str:
        parts = [g.add("Gather", each, rows) for own in directions for each in own[first : first + count]]
        return g.reshape(g.add("Concat", *parts, axis=0), (len(directions), -1, *directions[0][first].shape[1:]))

    settings: dict[str, Any] = {"hidden_size": size, "direction": "bidirectional" if len(directions) > 1 else "forward"}
    if kind != "LSTM":
        names = [mode.removeprefix("RNN_").title()] * len(directions)
        settings |= {"linear_before_reset": 1} if kind == "GRU" else {"activations": names}
    bias = joined(2, 2) if len(directions[0]) > 2 else None
    return g.add_several(2 + (kind == "LSTM"), kind, x, joined(0, 1), joined(1, 1), bias, None, *state, **settings)


@emitter("rnn")
def _layers(
    g: Builder, y: Wire, layer: RNNBase, x: Wire, hidden: Wire | None, cell: Wire | None, *flat: Wire
) -> list[str]:
    ways, count, size = 1 + bool(layer.bidirectional), 4 if layer.bias else 2, layer.hidden_size
    weights, swaps = [flat[i : i + count] for i in range(0, len(flat), count)], layer.batch_first and len(x.shape) == 3
    length, batch = (x.shape[0], 1) if len(x.shape) == 2 else x.shape[1::-1] if swaps else x.shape[:2]
    steps = g.add("Transpose", x, perm=[1, 0, 2]) if swaps else g.reshape(x, (length, batch, x.shape[-1]))
    initial, finals = [g.reshape(s, (len(weights), batch, size)) for s in (hidden, cell) if s is not None], []
    for first in range(0, len(weights), ways):
        state = [g.add("Gather", s, g.integers(range(first, first + ways))) for s in initial]
        steps, *last = _layer(g, layer.mode, steps, weights[first : first + ways], state)
        steps = g.reshape(g.add("Transpose", steps, perm=[0, 2, 1, 3]), (length, batch, ways * size))
        finals.append(last)
    shape = (len(weights), batch, size) if len(x.shape) == 3 else (len(weights), size)
    output = g.add("Transpose", steps, perm=[1, 0, 2]) if swaps else g.reshape(steps, y.shape)
    return [output, *(g.reshape(g.add("Concat", *parts, axis=0), shape) for parts in zip(*finals))]


@emitter("Recurrence")
def _cell(g: Builder, y: Wire, x: Wire, hidden: Wire, cell: Wire | None, *rest: Any) -> list[str]:
    *weights, run = rest
    if not isinstance(run.sizes, tuple) or len(run.sizes) != 1:
        raise NotImplementedError("onnx.export: a recurrent layer on a PackedSequence is not supported")
    steps, *state = (g.reshape(each, (1, *each.shape)) for each in (x, hidden, cell) if each is not None)
    return [g.reshape(each, y.shape) for each in _layer(g, run.mode, steps, [list(filter(None, weights))], state)]
