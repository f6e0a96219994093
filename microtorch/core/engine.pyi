from collections.abc import Callable

from microtorch.core.tensor import Tensor

def after_backward(callback: Callable[[], object]) -> bool: ...
def run_backward(
    outputs: list[Tensor],
    grads: list[Tensor],
    inputs: list[Tensor] | None,
    retain_graph: bool,
    create_graph: bool,
    stores: bool,
) -> list[Tensor | None]: ...
