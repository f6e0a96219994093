"""Loss scaling."""

import warnings
from collections.abc import Iterable
from typing import Any

from microtorch.backends.cuda import discovery
from microtorch.core import attributes, dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import full

_veto = Primitive("GradScaler.veto", "veto(flag)", writes="flag")  # so that a replay makes it, in its place
_unscale = Primitive("unscale_", "unscale(factor, overflowed, *gradients)", writes=lambda factor, *rest: rest)


class GradScaler:
    """Multiplies a loss by a large number, so that float16 gradients do not vanish, and divides them again.

    A step whose gradients overflowed is skipped, and the scale shrinks by `backoff_factor`. After `growth_interval`
    good steps in a row it grows by `growth_factor`. All this stays on the device: with SGD and Adam, nothing waits.
    """

    def __init__(
        self,
        device: attributes.DeviceLike = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and attributes.device(device or "cuda").type == "cuda" and not discovery.survey()[0]:
            warnings.warn("GradScaler: CUDA is not available, so the scaler is disabled", stacklevel=2)
            enabled = False
        if enabled and not (growth_factor > 1 > backoff_factor):
            raise ValueError(
                f"GradScaler: expected growth_factor > 1 > backoff_factor, got {growth_factor} and {backoff_factor}"
            )
        self._enabled, self._growth_factor, self._backoff_factor = enabled, growth_factor, backoff_factor
        self._growth_interval = growth_interval
        self._scale, self._good_steps = full((), init_scale, dtype=dtypes.float32), full((), 0)
        self._overflowed: dict[Any, Tensor] = {}  # for each optimiser unscaled since the last update
        self._stepped: set[Any] = set()

    def scale(self, outputs: Any) -> Any:
        """Return a tensor, or each of several, times the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            self._scale, self._good_steps = self._scale.to(outputs.device), self._good_steps.to(outputs.device)
            return outputs * self._scale
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale: expected a Tensor or an iterable of them, got {type_name(outputs)}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    def unscale_(self, optimizer: Any) -> None:
        """Divide the optimiser's gradients by the scale, as clipping them needs. Otherwise `step` does it."""
        if not self._enabled:
            return
        if optimizer in self._overflowed:
            raise RuntimeError("unscale_: these gradients have already been unscaled since the last update()")
        owners = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        if not owners:
            raise RuntimeError("unscale_: no parameter has a gradient; call scale(loss).backward() first")
        for parameter in owners:
            if parameter.grad.dtype is dtypes.float16:
                raise ValueError(f"unscale_: {describe(parameter.grad)} would underflow; keep parameters in float32")
            if parameter.device != self._scale.device:
                raise RuntimeError(
                    f"unscale_: the scale is on {self._scale.device}, but a gradient on {parameter.device}"
                )
        factor, overflowed = 1 / self._scale, self._scale.new_zeros(())
        dense = [p.grad for p in owners if p.grad.layout is attributes.layout.strided]
        _unscale(factor, overflowed, *dense)
        for parameter in owners:
            if parameter.grad.layout is not attributes.layout.strided:
                parameter.grad = parameter.grad * factor
                stored = parameter.grad.to_sparse().coalesce().values()
                overflowed = where(stored.isfinite().all(), overflowed, 1)
        self._overflowed[optimizer] = overflowed

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscale the gradients, and call `optimizer.step` unless any of them is infinite or NaN."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if args or "closure" in kwargs:
            raise RuntimeError("step: a closure cannot be used with an enabled GradScaler")
        if optimizer in self._stepped:
            raise RuntimeError("step: this optimiser has already stepped since the last update()")
        if optimizer not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.add(optimizer)
        overflowed = self._overflowed[optimizer]
        backend: Any = overflowed._backend
        if not _steps_in_kernels_alone(optimizer, backend):
            return None if overflowed else optimizer.step(**kwargs)
        _veto(overflowed)
        try:
            return optimizer.step(**kwargs)
        finally:
            backend.veto(None)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Adjust the scale, or set it. Call this once an iteration, after every optimiser's `step`."""
        if not self._enabled:
            return
        # In place, so that a graph's next replay sees the new values.
        if new_scale is not None:
            self._scale.copy_(new_scale.detach().reshape(()) if isinstance(new_scale, Tensor) else new_scale)
        elif not self._overflowed:
            raise RuntimeError("update: no gradients have been checked; call step() first")
        else:
            first, *others = self._overflowed.values()
            overflowed = sum(others, first) != 0
            good_steps = where(overflowed, 0, self._good_steps + 1)
            due, grown = good_steps >= self._growth_interval, self._scale * self._growth_factor
            kept = where(due & grown.isfinite(), grown, self._scale)
            self._scale.copy_(where(overflowed, self._scale * self._backoff_factor, kept))
            self._good_steps.copy_(where(due, 0, good_steps))
        self._overflowed, self._stepped = {}, set()

    def get_scale(self) -> float:
        """Return the scale, which is 1 when disabled. This waits for the device."""
        return self._scale.item() if self._enabled else 1.0

    def is_enabled(self) -> bool:
        return self._enabled

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def state_dict(self) -> dict[str, Any]:
        """Return the state, in PyTorch's form. It is empty when disabled."""
        if not self._enabled:
            return {}
        return {
            "scale": self.get_scale(),
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": self._good_steps.item(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        if not self._enabled:
            return
        keys = "scale", "_growth_tracker", "growth_factor", "backoff_factor", "growth_interval"
        if missing := [key for key in keys if key not in state_dict]:
            raise RuntimeError(f"load_state_dict: {missing[0]!r} is missing, as it is from a disabled scaler's state")
        scale, good_steps, self._growth_factor, self._backoff_factor, self._growth_interval = (
            state_dict[k] for k in keys
        )
        self._scale.fill_(scale)
        self._good_steps.fill_(good_steps)


def _steps_in_kernels_alone(optimizer: Any, backend: Any) -> bool:
    """Whether a step can be skipped on a GPU. SGD's first step ignores dampening, so it must not be."""
    kind = type(optimizer)
    grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    return (
        hasattr(backend, "veto")
        and kind.__module__.startswith("microtorch.optim.")
        and kind.__name__ in ("SGD", "Adam", "AdamW")
        and not any(group.get("dampening") for group in optimizer.param_groups)
        and {(grad._backend, grad.layout) for grad in grads} == {(backend, attributes.layout.strided)}
    )
