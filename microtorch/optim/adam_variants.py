"""Adam's relatives. They are written with formulas, so `foreach` and `capturable` change nothing."""

from typing import Any

from microtorch.core.attributes import layout
from microtorch.core.tensor import Tensor
from microtorch.formulas.arithmetic import maximum, where
from microtorch.formulas.elementary import sqrt
from microtorch.ops.elementwise.pointwise import pointwise
from microtorch.optim.composed import ComposedOptimizer, State, in_place, scalar
from microtorch.optim.optimizer import Group, Parameters
from microtorch.optim.sparing import Touched

_weight_so_far = pointwise("weight_so_far", lambda beta, n: 1 - beta**n)  # of a running mean that began at zero
_mean_square = in_place("running_mean_square", lambda v, g, beta, rest: beta * v + rest * g * g)
_peak = in_place("running_peak", lambda u, g, beta, eps: maximum(beta * u, abs(g) + eps))
_adamax = in_place("adamax_step", lambda p, m, u, lr, weight: p - lr / weight * m / u)
_nesterov_momentum = pointwise("nadam_momentum", lambda n, beta, decay: beta * (1 - 0.5 * 0.96 ** (n * decay)))
_nesterov_share = pointwise("nadam_share", lambda lr, part, product: lr * part / (1 - product))
_nadam = in_place(
    "nadam_step", lambda p, g, m, v, of_g, of_m, weight, eps: p - (of_g * g + of_m * m) / (sqrt(v / weight) + eps)
)
_radam = in_place("radam_step", lambda p, m, v, rate, r, eps: p - rate * m * where(r > 0, r / (sqrt(v) + eps), 1))
_sparse_adam = in_place("sparse_adam_step", lambda p, m, v, rate, eps: p - rate * m / (sqrt(v) + eps))


def _rectification(n: Any, beta: Any, longest: Any) -> Any:
    """Zero while the running mean of squares is worth five gradients or fewer."""
    weight = 1 - beta**n
    length = longest - 2 * n * beta**n / weight
    spread = (length - 4) * (length - 2) * longest / ((longest - 4) * (longest - 2) * length)
    return where(length > 5, sqrt(spread * weight), 0)


_rectifier = pointwise("radam_rectifier", _rectification)


class _TwoMeans(ComposedOptimizer):
    def _check(self, group: Group) -> None:
        self._check_range(group, *group.keys() & {"lr", "eps", "weight_decay", "momentum_decay"})
        self._check_range(group, "betas", below=1)

    def _moments(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_avg_sq"

    def _advance(self, group: Group, grad: Tensor, state: State) -> tuple[Tensor, Tensor]:
        """Bring the running means of the gradient and of its square up to date, and return them."""
        beta1, beta2 = group["betas"]
        _mean_square(state["exp_avg_sq"], grad, beta2, 1 - beta2)
        return state["exp_avg"].lerp_(grad, 1 - beta1), state["exp_avg_sq"]


class Adamax(_TwoMeans):
    """Adam, divided by a decaying peak of the gradient's size in place of its root mean square."""

    def __init__(
        self, params: Parameters, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, foreach: bool | None = None, *, maximize: bool = False, differentiable: bool = False,
        capturable: bool = False,
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize,
            "foreach": foreach, "differentiable": differentiable, "capturable": capturable,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _moments(self, group: Group) -> tuple[str, ...]:
        return "exp_avg", "exp_inf"

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        (beta1, beta2), grad = group["betas"], self._decayed(group, parameter, grad)
        mean, peak = state["exp_avg"].lerp_(grad, 1 - beta1), state["exp_inf"]
        _peak(peak, grad, beta2, group["eps"])
        _adamax(parameter, mean, peak, group["lr"], _weight_so_far(beta1, state["step"].double()))


class NAdam(_TwoMeans):
    """Adam with Nesterov's momentum, which warms up at the pace of `momentum_decay` (Dozat, 2016)."""

    def __init__(
        self, params: Parameters, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, momentum_decay: float = 4e-3, decoupled_weight_decay: bool = False, *,
        foreach: bool | None = None, maximize: bool = False, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize, "foreach": foreach,
            "capturable": capturable, "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _fresh_state(self, group: Group, parameter: Tensor) -> State:
        return super()._fresh_state(group, parameter) | {"mu_product": scalar(1, parameter)}

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        (beta1, beta2), lr, n = group["betas"], group["lr"], state["step"].double()
        grad = self._decayed(group, parameter, grad)
        now, following = (_nesterov_momentum(count, beta1, group["momentum_decay"]) for count in (n, n + 1))
        product = state["mu_product"].mul_(now).double()
        shares = _nesterov_share(lr, 1 - now, product), _nesterov_share(lr, following, product * following)
        _nadam(parameter, grad, *self._advance(group, grad, state), *shares, _weight_so_far(beta2, n), group["eps"])


class RAdam(_TwoMeans):
    """Adam that starts as plain momentum, and adapts as the mean square grows reliable (Liu and others, 2020)."""

    def __init__(
        self, params: Parameters, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        weight_decay: float = 0, decoupled_weight_decay: bool = False, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize,
            "foreach": foreach, "capturable": capturable, "decoupled_weight_decay": decoupled_weight_decay,
            "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        (beta1, beta2), n = group["betas"], state["step"].double()
        means = self._advance(group, self._decayed(group, parameter, grad), state)
        rate, rectifier = group["lr"] / _weight_so_far(beta1, n), _rectifier(n, beta2, 2 / (1 - beta2) - 1)
        _radam(parameter, *means, rate, rectifier, group["eps"])


class SparseAdam(_TwoMeans):
    """Adam for sparse gradients, such as `Embedding(sparse=True)` gives. It changes only what a gradient stores."""

    _takes_complex, _gradient_layout = False, layout.sparse_coo

    def __init__(
        self, params: Parameters, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def _step_one(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        keys = self._moments(group)
        touched = Touched([parameter, grad, *map(state.__getitem__, keys)])
        parameter, grad, *means = touched.row
        super()._step_one(group, parameter, grad, state | dict(zip(keys, means)))
        touched.write_back()

    def _change(self, group: Group, parameter: Tensor, grad: Tensor, state: State) -> None:
        first, second = (_weight_so_far(beta, state["step"].double()) for beta in group["betas"])
        _sparse_adam(parameter, *self._advance(group, grad, state), group["lr"] * second.sqrt() / first, group["eps"])
