"""Defaults that scripts set for a whole run. Each says what it does here."""

from importlib import import_module

from microtorch.backends.reference.base import Arrays
from microtorch.core import attributes
from microtorch.core.overriding import switches

__all__ = [
    "are_deterministic_algorithms_enabled", "get_default_device", "set_default_device",
    "use_deterministic_algorithms",
]  # fmt: skip


def set_default_device(device: attributes.DeviceLike) -> None:
    """Set where this thread makes new tensors, outside any `with device(...)`. None is the CPU."""
    backend = attributes.backend_of(device)
    import_module("microtorch.overrides")._set_lasting_device(attributes.device(backend.kind, backend.index))


def get_default_device() -> attributes.device:
    """Return where this thread makes new tensors."""
    chosen = [mode.default_device for mode in switches.modes if hasattr(mode, "default_device")]
    backend = attributes.backend_of(chosen[-1] if chosen else None)
    return attributes.device(backend.kind, backend.index)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Refuse, or warn of, a GPU's floating-point sums by index, whose order varies. The CPU is always deterministic."""
    Arrays.deterministic = "off" if not mode else "warn" if warn_only else "error"


def are_deterministic_algorithms_enabled() -> bool:
    """Return what `use_deterministic_algorithms` last set."""
    return Arrays.deterministic != "off"
