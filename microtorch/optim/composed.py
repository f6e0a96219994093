"""The outline of an optimiser whose step is written with ops and formulas, and has no kernel of its own.

No value is read. What depends on the count of steps is computed from that tensor, in float64. The settings are
plain numbers in those ops, so a captured step is traced again when one of them changes.
"""

from collections.abc import Callable
from typing import Any

from microtorch.core import dtypes
from microtorch.core.aside import once
from microtorch.core.attributes import layout
from microtorch.core.grad_mode import no_grad
from microtorch.core.primitive import check_memory
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas.formula import Formula, Function
from microtorch.ops import tensor, view_as_real, zeros_like
from microtorch.ops.elementwise.pointwise import parameters_of
from microtorch.ops.elementwise.primitives import primitive_of
from microtorch.optim.optimizer import Group, Optimizer

State = dict[str, Tensor]


def in_place(name: str, body: Function) -> Callable[..., None]:
    """A formula that is computed into its first operand. Operands without dimensions may have any float dtype."""
    primitive = primitive_of(Formula(name, parameters_of(body), body)).in_place()

    def change(x: Tensor, *operands: Any) -> None:
        work = dtypes.float64 if x.dtype is dtypes.float64 else dtypes.float32
        primitive("step", x, *[y.to(work) if isinstance(y, Tensor) and not y.ndim else y for y in operands])

    return change


def scalar(value: float, parameter: Tensor) -> Tensor:
    return tensor(float(value), dtype=dtypes.float32, device=parameter.device)


def as_real(x: Tensor) -> Tensor:
    """A complex number is stepped as two real ones."""
    return view_as_real(x) if x.dtype.is_complex else x


class ComposedOptimizer(Optimizer):
    """A subclass defines `_change`, and names the state of each parameter's shape in `_moments`."""

    _takes_complex = True
    _gradient_layout = layout.strided

    def _fresh_state(self, group: Group, parameter: Tensor) -> State:
        return {"step": scalar(0, parameter), **{key: zeros_like(parameter) for key in self._moments(group)}}

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        """Step one real parameter. The count has been advanced, and the gradient negated for `maximize`."""
        raise NotImplementedError

    def _decayed(self, group: Group, parameter: Tensor, grad: Tensor) -> Tensor:
        """The gradient with any weight decay, unless that is decoupled and shrinks the parameter instead."""
        decay = group["weight_decay"]
        if decay and group.get("decoupled_weight_decay"):
            parameter.mul_(1 - group["lr"] * decay)
        elif decay:
            return grad.add(parameter, alpha=decay)
        return grad

    def _prepare(self, group: Group, parameter: Tensor, grad: Tensor) -> None:
        name = type(self).__name__
        if parameter.layout is not layout.strided or grad.layout is not self._gradient_layout:
            expected = f"a strided parameter with a {self._gradient_layout.name} gradient"
            raise RuntimeError(f"{name}: expected {expected}, got {describe(parameter)} and {describe(grad)}")
        if parameter.dtype.is_complex and not self._takes_complex:
            raise RuntimeError(f"{name}: cannot step complex parameters, such as {describe(parameter)}")
        check_memory(name, parameter)
        if not self.state[parameter]:
            self.state[parameter].update(once(self._fresh_state)(group, parameter))

    def _step_one(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        if "step" in state:
            state["step"].add_(1)
        if parameter.dtype.is_complex:
            parameter, grad, state = as_real(parameter), as_real(grad), {key: as_real(state[key]) for key in state}
        self._change(group, parameter, -grad if group.get("maximize") else grad, state)

    @no_grad
    def _update(self) -> None:
        rows = [(group, p, p.grad) for group in self.param_groups for p in group["params"] if p.grad is not None]
        for row in rows:  # so that a refusal leaves every parameter as it was
            self._prepare(*row)
        for group, parameter, grad in rows:
            self._step_one(group, parameter, grad, self.state[parameter])
