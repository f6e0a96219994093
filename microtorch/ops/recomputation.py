"""How a fused op gives way to its composed form while a graph of the gradient is being recorded."""

from collections.abc import Callable, Sequence
from typing import Any

from microtorch.core.engine import run_backward
from microtorch.core.tensor import Tensor

Optionals = Sequence[Tensor | None]


def composed_gradients(
    composed: Callable[..., Optionals], inputs: Optionals, grads: Optionals, needs: Sequence[bool]
) -> list[Tensor | None]:
    """Run `composed(*inputs)`, and return the gradients of the inputs that need them, with history."""
    # Fresh views keep each gradient partial, even where one input is another, or was computed from another.
    fresh: list[Any] = [x.view_as(x) if x is not None and need else x for x, need in zip(inputs, needs)]
    pairs = [(y, grad) for y, grad in zip(composed(*fresh), grads) if y is not None and grad is not None]
    pairs = [(y, grad) for y, grad in pairs if y.requires_grad]
    wanted = [x for x, need in zip(fresh, needs) if need]
    found = iter(run_backward([y for y, _ in pairs], [grad for _, grad in pairs], wanted, True, True, False))
    return [next(found) if need else None for need in needs]
