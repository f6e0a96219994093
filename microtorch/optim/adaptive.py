"""RMSprop (Hinton, 2012), Adagrad (Duchi, Hazan and Singer, 2011) and Adadelta (Zeiler, 2012).

In each, `g = grad + weight_decay * p`. A step is one pass of a kernel, so `foreach`, `fused` and `capturable` change
nothing.
"""

from microtorch.optim.optimizer import Batch, Group, Optimizer, Parameters
from microtorch.optim.sparing import update_sparingly


class RMSprop(Optimizer):
    """A step is `p -= lr * g / (sqrt(v) + eps)`, where `v` is a running mean of `g**2` that decays by `alpha`.

    `centered` takes the square of the running mean of `g` from `v`. `momentum` applies to the divided gradient.
    """

    _rule = "rmsprop"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps, "centered": centered,
            "weight_decay": weight_decay, "capturable": capturable, "foreach": foreach, "maximize": maximize,
            "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr", "alpha", "eps", "weight_decay", "momentum")

    def _moments(self, group: Group) -> tuple[str, ...]:
        optional = ("momentum_buffer",) * bool(group["momentum"]) + ("grad_avg",) * bool(group["centered"])
        return ("square_avg", *optional)

    def _batch(self, group: Group) -> Batch:
        settings = (group[key] for key in ("alpha", "eps", "weight_decay", "momentum", "centered", "maximize"))
        return (float(group["lr"]), *settings), *self._rows(group)


class Adagrad(Optimizer):
    """Step `n`, counted from 0, is `p -= lr / (1 + n * lr_decay) * g / (sqrt(s) + eps)`, where `s` sums `g**2`."""

    _rule = "adagrad"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value, "foreach": foreach, "maximize": maximize,
            "differentiable": differentiable, "fused": fused,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("sum",)

    def _batch(self, group: Group) -> Batch:
        rows = self._rows(group, group["initial_accumulator_value"])
        settings = (group[key] for key in ("lr_decay", "eps", "weight_decay", "maximize"))
        return (float(group["lr"]), *settings), *rows

    def _update(self) -> None:
        batches = list(map(self._batch, self.param_groups))
        spared = [batch for batch, group in zip(batches, self.param_groups) if not group["weight_decay"]]
        update_sparingly(self._rule, batches, spared)


class Adadelta(Optimizer):
    """A step is `p -= lr * d`, with `d = g * sqrt((u + eps) / (v + eps))`.

    `u` and `v` are running means of `d**2` and `g**2`, which decay by `rho`.
    """

    _rule = "adadelta"

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay, "maximize": maximize,
            "capturable": capturable, "foreach": foreach, "differentiable": differentiable,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr", "eps", "weight_decay")
        if not 0 <= group["rho"] <= 1:
            raise ValueError(f"Adadelta: invalid rho, {group['rho']}: expected it in [0, 1]")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("square_avg", "acc_delta")

    def _batch(self, group: Group) -> Batch:
        settings = (group[key] for key in ("rho", "eps", "weight_decay", "maximize"))
        return (float(group["lr"]), *settings), *self._rows(group)
