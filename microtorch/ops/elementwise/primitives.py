"""Formulas as primitives: their gradient rules, their sums, and their in-place forms all follow from the formula."""

import os
from _thread import RLock
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from microtorch.backends import CPU, Array, Backend
from microtorch.core.attributes import layout
from microtorch.core.primitive import Primitive
from microtorch.core.shortcuts import gradient_rule, unchanged
from microtorch.core.tensor import Tensor
from microtorch.formulas import Formula, arithmetic
from microtorch.formulas.formula import Gradient
from microtorch.ops.arguments import Shape, widened
from microtorch.ops.binding import method
from microtorch.ops.moving.mutation import check_writable, write
from microtorch.ops.moving.views import expand_to

_primitives: dict[Formula, Primitive] = {}
_histories: dict[Formula, Primitive] = {}
SUMS: dict[Formula, Primitive] = {}
_making = RLock()
os.register_at_fork(before=_making.acquire, after_in_parent=_making.release, after_in_child=_making.release)


def key_of(formula: Formula) -> str:
    """As in PyTorch's `grad_fn`, a name is in capitals if it can appear there."""
    return "".join(map(str.capitalize, formula.name.split("_"))) if formula.variables else formula.name


def _enter(table: dict[Formula, Primitive], formula: Formula, make: Callable[[], Primitive]) -> None:
    """Two threads may come here for one formula at once, and its key can be taken only once."""
    with _making:
        if formula not in table:
            table[formula] = make()


def primitive_of(formula: Formula, name: str | None = None) -> Primitive:
    """The primitive that computes a formula. The first call may give it a `name` other than its key."""
    if formula not in _primitives:
        derive = partial(_derive, formula) if formula.variables else None
        _enter(_primitives, formula, partial(Primitive, key_of(formula), formula, name=name, derive=derive))
    return _primitives[formula]


def decomposed(formula: Formula, *operands: Any) -> Tensor:
    """A formula's values by a primitive for each of its calls, for operands that only some of those take."""

    def call(callee: Formula, *values: Any) -> Any:
        if any(isinstance(x, Tensor) for x in values):
            return primitive_of(callee)(*values)
        return CPU.elementwise(callee)(np.asarray(values[0], np.float64), *values[1:]).item()

    return formula.program.run(operands, call)


def zero_gradient(grad: Tensor) -> Tensor:
    """That of a step function, even where `grad` is infinite."""
    return _zeros(grad)


_zeros = Primitive("Zeros", lambda backend, x: backend.full(x.dtype, x.shape, 0), x=zero_gradient)


def conjugate(x: Any) -> Any:
    """A complex gradient is the conjugate of the derivative, times the incoming one."""
    if isinstance(x, Tensor):
        return x.conj() if x.dtype.is_complex else x
    return x.conjugate()


def _applied(gradient: Gradient) -> Callable[..., Tensor]:
    """A function of the input's shape and what the gradient wants. It sums over broadcast axes in the same pass."""
    formula, place = gradient.formula, gradient.wants.index("grad")
    primitive = primitive_of(formula)

    def rule(shape: Shape, *operands: Any) -> Tensor:
        grad = operands[place]
        if grad.dtype.is_complex and formula is arithmetic.mul:  # the commonest, which takes two passes at most
            return primitive(grad, conjugate(operands[1 - place]))
        if grad.dtype.is_complex:
            return primitive(*operands[:place], grad.conj(), *operands[place + 1 :]).conj()
        if not grad._shape or any(is_sparse(x) for x in operands):
            return primitive(*operands)
        extra = grad.ndim - len(shape)
        axes = (*range(extra), *(extra + i for i, n in enumerate(shape) if n != grad._shape[extra + i]))
        total = sum_of(formula)(axes, not extra, 1, *operands)
        return total if total._shape == shape else total.reshape(shape)

    return gradient_rule(primitive, place, rule)


def is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is not layout.strided


def _derive(formula: Formula, primitive: Primitive) -> None:
    for variable in formula.variables:
        gradient, register = formula.gradient(variable), primitive.gradient
        if gradient is None:
            stops = formula.gradient_of is not None and formula.gradient_of.is_piecewise_linear
            register(variable)((lambda: None) if stops else zero_gradient)
        elif gradient.formula is arithmetic.copy:
            register(variable, wants=("grad",))(unchanged)
        else:
            register(variable, wants=(f"{variable}_shape", *gradient.wants))(_applied(gradient))


def sum_of(formula: Formula) -> Primitive:
    """The primitive `(axes, keepdim, divisor, *operands)` that sums a formula's real values and never stores them."""

    def forward(backend: Backend, axes: Shape, keepdim: bool, divisor: int, *operands: Any) -> Array:
        return backend.sum_of(formula, operands, axes, keepdim, divisor)

    def rule(grad: Tensor, axes: Shape, divisor: int, operands: tuple[Any, ...], needs: list[bool]) -> list[Any]:
        known = dict(zip(formula.parameters, operands))
        shapes = [x._shape for x in operands if isinstance(x, Tensor)]
        whole = shapes[0] if shapes.count(shapes[0]) == len(shapes) else np.broadcast_shapes(*shapes)
        if divisor != 1:
            grad = (grad if grad.ndim else widened(grad)) / divisor  # in 16 bits, one part in many would underflow
        if 0 < grad.ndim < len(whole):
            grad = grad.reshape([1 if axis in axes else n for axis, n in enumerate(whole)])

        def gradient_of(variable: str) -> Tensor | None:
            gradient = formula.gradient(variable)
            if gradient is None:
                return None
            if "result" in gradient.wants and "result" not in known:
                known["result"] = primitive_of(formula)(*operands)
            shape = known[variable]._shape
            fills = shape == whole and any(getattr(known.get(want), "_shape", None) == whole for want in gradient.wants)
            given = known | {"grad": grad if fills and not grad.ndim else expand_to(grad, whole)}
            return _applied(gradient)(shape, *[given[want] for want in gradient.wants])

        return [gradient_of(name) if need else None for name, need in zip(formula.parameters, needs)]

    if formula not in SUMS:
        key = key_of(formula)
        _enter(SUMS, formula, partial(Primitive, f"SumOf{key}", forward, name=key, operands=rule))
    return SUMS[formula]


@method
def _change_and_record(self: Tensor, op: str, primitive: Primitive, others: tuple[Any, ...]) -> Tensor:
    """Compute a formula into this tensor, copying only what its gradients need. The other operands fit the tensor."""
    formula, operands = primitive.formula, (self, *others)
    if formula is None or not formula.variables or self._base is not None:
        return self._change(op, primitive, others, {})
    check_writable(op, self, True)
    known = dict(zip(formula.parameters, operands))
    gradients = [formula.gradient(name) for name, x in known.items() if isinstance(x, Tensor) and x.requires_grad]
    wants = {want for gradient in gradients if gradient for want in gradient.wants}
    old = self.clone() if any(known.get(want) is self for want in wants) else self
    kept = [old if x is self else x for x in operands]
    if "result" in wants:  # it is kept apart, so that the tensor may be changed again
        return write(op, self, primitive(*kept), history_is_whole=True)
    if formula not in _histories:
        key, forward = f"Note{primitive.key}", f"first({', '.join(formula.parameters)})"
        _enter(
            _histories, formula, partial(Primitive, key, forward, name=primitive.name, derive=partial(_derive, formula))
        )
    history = _histories[formula](*kept)
    primitive.in_place()(op, *operands)
    self._take_history(history)
    return self
