"""A line search for the strong Wolfe conditions (Nocedal and Wright, Numerical Optimization, section 3.5).

Its constants and safeguards have PyTorch's values, so that L-BFGS takes the same path in both.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from microtorch.core.tensor import Tensor

DECREASE, FLATTENING = 1e-4, 0.9  # the book's c1 and c2
NARROWEST = 1e-9  # an interval that moves no parameter further than this is not divided


class Trial(NamedTuple):
    """The loss at one distance along the line."""

    t: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Trial, b: Trial, least: float, most: float) -> float:
    """Where the cubic through two trials, `a` the nearer, is lowest within the bounds; their middle if nowhere."""
    try:
        d1 = a.slope + b.slope - 3 * (b.loss - a.loss) / (b.t - a.t)
        d2 = math.sqrt(d1 * d1 - a.slope * b.slope)
        t = b.t - (b.t - a.t) * (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)
    except (ValueError, ZeroDivisionError):
        t = math.nan
    return (least + most) / 2 if math.isnan(t) else min(max(t, least), most)


def strong_wolfe(probe: Callable[[float], Trial], start: Trial, t: float, reach: float, budget: int) -> Trial:
    """Search from distance `t`, with at most `budget` more trials. `reach` is the direction's largest entry."""

    def overshoots(trial: Trial) -> bool:  # which a NaN does
        return not trial.loss <= start.loss + DECREASE * trial.t * start.slope

    def is_flat(trial: Trial) -> bool:
        return abs(trial.slope) <= -FLATTENING * start.slope

    # Go further and further, until a good point must lie behind.
    behind, trial, spent = start, probe(t), 0
    while spent < budget:
        if overshoots(trial) or (spent > 1 and trial.loss >= behind.loss):
            break
        if is_flat(trial):
            return trial
        if trial.slope >= 0:
            break
        t = _cubic_minimum(behind, trial, trial.t + 0.01 * (trial.t - behind.t), 10 * trial.t)
        behind, trial, spent = trial, probe(t), spent + 1
    else:
        behind = start

    # Narrow the interval between the best trial and the other end.
    best, other = (trial, behind) if trial.loss < behind.loss else (behind, trial)
    crept = False
    for _ in range(spent, budget):
        near, far = (best, other) if best.t < other.t else (other, best)
        if (far.t - near.t) * reach < NARROWEST:
            break
        t, margin = _cubic_minimum(near, far, near.t, far.t), 0.1 * (far.t - near.t)
        inside = min(max(t, near.t + margin), far.t - margin)
        crept = t != inside and near.t < t < far.t and not crept  # close to an end is allowed, but not twice running
        trial = probe(t if crept else inside)
        if overshoots(trial) or trial.loss >= best.loss:
            best, other = (best, trial) if not trial.loss < best.loss else (trial, best)
        elif is_flat(trial):
            return trial
        else:
            best, other = trial, best if trial.slope * (other.t - best.t) >= 0 else other
    return best
