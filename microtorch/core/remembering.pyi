from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

def remembered(function: F) -> F: ...
def forget() -> None: ...
