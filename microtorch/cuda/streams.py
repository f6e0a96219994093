"""Streams and events: PyTorch's names for CuPy's."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from microtorch.backends.cuda import discovery
from microtorch.core.attributes import DeviceLike
from microtorch.cuda.devices import index_of


def _cuda(op: str, device: DeviceLike = None) -> Any:
    return discovery.gpu(index_of(op, device)).xp.cuda


class Stream:
    """A queue of work on the GPU. Keep a tensor alive until any other stream that uses it has finished."""

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        self._stream = _cuda("Stream", device).Stream(non_blocking=True, priority=priority)

    @classmethod
    def _of(cls, inner: Any) -> "Stream":
        outer = cls.__new__(cls)
        outer._stream = inner
        return outer

    @property
    def cuda_stream(self) -> int:
        """The `cudaStream_t`."""
        return self._stream.ptr

    def wait_stream(self, stream: "Stream") -> None:
        """Make later work here wait for what another stream has been given so far."""
        self._stream.wait_event(stream._stream.record())

    def wait_event(self, event: "Event") -> None:
        """Make later work here wait for an event."""
        self._stream.wait_event(event._event)

    def query(self) -> bool:
        """Return whether all the work is done."""
        return self._stream.done

    def synchronize(self) -> None:
        """Wait for all the work."""
        self._stream.synchronize()


def current_stream(device: DeviceLike = None) -> Stream:
    """Return the stream that this thread's ops go to."""
    return Stream._of(_cuda("current_stream", device).get_current_stream())


def default_stream(device: DeviceLike = None) -> Stream:
    """Return the stream that is current unless another is chosen."""
    return Stream._of(_cuda("default_stream", device).Stream.null)


def stream(stream: Stream | None) -> AbstractContextManager[Any]:
    """Within the block, this thread's ops go to `stream`."""
    return nullcontext() if stream is None else stream._stream


class Event:
    """A mark in a stream, to wait for or to time."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._event = _cuda("Event").Event(block=blocking, disable_timing=not enable_timing)

    def record(self, stream: Stream | None = None) -> None:
        """Put the mark at the end of a stream: the current one, unless given."""
        self._event.record(None if stream is None else stream._stream)

    def query(self) -> bool:
        """Return whether the mark has been reached."""
        return self._event.done

    def synchronize(self) -> None:
        """Wait for the mark to be reached."""
        self._event.synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """Return the milliseconds from this event to another. Both must have been reached."""
        return _cuda("elapsed_time").get_elapsed_time(self._event, end_event._event)
