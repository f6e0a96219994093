from collections.abc import Callable, Collection, Sequence
from typing import Any

from microtorch._kernels.jobs import Job
from microtorch.backends import Array
from microtorch.graphs.graph import Call, Graph, Value

def leased(home: Array) -> Array: ...
def unleased(array: Array) -> Array: ...
def evaluate(call: Call, operands: tuple[Any, ...]) -> list[Any]: ...

class Instruction:
    call: Call
    operands: tuple[Any, ...]
    holes: tuple[tuple[int, int], ...]
    job: Job | None
    prepare: Callable[[Sequence[Any]], Job | None] | None
    out: Array
    out_slot: int
    homes: tuple[Array, ...]
    slots: tuple[int, ...]
    drops: tuple[int, ...]
    def __init__(self, call: Call, operands: tuple[Any, ...], holes: tuple[tuple[int, int], ...]) -> None: ...

class Itinerary:
    steps: list[Instruction]
    def __init__(
        self,
        slots: int,
        steady: list[tuple[int, Array]],
        staged: list[tuple[int, Array]],
        steps: list[Instruction],
        exports: list[Any],
        lent: list[tuple[int, Value]],
    ) -> None: ...

class Executable:
    graph: Graph
    plan: Itinerary | None
    def __init__(
        self, graph: Graph, planner: Callable[[Graph, Sequence[Any], Collection[int], Collection[Value]], Itinerary]
    ) -> None: ...
    def run(self, inputs: list[Any]) -> list[Any]: ...
