"""Learning-rate schedules. Call a scheduler's `step()` after the optimiser's."""

import bisect
import copy
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType
from typing import Any

from microtorch.core.aside import repeated
from microtorch.core.tensor import type_name
from microtorch.optim.optimizer import Optimizer

__all__ = [
    "ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR", "ExponentialLR",
    "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR", "PolynomialLR",
    "ReduceLROnPlateau", "SequentialLR", "StepLR",
]  # fmt: skip

PerGroup = float | Sequence[float]


def _cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) / 2 * (1 + math.cos(math.pi * fraction))


def _wave_at(epoch: float, length: int, growth: int) -> tuple[float, int]:
    """An epoch's position in its wave, and that wave's length, given the first one's."""
    while growth > 1 and epoch >= length:
        epoch, length = epoch - length, length * growth
    return epoch % length, length


def _set_momentum(group: dict[str, Any], momentum: float) -> None:
    group.update({"betas": (momentum, *group["betas"][1:])} if "betas" in group else {"momentum": momentum})


def _attributes_of(function: Any) -> dict[str, Any] | None:
    """What is saved of a schedule's function: nothing, but the attributes of a callable object."""
    return None if function is None or isinstance(function, FunctionType) else dict(getattr(function, "__dict__", {}))


class LRScheduler:
    """The base class of schedules. A subclass overrides `get_lr`, which reads `last_epoch`, the count of steps.

    Schedules that scale the current rate, such as `StepLR`, can be applied together and respect changes made by hand.
    """

    _get_lr_called_within_step = True  # subclasses written for PyTorch warn unless it is

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        self._attach(optimizer)
        for group in optimizer.param_groups:
            if last_epoch == -1:
                group.setdefault("initial_lr", float(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(f"{type(self).__name__}: to resume from last_epoch, each group needs an 'initial_lr'")
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._start()

    def _attach(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(self).__name__}: expected an Optimizer, got {type_name(optimizer)}")
        self.optimizer = optimizer

    def _start(self) -> None:
        self._step_count = 0
        self.step()

    def _start_afresh(self) -> None:
        self.last_epoch = -1
        self._start()

    def _go_back(self) -> None:
        """Take back the step that making it took."""
        self.last_epoch -= 1

    def _take_over(self) -> None:
        """Begin at a milestone of a `SequentialLR`, from the rates that the schedule before has left."""
        self._start_afresh()
        if hasattr(self, "_get_closed_form_lr"):  # by which a subclass written for PyTorch sets its own
            self._apply(self._get_closed_form_lr())

    def _expect(self, holds: bool, what: str, got: object) -> None:
        if not holds:
            raise ValueError(f"{type(self).__name__}: expected {what}, got {got!r}")

    def _expect_momentum(self, is_cycled: bool) -> None:
        has_momentum = "momentum" in self.optimizer.defaults or "betas" in self.optimizer.defaults
        self._expect(has_momentum or not is_cycled, "an optimiser with a momentum to cycle", type(self.optimizer))

    def _per_group(self, name: str, value: Any) -> list[Any]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        self._expect(len(values) == count, f"one {name} for each of {count} parameter groups", value)
        return values

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _scaled(self, factor: float) -> list[float]:
        """The current rates times a factor. On starting or resuming they are right as they are."""
        return [lr * factor if self._step_count > 1 else lr for lr in self._rates()]

    def _apply(self, rates: Iterable[float]) -> None:
        for group, lr in zip(self.optimizer.param_groups, self._per_group("rate", list(rates))):
            group["lr"] = float(lr)
        self._last_lr = self._rates()

    def get_lr(self) -> list[float]:
        """Compute each group's rate for `last_epoch`. To read the rates, use `get_last_lr`."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr()")

    def get_last_lr(self) -> list[float]:
        """Return each group's rate as this scheduler last set it."""
        return self._last_lr

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "step" in vars(cls):
            cls.step = repeated(cls.step)  # type: ignore[method-assign]

    @repeated
    def step(self, epoch: None = None) -> None:
        """Advance by one, and set the optimiser's rates."""
        if epoch is not None:
            raise TypeError(f"{type(self).__name__}.step: cannot go to an epoch; call step() once for each instead")
        self._step_count += 1
        self.last_epoch += 1
        self._apply(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """Return the settings and the position. The current rates belong to the optimiser's state."""
        return {key: value for key, value in vars(self).items() if key != "optimizer"}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in a state that `state_dict` returned. If it is another kind of scheduler's, nothing changes."""
        self._check_state(state_dict)
        vars(self).update(copy.deepcopy(self._translated(dict(state_dict))))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._translated(state))

    def _translated(self, state: dict[str, Any]) -> dict[str, Any]:
        """A state in the terms that this class uses, where PyTorch or an earlier release uses others."""
        return state

    def _check_state(self, state_dict: dict[str, Any]) -> None:
        state = self._translated(dict(state_dict))
        if missing := [key for key in self.state_dict() if key not in state and not key.startswith("_")]:
            raise ValueError(f"{type(self).__name__}.load_state_dict: the state lacks {', '.join(missing)}")


_LRScheduler = LRScheduler  # the name that many scripts still subclass


class _FromBase(LRScheduler):
    """A schedule that scales the current rates, but at a milestone goes back to the initial ones first."""

    def _take_over(self) -> None:
        self._apply(self.base_lrs)
        self._start_afresh()


class LambdaLR(LRScheduler):
    """The rate is the initial one times `lr_lambda(epoch)`. A list gives each group its own function."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        self.lr_lambdas = self._per_group("lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [lr * function(self.last_epoch) for lr, function in zip(self.base_lrs, self.lr_lambdas)]

    def state_dict(self) -> dict[str, Any]:
        """Functions are not saved. The attributes of a callable object are."""
        return {**super().state_dict(), "lr_lambdas": list(map(_attributes_of, self.lr_lambdas))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        functions = self.lr_lambdas
        super().load_state_dict(state_dict)
        kept, self.lr_lambdas = self.lr_lambdas, functions
        for function, attributes in zip(functions, kept):
            if attributes:
                vars(function).update(attributes)


class MultiplicativeLR(LambdaLR):
    """Multiply the rate by `lr_lambda(epoch)` at every epoch after the first."""

    def _take_over(self) -> None:
        self.last_epoch = -1  # with the count of steps left as it is, so that `lr_lambda(0)` applies, as in PyTorch
        self.step()

    def get_lr(self) -> list[float]:
        if self._step_count == 1:
            return self._rates()
        return [lr * function(self.last_epoch) for lr, function in zip(self._rates(), self.lr_lambdas)]


class StepLR(_FromBase):
    """Multiply the rate by `gamma` every `step_size` epochs."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1) -> None:
        self._expect(step_size > 0, "a positive step_size", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        due = self.last_epoch and not self.last_epoch % self.step_size
        return [lr * self.gamma if due else lr for lr in self._rates()]


class MultiStepLR(_FromBase):
    """Multiply the rate by `gamma` at each epoch in `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = dict(Counter(milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [lr * self.gamma ** self.milestones.get(self.last_epoch, 0) for lr in self._rates()]


class ExponentialLR(_FromBase):
    """Multiply the rate by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return self._scaled(self.gamma)


class ConstantLR(_FromBase):
    """Multiply the rate by `factor` for the first `total_iters` epochs."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5, last_epoch: int = -1) -> None:
        self._expect(0 < factor <= 1, "factor in (0, 1]", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        factor = {self.total_iters: 1 / self.factor, 0: self.factor}.get(self.last_epoch, 1)
        return [lr * factor for lr in self._rates()]


class LinearLR(_FromBase):
    """Multiply the rate by a factor that goes evenly from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self._expect(0 < start_factor <= 1, "start_factor in (0, 1]", start_factor)
        self._expect(0 <= end_factor <= 1, "end_factor in [0, 1]", end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if not self.last_epoch:
            return [lr * self.start_factor for lr in self._rates()]
        if self.last_epoch > self.total_iters:
            return self._rates()
        rise = self.end_factor - self.start_factor
        return self._scaled(1 + rise / (self.total_iters * self.start_factor + (self.last_epoch - 1) * rise))


class PolynomialLR(_FromBase):
    """Multiply the rate by `(1 - epoch / total_iters) ** power`, which reaches zero and stays there."""

    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1) -> None:
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        left = self.total_iters - self.last_epoch
        return self._scaled((left / (left + 1)) ** self.power if left >= 0 else 1)


class CosineAnnealingLR(_FromBase):
    """Take the rate down to `eta_min` along half a cosine wave of `T_max` epochs. After that the wave rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1) -> None:
        self._expect(T_max > 0, "a positive T_max", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        epoch, floor = self.last_epoch, self.eta_min
        if self._step_count == 1:
            return self._rates()
        before, now = (_cosine(1, 0, n / self.T_max) for n in (epoch - 1, epoch))
        if not before:  # no factor lifts the rate off the floor
            return [lr + (base - floor) * now for lr, base in zip(self._rates(), self.base_lrs)]
        return [floor + (lr - floor) * (now / before) for lr in self._rates()]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Half cosine waves down to `eta_min`: the first lasts `T_0` epochs, and each next one `T_mult` times as long.

    `T_i` is the length of the current wave, and `T_cur` the position in it. Resume with `load_state_dict`: as in
    PyTorch, `last_epoch` counts one restart at most, so with `T_mult` above 1 it gives the same run only that far.
    """

    def __init__(
        self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self._expect(T_0 >= 1 and T_mult >= 1, "T_0 and T_mult of 1 or more", (T_0, T_mult))
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        self.T_i = T_0
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def _translated(self, state: dict[str, Any]) -> dict[str, Any]:
        if "T_cur" in state or not {"last_epoch", "T_0", "T_mult"} <= state.keys():
            return state
        return state | dict(zip(("T_cur", "T_i"), _wave_at(state["last_epoch"], state["T_0"], state["T_mult"])))

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.T_cur / self.T_i) for base in self.base_lrs]

    def step(self, epoch: float | None = None) -> None:
        """Advance by one, or go to `epoch`, which may be fractional."""
        if epoch is None:
            if self.last_epoch < 0:  # as when a SequentialLR starts it afresh
                self.T_cur, self.T_i = -1, self.T_0
            self.T_cur += 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
            return super().step()
        self._expect(epoch >= 0, "an epoch that is not negative", epoch)
        self.last_epoch = math.floor(epoch)
        self.T_cur, self.T_i = _wave_at(epoch, self.T_0, self.T_mult)
        self._apply(self.get_lr())


class CyclicLR(LRScheduler):
    """Take the rate from `base_lr` to `max_lr` and back in straight lines, again and again. It steps once a batch.

    The height is halved each cycle in `mode` "triangular2", and multiplied by `gamma` each step in "exp_range". Or it
    is multiplied by `scale_fn` of the count of cycles or of "iterations". The momentum moves the opposite way.
    """

    def __init__(
        self, optimizer: Optimizer, base_lr: PerGroup, max_lr: PerGroup, step_size_up: int = 2000,
        step_size_down: int | None = None, mode: str = "triangular", gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None, scale_mode: str = "cycle", cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8, max_momentum: PerGroup = 0.9, last_epoch: int = -1,
    ) -> None:  # fmt: skip
        self._attach(optimizer)
        modes = ("triangular", "triangular2", "exp_range")
        self._expect(scale_fn is not None or mode in modes, f"a scale_fn, or a mode among {modes}", mode)
        down = step_size_up if step_size_down is None else step_size_down
        self._expect(step_size_up > 0 and down >= 0, "a positive step size", (step_size_up, down))
        self._expect_momentum(cycle_momentum)
        self.total_size, self.step_ratio = float(step_size_up + down), step_size_up / (step_size_up + down)
        self.mode, self.gamma, self._scale_fn_custom, self.cycle_momentum = mode, gamma, scale_fn, cycle_momentum
        self.scale_mode = scale_mode if scale_fn is not None else "iterations" if mode == "exp_range" else "cycle"
        self.max_lrs, bases = self._per_group("max_lr", max_lr), self._per_group("base_lr", base_lr)
        if cycle_momentum:
            self.base_momentums = self._per_group("base_momentum", base_momentum)
            self.max_momentums = self._per_group("max_momentum", max_momentum)
        for group, base in zip(optimizer.param_groups, bases) if last_epoch == -1 else ():
            group["lr"] = base
        super().__init__(optimizer, last_epoch)
        self.base_lrs = bases

    def scale_fn(self, x: float) -> float:
        """Return what the height is multiplied by, at this count of cycles or of steps."""
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom(x)
        return self.gamma**x if self.mode == "exp_range" else 0.5 ** (x - 1) if self.mode == "triangular2" else 1

    def get_lr(self) -> list[float]:
        cycles, part = divmod(self.last_epoch / self.total_size, 1)
        height = part / self.step_ratio if part <= self.step_ratio else (1 - part) / (1 - self.step_ratio)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)
        if self.cycle_momentum:
            for group, low, high in zip(self.optimizer.param_groups, self.base_momentums, self.max_momentums):
                _set_momentum(group, high - (high - low) * height)
        return [low + (high - low) * height for low, high in zip(self.base_lrs, self.max_lrs)]

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_scale_fn_custom": _attributes_of(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        function = self._scale_fn_custom
        super().load_state_dict(state_dict)
        self._scale_fn_custom = function
        if function is not None and (attributes := state_dict.get("_scale_fn_custom")):
            vars(function).update(copy.deepcopy(attributes))


class OneCycleLR(LRScheduler):
    """Raise the rate from `max_lr / div_factor` to `max_lr`, then lower it to that start over `final_div_factor`.

    It steps once a batch. The momentum, or Adam's first beta, moves the opposite way. With `three_phase` the rate
    comes back down to its start as quickly as it rose, before it falls the rest of the way.
    """

    # A turn of the schedule has its step, and the groups' keys for the rate and the momentum there.
    _first_turn = (0, "initial_lr", "max_momentum")

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        self._attach(optimizer)
        counts: list[Any] = [epochs, steps_per_epoch] if total_steps is None else [total_steps]
        whole = all(isinstance(n, int) and n > 0 for n in counts)
        self._expect(whole, "total_steps, or epochs and steps_per_epoch, as positive integers", counts)
        self._expect(0 <= pct_start <= 1, "pct_start in [0, 1]", pct_start)
        self._expect(anneal_strategy in ("cos", "linear"), "anneal_strategy 'cos' or 'linear'", anneal_strategy)
        self._expect_momentum(cycle_momentum)
        self.total_steps, self.cycle_momentum = math.prod(counts), cycle_momentum
        self._anneal_func_type, peak = anneal_strategy, pct_start * self.total_steps - 1
        self._turns = [
            self._first_turn,
            (peak, "max_lr", "base_momentum"),
            *([(2 * peak, "initial_lr", "max_momentum")] if three_phase else []),
            (self.total_steps - 1, "min_lr", "max_momentum"),
        ]
        given = {"max_lr": max_lr, "base_momentum": base_momentum, "max_momentum": max_momentum}
        columns = [self._per_group(name, value) for name, value in given.items()]
        for group, top, low, high in zip(optimizer.param_groups, *columns) if last_epoch == -1 else ():
            group.update(initial_lr=top / div_factor, max_lr=top, min_lr=top / div_factor / final_div_factor)
            if cycle_momentum:
                group.update(base_momentum=low, max_momentum=high)
        super().__init__(optimizer, last_epoch)

    def _translated(self, state: dict[str, Any]) -> dict[str, Any]:
        turns = [(end["end_step"], end["end_lr"], end["end_momentum"]) for end in state.pop("_schedule_phases", ())]
        return state | {"_turns": [self._first_turn, *turns]} if turns else state

    def get_lr(self) -> list[float]:
        step = self.last_epoch
        self._expect(step <= self.total_steps, f"at most {self.total_steps} steps", step)
        turn = next((i for i, (at, *_) in enumerate(self._turns) if i and step <= at), len(self._turns) - 1)
        start, end = self._turns[turn - 1], self._turns[turn]
        fraction = (step - start[0]) / (end[0] - start[0]) if end[0] != start[0] else 1
        anneal = _cosine if self._anneal_func_type == "cos" else lambda a, b, part: a + (b - a) * part
        for group in self.optimizer.param_groups if self.cycle_momentum else ():
            _set_momentum(group, anneal(group[start[2]], group[end[2]], fraction))
        return [anneal(group[start[1]], group[end[1]], fraction) for group in self.optimizer.param_groups]


class _Several(_FromBase):
    def _gather(self, optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> None:
        self._attach(optimizer)
        for scheduler in schedulers:
            usable = scheduler.optimizer is optimizer and not isinstance(scheduler, ReduceLROnPlateau)
            self._expect(usable, "schedulers of this optimiser that need no metric", scheduler)
        self._schedulers = list(schedulers)

    def _go_back(self) -> None:
        for scheduler in self._schedulers:
            scheduler._go_back()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "_schedulers": [scheduler.state_dict() for scheduler in self._schedulers]}

    def _check_state(self, state_dict: dict[str, Any]) -> None:
        states = state_dict.get("_schedulers", ())
        self._expect(len(states) == len(self._schedulers), f"{len(self._schedulers)} schedulers' states", len(states))
        for scheduler, state in zip(self._schedulers, states):
            scheduler._check_state(state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        schedulers = self._schedulers
        super().load_state_dict(state_dict)
        self._schedulers = schedulers
        for scheduler, state in zip(schedulers, state_dict["_schedulers"]):
            scheduler.load_state_dict(state)


class ChainedScheduler(_Several):
    """Step several schedulers of one optimiser at once, each on the rates that the last one left."""

    def __init__(self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None) -> None:
        self._expect(len(schedulers) > 0, "one scheduler or more", schedulers)
        self._gather(optimizer or schedulers[0].optimizer, schedulers)
        self.base_lrs, self._last_lr = schedulers[0].base_lrs, self._rates()

    def _start_afresh(self) -> None:
        for scheduler in self._schedulers:
            scheduler._start_afresh()
        self._last_lr = self._rates()

    def step(self) -> None:  # type: ignore[override]
        for scheduler in self._schedulers:
            scheduler.step()
        self._last_lr = self._rates()


class SequentialLR(_Several):
    """Follow one scheduler after another, such as a warm-up and then a decay. The next starts at each milestone."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int], last_epoch: int = -1
    ) -> None:
        self._gather(optimizer, schedulers)
        self._expect(len(schedulers) == len(milestones) + 1, "one milestone fewer than schedulers", milestones)
        self._expect(last_epoch == -1, "last_epoch=-1 (resume with load_state_dict)", last_epoch)
        self._milestones, self.last_epoch = list(milestones), 0
        self.base_lrs = [group["initial_lr"] for group in optimizer.param_groups]
        self._apply(self.base_lrs)
        self._go_back()
        self._current()._start()  # as in PyTorch, one that holds others passes this on to them as an ordinary step
        self._last_lr = self._rates()

    def _current(self) -> LRScheduler:
        return self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]

    def _start_afresh(self) -> None:
        self.last_epoch = 0
        self._current()._start_afresh()
        self._last_lr = self._rates()

    def step(self) -> None:  # type: ignore[override]
        self.last_epoch += 1
        if self.last_epoch in self._milestones:
            self._current()._take_over()
        else:
            self._current().step()
        self._last_lr = self._rates()


class ReduceLROnPlateau(LRScheduler):
    """Multiply the rate by `factor` when the metric given to `step` has not improved for more than `patience` steps.

    An improvement must pass `threshold`, relatively or absolutely. `cooldown` steps after a cut are not counted.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: PerGroup = 0,
        eps: float = 1e-8,
    ) -> None:
        self._attach(optimizer)
        self._expect(factor < 1, "a factor below 1", factor)
        self._expect(mode in ("min", "max"), "mode 'min' or 'max'", mode)
        self._expect(threshold_mode in ("rel", "abs"), "threshold_mode 'rel' or 'abs'", threshold_mode)
        self._per_group("min_lr", min_lr)
        self.mode, self.factor, self.patience, self.cooldown, self.eps = mode, factor, patience, cooldown, eps
        self.threshold, self.threshold_mode, self._min_lr = threshold, threshold_mode, min_lr
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    def _translated(self, state: dict[str, Any]) -> dict[str, Any]:
        if "min_lrs" in state:
            for_each, for_all = state.pop("min_lrs"), state.pop("default_min_lr", None)
            state["_min_lr"] = for_each if for_all is None else for_all
        return state

    def step(self, metrics: Any) -> None:  # type: ignore[override]
        """Note the latest value of the metric."""
        value, sign, rates = float(metrics), 1 if self.mode == "max" else -1, self._rates()
        margin = sign * self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if sign * value > sign * bar:
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter > 0:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            cut = [max(lr * self.factor, least) for lr, least in zip(rates, self._per_group("min_lr", self._min_lr))]
            rates = [new if old - new > self.eps else old for old, new in zip(rates, cut)]
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
        self._apply(rates)
