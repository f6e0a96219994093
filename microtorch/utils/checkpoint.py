"""Trading time for memory: part of a model saves nothing for its gradients, and runs again when they are wanted.

The part runs under a transform that swaps each recorded node for a hollow one with the same edges, so the graph keeps
its shape. The first hollow node that backward reaches runs the part again, and each then runs its twin from that run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from typing import Any
from weakref import WeakValueDictionary

from microtorch.amp.precisions import RULES, state as autocasting
from microtorch.backends import CPU, Backend
from microtorch.core.grad_mode import enable_grad
from microtorch.core.levels import is_transforming
from microtorch.core.primitive import Primitive
from microtorch.core.recording import PythonNode
from microtorch.core.seam import OPERATIONS, Transform
from microtorch.core.tensor import Tensor, is_grad_enabled
from microtorch.nn.parameter import Parameter
from microtorch.ops.making.sampling import source_of

__all__ = ["CheckpointError", "checkpoint", "checkpoint_sequential"]


class CheckpointError(RuntimeError):
    """A checkpointed function did other work when it ran again."""


def _shift_stream(backend: Backend, source: Any, states: dict[str, Any], keep_as: str, go_to: str) -> None:
    states[keep_as] = source.bit_generator.state
    source.bit_generator.state = states[go_to]


_shift = Primitive("ShiftRandomStream", _shift_stream, creates=True, draws=True, opaque=True)


class _HollowNode(PythonNode):
    """Its `twin` is the node that it replaced, until the first run ends, and later one from the second run."""

    def __init__(self, part: "_CheckpointedPart", twin: Any) -> None:
        self.part, self.twin, self.label = part, twin, twin.name()

    def name(self) -> str:
        return self.label

    def _backward(self, grads: list[Tensor | None], needs: list[bool]) -> list[Any]:
        if self.part.has_run and (self.twin is None or self.part.serves_a_graph != is_grad_enabled()):
            self.part.run_again()
        twin, self.twin = self.twin, None if self.part.has_run else self.twin
        return OPERATIONS["Backward"](twin, grads, needs)

    def _release(self) -> None:
        del self.part


class _CheckpointedPart:
    def __init__(self, function: Callable[[], Any], inputs: list[Tensor], rewinds: bool, context_again: Any) -> None:
        self.function, self.inputs, self.rewinds, self.context_again = function, inputs, rewinds, context_again
        self.precisions, self.states = (autocasting.enabled, autocasting.dtypes), dict[str, Any]()
        self.signatures: list[Any] = []  # of the recorded calls, in order
        self.nodes: WeakValueDictionary[int, _HollowNode] = WeakValueDictionary()  # by their places in that order
        self.parameters: set[Tensor] = set()
        self.has_run = False
        self.serves_a_graph = False  # twins from a pass that makes a graph join that graph, and may be freed with it

    @contextmanager
    def watched(self, notice: Callable[..., None], parameters: set[Tensor]) -> Iterator[None]:
        """Call `notice` for each call that may have saved something. Autocast goes inside, so its casts are seen."""

        def rule(primitive: Primitive, *arguments: Any) -> Any:
            result = primitive(*arguments)
            parameters.update([x for x in arguments if isinstance(x, Parameter)])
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
        node = self.nodes[len(self.signatures)] = _HollowNode(self, first.grad_fn)
        self.signatures.append(signature)
        node._connect(arguments)
        if node.next_functions == first.grad_fn.next_functions:  # an outer transform may have called something else
            node._guard(
                [*self.inputs, *(x for x in arguments if isinstance(x, Tensor) and x.requires_grad and x.is_leaf)]
            )
            for place, x in {outputs - 1: first.detach(), **results}.items():
                node._produce(x, place)

    def run_first(self) -> Any:
        self.shift("start", "start")
        with self.watched(self.hollow_out, self.parameters):
            result = self.function()
        for node in self.nodes.values():
            node.twin = None
        self.has_run = True
        return result

    def run_again(self) -> None:
        signatures, twins, parameters = list[Any](), dict[int, Any](), set[Tensor]()

        def keep(signature: Any, arguments: Any, results: dict[int, Tensor], outputs: int) -> None:
            if len(signatures) in self.nodes:
                twins[len(signatures)] = next(iter(results.values())).grad_fn
            signatures.append(signature)

        self.shift("now", "start")
        try:
            with enable_grad(), self.context_again, self.watched(keep, parameters):
                self.function()
        finally:
            self.shift("end", "now")
        if signatures != self.signatures or not parameters <= self.parameters:
            raise CheckpointError("checkpoint: the function used other ops, shapes or parameters when it ran again")
        self.serves_a_graph = is_grad_enabled()
        for number, node in self.nodes.items():
            node.twin = twins[number]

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
    if not is_grad_enabled() or is_transforming():  # a second run would come after the transform had ended
        return function(*args, **kwargs)
    first, again = context_fn() if context_fn else (nullcontext(), nullcontext())
    inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    with first:
        return _CheckpointedPart(partial(function, *args, **kwargs), inputs, preserve_rng_state, again).run_first()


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
