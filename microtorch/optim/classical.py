"""ASGD (Polyak and Juditsky, 1992) and Rprop (Riedmiller and Braun, 1993), written with formulas."""

from microtorch.core.tensor import Tensor
from microtorch.formulas.arithmetic import clamp, maximum, sgn, where
from microtorch.ops.elementwise.pointwise import pointwise
from microtorch.optim.composed import ComposedOptimizer, State, in_place, scalar
from microtorch.optim.optimizer import Group, Parameters

_asgd = in_place("asgd_step", lambda p, g, eta, lambd: p * (1 - lambd * eta) - eta * g)
_asgd_rate = pointwise("asgd_rate", lambda n, lr, lambd, alpha: lr / (1 + lambd * lr * n) ** alpha)
_asgd_share = pointwise("asgd_share", lambda n, start: 1 / maximum(1, n - start))
_resize = in_place(
    "rprop_size",
    lambda size, last, g, down, up, least, most: clamp(
        size * where(last * g > 0, up, where(last * g < 0, down, 1)), least, most
    ),
)
_remember = in_place("rprop_gradient", lambda last, g: where(last * g < 0, 0, g))
_rprop = in_place("rprop_step", lambda p, g, size: p - sgn(g) * size)


class ASGD(ComposedOptimizer):
    """Gradient descent at a falling rate. From step `t0` on, the state "ax" is the mean of the parameter's values."""

    def __init__(
        self, params: Parameters, lr: float = 1e-2, lambd: float = 1e-4, alpha: float = 0.75, t0: float = 1e6,
        weight_decay: float = 0, foreach: bool | None = None, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False,
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr, "lambd": lambd, "alpha": alpha, "t0": t0, "weight_decay": weight_decay, "foreach": foreach,
            "maximize": maximize, "differentiable": differentiable, "capturable": capturable,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr", "weight_decay")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("ax",)

    def _fresh_state(self, group: Group, parameter: Tensor) -> State:
        numbers = {"eta": scalar(group["lr"], parameter), "mu": scalar(1, parameter)}
        return super()._fresh_state(group, parameter) | numbers

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        n = state["step"].double()
        _asgd(parameter, self._decayed(group, parameter, grad), state["eta"], group["lambd"])
        state["ax"].lerp_(parameter, state["mu"].to(parameter.dtype))
        state["eta"].copy_(_asgd_rate(n, group["lr"], group["lambd"], group["alpha"]))
        state["mu"].copy_(_asgd_share(n, group["t0"]))


class Rprop(ComposedOptimizer):
    """Each element moves by a size of its own, which `etas` shrink when its gradient changes sign, and else grow."""

    def __init__(
        self, params: Parameters, lr: float = 1e-2, etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50), *, capturable: bool = False, foreach: bool | None = None,
        maximize: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        settings = {"lr": lr, "etas": etas, "step_sizes": step_sizes, "differentiable": differentiable}
        super().__init__(params, {**settings, "foreach": foreach, "maximize": maximize, "capturable": capturable})

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr")
        if not 0 < group["etas"][0] < 1 < group["etas"][1]:
            raise ValueError(f"Rprop: invalid etas, {group['etas']}: expected one in (0, 1), and one above 1")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return "prev", "step_size"

    def _fresh_state(self, group: Group, parameter: Tensor) -> State:
        state, lr = super()._fresh_state(group, parameter), float(group["lr"])
        state["step_size"].fill_(complex(lr, lr) if parameter.dtype.is_complex else lr)
        return state

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        _resize(state["step_size"], state["prev"], grad, *group["etas"], *group["step_sizes"])
        _remember(state["prev"], grad)
        _rprop(parameter, state["prev"], state["step_size"])
