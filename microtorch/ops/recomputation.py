"""Gradients found by running an op's composed form again."""

from collections.abc import Callable, Sequence
from typing import Any

from microtorch.core.engine import run_backward
from microtorch.core.grad_mode import enable_grad
from microtorch.core.tensor import Tensor, is_grad_enabled

Optionals = Sequence[Tensor | None]


def composed_gradients(
    composed: Callable[..., Optionals], inputs: Optionals, grads: Optionals, needs: Sequence[bool]
) -> list[Tensor | None]:
    """A gradient rule that runs `composed(*inputs)` again, and goes back through it to the inputs that need it."""
    recording = is_grad_enabled()
    with enable_grad():
        # Fresh views keep each gradient partial, even where one input is another, or was computed from another.
        fresh: list[Any] = [x.view_as(x) if x is not None and need else x for x, need in zip(inputs, needs)]
        pairs = [(y, grad) for y, grad in zip(composed(*fresh), grads) if y is not None and grad is not None]
    pairs = [(y, grad) for y, grad in pairs if y.requires_grad]
    wanted = [x for x, need in zip(fresh, needs) if need]
    found = iter(run_backward([y for y, _ in pairs], [grad for _, grad in pairs], wanted, recording, recording, False))
    return [next(found) if need else None for need in needs]
