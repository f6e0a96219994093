"""The loop over the steps of an RNN, GRU or LSTM, in reference form.

Sequences are packed: a step is a run of rows, with one for each sequence that is long enough, longest first.
`steps` has each run's start and stop, in the order in which they are visited.
"""

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sequences import State, Trace
from microtorch.backends.reference.products.dense import Products


class Recurrent(Products):
    def run_steps(
        self, mode: str, steps: np.ndarray, weight: Array, bias: Array, trace: Trace, state: State, output: Array
    ) -> None:
        """Advance `state`, filling in `trace` and `output`. At first `trace.gates` holds the input's share of each."""
        xp, (hidden, cell) = self.xp, state
        for start, stop in steps.tolist():
            rows, present = slice(start, stop), slice(stop - start)
            trace.previous[rows] = hidden[present]
            gates, sums = trace.gates[rows], self.matmul(hidden[present], weight, False, True, addend=bias)
            if mode == "LSTM":
                gates += sums
                into, forget, fresh, out = self._gates(gates, 4)
                squashed = xp.tanh(fresh)
                gates[...] = 1 / (1 + xp.exp(-gates))
                fresh[...], trace.extra[rows] = squashed, cell[present]
                cell[present] = forget * cell[present] + into * fresh
                hidden[present] = out * xp.tanh(cell[present])
            elif mode == "GRU":
                reset, update, fresh = self._gates(gates, 3)
                both = np.s_[:, : 2 * hidden.shape[1]]
                gates[both] = 1 / (1 + xp.exp(-gates[both] - sums[both]))
                trace.extra[rows] = self._gates(sums, 3)[2]
                fresh[...] = xp.tanh(fresh + reset * trace.extra[rows])
                hidden[present] = fresh + update * (hidden[present] - fresh)
            else:
                gates[...] = xp.tanh(gates + sums) if mode == "RNN_TANH" else xp.maximum(gates + sums, 0)
                hidden[present] = gates
            output[rows] = hidden[present]

    def run_steps_backward(
        self, mode: str, steps: np.ndarray, weight: Array, trace: Trace, state: State, grad: Array, slopes: State
    ) -> None:
        """Take the gradient in `state` back through `steps`, which are now reversed.

        Fill in `slopes`: the gradients of the input's share of the gates and of the hidden state's. Only in a GRU
        are they two arrays.
        """
        xp, (hidden, cell) = self.xp, state
        for start, stop in steps.tolist():
            rows, present = slice(start, stop), slice(stop - start)
            gates, incoming, direct = trace.gates[rows], hidden[present] + grad[rows], None
            if mode == "LSTM":
                into, forget, fresh, out = self._gates(gates, 4)
                squashed = xp.tanh(forget * trace.extra[rows] + into * fresh)
                to_cell = cell[present] + incoming * out * (1 - squashed * squashed)
                cell[present] = to_cell * forget
                parts = [
                    to_cell * fresh * into * (1 - into),
                    to_cell * trace.extra[rows] * forget * (1 - forget),
                    to_cell * into * (1 - fresh * fresh),
                    incoming * squashed * out * (1 - out),
                ]
            elif mode == "GRU":
                reset, update, fresh = self._gates(gates, 3)
                to_fresh, direct = incoming * (1 - update) * (1 - fresh * fresh), incoming * update
                parts = [
                    to_fresh * trace.extra[rows] * reset * (1 - reset),
                    direct * (trace.previous[rows] - fresh) * (1 - update),
                    to_fresh,
                ]
                slopes[1][rows] = xp.concatenate([*parts[:2], to_fresh * reset], 1)
            else:
                parts = [incoming * (1 - gates * gates) if mode == "RNN_TANH" else xp.where(gates <= 0, 0, incoming)]
            slopes[0][rows] = xp.concatenate(parts, 1)
            hidden[present] = self.matmul(slopes[1][rows], weight, addend=direct)

    @staticmethod
    def _gates(rows: Array, count: int) -> list[Array]:
        size = rows.shape[1] // count
        return [rows[:, gate * size : (gate + 1) * size] for gate in range(count)]
