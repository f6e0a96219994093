"""What ops compute with: one backend object for each device."""

from importlib import import_module

from microtorch.backends import cuda, cudnn, mps
from microtorch.backends.common.arrays import Array
from microtorch.backends.cpu import CPU
from microtorch.backends.cuda import discovery
from microtorch.backends.reference import Backend

__all__ = ["CPU", "Array", "Backend", "OutOfMemoryError", "backend_for", "cuda", "cudnn", "mps"]


class OutOfMemoryError(RuntimeError):
    """An op could not allocate its result. Nothing is harmed: free some tensors, or try a smaller batch."""


def backend_for(kind: str, index: int | None) -> Backend:
    if kind == "cpu":
        return CPU
    if kind not in ("cuda", "meta"):
        raise RuntimeError(f"device: microtorch has the devices 'cpu', 'cuda' and 'meta', and not {kind!r}")
    return discovery.gpu(index) if kind == "cuda" else import_module("microtorch.backends.meta").META
