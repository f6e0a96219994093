from collections.abc import Callable
from typing import Any

def in_front_of(fallback: Callable[..., Any]) -> Callable[..., Any]: ...
