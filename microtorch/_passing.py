"""What scripts call in passing. Each says what it does here."""

from collections.abc import Callable
from typing import Any

from microtorch.backends.reference.base import Arrays
from microtorch.core import attributes

__all__ = [
    "are_deterministic_algorithms_enabled", "compile", "get_default_device", "set_default_device",
    "use_deterministic_algorithms",
]  # fmt: skip


def compile(model: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Return the model or function itself, which runs eagerly. No option of PyTorch's compiler changes a result."""
    return (lambda model: model) if model is None else model


def set_default_device(device: attributes.DeviceLike) -> None:
    """Accept the CPU, which is always the default, and refuse any other device."""
    if device is not None and attributes.device(device).type != "cpu":
        raise NotImplementedError(f"set_default_device: the default is always the CPU; pass device={str(device)!r}")


def get_default_device() -> attributes.device:
    """Return the CPU."""
    return attributes.device("cpu")


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Refuse, or warn of, a GPU's floating-point sums by index, whose order varies. The CPU is always deterministic."""
    Arrays.deterministic = "off" if not mode else "warn" if warn_only else "error"


def are_deterministic_algorithms_enabled() -> bool:
    """Return what `use_deterministic_algorithms` last set."""
    return Arrays.deterministic != "off"
