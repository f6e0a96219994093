from collections.abc import Iterable
from typing import Any

from microtorch.core.tensor import Tensor

def rows_of(parameters: Iterable[Tensor], state: Any, keys: tuple[str, ...]) -> list[list[Tensor]]: ...
def update_in_place(name: str, rows: list[list[Tensor]], *settings: Any) -> None: ...
