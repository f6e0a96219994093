"""Trading time for memory: part of a model saves nothing for its gradients, and runs again when they are wanted.

The part runs under a transform that swaps each recorded node for a hollow one with the same edges, so the graph keeps
its shape. The first hollow node that backward reaches runs the part again, and each then runs its twin from that run.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from typing import Any

from microtorch.amp.precisions import RULES, state as autocasting
from microtorch.backends import CPU, Backend
from microtorch.core.grad_mode import enable_grad
from microtorch.core.primitive import Primitive
from microtorch.core.recording import PythonNode
from microtorch.core.seam import OPERATIONS, Transform
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.ops.making.sampling import source_of

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]


class CheckpointError(RuntimeError):
    """A checkpointed function did other work when it ran again."""


def _shift_stream(backend: Backend, source: Any, states: dict[str, Any], keep_as: str, go_to: str) -> None:
    states[keep_as] = source.bit_generator.state
    source.bit_generator.state = states[go_to]


_shift = Primitive("ShiftRandomStream", _shift_stream, creates=True, draws=True, opaque=True)


class _HollowNode(PythonNode):
    def __init__(self, part: "_CheckpointedPart", number: int, name: str) -> None:
        self.part, self.number, self.label = part, number, name

    def name(self) -> str:
        return self.label

    def _backward(self, grads: list[Tensor | None], needs: list[bool]) -> list[Any]:
        return OPERATIONS["Backward"](self.part.twin(self.number), grads, needs)

    def _release(self) -> None:
        del self.part


class _CheckpointedPart:
    def __init__(self, run: Callable[[], Any], inputs: list[Tensor], rewinds: bool, context_again: Any) -> None:
        self.run, self.inputs, self.rewinds, self.context_again = run, inputs, rewinds, context_again
        self.precisions, self.states = (autocasting.enabled, autocasting.dtypes), dict[str, Any]()
        self.calls: list[tuple[Any, weakref.ref[_HollowNode]]] = []  # each recorded call's signature and node
        self.twins: dict[int, Any] = {}
        self.twins_are_recorded = False  # whether they serve a backward pass that makes a graph, which may free them

    @contextmanager
    def watched(self, notice: Callable[..., None]) -> Iterator[None]:
        """Call `notice` for each call that may have saved something. Autocast goes inside, so its casts are seen."""

        def rule(primitive: Primitive, *arguments: Any) -> Any:
            result = primitive(*arguments)
            if primitive.differentiable and not primitive.view:
                results = (result if type(result) is tuple else (result,))[: primitive.outputs]
                if tracked := {i: x for i, x in enumerate(results) if x is not None and x.requires_grad}:
                    notice((primitive.key, [x._shape for x in tracked.values()]), arguments, tracked, len(results))
            return result

        before, (autocasting.enabled, autocasting.dtypes) = (autocasting.enabled, autocasting.dtypes), self.precisions
        try:
            with Transform({}, rule), Transform(RULES) if autocasting.enabled else nullcontext():
                yield
        finally:
            autocasting.enabled, autocasting.dtypes = before

    def hollow_out(self, signature: Any, arguments: Any, results: dict[int, Tensor], outputs: int) -> None:
        first: Any = next(iter(results.values()))
        node = _HollowNode(self, len(self.calls), first.grad_fn.name())
        self.calls.append((signature, weakref.ref(node)))
        node._connect(arguments)
        if node.next_functions == first.grad_fn.next_functions:  # an outer transform may have called something else
            node._guard(
                [*self.inputs, *(x for x in arguments if isinstance(x, Tensor) and x.requires_grad and x.is_leaf)]
            )
            for place, x in {outputs - 1: first.detach(), **results}.items():
                node._produce(x, place)

    def twin(self, number: int) -> Any:
        if number not in self.twins or self.twins_are_recorded != is_grad_enabled():
            self.twins_are_recorded = is_grad_enabled()
            self.twins = self._run_again()
        return self.twins.pop(number)

    def _run_again(self) -> dict[int, Any]:
        found: list[tuple[Any, Any]] = []

        def keep(signature: Any, arguments: Any, results: dict[int, Tensor], outputs: int) -> None:
            is_wanted = len(found) < len(self.calls) and self.calls[len(found)][1]() is not None
            found.append((signature, next(iter(results.values())).grad_fn if is_wanted else None))

        self.shift("now", "start")
        try:
            with enable_grad(), self.context_again, self.watched(keep):
                self.run()
        finally:
            self.shift("end", "now")
        if [signature for signature, _ in found] != [signature for signature, _ in self.calls]:
            raise CheckpointError("checkpoint: the function called other ops, or gave other shapes, when it ran again")
        return {number: node for number, (_, node) in enumerate(found) if node is not None}

    def shift(self, keep_as: str, go_to: str) -> None:
        if self.rewinds:
            _shift(CPU, source_of(None), self.states, keep_as, go_to)


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Callable[[], tuple[Any, Any]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    preserve_rng_state: bool = True,
    **kwargs: Any,
) -> Any:
    """Return `function(*args, **kwargs)`, keeping only those arguments, and run it again during backward.

    The second run has the same autocast and, with `preserve_rng_state`, the same random numbers. `context_fn` returns a
    context for each run. There is one way of working, which is PyTorch's for `use_reentrant=False`: it always runs the
    whole function and checks that it does the same, so the other options change nothing.
    """
    first, again = context_fn() if context_fn else (nullcontext(), nullcontext())
    inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    part = _CheckpointedPart(partial(function, *args, **kwargs), inputs, preserve_rng_state, again)
    if not is_grad_enabled():
        return part.run()
    part.shift("start", "start")
    with first, part.watched(part.hollow_out):
        return part.run()


def _in_turn(functions: Sequence[Any], x: Any) -> Any:
    return reduce(lambda value, function: function(value), functions, x)


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """Pass `input` through a `Sequential` or a list of functions, with a `checkpoint` on each segment but the last."""
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(f"checkpoint_sequential: cannot cut {len(steps)} functions into {segments} segments")
    size = len(steps) // segments
    for start in range(0, size * (segments - 1), size):
        input = checkpoint(_in_turn, steps[start : start + size], input, **kwargs)
    return _in_turn(steps[size * (segments - 1) :], input)
