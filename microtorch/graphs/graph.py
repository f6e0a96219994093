"""A graph is a list of calls on values, in the order in which they were made."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from microtorch.backends import Array
from microtorch.core.caching import owner_of
from microtorch.core.primitive import Primitive
from microtorch.formulas import Formula
from microtorch.graphs.forms import blank

LARGEST_KEPT = 128 << 10  # bytes of an array that outlives a run. On more, preparing a job is 1% of running it


class DependsOnValues(RuntimeError):
    """What a traced function did followed from values, which are not the same at every run."""


class Value:
    """An array, or with no `form` anything else that may differ from run to run, such as a sparse matrix."""

    __slots__ = ("backend", "constant", "form", "is_outside", "is_steady", "root")

    def __init__(self, form: Any, backend: Any, viewed: "Value | None" = None, *, is_outside: bool = False) -> None:
        self.form, self.backend = form, backend
        self.root: Value = self if viewed is None else viewed.root  # whose memory it is
        self.is_outside = is_outside or form is None  # so any other such value may share its memory
        self.is_steady = False  # an input that is sure to be the same array at every run
        self.constant: Array = None

    @property
    def memory(self) -> "Value | None":
        """What a write to it may change. None stands for all that is outside."""
        return None if self.root.is_outside else self.root


class Effect(IntEnum):
    NONE = 0
    CHECKS = 1  # it may raise, so it is never dropped
    ACTS = 2  # it writes, draws or reads something that no operand shows, so it is never computed ahead either


class Call:
    """`function(*operands)`, where an operand is a value or a constant. lowering.py fills in what else is known."""

    formula: Formula | None = None  # of real floats, which can be fused
    reduction: tuple[Any, ...] | None = None  # the formula's values are summed: the axes, `keepdim` and the divisor
    is_product = False  # the operands are Gemm's
    takes_out = False  # the function puts its result in `out`. If the call has none, that is the value written
    kernel: Callable[..., Any] | None = None  # the backend's function that does all the work
    arguments: Any = None  # the kernel's, if they are not the operands
    prepare: Callable[..., Any] | None = None  # gives the job for the operands, where a pass has made the call
    is_tuple = False
    line = ""  # the user's, for a call whose result's shape may depend on values

    def __init__(
        self, label: str, backend: Any, function: Callable[..., Any], operands: Sequence[Any], results: Sequence[Any]
    ) -> None:
        self.labels, self.backend, self.function = [label], backend, function  # a fused call has several labels
        self.operands, self.results = list(operands), list(results)  # a result may be None
        self.written: list[Value] = []
        self.effect = Effect.NONE

    def reads(self) -> list[Value]:
        return [x for x in self.operands if type(x) is Value]

    def makes(self) -> list[Value]:
        return [x for x in self.results if x is not None]


class Outcome(NamedTuple):
    """What was seen of one result of a call."""

    form: np.ndarray | None
    source: int | None  # the position of the operand whose memory it shares
    is_source: bool  # whether it is that very operand
    writeable: bool


def is_array(value: Any) -> bool:
    return hasattr(type(value), "strides") and not isinstance(value, np.generic)


def parts_of(result: Any) -> list[Any]:
    """A primitive's results. NumPy gives a scalar for an array without axes, which is made an array again."""
    return [np.asarray(x) if isinstance(x, np.generic) else x for x in (result if type(result) is tuple else [result])]


def outcome_of(primitive: Primitive, operands: Sequence[Any], result: Any) -> Outcome | None:
    if result is None:
        return None
    stored = [i for i, x in enumerate(operands) if is_array(x) or hasattr(type(x), "layout")]
    sources = [i for i in stored if operands[i] is result]
    if not sources:
        owner = owner_of(result)
        sources = stored if primitive.view else [i for i in stored if owner_of(operands[i]) is owner]
    source, form = sources[0] if sources else None, blank(result) if is_array(result) else None
    writeable = form is None or getattr(result.flags, "writeable", True)
    return Outcome(form, source, source is not None and operands[source] is result, writeable)


class Graph:
    def __init__(self) -> None:
        self.inputs: list[Value] = []
        self.calls: list[Call] = []
        self.outputs: list[Value] = []

    def add_input(self, form: Any, backend: Any) -> Value:
        self.inputs.append(value := Value(form, backend, is_outside=True))
        return value

    def values(self) -> Iterator[Value]:
        return (x for call in self.calls for x in call.makes())

    def escaping(self) -> set[Value]:
        """The values whose memory the outputs use."""
        return {x.root for x in self.outputs}

    def last_uses(self) -> dict[Value, int]:
        """For each root, the position of the last call that touches its memory, or the end if that escapes."""
        found = {x.root: at for at, call in enumerate(self.calls) for x in call.reads() + call.makes() + call.written}
        return found | dict.fromkeys(self.escaping(), len(self.calls))

    def readers(self) -> dict[Value, list[Call | None]]:
        """The calls that read each value, once for each time that they do. None stands for being an output."""
        found: dict[Value, list[Call | None]] = defaultdict(list)
        for call in self.calls:
            for x in call.reads() + call.written:
                found[x].append(call)
        for x in self.outputs:
            found[x].append(None)
        return found


class Writes:
    """Where a graph writes to each memory, which limits how far a call can be moved."""

    def __init__(self, graph: Graph) -> None:
        self.positions: dict[Value | None, list[int]] = defaultdict(list)
        for at, call in enumerate(graph.calls):
            for memory in {x.memory for x in call.written}:
                self.positions[memory].append(at)

    def ever(self, value: Value) -> bool:
        return value.memory in self.positions

    def between(self, values: Sequence[Value], start: int, stop: int) -> bool:
        """Whether any of these values may be changed by a call after `start` and before `stop`."""
        for value in values:
            positions = self.positions.get(value.memory, ())
            if (first := bisect_right(positions, start)) < len(positions) and positions[first] < stop:
                return True
        return False
