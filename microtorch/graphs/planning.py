"""Planning a graph's run: which values keep one place in memory, and which calls are prepared once.

A small value on the CPU has a *home*, an array that it takes at every run. A call whose operands all have homes is
prepared ahead as a job, so running it needs no Python. Large values are made and freed as in eager mode.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from microtorch._kernels.jobs import Accelerated, Job, count_runs
from microtorch.backends import CPU, Array
from microtorch.core.caching import owner_of
from microtorch.graphs.executor import Instruction, Itinerary, evaluate, leased, unleased
from microtorch.graphs.forms import empty_as, has_form, is_dense
from microtorch.graphs.graph import LARGEST_KEPT, Call, Graph, Value, Writes, parts_of
from microtorch.graphs.lowering import filled

LARGEST_COPIED = 8 << 10  # bytes, which take about as long to copy as a job does to prepare
# Larger results that their jobs allocate are homes that no other value can reuse. They may take this many bytes in all,
# and a sixteenth of what the graph's weights do.
MOST_UNSHARED = 1 << 20


def job_for(call: Call, operands: Sequence[Any], out: Array = None) -> Job | None:
    """The job that does all of a call's work, whatever its arrays hold when it is run."""
    runs, kernel, keywords = count_runs(), call.kernel, {} if out is None else {"out": out}
    arguments = operands if call.arguments is None else filled(call.arguments, operands)
    try:
        job = call.prepare(*operands) if call.prepare else None
        while job is None and type(kernel) is Accelerated:
            job, kernel = kernel.prepare(*arguments, **keywords), kernel.reference
    except (ValueError, IndexError, TypeError):  # it needs values, which are not there yet
        return None
    return job if type(job) is Job and count_runs() == runs else None


class Planner:
    """`moving` has the positions of the inputs that are not the same array at every run. `kept` has the outputs that
    the caller may still hold at the next run, so that they cannot be left in their homes.
    """

    def __init__(self, graph: Graph, inputs: Sequence[Any], moving: Collection[int], kept: Collection[Value]) -> None:
        self.graph, self.kept, self.last_uses = graph, kept, graph.last_uses()
        self.homes: dict[Value, Array] = {}
        self.slots = {value: slot for slot, value in enumerate(graph.inputs)}  # of values that have no home
        self.shared: set[Value] = set()  # values whose homes others may take after them
        self.spare: dict[int, list[Array]] = defaultdict(list)  # homes that are free, by their bytes
        weights = {x for call in graph.calls for x in call.reads() if x.is_steady or x.constant is not None}
        self.room = MOST_UNSHARED + sum(x.form.nbytes for x in weights if x.form is not None) // 16
        self.seen_through_views = {x.root for x in graph.outputs if x.root is not x}
        self.steady: list[tuple[int, Array]] = []
        self.staged: list[tuple[int, Array]] = []
        self._place_inputs(inputs, moving)

    def _place_inputs(self, inputs: Sequence[Any], moving: Collection[int]) -> None:
        """An input that stays put is its own home. A small one that moves is copied to a home at each run."""
        first_write = min(Writes(self.graph).positions.get(None, ()), default=len(self.graph.calls))
        strided = {x.root for call in self.graph.calls if call.effect for x in call.makes()}  # see `add_call`
        for slot, (value, array) in enumerate(zip(self.graph.inputs, inputs)):
            is_unused_or_returned = self.last_uses.get(value) in (None, len(self.graph.calls))
            if value.form is None or value.backend is not CPU or is_unused_or_returned:
                continue
            held = max(value.form.nbytes, getattr(owner_of(array), "nbytes", 0))  # a slice keeps all its base alive
            if slot not in moving and (value.is_steady or held <= LARGEST_KEPT):
                self.homes[value] = unleased(array)
                self.steady += [] if value.is_steady else [(slot, self.homes[value])]
            elif self._is_small(value, LARGEST_COPIED) and self.last_uses[value] < first_write and value not in strided:
                self.homes[value] = self._take(value)
                self.staged.append((slot, self.homes[value]))

    @staticmethod
    def _is_small(value: Value, limit: int) -> bool:
        return (
            value.backend is CPU and value.form is not None and 0 < value.form.nbytes <= limit and is_dense(value.form)
        )

    def _may_settle(self, value: Value, limit: int = LARGEST_KEPT) -> bool:
        """Whether a value that has memory of its own can have a home."""
        if value in self.kept:  # it would have to be copied out
            limit = 0 if value in self.seen_through_views else LARGEST_COPIED
        return not value.is_outside and self._is_small(value, limit)

    def _take(self, value: Value) -> Array:
        self.shared.add(value)
        if not (spare := self.spare[value.form.nbytes]):
            return empty_as(value.form, CPU)
        home = spare.pop()  # the last to be used, so it is still in the cache
        return home if home.strides == value.form.strides and has_form(home, value.form) else _recast(home, value.form)

    def _overwritten_by(self, call: Call, at: int) -> Value | None:
        """An operand that is needed no more, and that the call can put its result over."""
        reads, addend = call.reads(), call.operands[2:3]  # of a product's operands, only that one will do
        for x in reads if call.formula else [x for x in addend if x and x not in call.operands[:2]]:
            is_free = x.memory is x and self.last_uses[x] == at and (x in self.shared or x in self.slots)
            if is_free and has_form(x.form, call.results[0].form) and all(y is x or y.root is not x for y in reads):
                return x
        return None

    def _place_out(self, step: Instruction, call: Call, at: int) -> None:
        """Choose where a call that takes `out` is to put its result."""
        target = call.written[0] if call.written else self._overwritten_by(call, at)
        settles = not call.written and self._may_settle(call.results[0])
        if target is not None and (call.written or settles == (target in self.homes)):
            step.out, step.out_slot = self.homes.get(target), -1 if target in self.homes else self.slots[target]
            if settles:
                self.shared.remove(target)
                self.shared.add(call.results[0])
        elif settles:
            step.out = self._take(call.results[0])
        if settles:
            self.homes[call.results[0]] = step.out

    def _bind(self, step: Instruction, call: Call) -> None:
        """Prepare the job of a call whose operands all have homes."""
        makes = call.makes()
        if call.takes_out:
            step.job = None if step.out is None else job_for(call, step.operands, step.out)
            return
        if not all(x.root is x and self._may_settle(x) for x in makes):
            return
        size = sum(x.form.nbytes for x in makes if x.form.nbytes > LARGEST_COPIED)
        job = job_for(call, step.operands) if size <= self.room else None
        if job is not None:
            pairs = [(x, home) for x, home in zip(call.results, parts_of(job.result)) if x is not None]
            if len(pairs) == len(makes) and all(home is not None and has_form(home, x.form) for x, home in pairs):
                step.job, self.room = job, self.room - size
                self.homes.update(pairs)

    def _step_for(self, call: Call, at: int) -> Instruction | None:
        """None for a view of a home, which is taken once, here."""
        operands, holes = list(call.operands), []
        for position, x in enumerate(operands):
            if type(x) is Value:
                operands[position] = self.homes.get(x) if x.constant is None else x.constant
                holes += [(position, self.slots[x])] if operands[position] is None else []
        makes = call.makes()
        if makes and not holes and not call.effect and all(x.root is not x for x in makes):
            self.homes.update([pair for pair in zip(call.results, evaluate(call, tuple(operands))) if pair[0]])
            return None
        step = Instruction(call, tuple(operands), tuple(holes))
        if call.takes_out:
            self._place_out(step, call, at)
        if not holes:
            self._bind(step, call)
        elif not makes and not call.takes_out and all(call.operands[place].backend is None for place, _ in holes):
            step.prepare = partial(job_for, call)  # only its settings change, and seldom
        for x in makes:
            is_read_later = x.root is x and at < self.last_uses[x] < len(self.graph.calls)
            if x not in self.homes and is_read_later and not call.takes_out and self._may_settle(x, LARGEST_COPIED):
                self.homes[x] = self._take(x)  # so that the calls after this one can be jobs
            if x not in self.homes:
                self.slots[x] = len(self.slots)
        step.homes = tuple(map(self.homes.get, call.results))
        step.slots = tuple([-1 if x is None or x in self.homes else self.slots[x] for x in call.results])
        return step

    def plan(self) -> Itinerary:
        steps, views = [], defaultdict[Value, list[Value]](list)
        for at, call in enumerate(self.graph.calls):
            step = self._step_for(call, at)
            for x in call.makes():
                views[x.root].append(x)
            ended = {x.root for x in call.reads() + call.makes() + call.written if self.last_uses[x.root] == at}
            for root in ended & self.shared:
                self.spare[root.form.nbytes].append(self.homes[root])
            if step is not None:
                step.drops = tuple({self.slots[x] for root in ended for x in (root, *views[root]) if x in self.slots})
                steps.append(step)
        outputs = self.graph.outputs
        lent = [(place, x.root) for place, x in enumerate(outputs) if x in self.homes and x.root not in self.kept]
        exports = [self.homes[x] if x in self.homes else self.slots[x] for x in outputs]
        for place, _ in lent:
            exports[place] = leased(exports[place])
        return Itinerary(len(self.slots), self.steady, self.staged, steps, exports, lent)


def _recast(home: Array, form: Array) -> Array:
    """A dense array's memory, in another dense form of as many bytes."""
    return type(home)(form.shape, form.dtype, home.ravel("K").view("u1"), 0, form.strides)


def plan(graph: Graph, inputs: Sequence[Any], moving: Collection[int], kept: Collection[Value]) -> Itinerary:
    return Planner(graph, inputs, moving, kept).plan()
