from collections.abc import Callable
from typing import Any

def compute(name: str, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any: ...
