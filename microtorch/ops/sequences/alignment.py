"""Connectionist temporal classification (Graves and others, 2006): the likelihood of labels, however they are timed.

A target of L labels has 2L + 1 states: its labels, with a blank before, between and after them. At each step a path
stays, moves on one state, or skips a blank between different labels. Past a sample's own steps only its last state is
open, and there is one such step for all, so every path ends in one place.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

from microtorch.backends import Array, Backend
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas.arithmetic import maximum, where as choose
from microtorch.formulas.elementary import exp, log
from microtorch.formulas.formula import define
from microtorch.ops.arguments import check_floating, check_tensors, narrowed, widened
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import as_tensor
from microtorch.ops.reducing.losses import reduced, reduction_of


def _arrived(stay: Any, move: Any, skip: Any, barrier: Any, emission: Any) -> Any:
    most = maximum(maximum(stay, move), skip + barrier)
    most = choose(most == -math.inf, 0, most)
    return log(exp(stay - most) + exp(move - most) + exp(skip + barrier - most)) + most + emission


_step = define("ctc_step", _arrived)
_share = define(
    "ctc_share",
    lambda ahead, back, emission, loss: choose(emission == -math.inf, 0, -exp(ahead + back - emission + loss)),
)


def _states(backend: Backend, logs: Array, targets: Array, steps: Array, lengths: Array, blank: int) -> Array:
    """The class of each state of each sample. For padded targets, the result's shape does not depend on values."""
    xp, longest = backend.xp, targets.shape[1] if targets.ndim == 2 else int(lengths.max())
    if steps.min() < 0 or steps.max() > len(logs) or lengths.min() < 0:
        raise RuntimeError(f"ctc_loss: lengths must not be negative, nor input_lengths above {len(logs)}")
    if lengths.max() > longest or (targets.ndim == 1 and lengths.sum() != len(targets)):
        raise RuntimeError(f"ctc_loss: target_lengths do not suit targets of shape {targets.shape}")
    listed, classes = xp.arange(longest) < lengths[:, None], xp.full((len(lengths), 2 * longest + 1), blank, "int64")
    classes[:, 1::2][listed] = targets if targets.ndim == 1 else targets[listed]
    if classes.min() < 0 or classes.max() >= logs.shape[2]:
        raise RuntimeError(f"ctc_loss: targets must be classes from 0 to {logs.shape[2] - 1}")
    return classes


def _sweep(backend: Backend, emissions: Array, classes: Array, first: Array) -> Array:
    """The log-probability of all paths from state `first` that are in each state after each step."""
    xp, (steps, batch, states), dtype = backend.xp, emissions.shape, emissions.dtype
    sums, barriers = backend.full(dtype, (steps + 1, batch, states + 2), -math.inf), xp.zeros((batch, states), dtype)
    sums[0, xp.arange(batch), first + 2] = 0
    barriers[:, 2:][classes[:, 2:] == classes[:, :-2]] = -math.inf
    step, (stay, move, skip) = backend.elementwise(_step), (sums[..., 2:], sums[..., 1:-1], sums[..., :-2])
    for t in range(steps):
        step(stay[t], move[t], skip[t], barriers, emissions[t], out=stay[t + 1])
    return stay[1:]


def _losses(
    backend: Backend, logs: Array, classes: Array, steps: Array, lengths: Array, zero_infinity: bool
) -> tuple[Array, Array, Array]:
    xp, count = backend.xp, len(logs)
    emissions = xp.empty((count + 1, *classes.shape), logs.dtype)
    backend.assign(emissions[:count], backend.gather(logs, 2, xp.broadcast_to(classes, (count, *classes.shape))))
    ending = xp.where(xp.arange(classes.shape[1]) == 2 * lengths[:, None], 0, -math.inf).astype(logs.dtype)
    xp.copyto(emissions, ending, where=(xp.arange(count + 1)[:, None] >= steps)[..., None])
    ahead = _sweep(backend, emissions, classes, xp.zeros_like(lengths))
    return -ahead[-1, xp.arange(len(lengths)), 2 * lengths], emissions, ahead


def _slopes(
    backend: Backend,
    logs: Array,
    classes: Array,
    steps: Array,
    lengths: Array,
    losses: Array,
    emissions: Array,
    ahead: Array,
) -> Array:
    """As in PyTorch, this adds `exp(logs)` to the true gradient, which `log_softmax`'s gradient then takes away."""
    xp, count, last = backend.xp, len(logs), classes.shape[1] - 1
    back = _sweep(backend, backend.flip(emissions, (0, 2)), classes[:, ::-1], last - 2 * lengths)
    shares = backend.elementwise(_share)(ahead, backend.flip(back, (0, 2)), emissions, losses[:, None])[:count]
    slopes = backend.elementwise(exp)(logs)
    backend.scatter(slopes, 2, xp.broadcast_to(classes, shares.shape), shares, False, False, True, True)
    slopes[xp.arange(count)[:, None] >= steps] = 0
    return slopes


def _gradient(
    grad: Tensor,
    result: Any,
    extras: Any,
    logs: Tensor,
    classes: Tensor,
    steps: Tensor,
    lengths: Tensor,
    zero_infinity: bool,
) -> Tensor:
    slopes = _find_slopes(logs, classes, steps, lengths, result[0].detach(), *extras)
    return (where(result[0].isinf().unsqueeze(1), 0, slopes) if zero_infinity else slopes) * grad.unsqueeze(1)


def _no_second_gradient(grad: Tensor) -> NoReturn:
    raise NotImplementedError("ctc_loss: its gradient cannot be differentiated")


_find_states = Primitive("CtcStates", _states, name="ctc_loss", inspects=True)
_ctc = Primitive("CtcLoss", _losses, inspects=True, logs=_gradient)
_find_slopes = Primitive("CtcLossBackward", _slopes, inspects=True, logs=_no_second_gradient)


@composite("ctc_loss")
def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Return minus the log-probability of each target, summed over all its timings in `(steps, [batch,] classes)`.

    `targets` has a padded row for each sample, or all of them end to end. A mean first divides each loss by its
    target's length. A target that cannot fit has an infinite loss, or with `zero_infinity` no loss and no gradient.
    """
    check_floating("ctc_loss", log_probs)
    check_tensors("ctc_loss", targets=targets)
    reduction, device = reduction_of("ctc_loss", None, None, reduction), log_probs.device
    logs, labels = (
        (log_probs.unsqueeze(1), targets.reshape(1, targets.numel())) if log_probs.ndim == 2 else (log_probs, targets)
    )
    steps, lengths = (as_tensor(x, device=device).flatten() for x in (input_lengths, target_lengths))
    if logs.ndim != 3 or not logs.numel() or not 0 <= blank < logs._shape[2]:
        raise RuntimeError(
            f"ctc_loss: expected (steps, batch, classes) with a class {blank}, got {describe(log_probs)}"
        )
    batch = logs._shape[1:2]
    are_whole = all(x.dtype._category < dtypes.FLOATING for x in (steps, lengths))
    if not (
        are_whole and steps._shape == lengths._shape == batch and labels.ndim and labels._shape[:-1] in ((), batch)
    ):
        given = ", ".join(map(describe, (targets, steps, lengths)))
        raise RuntimeError(
            f"ctc_loss: expected a target and two lengths for each sample of {describe(log_probs)}, got {given}"
        )
    steps, lengths = steps.long(), lengths.long()
    classes = _find_states(logs, labels.to(device, dtypes.int64), steps, lengths, blank)
    losses = _ctc(widened(logs), classes, steps, lengths, bool(zero_infinity))[0]
    losses = where(losses.isinf(), 0, losses) if zero_infinity else losses
    losses = losses / lengths.clamp_min(1) if reduction == "mean" else losses
    return narrowed(reduced(losses.view(log_probs._shape[1:-1]), reduction), log_probs)
