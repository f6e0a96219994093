"""CUDA graphs: record a step's launches once, then replay them all with one call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from microtorch.backends.cuda import discovery
from microtorch.cuda.streams import Stream


class CUDAGraph:
    """The launches that a `graph` block recorded, with the memory that they use."""

    def __init__(self) -> None:
        self._recorded: list[Any] = []

    def replay(self) -> None:
        """Run the launches again, on the same tensors. Random ops draw afresh."""
        if not self._recorded:
            raise RuntimeError("replay: nothing has been captured; use `with cuda.graph(g):` first")
        launches, capture = self._recorded
        capture.renew()
        launches.launch()

    def reset(self) -> None:
        """Forget the launches, and free their memory."""
        self._recorded.clear()


def is_current_stream_capturing() -> bool:
    """Return whether a `graph` block is open."""
    return discovery.in_use is not None and discovery.in_use.capture is not None


@contextmanager
def graph(
    cuda_graph: CUDAGraph, pool: Any = None, stream: Stream | None = None, capture_error_mode: str = "global"
) -> Iterator[None]:
    """Record the block's GPU work in `cuda_graph`, without running it.

    Python runs once, so shapes, branches and numbers such as the learning rate are fixed. Nothing may read a value,
    and no other thread may call `synchronize`. Each graph has memory of its own, so `pool` changes nothing.
    """
    if cuda_graph._recorded:
        raise RuntimeError("graph: this CUDAGraph already holds a capture; call reset() on it first")
    if is_current_stream_capturing():
        raise RuntimeError("graph: another graph is being captured")
    with discovery.gpu().recording(cuda_graph._recorded, None if stream is None else stream._stream):
        yield
