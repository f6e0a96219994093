from collections.abc import Callable
from typing import Any

from microtorch.compiler.launching import Launcher
from microtorch.core.tensor import Tensor
from microtorch.graphs.executor import Executable
from microtorch.graphs.graph import Graph, Value

class Output:
    def __init__(self, place: int) -> None: ...

class Settings:
    def note_moments(self) -> None: ...
    def __init__(self, optimizer: Any, runs: list[Any] | None, traced: list[Any] | None = None) -> None: ...
    def __call__(self) -> tuple[Any, ...]: ...

class Replay:
    graph: Graph
    result: Any
    program: Executable | None
    launcher: Launcher | None
    runs: int
    named: dict[int, Any]
    whole_arguments: set[int]
    inputs: list[Any]
    arguments: list[tuple[int, int]]
    modes: list[tuple[dict[str, Any], bool]]
    settings: list[Settings]
    checks: list[Callable[[], bool]]
    written: list[Tensor]
    written_arguments: list[int]
    flags: list[tuple[Any, bool]]
    new_modes: list[tuple[dict[str, Any], bool]]
    def expect_tensor(self, tensor: Tensor, array: Any, tracked: bool) -> None: ...
    def add_gradient(
        self,
        holder: Any,
        is_read: bool,
        value: Value | None,
        slot: int,
        is_written: bool,
        is_replaced: bool,
        output: int,
    ) -> None: ...
    def is_spent(self) -> bool: ...

class Replayer:
    _replays: dict[Any, list[Replay]]
    _misses: int
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any: ...
