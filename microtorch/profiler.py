"""Where the time goes, by op: forward, backward and in the optimiser."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any, Self

from microtorch import cuda
from microtorch.core.primitive import Primitive
from microtorch.core.recording import PythonNode
from microtorch.core.seam import Operation, Transform
from microtorch.core.tensor import Node, Tensor
from microtorch.utils.tables import as_text

__all__ = ["ProfilerActivity", "profile", "record_function"]

Shapes = tuple[tuple[int, ...], ...]
OUTSIDE = "(outside ops)"
ORDERS = ("self_cpu_time_total", "cpu_time_total", "cpu_time", "count")


class ProfilerActivity(Enum):
    """What a PyTorch script asks `profile` to watch. Here one clock covers both devices."""

    CPU = 0
    CUDA = 2


@dataclass
class Average:
    """The calls that have one key. Times are in microseconds, and only a `record_function` has more than its own."""

    key: str
    input_shapes: Shapes = ()
    count: int = 0
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count


def _duration(microseconds: float) -> str:
    return f"{microseconds / 1000:,.2f} ms" if microseconds >= 1000 else f"{microseconds:.1f} us"


class Averages(list[Average]):
    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """Return the rows as text, largest first. A negative `row_limit` shows all."""
        order = (sort_by or ORDERS[0]).replace("cuda", "cpu").replace("device", "cpu")
        if order not in ORDERS:
            raise ValueError(f"table: sort_by must be one of {', '.join(ORDERS)}, not {sort_by!r}")
        whole = sum(row.self_cpu_time_total for row in self)
        rows = [
            [
                " ".join([row.key, *map(str, row.input_shapes)]),
                f"{row.self_cpu_time_total / whole:.1%}",
                *map(_duration, (row.self_cpu_time_total, row.cpu_time_total, row.cpu_time)),
                f"{row.count:,}",
            ]
            for row in sorted(self, key=attrgetter(order), reverse=True)[: row_limit if row_limit >= 0 else None]
        ]
        return as_text(["Name", "Self %", "Self", "Total", "Each", "Calls"], rows) + f"\nIn all: {_duration(whole)}"


def _now() -> float:
    if cuda.is_initialized() and not cuda.is_current_stream_capturing():
        cuda.synchronize()
    return perf_counter() * 1e6


class profile:
    """Within the block, time this thread's ops. `print` it afterwards, or call `key_averages().table()`.

    A row is an op, such as `Gemm`, its gradient (`Gemm backward`), an optimiser's kernel or a `record_function`. The
    rest of the block's time is `(outside ops)`. Once a GPU is in use, each op waits for it, whatever `activities` says.
    """

    _running: "profile | None" = None

    def __init__(self, *, activities: Iterable[ProfilerActivity] | None = None, record_shapes: bool = False) -> None:
        self._record_shapes = record_shapes
        self._rows: dict[tuple[str, Shapes], Average] = {}
        self._inner: list[float] = []  # for each open span, the time of the spans inside it
        self._in_op = False
        self._hooks = ExitStack()

    def start(self) -> None:
        """Begin, as entering the block does."""
        if profile._running is not None:
            raise RuntimeError("profile: another profile is already running")
        self._thread = threading.get_ident()
        self._hooks.enter_context(self._span(OUTSIDE))
        self._hooks.enter_context(Transform({"Backward": self._backward}, self._forward))
        self._hooks.callback(setattr, profile, "_running", None)
        profile._running = self

    def stop(self) -> None:
        """End, as leaving the block does."""
        self._hooks.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _is_listening(self) -> bool:
        """What an op calls is part of that op."""
        return not self._in_op and threading.get_ident() == self._thread

    @contextmanager
    def _span(self, key: str, shapes: Shapes = ()) -> Iterator[None]:
        began = _now()
        self._inner.append(0)
        try:
            yield
        finally:
            took = _now() - began
            own = took - self._inner.pop()
            if self._inner:
                self._inner[-1] += took
            row = self._rows.setdefault((key, shapes), Average(key, shapes))
            row.count += 1
            row.self_cpu_time_total += own
            row.cpu_time_total += own if key == OUTSIDE else took

    def _op(self, key: str, run: Callable[[], Any], shapes: Shapes = ()) -> Any:
        if not self._is_listening():
            return run()
        self._in_op = True
        try:
            with self._span(key, shapes if self._record_shapes else ()):
                return run()
        finally:
            self._in_op = False

    def _forward(self, primitive: Primitive, *arguments: Any) -> Any:
        shapes = tuple([x._shape for x in arguments if isinstance(x, Tensor)])
        return self._op(primitive.label(arguments), partial(primitive, *arguments), shapes)

    def _backward(self, run: Operation, node: Node, *arguments: Any) -> list[Any]:
        name = node.name().removesuffix("Backward") if isinstance(node, PythonNode) else node.name()
        shapes = tuple([shape for shape in node._input_shapes if shape is not None])
        return self._op(f"{name} backward", partial(run, node, *arguments), shapes)

    def key_averages(self, group_by_input_shape: bool = False) -> Averages:
        """Return a list with `key`, `count`, `cpu_time_total` and `self_cpu_time_total` for each row, and `table()`."""
        merged: dict[tuple[str, Shapes], Average] = {}
        for row in self._rows.values():
            identity = row.key, row.input_shapes if group_by_input_shape else ()
            total = merged.setdefault(identity, Average(*identity))
            total.count += row.count
            total.cpu_time_total += row.cpu_time_total
            total.self_cpu_time_total += row.self_cpu_time_total
        return Averages(merged.values())

    def __str__(self) -> str:
        return self.key_averages().table()


@contextmanager
def record_function(name: str) -> Iterator[None]:
    """Give a block, or a decorated function, a row of its own in the running profile, if there is one."""
    running = profile._running
    with running._span(name) if running and running._is_listening() else ExitStack():
        yield
