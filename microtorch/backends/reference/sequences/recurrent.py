"""The loop over the steps of an RNN, GRU or LSTM, in reference form. A state has a row for each sequence."""

from itertools import accumulate

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sequences import GATE_COUNTS, Unrolling
from microtorch.backends.reference.products.dense import Products


def steps_of(run: Unrolling, backward: bool) -> list[tuple[slice, slice]]:
    """Each step's rows, and the sequences that they belong to, in the order of a visit."""
    steps = [(slice(stop - size, stop), slice(size)) for size, stop in zip(run.sizes, accumulate(run.sizes))]
    return steps[::-1] if run.reverse != backward else steps


class Recurrent(Products):
    def run_steps(
        self, run: Unrolling, weight: Array, bias: Array, all_gates: Array, hidden: Array, cell: Array
    ) -> tuple[Array, ...]:
        """Return the output, the final hidden state and cell, and three things that the gradient needs of each row.

        Those are the gates, which replace the input's shares of them in `all_gates`; the hidden state before the
        step; and an LSTM's cell before the step, or the hidden share of a GRU's new gate, or else None.
        """
        xp, mode, shape = self.xp, run.mode, (len(all_gates), weight.shape[1])
        hidden, cell = self._copied_state(run, weight, hidden, cell)
        output, previous = xp.empty(shape, weight.dtype), xp.empty(shape, weight.dtype)
        extra: Array = xp.empty(shape, weight.dtype) if GATE_COUNTS[mode] > 1 else None
        for rows, present in steps_of(run, False):
            previous[rows] = hidden[present]
            gates, sums = all_gates[rows], self.matmul(hidden[present], weight, False, True, addend=bias)
            if mode == "LSTM":
                gates += sums
                into, forget, fresh, out = self._gates(gates, 4)
                squashed = xp.tanh(fresh)
                gates[...] = 1 / (1 + xp.exp(-gates))
                fresh[...], extra[rows] = squashed, cell[present]
                cell[present] = forget * cell[present] + into * fresh
                hidden[present] = out * xp.tanh(cell[present])
            elif mode == "GRU":
                reset, update, fresh = self._gates(gates, 3)
                both = np.s_[:, : 2 * hidden.shape[1]]
                gates[both] = 1 / (1 + xp.exp(-gates[both] - sums[both]))
                extra[rows] = self._gates(sums, 3)[2]
                fresh[...] = xp.tanh(fresh + reset * extra[rows])
                hidden[present] = fresh + update * (hidden[present] - fresh)
            else:
                gates[...] = xp.tanh(gates + sums) if mode == "RNN_TANH" else xp.maximum(gates + sums, 0)
                hidden[present] = gates
            output[rows] = hidden[present]
        return output, hidden, cell, all_gates, previous, extra

    def run_steps_backward(
        self,
        run: Unrolling,
        weight: Array,
        all_gates: Array,
        previous: Array,
        extra: Array,
        grad: Array,
        hidden: Array,
        cell: Array,
    ) -> tuple[Array, ...]:
        """Take the gradients of the output and the final state, where None stands for zeros, back through the steps.

        Return those of the input's share of the gates and the hidden state's, which only in a GRU are two arrays,
        and those of the initial hidden state and cell.
        """
        xp, mode = self.xp, run.mode
        hidden, cell = self._copied_state(run, weight, hidden, cell)
        slopes = xp.empty_like(all_gates)
        hidden_slopes = xp.empty_like(slopes) if mode == "GRU" else slopes
        for rows, present in steps_of(run, True):
            gates, incoming, direct = all_gates[rows], hidden[present] + (0 if grad is None else grad[rows]), None
            if mode == "LSTM":
                into, forget, fresh, out = self._gates(gates, 4)
                squashed = xp.tanh(forget * extra[rows] + into * fresh)
                to_cell = cell[present] + incoming * out * (1 - squashed * squashed)
                cell[present] = to_cell * forget
                parts = [
                    to_cell * fresh * into * (1 - into),
                    to_cell * extra[rows] * forget * (1 - forget),
                    to_cell * into * (1 - fresh * fresh),
                    incoming * squashed * out * (1 - out),
                ]
            elif mode == "GRU":
                reset, update, fresh = self._gates(gates, 3)
                to_fresh, direct = incoming * (1 - update) * (1 - fresh * fresh), incoming * update
                parts = [
                    to_fresh * extra[rows] * reset * (1 - reset),
                    direct * (previous[rows] - fresh) * (1 - update),
                    to_fresh,
                ]
                hidden_slopes[rows] = xp.concatenate([*parts[:2], to_fresh * reset], 1)
            else:
                parts = [incoming * (1 - gates * gates) if mode == "RNN_TANH" else xp.where(gates <= 0, 0, incoming)]
            slopes[rows] = xp.concatenate(parts, 1)
            hidden[present] = self.matmul(hidden_slopes[rows], weight, addend=direct)
        return slopes, hidden_slopes, hidden, cell

    def _copied_state(self, run: Unrolling, weight: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        shape = run.sizes[0], weight.shape[1]
        hidden, cell = (self.xp.zeros(shape, weight.dtype) if x is None else x.copy() for x in (hidden, cell))
        return hidden, cell if run.mode == "LSTM" else None

    @staticmethod
    def _gates(rows: Array, count: int) -> list[Array]:
        size = rows.shape[1] // count
        return [rows[:, gate * size : (gate + 1) * size] for gate in range(count)]
