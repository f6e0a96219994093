from collections.abc import Iterable, Mapping
from typing import Any

from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor

UPDATES: dict[str, Primitive]

def rows_of(
    parameters: Iterable[Tensor], state: Mapping[Tensor, dict[str, Any]], keys: tuple[str, ...]
) -> list[Tensor]: ...
def drop_gradients(parameters: Iterable[Tensor]) -> None: ...
def update_in_place(rule: str, batches: list[tuple[tuple[Any, ...], int, list[Tensor]]]) -> None: ...
