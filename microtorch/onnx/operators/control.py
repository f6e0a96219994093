"""Branches, loops, and the sequences of tensors that loops build, which are lists.

A node's graphs arrive as `Body`s. What they read from outside follows the node's own inputs, in the order of `outer`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from microtorch import ops
from microtorch.core.tensor import Tensor
from microtorch.onnx.operators.table import integers, operator

MOST_TRIPS = 1_000_000  # of one loop and all the loops in it, so that a call comes to an end
DEEPEST = 16  # graphs within graphs
_trips: ContextVar[Iterator[int]] = ContextVar("trips")


class Body(Protocol):
    output_names: list[str]

    def run_within(self, outer: dict[str, Any], *inputs: Any) -> list[Any]: ...
    def stacked(self, place: int, parts: list[Tensor], device: Any) -> Tensor: ...


def _parted(values: Sequence[Any], outer: list[str]) -> tuple[list[Any], dict[str, Any]]:
    count = len(values) - len(outer)
    return list(values[:count]), dict(zip(outer, values[count:]))


@contextmanager
def _counting(kind: str) -> Iterator[Callable[[], None]]:
    """Gives a function that counts a trip, against the allowance of the outermost loop."""

    def count() -> None:
        if next(trips) >= MOST_TRIPS:
            raise RuntimeError(f"{kind}: more than {MOST_TRIPS:,} trips, with those of the loops in and around it")

    token = _trips.set(trips := _trips.get(itertools.count()))
    try:
        yield count
    finally:
        _trips.reset(token)


@operator("If", most_outputs=None, settles=False)
def if_(condition: Tensor, *values: Any, then_branch: Body, else_branch: Body, outer: list[str]) -> tuple[Any, ...]:
    return tuple((then_branch if condition.item() else else_branch).run_within(dict(zip(outer, values))))


@operator("Loop", most_outputs=None, settles=False)
def loop(
    limit: Tensor | None = None, condition: Tensor | None = None, *values: Any, body: Body, outer: list[str]
) -> tuple[Any, ...]:
    """The body's condition ends the loop even if the node was given none, as in ONNX Runtime."""
    carried, scope = _parted(values, outer)
    device = next((x.device for x in (limit, condition, *values) if isinstance(x, Tensor)), "cpu")
    going, count, rows = ops.tensor(True, device=device) if condition is None else condition, len(carried), []
    with _counting("Loop") as count_trip:
        for trip in itertools.count() if limit is None else range(int(limit.item())):
            if not going.item():
                break
            count_trip()
            going, *results = body.run_within(scope, ops.tensor(trip, device=device), going, *carried)
            carried = results[:count]
            rows.append(results[count:])
    places = range(count, len(body.output_names) - 1)
    return *carried, *(body.stacked(1 + place, [row[place - count] for row in rows], device) for place in places)


@operator("Scan", most_outputs=None, settles=False)
def scan(
    *values: Any, body: Body, num_scan_inputs: int, scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (), scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (), outer: list[str],
) -> tuple[Any, ...]:  # fmt: skip
    given, scope = _parted(values, outer)
    carried, count, rows = given[:-num_scan_inputs], len(given) - num_scan_inputs, []
    ways: Any = itertools.zip_longest(given[count:], scan_input_axes, scan_input_directions, fillvalue=0)
    with _counting("Scan") as count_trip:
        for parts in zip(*(x.unbind(axis)[:: -1 if back else 1] for x, axis, back in ways), strict=True):
            count_trip()
            results = body.run_within(scope, *carried, *parts)
            carried = results[:count]
            rows.append(results[count:])
    places = range(count, len(body.output_names))
    for place, axis, back in itertools.zip_longest(places, scan_output_axes, scan_output_directions, fillvalue=0):
        column = [row[place - count] for row in rows][:: -1 if back else 1]
        carried.append(body.stacked(place, column, given[-1].device).movedim(0, axis))
    return tuple(carried)


def _place(items: list[Tensor], position: Tensor, room: int) -> int:
    if not -len(items) <= (place := int(position.item())) < len(items) + room:
        raise IndexError(f"position {place} is out of range for a sequence of {len(items)}")
    return place + len(items) * (place < 0)


def _inserted(items: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    place = len(items) if position is None else _place(items, position, 1)
    return [*items[:place], x, *items[place:]]


def _erased(items: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    place = len(items) - 1 if position is None else _place(items, position, 0)
    return items[:place] + items[place + 1 :]


def _split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None:
        return list(x.split(1, axis) if keepdims else x.unbind(axis))
    return list(x.split(integers(split) if split.ndim else int(split.item()), axis))


SEQUENCES: dict[str, Callable[..., Any]] = {
    "SequenceEmpty": lambda *, dtype=1: [],
    "SequenceConstruct": lambda *items: list(items),
    "SequenceInsert": _inserted,
    "SequenceErase": _erased,
    "SequenceAt": lambda items, position: items[_place(items, position, 0)],
    "SequenceLength": lambda items: ops.tensor(len(items), device=items[0].device if items else "cpu"),
    "SplitToSequence": _split,
    "ConcatFromSequence": lambda items, *, axis, new_axis=0: (ops.stack if new_axis else ops.cat)(items, axis),
}
for _name, _function in SEQUENCES.items():
    operator(_name, settles=False)(_function)
