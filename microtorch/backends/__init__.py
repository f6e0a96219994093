"""What ops compute with: one backend object for each device."""

from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Array, Backend

__all__ = ["CPU", "Array", "Backend", "backend_for"]


def backend_for(kind: str, index: int | None) -> Backend:
    if kind == "cpu":
        return CPU
    raise RuntimeError(f"device {kind!r} is not available: this build computes on the CPU only")
