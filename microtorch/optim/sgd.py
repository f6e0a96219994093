"""Stochastic gradient descent."""

from microtorch.ops.making.creation import zeros_like
from microtorch.optim.optimizer import Batch, Group, Optimizer, Parameters
from microtorch.optim.sparing import update_sparingly


class SGD(Optimizer):
    """With `g = grad + weight_decay * p` and `v = momentum * v + (1 - dampening) * g`, a step is `p -= lr * v`.

    With `nesterov` it is `p -= lr * (g + momentum * v)`. The first `v` is `g`. Each step is one pass of a compiled
    kernel, so `foreach` and `fused` change nothing.
    """

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        settings = {"lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(
            params, {**settings, "nesterov": nesterov, "maximize": maximize, "foreach": foreach, "fused": fused}
        )

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr", "momentum", "weight_decay")
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"]):
            raise ValueError("SGD: Nesterov momentum needs a momentum, and no dampening")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _update(self) -> None:
        batches: list[Batch] = []
        spared: list[Batch] = []
        fresh = {}  # velocities, which join the state only once the step has happened
        for group in self.param_groups:
            momentum, rows, first_rows = group["momentum"], [], []
            for parameter in group["params"]:
                if (grad := parameter.grad) is None:
                    continue
                if not momentum:
                    rows += [parameter, grad]
                elif (velocity := self.state[parameter].get("momentum_buffer")) is not None:
                    rows += [parameter, grad, velocity]
                else:
                    velocity = fresh[parameter] = zeros_like(parameter)
                    first_rows += [parameter, grad, velocity]
            lr, rest = float(group["lr"]), (group["weight_decay"], group["nesterov"], group["maximize"])
            batches.append(((lr, momentum, group["dampening"], *rest), 3 if momentum else 2, rows))
            if not (momentum or group["weight_decay"]):
                spared.append(batches[-1])
            batches.append(((lr, momentum, 0, *rest), 3, first_rows))
        update_sparingly("sgd", batches, spared)
        for parameter, velocity in fresh.items():
            self.state[parameter]["momentum_buffer"] = velocity
