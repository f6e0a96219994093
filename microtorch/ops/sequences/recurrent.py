"""One direction of one recurrent layer, over whole packed sequences.

The input's share of every step's gates is one product, and so is each weight's gradient. Only the hidden state's
share is left inside the loop over steps.
"""

from collections.abc import Sequence
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.backends.common.sequences import Unrolling
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.ops.moving.joining import cat
from microtorch.ops.products import linear
from microtorch.ops.recomputation import Optionals, composed_gradients


def _forward(
    backend: Backend,
    x: Array,
    hidden: Array,
    cell: Array,
    w_ih: Array,
    w_hh: Array,
    b_ih: Array,
    b_hh: Array,
    run: Unrolling,
) -> tuple[Array, ...]:
    """The output, the final hidden state and cell, and then what the gradient needs."""
    return backend.run_steps(run, w_hh, b_hh, backend.matmul(x, w_ih, False, True, None, b_ih), hidden, cell)


def _backward(
    backend: Backend, x: Array, w_ih: Array, w_hh: Array, run: Unrolling, needs: list[bool], *arrays: Array
) -> tuple[Array, ...]:
    """`arrays` is what the forward pass kept, and then the gradients of its three results."""
    slopes, hidden_slopes, hidden, cell = backend.run_steps_backward(run, w_hh, *arrays)
    bias: Array = backend.sum(slopes, (0,), False) if needs[5] or needs[6] else None
    shared = hidden_slopes is slopes
    return (
        backend.matmul(slopes, w_ih) if needs[0] else None,
        hidden,
        cell,
        backend.matmul(slopes, x, True) if needs[3] else None,
        backend.matmul(hidden_slopes, arrays[1], True) if needs[4] else None,
        bias,
        None if not needs[6] else backend.copy(bias) if shared else backend.sum(hidden_slopes, (0,), False),
    )


_recur = Primitive("Recurrence", _forward, outputs=3)
_recur_backward = Primitive("RecurrenceBackward", _backward)


@_recur.gradient("x", "hidden", "cell", "w_ih", "w_hh", "b_ih", "b_hh")
def _gradients(
    grad: Optionals,
    x: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    run: Unrolling,
    extras: Optionals,
    needs: list[bool],
) -> Optionals:
    if not is_grad_enabled():
        return _recur_backward(x, w_ih, w_hh, run, needs, *extras, *grad)
    inputs = x, hidden, cell, w_ih, w_hh, b_ih, b_hh
    return composed_gradients(lambda *inputs: unrolled(run, *inputs), inputs, grad, needs)


def _step(mode: str, given: Tensor, sums: Tensor, hidden: Tensor, cell: Any = None) -> list[Tensor]:
    """The next state, from the input's share of the gates and the hidden state's."""
    if mode == "LSTM":
        into, forget, fresh, out = (given + sums).chunk(4, 1)
        cell = forget.sigmoid() * cell + into.sigmoid() * fresh.tanh()
        return [out.sigmoid() * cell.tanh(), cell]
    if mode == "GRU":
        ours, theirs = given.chunk(3, 1), sums.chunk(3, 1)
        fresh = (ours[2] + (ours[0] + theirs[0]).sigmoid() * theirs[2]).tanh()
        return [fresh + (ours[1] + theirs[1]).sigmoid() * (hidden - fresh)]
    return [(given + sums).tanh() if mode == "RNN_TANH" else (given + sums).relu()]


def unrolled(
    run: Unrolling,
    x: Tensor,
    hidden: Tensor,
    cell: Tensor | None,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None,
    b_hh: Tensor | None,
    w_hr: Tensor | None = None,
) -> list[Tensor]:
    state, outputs, order = [hidden] if cell is None else [hidden, cell], [], -1 if run.reverse else 1
    for given in linear(x, w_ih, b_ih).split(list(run.sizes))[::order]:
        rows, whole = len(given), len(given) == len(hidden)
        present = state if whole else [part[:rows] for part in state]
        new = _step(run.mode, given, linear(present[0], w_hh, b_hh), *present)
        if w_hr is not None:
            new[0] = linear(new[0], w_hr)
        outputs.append(new[0])
        state = new if whole else [cat([part, old[rows:]]) for part, old in zip(new, state)]
    return [cat(outputs[::order]), *state]


def recur(run: Unrolling, input: Tensor, state: Sequence[Tensor], weights: Optionals) -> list[Tensor]:
    """Return the hidden state at every row of `input`, then the final state: one tensor, or for an LSTM two.

    `weights` is `weight_ih`, `weight_hh`, `bias_ih`, `bias_hh` and `weight_hr`, of which the last three may be None.
    The caller has checked the shapes.
    """
    operands: list[Any] = [input, state[0], state[1] if run.mode == "LSTM" else None, *weights]
    if input.dtype.itemsize < 4:
        operands = [None if x is None else x.float() for x in operands]
    fuses = weights[4] is None and not input.dtype.is_complex
    results = _recur(*operands[:-1], run)[: 1 + len(state)] if fuses else unrolled(run, *operands)
    return [x if x.dtype is input.dtype else x.to(input.dtype) for x in results]
