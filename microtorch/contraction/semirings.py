"""Pairs of tensors in the other semirings, and the gradients of the log semiring."""

import math

from microtorch import ops
from microtorch.backends import Array, Backend
from microtorch.contraction.dense import Inputs
from microtorch.contraction.layout import lay_out
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor


def _reduced(
    backend: Backend, a: Array, b: Array, inputs: Inputs, output: str, semiring: str, indexed: bool
) -> tuple[Array, Array]:
    layout = lay_out(inputs, output, a.shape, a.strides, b.shape, b.strides, indexed)
    out, winners = layout.allocate(backend, a.dtype), layout.allocate(backend, "int64") if indexed else None
    backend.contract_in(semiring, layout.left.of(a), layout.right.of(b), out, winners)
    return layout.result.of(out), None if winners is None else layout.result.of(winners)


reduce_terms = Primitive("ReduceTerms", _reduced, name="Contract")  # gives values and winners, and no gradient


def _log_sums(backend: Backend, a: Array, b: Array, inputs: Inputs, output: str) -> Array:
    return _reduced(backend, a, b, inputs, output, "log", False)[0]


def _by_sign(backend: Backend, weight: Array, x: Array) -> list[tuple[int, Array]]:
    """`weight * exp(x)` as a sum of `sign * exp(y)`."""
    if weight is None:
        return [(1, x)]
    logs = backend.log(abs(weight)) + x
    signs = (1, -1) if (weight < 0).any() else (1,)
    return [(sign, backend.xp.where(sign * weight <= 0, -math.inf, logs)) for sign in signs]


def _weighted_sums(
    backend: Backend, u: Array, a: Array, v: Array, b: Array, c: Array, inputs: Inputs, output: str
) -> Array:
    """The sum of `u * v * exp(a + b + c)`. `u` is labelled as `a`, `v` as `b`, and `c` as the result; None is 1."""
    return sum(
        first * second * backend.exp(backend.add(_log_sums(backend, x, y, inputs, output), c))
        for first, x in _by_sign(backend, u, a)
        for second, y in _by_sign(backend, v, b)
    )


# Its three sides are alike, so each of its gradients is itself again.
_weighted = Primitive("ContractWeights", _weighted_sums, c=lambda grad, result: grad * result)


@_weighted.gradient("u", "a")
def _gradients_of_first(
    grad: Tensor, u: Tensor | None, a: Tensor, v: Tensor | None, b: Tensor, c: Tensor, inputs: Inputs, output: str
) -> tuple[Tensor | None, Tensor]:
    of_weight = _weighted(grad, c, v, b, a, (output, inputs[1]), inputs[0])
    return (None, of_weight) if u is None else (of_weight, of_weight * u)


@_weighted.gradient("v", "b")
def _gradients_of_second(
    grad: Tensor, u: Tensor | None, a: Tensor, v: Tensor | None, b: Tensor, c: Tensor, inputs: Inputs, output: str
) -> tuple[Tensor | None, Tensor]:
    return _gradients_of_first(grad, v, b, u, a, c, (inputs[1], inputs[0]), output)


def reciprocal_in_logs(total: Tensor) -> Tensor:
    """`-total`, except that a sum of no weight gives its terms no share, where 0 / 0 would give them NaN."""
    return ops.where(total == -math.inf, -math.inf, -total)


def _gradient_of_logs(grad: Tensor, result: Tensor, a: Tensor, b: Tensor, inputs: Inputs, output: str) -> Tensor:
    return _weighted(grad, reciprocal_in_logs(result), None, b, a, (output, inputs[1]), inputs[0])


log_sums = Primitive(
    "ContractLog",
    _log_sums,
    a=_gradient_of_logs,
    b=lambda grad, result, a, b, inputs, output: _gradient_of_logs(grad, result, b, a, inputs[::-1], output),
)
