"""Reverse mode as a function transform. It needs no table: it is the engine, run on variables of its own.

Each call has fresh variables, so nested calls cannot confuse their derivatives. What it returns keeps a history only
where something outside could want it: a leaf that requires grad, or the variables of a call that is still running.
"""

from collections.abc import Callable, Sequence
from typing import Any

from microtorch._transforms.trees import leaves, mapped
from microtorch.core import dtypes
from microtorch.core.engine import run_backward
from microtorch.core.grad_mode import enable_grad
from microtorch.core.levels import levels
from microtorch.core.recording import Origin, is_wanted
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.making.creation import zeros_like


def is_continuous(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype._category >= dtypes.FLOATING


def tangents_of(x: Tensor) -> dict[Any, Tensor | None]:
    """By open level. Asking brings a view's up to date, which an alias of it could not do, as it has no base."""
    return {level: level.of(x) for level in levels.tangents}


def released(tree: Any, keeps: bool) -> Any:
    """The tensors without their histories, in batches and tangents too, unless it `keeps` those that are wanted."""
    dead: set[Any] = set()

    def release(x: Any) -> Any:
        if not isinstance(x, Tensor) or (keeps and is_wanted(x, dead)):
            return x
        if not x.requires_grad and x._batch is None and not levels.tangents:
            return x
        tangents, twin = tangents_of(x), x._alias(release(x._batch))
        for level, tangent in tangents.items():
            if tangent is not None:
                level.give(twin, release(tangent))
        return twin

    return mapped(release, tree)


class Tape:
    """One run of a function on fresh variables, which are aliases of `primals`."""

    def __init__(self, op: str, primals: Sequence[Tensor], function: Callable[[list[Tensor]], Any]) -> None:
        for x in primals:
            if not is_continuous(x):
                raise RuntimeError(f"{op}: expected floating-point or complex inputs, got {describe(x)}")
            tangents_of(x)
        origin = Origin()
        self.variables, origin.is_open = origin.variables(tuple(primals)), True
        try:
            with enable_grad():
                self.result = function(list(self.variables))
        finally:
            origin.is_open = False
        dead: set[Any] = set()
        self.is_wanted = is_grad_enabled() and any(
            is_wanted(y, dead) for y in leaves(self.result) if isinstance(y, Tensor)
        )

    def pull(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], retains: bool = True, records: bool | None = None
    ) -> list[Any]:
        """The variables' gradients, or None for any that is not reached."""
        if records is None:  # a tangent may be wanted, though its tensor is not
            is_needed = self.is_wanted or bool(levels.tangents) or any(grad.requires_grad for grad in grads)
            records = is_needed and is_grad_enabled()
        pairs = [(y, grad) for y, grad in zip(outputs, grads) if y.requires_grad]
        roots, seeds = [y for y, _ in pairs], [grad for _, grad in pairs]
        found = run_backward(roots, seeds, self.variables, retains or records, records, False)
        return released(found, True) if records else found

    def gradients(self, *arguments: Any) -> list[Tensor]:
        """`pull`, with zeros for None."""
        return [zeros_like(x) if grad is None else grad for x, grad in zip(self.variables, self.pull(*arguments))]


def transposed(op: str, tape: Tape, outputs: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], list[Any]]:
    """The map from the variables' tangents to the outputs', with None for zeros.

    Gradients are linear in the outputs' gradients, so going back through them, from any point, gives the transpose.
    """
    twice = Tape(op, [zeros_like(y) for y in outputs], lambda grads: tape.pull(outputs, grads))
    if any(grad is not None and not grad.requires_grad for grad in twice.result):
        raise NotImplementedError(f"{op}: has no forward-mode derivative, since its gradient is not made of ops")

    def push(tangents: Sequence[Tensor]) -> list[Any]:
        pairs = [(grad, tangent) for grad, tangent in zip(twice.result, tangents) if grad is not None]
        return twice.pull([grad for grad, _ in pairs], [tangent for _, tangent in pairs])

    return push
