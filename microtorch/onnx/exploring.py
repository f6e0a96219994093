"""Finding the sizes at which a model leaves the pattern of its first traces, and tracing it there too.

A watched run says where each comparison or rounded size would come out differently. The model is run at the nearest
such sizes, and watched there in turn. It may refuse them, as a model with a longest input does. Otherwise a larger
size adds a trace that every formula must fit, and a smaller one is handed back for the finished graph to be tried at.
"""

import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from microtorch.core.tensor import Tensor
from microtorch.nn import Module
from microtorch.onnx.tracing import FittedSize, Run, Sizes, Trace, Unknown, Untraceable, Wire, merged, outline, trace
from microtorch.onnx.watching import Doubt, SizeGrid, TooLarge, Watcher, is_ours, values_in

MOST_ELEMENTS = 2**27  # in all the tensors of one run, unless the example's own run comes near that
MOST_RUNS = 200
BASE = 0  # the point of the first trace


def _elements(x: Any, sizes: Sizes) -> float:
    def extent(n: Any) -> float:
        if isinstance(n, FittedSize):
            return float(n.factor) * math.prod(sizes[axis] for axis in n.axes) + n.offset
        return max(*n.seen, *sizes.values()) if isinstance(n, Unknown) else n

    return math.prod(map(extent, x.shape)) if isinstance(x, Wire) and isinstance(x.shape, tuple) else 0


class Explorer:
    def __init__(
        self, model: Module, run: Run, inputs_at: Callable[[Sizes], list[Tensor]], traces: list[Trace],
        probes: list[Sizes],
    ) -> None:  # fmt: skip
        self.model, self.run, self.inputs_at, self.traces, self.grid = model, run, inputs_at, traces, SizeGrid(probes)
        self.expected = merged(traces, probes)
        self.namespaces: list[dict[str, Any]] = []
        self.to_compare: set[int] = set()
        self.visited: set[tuple[int, str]] = set()
        self.has_no_empty_tensor = np.ones(len(self.grid.points), bool)
        for n in {n for x in values_in(self.expected) if isinstance(x.shape, tuple) for n in x.shape}:
            if isinstance(n, FittedSize) and n.factor > 0:
                self.has_no_empty_tensor &= ~(self.grid.evaluated(n) <= 0)

    def explore(self) -> tuple[Trace, list[Sizes]]:
        """Return the merged trace, and the sizes at which the graph has yet to be compared with the model."""
        count = 0
        while count < len(self.traces):  # a new trace may have changed the formulas that the last round relied on
            count = len(self.traces)
            watcher, outcome = self._watch(BASE)
            if isinstance(outcome, BaseException) or outline(outcome) != outline(self.expected):
                raise Untraceable(
                    "onnx.export: the model uses an open size in a way that only a plain int allows"
                ) from (outcome if isinstance(outcome, BaseException) else None)
            for doubt in watcher.doubts:
                self._settle(doubt)
        # C code can read a size unseen, as `np.array(n)` does. One try far along each axis is a net under that.
        for column in self.grid.columns.values():
            self._settle(Doubt(column > 4 * column[BASE] + 32, "route", ""))
        return self.expected, [self.grid.sizes(point) for point in sorted(self.to_compare)]

    def _affordable_calls(self, point: int) -> int | None:
        """How many calls can be run at this point: None for all, and -1 if even the inputs are too large."""
        stages = [self.expected.inputs, *(call.arguments + call.results for call in self.expected.calls)]
        here, example = (
            np.cumsum([max(_elements(x, at) for x in stage) for stage in stages])
            for at in map(self.grid.sizes, (point, BASE))
        )
        too_many = here > max(MOST_ELEMENTS, 2 * example[-1])
        return int(too_many.argmax()) - 1 if too_many.any() else None

    def _watch(self, point: int) -> tuple[Watcher, Trace | BaseException]:
        watcher = Watcher(self.model, self.expected, self.grid, point, self._affordable_calls(point))
        if watcher.most_calls == -1:
            return watcher, TooLarge()
        outcome: Trace | BaseException
        inputs = self.inputs_at(self.grid.sizes(point))
        try:
            with watcher.watching(self.namespaces):
                outcome = trace(self.model, self.run, inputs, watcher)
        except (Exception, TooLarge) as error:
            outcome = error
        if not watcher.lost:
            return watcher, outcome
        namespace, where = watcher.lost[0]
        if any(namespace is known for known in self.namespaces):
            raise Untraceable(
                f"onnx.export: {where} uses an open size where it cannot be followed, such as in range(), as an "
                "index or a key, or in a function of math or NumPy"
            )
        self.namespaces.append(namespace)  # it may only have called int() or len(), which have stand-ins
        return self._watch(point)

    def _witnesses(self, doubt: Doubt) -> Iterator[int]:
        """The doubted points that are nearest the example on each side, the smallest, and one farther out."""
        grid, doubted = self.grid, doubt.points & self.has_no_empty_tensor
        smaller, larger = (np.flatnonzero(doubted & side) for side in (grid.is_smaller, grid.is_larger))
        if not len(smaller) and not len(larger):
            larger = np.flatnonzero(doubted)
        smaller, larger = (points[np.argsort(grid.bulk[points], kind="stable")] for points in (smaller, larger))
        yield from larger[:1]
        if len(larger) and doubt.cause != "route":  # both sides of `min(32, n)` agree at 32 itself
            for factor in (1, 1.5):
                farther = larger[grid.bulk[larger] > factor * grid.bulk[larger[0]]][:1]
                yield from (point for point in farther if factor == 1 or self._affordable_calls(point) is None)
        if doubt.cause == "branch":
            yield from smaller[:: -max(len(smaller) // 8, 1)]
        yield from (*smaller[-1:], *smaller[:1])

    def _settle(self, doubt: Doubt) -> None:
        for point in map(int, self._witnesses(doubt)):
            if (point, doubt.cause) in self.visited:
                continue
            self.visited.add((point, doubt.cause))
            if len(self.visited) > MOST_RUNS:
                raise Untraceable(f"onnx.export: {doubt.where} branches on the open axes in too many ways to check")
            if doubt.cause == "branch" or (doubt.cause != "route" and not self.grid.is_smaller[point]):
                self._visit(point, doubt)
            if self._affordable_calls(point) is None:
                self.to_compare.add(point)

    def _visit(self, point: int, doubt: Doubt) -> None:
        watcher, outcome = self._watch(point)
        change = (
            f"onnx.export: {doubt.where} may branch on the open axes or round a size, and at {self.grid.sizes(point)}"
        )
        if isinstance(outcome, TooLarge | MemoryError):
            if doubt.cause != "table":  # past the end of a table of positions, the graph's slice stops as ours does
                raise Untraceable(f"{change}, where that would show, the model is too large to try")
        elif self.grid.is_smaller[point]:
            pass
        elif isinstance(outcome, BaseException):
            *_, (frame, _) = traceback.walk_tb(outcome.__traceback__)
            if is_ours(frame) and not watcher.on_this_path[BASE]:  # this is no check of its input: other sizes may run
                raise Untraceable(f"{change} it takes another path, which fails: {outcome}") from outcome
        elif outline(outcome) != outline(self.expected):
            raise Untraceable(f"{change} the model runs different ops")
        elif point not in self.grid.traced:
            self.traces.insert(1, outcome)  # `merged` needs the first and the last where they are
            self.grid.traced.insert(1, point)
            self.expected = merged(self.traces, list(map(self.grid.sizes, self.grid.traced)))
        for later in watcher.doubts:
            if later.cause == "branch":
                self._settle(later)
