"""Running a model with open numbers for sizes, to learn at which other sizes it might act differently."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, Literal, NamedTuple

import numpy as np

from microtorch.core.attributes import Size
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.nn import Module
from microtorch.onnx import open_sizes
from microtorch.onnx.open_sizes import STAND_INS, Values, opened, plain
from microtorch.onnx.tracing import FittedSize, Noted, Notes, Sizes, Trace, Unknown, Wire, fit

EVERY_SIZE_TO = 2**15
EXACT = 2**53  # float64 holds every integer below this
_one_at_a_time = threading.RLock()


class SizeGrid:
    """The sizes that are thought about: each axis on its own, all together, and mixtures. A point is a place in it."""

    def __init__(self, probes: list[Sizes]) -> None:
        base = np.array(list(probes[0].values()))
        round_sizes = np.outer(np.arange(1, 100), [10**k for k in range(3, 8)] + [2**k for k in range(10, 25)])
        line = np.union1d(np.arange(1, EVERY_SIZE_TO + 1), round_sizes[..., None] + [-1, 0, 1])[:, None]
        rows = [np.array([list(at.values()) for at in probes])]
        rows += [np.where(is_varied, line, base) for is_varied in np.eye(len(base), dtype=bool)]
        if len(base) > 1:
            rows += [line + 0 * base, 2 ** np.random.default_rng(0).uniform(0, 16, (EVERY_SIZE_TO, len(base))) // 1]
        self.points = np.concatenate(rows).astype(np.float64)
        self.columns = dict(zip(probes[0], self.points.T.copy()))
        self.traced = list(range(len(probes)))
        self.is_smaller: Any = (self.points <= base).all(1)
        self.is_larger = (self.points >= base).all(1) & ~self.is_smaller
        self.bulk = self.points.prod(1)
        self._results: dict[Any, Any] = {}  # layers repeat each other's arithmetic, so each array is made once

    def sizes(self, point: int) -> Sizes:
        return {label: int(column[point]) for label, column in self.columns.items()}

    def computed(self, function: Callable[..., Any], operands: list[Any]) -> Values:
        """The result is a single number if it is the same at every point."""
        if any(x is None for x in operands):
            return None
        key = function, *((id(x),) if isinstance(x, np.ndarray) else x for x in operands)
        if key not in self._results:
            with np.errstate(all="ignore"):
                values = function(*(np.asarray(x, np.float64) for x in operands))
                exact = abs(values) < EXACT
            for x in operands:
                exact &= x == x
            values = np.where(exact, values, np.nan)
            if not ((values != values[0]) & exact).any():
                values = np.array(values[0])
            self._results[key] = values, operands  # holding an array keeps its id its own
        return self._results[key][0]

    def evaluated(self, size: FittedSize) -> Any:
        values: Any = size.factor.numerator
        for axis in size.axes:
            values = self.computed(np.multiply, [values, self.columns[axis]])
        return self.computed(np.add, [self.computed(np.divide, [values, size.factor.denominator]), size.offset])


class Doubt(NamedTuple):
    """The points at which something would go otherwise than it did, and what that is.

    It is a comparison in the model's code, a comparison in ours, a number that leaves its formula, or the length of
    a slice that passes the end of a tensor of fixed size.
    """

    points: np.ndarray
    cause: Literal["branch", "route", "number", "table"]
    where: str


class TooLarge(BaseException):
    """Ends a run that would take too much memory. A model's `except Exception` must not stop it."""


def is_ours(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] == "microtorch"


def _caller() -> FrameType:
    """The code that is using a size, past the libraries that only work for it."""
    frame: Any = sys._getframe(1)
    while (name := frame.f_globals.get("__name__", "")) in (__name__, open_sizes.__name__) or (
        name.partition(".")[0] in ("numpy", "copy", "functools", "collections")
    ):
        frame = frame.f_back
    return frame


def place_of(frame: FrameType) -> str:
    return f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}, line {frame.f_lineno})"


def _slice_length(extent: Any, start: Any, stop: Any, step: Any) -> Any:
    start, stop = (np.clip(np.where(end < 0, end + extent, end), 0, extent) for end in (start, stop))
    return np.maximum(np.ceil((stop - start) / step), 0)


class Watcher(Notes):
    """Records a run in which each size is what `expected`, the merged trace, says that it is."""

    def __init__(self, model: Module, expected: Trace, grid: SizeGrid, point: int, most_calls: int | None) -> None:
        super().__init__(model)
        self.expected, self.grid, self.point, self.most_calls = expected, grid, point, most_calls
        self.computed, self.is_listening = grid.computed, False
        self.doubts: list[Doubt] = []
        self.on_this_path = np.ones(len(grid.points), bool)  # where the model's code has branched as it has here
        self.lost: list[tuple[dict[str, Any], str]] = []  # the globals and the place of code that took a plain number
        self._forms = {x.number: x.shape for x in values_in(expected)}
        self._shapes: dict[int, tuple[Any, ...]] = {}  # by the id of a tensor's array, which `detach` shares
        self._rounded: dict[tuple[float, ...], np.ndarray] = {}  # sizes with no formula, by their values in the traces
        self._latest: dict[int, Values] = {}  # the sizes that our ops have taken, by their values in this run
        self._noted: set[Any] = set()

    def _is_new(self, *facts: Any) -> bool:
        return facts not in self._noted and not self._noted.add(facts)  # type: ignore[func-returns-value]

    def _check_room(self) -> None:
        if self.most_calls is not None and len(self.calls) >= self.most_calls:
            raise TooLarge

    def decided(self, outcomes: Values, outcome: bool) -> None:
        frame = _caller()
        if outcomes is None:
            self.lost += [] if is_ours(frame) else [(frame.f_globals, place_of(frame))]
        elif outcomes.ndim and self._is_new(id(outcomes), outcome, is_ours(frame)):
            otherwise = self.on_this_path & (outcomes == (not outcome))
            self.doubts.append(Doubt(otherwise, "route" if is_ours(frame) else "branch", place_of(frame)))
            if not is_ours(frame):
                self.on_this_path &= ~otherwise

    def converted(self, values: Values, value: Any) -> None:
        if is_ours(frame := _caller()):
            self._check_room()
            self._latest[value] = values
            self._compare_with_formula(values, "number", place_of(frame))
        else:
            self.lost.append((frame.f_globals, place_of(frame)))

    def _compare_with_formula(self, values: Values, cause: Any, where: str) -> None:
        """The traces will show this number at a few sizes. Doubt the points where those would mislead."""
        if values is None or not values.ndim or not self._is_new(id(values), cause):
            return
        seen = values[self.grid.traced]
        self._rounded[tuple(seen)] = values
        if (seen == seen[0]).all():
            guess = seen[0]
        elif (seen % 1 == 0).all():
            guess = self._values_of(fit(list(map(int, seen)), list(map(self.grid.sizes, self.grid.traced))))
        else:
            return
        if guess is not None:
            self.doubts.append(Doubt(self.on_this_path & (abs(values - guess) > 0), cause, where))

    def _values_of(self, n: Any) -> Any:
        if isinstance(n, Unknown):
            return self._rounded.get(n.seen)
        return self.grid.evaluated(n) if isinstance(n, FittedSize) else n

    def _check_slices(self, call: Noted) -> None:
        """A slice stops at the end of its axis, which no Python code asks about."""
        x, index = call.arguments
        if not isinstance(x, Wire) or isinstance(index, Unknown):
            return
        items = [item for item in index if item is not None]
        first = items.index(...) if ... in items else len(items)
        for axis, item in enumerate(items):
            if isinstance(item, slice):
                extent = x.shape[axis if axis < first else axis - len(items)]
                bounds = extent, item.start or 0, extent if item.stop is None else item.stop, item.step or 1
                operands = list(map(self._values_of, bounds))
                if any(isinstance(n, np.ndarray) and n.ndim for n in operands):
                    cause = "table" if isinstance(extent, int) else "number"
                    self._compare_with_formula(self.computed(_slice_length, operands), cause, "a slice")

    def primitive(self, primitive: Primitive, *arguments: Any) -> Any:
        self._check_room()
        for call in self.expected.calls[len(self.calls) :][:1]:
            if call.name == primitive.key == "Slice":
                self._check_slices(call)
        return super().primitive(primitive, *arguments)

    def define(self, tensor: Tensor, data: tuple[Tensor, ...] = ()) -> Wire:
        value = super().define(tensor, data)
        form = self._forms.get(value.number)
        if not isinstance(form, tuple) or len(form) != len(value.shape):  # this run has left the traces' path
            form = value.shape
        self._shapes[id(tensor._array)] = tuple(
            n if isinstance(entry, int) else opened(n, self._values_of(entry), self)
            for n, entry in zip(value.shape, form)
        )
        return value

    def shape_of(self, tensor: Tensor) -> tuple[Any, ...]:
        shape = tensor._array.shape
        if self.paused or id(tensor) in self.state:
            return shape
        if plain(known := self._shapes.get(id(tensor._array))) == shape:
            return known  # type: ignore[return-value]
        # No primitive made it, so `zeros` or the like has just done so, from the sizes that it took.
        return tuple(opened(n, self._latest[n], self) if n in self._latest else n for n in shape)

    @contextmanager
    def watching(self, namespaces: list[dict[str, Any]]) -> Iterator[None]:
        """Give this thread's tensors open shapes, and these modules the stand-ins for `int`, `float` and `len`."""
        thread, length = threading.get_ident(), Tensor.__len__

        def shape(x: Tensor) -> tuple[Any, ...]:
            return self.shape_of(x) if threading.get_ident() == thread else x._array.shape

        def counted(x: Tensor) -> int:
            n = length(x)
            return n.taken() if open_sizes.is_open(n) else n  # type: ignore[attr-defined]

        with _one_at_a_time, ExitStack() as stack:
            attributes = {"_shape": property(shape), "shape": property(lambda x: Size(shape(x))), "__len__": counted}
            for name, attribute in attributes.items():
                restore = (
                    (setattr, Tensor, name, vars(Tensor)[name]) if name in vars(Tensor) else (delattr, Tensor, name)
                )
                stack.callback(*restore)
                setattr(Tensor, name, attribute)
            for namespace in namespaces:
                for name in STAND_INS.keys() - namespace.keys():
                    namespace[name] = STAND_INS[name]
                    stack.callback(namespace.pop, name)
            self.is_listening = True
            stack.callback(setattr, self, "is_listening", False)
            stack.callback(self.known.clear)  # a size that the model keeps must not keep the run's tensors alive
            yield


def values_in(traced: Trace) -> Iterator[Wire]:
    for items in traced.inputs, *(call.arguments + call.results for call in traced.calls), traced.outputs:
        yield from (x for x in items if isinstance(x, Wire))
