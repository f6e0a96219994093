"""What reductions and normalisation compute element by element. The CPU runs these as chains of compiled formulas."""

import math

from microtorch.formulas.arithmetic import sgn, where
from microtorch.formulas.formula import Formula, Function


def _chain(name: str, body: Function, *settings: str, is_truth: bool = False) -> Formula:
    parameters = body.__code__.co_varnames[: body.__code__.co_argcount]
    return Formula(name, parameters, body, settings=settings, is_truth=is_truth)


# Elements that tie for an extreme share its gradient. A NaN is the extreme wherever there is one.
ties = _chain("ties", lambda x, extreme: where(x != x, 1, where(x == extreme, 1, 0)), "x", "extreme")
tied_share = _chain("tied_share", lambda x, extreme, share: where((x == extreme) | (x != x), share, 0), "x", "extreme")
where_number = _chain("where_number", lambda x, incoming: where(x == x, incoming, 0), "x")

# Gradients. Dividing first keeps them in range when what is divided by is tiny.
euclidean_slope = _chain("euclidean_slope", lambda x, norm, incoming: x / norm * incoming)
power_slope = _chain(
    "power_slope",
    lambda x, norm, incoming, power: where(x == 0, 0, sgn(x) * (abs(x) / norm) ** power * incoming),
    "power",
)
variance_slope = _chain("variance_slope", lambda x, mean, rest, factor: (x - mean - rest) * factor)
deviation_slope = _chain("deviation_slope", lambda x, mean, rest, spread, factor: (x - mean - rest) / spread * factor)

pull_weight = _chain(  # of a difference of two rows, in the gradient of their distance; NaN marks a pair that is near
    "pull_weight",
    lambda incoming, distance, near: where(distance > near, incoming / distance, where(distance == 0, 0, math.nan)),
)
cosine_term = _chain("cosine_term", lambda a, a_norm, b, b_norm: (a / a_norm) * (b / b_norm))
moving_average = _chain("moving_average", lambda old, new, kept, taken: old * kept + new * taken)
