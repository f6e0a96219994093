from collections.abc import Iterable
from typing import Any

def run_in_turn(modules: Iterable[Any], x: Any) -> Any: ...
