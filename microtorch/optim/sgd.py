"""Stochastic gradient descent."""

from microtorch.core.aside import once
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
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr, "momentum": momentum, "dampening": dampening, "weight_decay": weight_decay, "nesterov": nesterov,
            "maximize": maximize, "foreach": foreach, "differentiable": differentiable, "fused": fused,
        }  # fmt: skip
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        self._check_range(group, "lr", "momentum", "weight_decay")
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"]):
            raise ValueError("SGD: Nesterov momentum needs a momentum, and no dampening")

    def _moments(self, group: Group) -> tuple[str, ...]:
        return ("momentum_buffer",) if group["momentum"] else ()

    def _batch(self, group: Group) -> Batch:
        """The rows of the parameters that need no velocity, or have one already."""
        momentum, rows = group["momentum"], []
        for parameter in group["params"]:
            if (grad := parameter.grad) is not None and not momentum:
                rows += [parameter, grad]
            elif grad is not None and (velocity := self.state[parameter].get("momentum_buffer")) is not None:
                rows += [parameter, grad, velocity]
        settings = (group[key] for key in ("dampening", "weight_decay", "nesterov", "maximize"))
        return (float(group["lr"]), momentum, *settings), 3 if momentum else 2, rows

    def _update(self) -> None:
        batches: list[Batch] = []
        spared: list[Batch] = []
        fresh = {}  # velocities, which join the state only once the step has happened
        for group in self.param_groups:
            batches.append(batch := self._batch(group))
            (lr, momentum, _, *rest), first_rows = batch[0], []
            if not (momentum or group["weight_decay"]):
                spared.append(batch)
            for parameter in group["params"] if momentum and len(batch[2]) < 3 * len(group["params"]) else ():
                if parameter.grad is not None and self.state[parameter].get("momentum_buffer") is None:
                    fresh[parameter] = once(zeros_like)(parameter)
                    first_rows += [parameter, parameter.grad, fresh[parameter]]
            batches.append(((lr, momentum, 0, *rest), 3, first_rows))
        update_sparingly("sgd", batches, spared)
        for parameter, velocity in fresh.items():
            self.state[parameter]["momentum_buffer"] = velocity
