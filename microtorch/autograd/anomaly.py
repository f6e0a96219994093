"""Finding the op, and the line of the user's program, that first made a NaN."""

import inspect
import os
import threading
import traceback
import warnings
from collections.abc import Iterable
from typing import Any

from microtorch.core.primitive import Primitive
from microtorch.core.seam import Operation, Transform
from microtorch.core.tensor import Node, Tensor

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


def users_line() -> str:
    """The innermost line on the stack that is not ours."""
    for frame, number in traceback.walk_stack(inspect.currentframe()):
        name = frame.f_code.co_filename
        if not name.startswith(PACKAGE):
            return traceback.format_list([(name, number, frame.f_code.co_name, None)])[0].rstrip()
    return "  an unknown line"


def _has_nan(values: Iterable[Any]) -> bool:
    tensors: list[Any] = [x.detach() for x in values if isinstance(x, Tensor)]
    return any(bool((x if x.layout.name == "strided" else x.values()).isnan().any()) for x in tensors)


class _Watch(threading.local):
    """What this thread's anomaly detection knows."""

    on = False
    checks = False
    origin = ""  # of the first NaN in a forward pass
    running: Node | None = None

    def __init__(self) -> None:
        self.transform = Transform({"Backward": self.backward}, self.forward)

    def switch(self, on: bool, checks: bool) -> None:
        if on and not self.on:
            self.transform.__enter__()
        elif not on:
            self.transform.__exit__()
        self.on, self.checks, self.origin = on, checks, ""

    def forward(self, primitive: Primitive, *arguments: Any) -> Any:
        result = primitive(*arguments)
        if primitive.creates:  # unset memory, or a NaN that the program asked for
            return result
        results = result if isinstance(result, tuple) else (result,)
        line = self.running.metadata.get("line") if self.running else users_line()
        for tensor in results:
            if isinstance(tensor, Tensor) and tensor.grad_fn:
                tensor.grad_fn.metadata["line"] = line
        if self.checks and not (self.running or self.origin) and _has_nan(results[:1]) and not _has_nan(arguments):
            self.origin = f"{primitive.name} made the first NaN, in the forward pass, at\n{line}"
            warnings.warn(self.origin, stacklevel=2)  # no error yet: the program may go on to mask it
        return result

    def backward(self, run: Operation, node: Node, *arguments: Any) -> list[Any]:
        outer, self.running = self.running, node
        where = node.metadata.get("line") or "  a line that ran before anomaly detection was on"
        try:
            gradients = run(node, *arguments)
            if self.checks and _has_nan(gradients):
                raise RuntimeError(f"the gradient of {node.name()} returned nan values\n{self.origin}".rstrip())
        except RuntimeError as error:
            error.args = (f"{error}\n{node.name()} was recorded at\n{where}",)
            raise
        finally:
            self.running = outer
        return gradients


watch = _Watch()


def is_anomaly_enabled() -> bool:
    """Return whether anomaly detection is on in this thread."""
    return watch.on


class detect_anomaly:
    """Within the block, a NaN gradient is an error that names its op and the line that recorded it.

    The first op to make a NaN in the forward pass is named too, in a warning and in that error. Without `check_nan`
    only the lines are kept, for other errors in the backward pass. Everything runs much more slowly.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self._checks = check_nan

    def __enter__(self) -> None:
        self._before = is_anomaly_enabled(), watch.checks
        watch.switch(True, self._checks)

    def __exit__(self, *exception: object) -> None:
        watch.switch(*self._before)


class set_detect_anomaly:
    """Turn `detect_anomaly` on or off now, or as a context manager for one block."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = is_anomaly_enabled(), watch.checks
        watch.switch(bool(mode), check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        watch.switch(*self._before)
