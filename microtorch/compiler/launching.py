"""Replaying a step whose work is all on a GPU as one CUDA graph.

A graph keeps the addresses that it was recorded with. So the inputs that move are copied to arrays of its own, and
results are copied out. Gradients are lent instead, for as long as nothing holds one at the next replay.
"""

import sys
from bisect import bisect_left
from collections.abc import Collection
from itertools import accumulate
from typing import Any

import numpy as np

from microtorch.backends import Array
from microtorch.backends.cuda.launching import reach
from microtorch.graphs.executor import Executable, evaluate
from microtorch.graphs.graph import Call, Graph, Value
from microtorch.graphs.planning import plan

MOST_SPARE_COPIES = 8  # of inputs, beyond the number of calls. With more, the calls themselves are quicker


def obstacle_in(graph: Graph, moving: Collection[int]) -> str | None:
    """Why a CUDA graph would not do what this graph does, whatever its calls turn out to launch."""
    for call in graph.calls:
        if call.backend is None and not _can_go_first(call):
            return f"{call.labels[0]} must run in Python, in its place"
        if call.backend is not None and any(x.backend and not _is_on_gpu(x) for x in call.reads() + call.makes()):
            return f"{call.labels[0]} takes or gives a tensor that is sparse, or on the CPU"
    if any(x.root in graph.inputs or x.root.constant is not None or not _is_on_gpu(x) for x in graph.outputs):
        return "it leaves a tensor that it did not compute on the GPU"
    # `as_strided` may read all the memory around its operand, and a copy has only the operand's own.
    strided = {x.root for call in graph.calls if call.effect for x in call.makes()}
    values = [graph.inputs[slot] for slot in moving]
    if any(x in strided or min(x.form.strides, default=0) < 0 for x in values):
        return "it reads around an argument, or backwards through one"
    return "it has more inputs to copy than ops" if len(moving) > len(graph.calls) + MOST_SPARE_COPIES else None


def _is_on_gpu(value: Value) -> bool:
    return value.form is not None and hasattr(value.backend, "recording")


def _can_go_first(call: Call) -> bool:
    """Reading the optimisers' settings, and a scheduler's step, neither see the GPU's work nor are seen by it."""
    if call.labels == ["settings"]:
        return True
    return not call.reads() and not call.results and hasattr(call.operands[0], "optimizer")


def _references(array: Array) -> int:
    """A view, or another library's loan, holds one of these three objects."""
    return sys.getrefcount(array) + sys.getrefcount(array.data) + sys.getrefcount(array.data.mem)


class Launcher:
    """`moving` has the slots of the inputs that may be other arrays at each run, and `returned` the places of the
    outputs that the step returns. `program` makes the same calls one by one, for any run that the graph does not suit.
    """

    def __init__(self, graph: Graph, moving: Collection[int], returned: Collection[int]) -> None:
        used = graph.last_uses()
        moving = [slot for slot in moving if graph.inputs[slot] in used]
        self.obstacle, self.launches, self._first = obstacle_in(graph, moving), 0, list[Call]()
        if self.obstacle is None:  # what the calls in Python give becomes further inputs
            self._first, whole, graph = [call for call in graph.calls if call.backend is None], graph, Graph()
            graph.inputs = whole.inputs + [x for call in self._first for x in call.makes()]
            graph.calls, graph.outputs = [call for call in whole.calls if call.backend is not None], whole.outputs
        self.program = Executable(graph, plan)
        self._backend: Any = next(call.backend for call in graph.calls if hasattr(call.backend, "recording"))
        written = {x.root for call in graph.calls for x in call.written}
        self._written = [slot for slot, value in enumerate(graph.inputs) if value in written]
        self._staged = [slot for slot in moving if slot not in self._written]
        self._pinned = [slot for slot in moving if slot in self._written]  # these must stay where they are
        self._copied = set(returned)
        self._graph: Any = None  # CuPy's. `_record` sets it, and all that goes with it

    def _span(self, array: Array) -> tuple[int, int]:
        start, stop = reach(array.shape, array.strides, array.itemsize)
        return self._backend.address(array) + start, self._backend.address(array) + stop

    def _like(self, array: Array) -> Array:
        start, stop = self._span(array)
        block = self._backend.xp.empty((stop - start) // array.itemsize, array.dtype)
        return self._backend.strided(block, array.shape, array.strides)

    def _record(self, inputs: list[Any], held: int) -> None:
        backend, graph, recorded = self._backend, self.program.graph, list[Any]()
        sources = [x.bit_generator for call in graph.calls for x in call.operands if type(x) is np.random.Generator]
        states = [source.state for source in sources]
        backend.synchronize()  # here, so that an earlier op's fault is raised, and not taken for a failure to record
        try:
            self._copies = [(slot, self._like(inputs[slot])) for slot in self._staged]
            own = dict(self._copies)
            with backend.recording(recorded):
                self._outputs = self.program.run([own.get(slot, x) for slot, x in enumerate(inputs)])
            if repr([source.state for source in sources]) != repr(states):
                raise RuntimeError("an op draws on the host")
        except Exception as error:  # the calls that are now made instead raise any error that is the step's own
            self.obstacle, self._copies, self._outputs = f"it could not be recorded: {error}", [], []
            for source, state in zip(sources, states):
                source.state = state
            return
        self._graph, self._capture = recorded
        self._lent = [i for i in range(len(self._outputs)) if i not in self._copied]
        self._counts = [_references(self._outputs[i]) for i in self._lent]
        self._addresses = [backend.address(inputs[slot]) for slot in self._pinned]
        spans = sorted(self._span(inputs[slot]) for slot in self._written)
        self._starts, self._ends = [start for start, _ in spans], [0, *accumulate((end for _, end in spans), max)]
        self._settings = inputs[held:]
        updates = [call.operands[1] for call in graph.calls if call.function == backend.update]
        self._updates = [graph.inputs.index(x) if type(x) is Value else x for x in updates]
        others = [x for call in graph.calls if call.function != backend.update for x in call.reads()]
        self._capture.has_fixed_settings |= any(x.form is None for x in others)

    def _suits(self, inputs: list[Any], held: int) -> bool:
        """Whether the graph does what the calls would with these inputs. If so, it is given their settings."""
        if [self._backend.address(inputs[slot]) for slot in self._pinned] != self._addresses:
            return False
        for slot in self._staged:  # a copy would miss what the step writes to its original
            start, end = self._span(inputs[slot])
            if self._ends[bisect_left(self._starts, end)] > start:
                return False
        if inputs[held:] != self._settings:
            if self._capture.has_fixed_settings:
                return False
            self._settings = inputs[held:]
            updates: list[Any] = [inputs[x] if type(x) is int else x for x in self._updates]
            self._capture.settings = [settings for groups in updates for settings, _, _ in groups]
        return True

    def run(self, inputs: list[Any]) -> list[Array]:
        held = len(inputs)
        inputs += [x for call in self._first for x in evaluate(call, tuple(call.operands))]
        # The first run compiles the kernels. Within a graph of the user's own, the calls become part of that.
        if self.obstacle or self.program.plan is None or self._backend.capture is not None:
            return self.program.run(inputs)
        if self._graph is not None and [_references(self._outputs[i]) for i in self._lent] != self._counts:
            self._copied, self._graph = set(range(len(self._outputs))), None
        if self._graph is None:
            self._record(inputs, held)
        if self.obstacle or not self._suits(inputs, held):
            return self.program.run(inputs)
        for slot, own in self._copies:
            own[...] = inputs[slot]
        self._capture.renew()
        self._graph.launch()
        self.launches += 1
        return [x.copy(order="K") if i in self._copied else x for i, x in enumerate(self._outputs)]
