from collections.abc import Callable
from typing import Any

from microtorch.core.tensor import Recorder
from microtorch.graphs.executor import Executable

class Deferral(Recorder):
    pays: bool
    stops: dict[str, str]
    def __call__(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any: ...
    def programs(self) -> list[tuple[Executable, int]]: ...
