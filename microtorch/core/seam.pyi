from collections.abc import Callable
from typing import Any, Self, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

class Operation:
    key: str
    name: str
    is_composite: bool
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

class Transform:
    rules: dict[str, Callable[..., Any]]
    default: Callable[..., Any] | None
    def __init__(self, rules: dict[str, Callable[..., Any]], default: Callable[..., Any] | None = None) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

OPERATIONS: dict[str, Operation]
SPARSE: Transform

def composite(key: str) -> Callable[[F], F]: ...
