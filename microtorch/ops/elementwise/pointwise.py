"""A formula as a function of tensors, and a check of values that raises by itself."""

from collections.abc import Callable
from typing import Any

from microtorch.backends import Array, Backend
from microtorch.core.primitive import Primitive
from microtorch.core.promotion import promote
from microtorch.core.tensor import Tensor
from microtorch.formulas.formula import Formula, Function
from microtorch.ops.elementwise.primitives import primitive_of


def parameters_of(body: Function) -> tuple[str, ...]:
    return body.__code__.co_varnames[: body.__code__.co_argcount]


def pointwise(name: str, body: Function) -> Callable[..., Tensor]:
    """A function of terms, as one pass over tensors and numbers, which are promoted to one floating-point dtype."""
    primitive = primitive_of(Formula(name, parameters_of(body), body))

    def function(*operands: Any) -> Tensor:
        return primitive(*promote(name, *operands, floating=True, wide_scalars=True))

    return function


def _refuse_unless(backend: Backend, holds: Array, expectation: str) -> None:
    if failures := holds.size - int(backend.xp.count_nonzero(holds)):
        raise ValueError(f"expected {expectation}, which fails for {failures} of {holds.size} elements")


# `require(op, holds, expectation)` raises a RuntimeError unless a boolean tensor is true throughout.
require = Primitive("Require", _refuse_unless, labelled=True, inspects=True)
