"""What ops compute with: one backend object for each device."""

from microtorch.backends import cuda, cudnn, mps
from microtorch.backends.common.arrays import Array
from microtorch.backends.cpu import CPU
from microtorch.backends.cuda import discovery
from microtorch.backends.reference import Backend

__all__ = ["CPU", "Array", "Backend", "OutOfMemoryError", "backend_for", "cuda", "cudnn", "mps"]


class OutOfMemoryError(RuntimeError):
    """An op could not allocate its result. Nothing is harmed: free some tensors, or try a smaller batch."""


def backend_for(kind: str, index: int | None) -> Backend:
    return CPU if kind == "cpu" else discovery.gpu(index)
