"""The losses that compare an input `x` with a target `y`, element by element."""

from functools import cache
from typing import Any

from microtorch.formulas.activations import logsigmoid
from microtorch.formulas.arithmetic import clamp, maximum, where
from microtorch.formulas.elementary import exp, log, log1p, square
from microtorch.formulas.formula import Formula, define

mse_loss = define("mse_loss", lambda x, y: square(x - y))
l1_loss = define("l1_loss", lambda x, y: abs(x - y))
_huber = define(
    "huber",
    lambda error, *, delta: (inner := clamp(error, -delta, delta)) * (error - 0.5 * inner),
    error=lambda grad, error, delta: grad * clamp(error, -delta, delta),
)
huber_loss = define("huber_loss", lambda x, y, *, delta: _huber(x - y, delta))
smooth_l1_loss = define("smooth_l1_loss", lambda x, y, *, beta: _huber(x - y, beta) / beta)

# The logarithms stop at -100, as PyTorch's do, and the divisor at `least`, so that a sure wrong answer stays finite.
binary_cross_entropy = define(
    "binary_cross_entropy",
    lambda x, y, *, least: (y - 1) * maximum(log1p(-x), -100) - y * maximum(log(x), -100),
    x=lambda grad, x, y, least: grad * (x - y) / maximum(x * (1 - x), least),
    y=lambda grad, x: grad * (log1p(-x) - log(x)),
)
is_improbable = define("is_improbable", lambda x: (x < 0) | (x > 1) | (x != x), is_truth=True)
binary_cross_entropy_with_logits = define(
    "binary_cross_entropy_with_logits",
    lambda x, y, positive_weight: (1 - y) * x - logsigmoid(x) * (1 + (positive_weight - 1) * y),
)

kl_div = define("kl_div", lambda x, y: y * (log(where(y == 0, 1, y)) - x))
kl_div_of_logs = define("kl_div_of_logs", lambda x, y: exp(y) * (y - x))


@cache
def weighted(loss: Formula) -> Formula:
    """The loss times one more operand."""

    def body(weight: Any, **operands: Any) -> Any:
        return loss(*operands.values()) * weight

    settings = [name for name in loss.parameters if name not in loss.variables]
    return Formula(f"weighted_{loss.name}", (*loss.parameters, "weight"), body, settings=settings)
