from collections.abc import Callable
from typing import Any

from microtorch.core.tensor import Node, Tensor

def after_backward(callback: Callable[[], object]) -> bool: ...
def run_backward(
    outputs: list[Tensor],
    grads: list[Tensor],
    inputs: list[Tensor] | None,
    retain_graph: bool,
    create_graph: bool,
    stores: bool,
    observer: Callable[[Node, Callable[[], list[Any]]], list[Any]] | None = None,
) -> list[Tensor | None]: ...
