"""Averaging a model's weights over its training: evenly (Izmailov and others, 2018), or with exponential decay."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from microtorch.core import attributes, dtypes
from microtorch.core.grad_mode import no_grad
from microtorch.core.tensor import Tensor
from microtorch.nn.modules.module import Module
from microtorch.nn.modules.normalization import _BatchNorm
from microtorch.ops import tensor, where
from microtorch.optim.lr_scheduler import LRScheduler, PerGroup
from microtorch.optim.optimizer import Optimizer

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn", "get_swa_multi_avg_fn",
    "update_bn",
]  # fmt: skip


class _Averaging:
    """Moves an average, or a list of them in place, towards the newest values. With no `decay`, all count alike."""

    def __init__(self, decay: float | None = None) -> None:
        if not (decay is None or 0 <= decay <= 1):
            raise ValueError(f"an exponential moving average needs a decay from 0 to 1, got {decay}")
        self.decay = decay

    def share(self, count: Any) -> Any:
        return 1 / (count + 1) if self.decay is None else 1 - self.decay

    @no_grad
    def __call__(self, averaged: Any, current: Any, count: Any) -> Any:
        share = self.share(count.double() if isinstance(count, Tensor) else count)
        if isinstance(averaged, Tensor):
            return _blend([averaged.clone()], [current], share)[0]
        _blend(averaged, current, share)


def _blend(averages: Sequence[Tensor], newest: Sequence[Tensor], share: Any) -> Sequence[Tensor]:
    for average, new in zip(averages, newest):
        part = share.to(average.device) if isinstance(share, Tensor) else share
        if average.dtype.is_floating_point or average.dtype.is_complex:
            average.lerp_(new, part)
        else:
            average.copy_(average.double().lerp(new.double(), part))
    return averages


def get_swa_avg_fn() -> Callable[..., Any]:
    """Return the `avg_fn` of an even average."""
    return _Averaging()


def get_swa_multi_avg_fn() -> Callable[..., Any]:
    """Return the `multi_avg_fn` of an even average."""
    return _Averaging()


def get_ema_avg_fn(decay: float = 0.999) -> Callable[..., Any]:
    """Return the `avg_fn` of an exponential moving average."""
    return _Averaging(decay)


def get_ema_multi_avg_fn(decay: float = 0.999) -> Callable[..., Any]:
    """Return the `multi_avg_fn` of an exponential moving average."""
    return _Averaging(decay)


class AveragedModel(Module):
    """A copy of a model, `module`, whose parameters are the average of those given to `update_parameters`.

    `avg_fn(average, new, count)` returns one tensor's next average, and `multi_avg_fn` changes a list in place.
    Buffers are copied or, with `use_buffers`, averaged too.
    """

    n_averaged: Tensor

    def __init__(
        self, model: Module, device: attributes.DeviceLike = None, avg_fn: Callable[..., Any] | None = None,
        multi_avg_fn: Callable[..., Any] | None = None, use_buffers: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise ValueError("AveragedModel: expected avg_fn or multi_avg_fn, but not both")
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        self.register_buffer("n_averaged", tensor(0, dtype=dtypes.int64, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad
    def update_parameters(self, model: Module) -> None:
        """Bring the model's present parameters into the average."""
        ours, theirs = ([*each.parameters(), *each.buffers()] for each in (self.module, model))
        if [x.shape for x in ours] != [x.shape for x in theirs]:
            raise ValueError("update_parameters: the model's parameters and buffers are not those of the averaged one")
        theirs = [new.to(old.device, old.dtype) for old, new in zip(ours, theirs)]
        averaged = len(ours) if self.use_buffers else len(list(model.parameters()))
        function, count = self.multi_avg_fn or self.avg_fn or _Averaging(), self.n_averaged
        if isinstance(function, _Averaging):  # which needs no reading of the count
            wide = count.double()
            _blend(ours[:averaged], theirs, where(count == 0, wide + 1, function.share(wide)))
        elif not count:
            averaged = 0
        elif self.multi_avg_fn:
            function(ours[:averaged], theirs[:averaged], count)
        else:
            for old, new in zip(ours[:averaged], theirs):
                old.copy_(function(old, new, count.to(old.device)))
        for old, new in zip(ours[averaged:], theirs[averaged:]):
            old.copy_(new)
        count.add_(1)


@no_grad
def update_bn(loader: Iterable[Any], model: Module, device: attributes.DeviceLike = None) -> None:
    """Measure the statistics of a model's batch norms afresh. Each batch is the input, or a sequence that starts so."""
    momenta = {module: module.momentum for module in model.modules() if isinstance(module, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    try:
        for module in momenta:
            module.reset_running_stats()
            module.momentum = None
        model.train()
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        for module, momentum in momenta.items():
            module.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Take the rate to `swa_lr` in `anneal_epochs`, along half a cosine wave or a line, and keep it there."""

    def __init__(
        self, optimizer: Optimizer, swa_lr: PerGroup, anneal_epochs: int = 10, anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._attach(optimizer)
        self._expect(anneal_strategy in ("cos", "linear"), "anneal_strategy 'cos' or 'linear'", anneal_strategy)
        self._expect(isinstance(anneal_epochs, int) and anneal_epochs >= 0, "a count for anneal_epochs", anneal_epochs)
        for group, rate in zip(optimizer.param_groups, self._per_group("swa_lr", swa_lr)):
            group["swa_lr"] = rate
        self.anneal_epochs, self._anneal_strategy = anneal_epochs, anneal_strategy
        super().__init__(optimizer, last_epoch)

    def _left(self, step: int) -> float:
        """The part of the way that is still to go."""
        done = min(max(step, 0) / self.anneal_epochs, 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * done)) / 2 if self._anneal_strategy == "cos" else 1 - done

    def get_lr(self) -> list[float]:
        before, now = self._left(self._step_count - 2), self._left(self._step_count - 1)
        ends = [group["swa_lr"] for group in self.optimizer.param_groups]
        return [end + (lr - end) * (now and now / before) for lr, end in zip(self._rates(), ends)]
