"""Tracing: a function runs as in eager mode, while its primitives' calls are made a graph.

A value is known by its array, which is held only weakly, so that a traced call takes no more memory than any other.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from microtorch.autograd.anomaly import users_line
from microtorch.backends import CPU, Array, Backend
from microtorch.compiler.nesting import Place, arrays_in, replaced, with_places_filled
from microtorch.core.caching import owner_of
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Recorder, Tensor, wrap
from microtorch.graphs.forms import blank
from microtorch.graphs.graph import Call, DependsOnValues, Effect, Graph, Value, is_array, outcome_of, parts_of
from microtorch.graphs.lowering import Sighting, add_call, add_copy
from microtorch.ops.moving.mutation import Window


def _is_sparse(array: Any) -> bool:
    return hasattr(type(array), "pattern")


def _in_python(function: Callable[..., Any], backends: Sequence[Backend | None], *operands: Any) -> Array:
    """Call a function of tensors on copies of arrays."""
    result = function(*[x if on is None else wrap(on.contiguous_copy(x), on) for x, on in zip(operands, backends)])
    return result._array if isinstance(result, Tensor) else None


class Tracer(Recorder):
    def __init__(self) -> None:
        self.graph = Graph()
        self.is_paused = self.is_computing = False
        self.known: dict[int, tuple[weakref.ref[Any], Value]] = {}  # by the id of an array
        self.blocks: dict[int, tuple[weakref.ref[Any], Value, int]] = {}  # by the id of views' base, with an address
        self.held: dict[Value, Array] = {}  # inputs that the function found for itself, such as parameters
        self.constants: set[Value] = set()  # roots that depend on no input, so their values may be read
        self.obstacle: str | None = None  # why the graph would not do what the function does

    def is_watching(self) -> bool:
        return not self.is_paused and super().is_watching()

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def lookup(self, array: Array) -> Value | None:
        reference, value = self.known.get(id(array), (None, None))
        return value if reference and reference() is array else None

    def enter(self, array: Array, value: Value, base: Any = None) -> Value:
        """With a `base`, any array that is later found to lie on that is taken for a view of this one."""
        self.known[id(array)] = weakref.ref(array), value
        if base is not None and value.form is not None:
            self.blocks[id(base)] = weakref.ref(base), value, value.backend.address(array)
        return value

    def add_input(self, array: Array, backend: Backend, is_held: bool = False) -> Value:
        """A view of one that the function holds is another input, so it is not looked for."""
        value = self.graph.add_input(blank(array) if is_array(array) else None, backend)
        if is_held:
            value.is_steady, self.held[value] = True, array
        return self.enter(array, value, None if is_held else array)

    def add_constant(self, array: Array, backend: Backend) -> Value:
        """For an array that nothing will ever change."""
        value = Value(blank(array), backend)
        value.constant = array
        self.constants.add(value)
        return self.enter(array, value, array)

    def block_under(self, array: Array) -> tuple[Value, int] | None:
        """For a view that no primitive made: the value of this call's that it lies in, and that one's address."""
        while (array := getattr(array, "base", None)) is not None:
            reference, value, address = self.blocks.get(id(array), (None, None, 0))
            if reference and value and reference() is array:
                return value, address
        return None

    def root_of(self, array: Array) -> Value | None:
        value = self.lookup(array) or (self.block_under(array) or (None,))[0]
        return None if value is None else value.root

    def changes_by_call(self, array: Array) -> bool:
        root = self.root_of(array)
        return root is not None and root not in self.held and root.constant is None

    def value_of(self, array: Array, backend: Backend) -> Value:
        if value := self.lookup(array):
            return value
        if block := self.block_under(array):
            base, form = block[0], block[0].form
            offset = base.backend.address(array) - block[1] if array.size else 0
            window = Window(form.shape, form.strides, form.dtype, offset, array.shape, array.strides, array.dtype)
            if array.size > form.size and 0 not in array.strides:
                self.refuse("it reaches memory through a view of another tensor's")
            value = Value(blank(array), base.backend, base)
            self.graph.calls.append(Call("View", base.backend, window.onto, [base.backend, base], [value]))
            return self.enter(array, value)
        return self.add_input(array, backend, is_held=True)

    def compute(
        self, primitive: Primitive, arguments: tuple[Any, ...], arrays: tuple[Any, ...], backend: Backend, written: Any
    ) -> Any:
        if not self.is_watching():
            if not super().is_watching() and any(is_array(x) and self.changes_by_call(x) for x in arrays):
                self.refuse("it hands work to another thread")
            return primitive.compute(arguments, arrays, backend, written)
        if self.is_computing:
            self.refuse("an op in it calls back into Python")
            return primitive.compute(arguments, arrays, backend, written)
        self.is_computing = True
        try:
            result = primitive.compute(arguments, arrays, backend, written)
        finally:
            self.is_computing = False
        return self.add(primitive, arguments, arrays, backend, written, result)

    def add(
        self, primitive: Primitive, arguments: Any, arrays: Any, backend: Backend, written: Any, result: Any
    ) -> Any:
        """Add a call to the graph. Return its result, with any NumPy scalar made an array."""
        given: Any = (None, *arguments)[-len(arrays) :]  # each array's argument, but for a backend that comes first
        is_stored = [isinstance(x, Tensor) and array is not backend for x, array in zip(given, arrays)]
        hidden = [each for x, stored in zip(arrays, is_stored) if not stored for each in arrays_in(x)]
        changing = any(map(self.changes_by_call, hidden))
        if primitive.creates and not (primitive.draws or changing) and (primitive.opaque or hidden):
            return result if primitive.opaque else self.add_frozen(result, backend)
        operands = [self.value_of(x, backend) if stored else x for x, stored in zip(arrays, is_stored)]
        for tensor in given:
            if isinstance(tensor, Tensor):
                self.note(tensor, "memory")
        is_constant = not (primitive.draws or hidden) and all(
            x.root in self.constants for x in operands if type(x) is Value
        )
        label = primitive.label(arguments)
        if primitive.opaque and result is not None:
            if not is_constant or label == "numpy":
                raise DependsOnValues(
                    f"capture: {label} reads values into Python, which does not run when the step is replayed. Return "
                    f"the tensor and read it outside, or use compile.\n{users_line()}"
                )
            return result

        parts = parts_of(result)
        outcomes = [outcome_of(primitive, arrays, part) for part in parts]
        patterns = [x.pattern if _is_sparse(x) else x for x in arrays]
        if any(_is_sparse(part) and not any(part.pattern is x for x in patterns) for part in parts):
            self.refuse(f"{label} makes a new sparse pattern")
        adapt = self.unnested(primitive, backend, operands, is_stored) if changing else None
        places = [i for i, x in enumerate(given) if is_stored[i] and any(x is y for y in written)]
        seen = Sighting(primitive, label, backend, outcomes, type(result) is tuple, places)
        operands = self.with_settings(primitive, given, operands)
        start = len(self.graph.calls)
        values = add_call(self.graph, seen, operands, arguments[-1] if primitive.moves else None, adapt)
        for call in self.graph.calls[start:]:
            call.effect = Effect.ACTS if hidden and not changing else call.effect
            call.line = f"\n{users_line()}" if primitive.inspects and call.results else ""
        for part, outcome, value in zip(parts, outcomes, values):
            if outcome is not None and not outcome.is_source:
                self.enter(part, value, owner_of(part) if outcome.source is None else None)
                self.constants.update([value] if is_constant and outcome.source is None else [])
        for place in places:
            self.note_write(given[place], operands[place].root)
            self.constants.difference_update([] if is_constant else [operands[place].root])
        return tuple(parts) if type(result) is tuple else parts[0]

    def add_frozen(self, result: Any, backend: Backend) -> Any:
        """Data that was copied in from Python or NumPy. Each replay starts from a copy of what it is now."""
        for part in result if type(result) is tuple else [result]:
            if is_array(part):
                value = add_copy(self.graph, self.add_constant(part.copy(), backend))
                self.constants.add(self.enter(part, value, owner_of(part) if part.base is None else None))
        return result

    def unnested(
        self, primitive: Primitive, backend: Backend, operands: list[Any], is_stored: list[bool]
    ) -> Callable[..., Any]:
        """Add the arrays inside a call's other arguments to its operands. Return what adapts a function to that."""
        count, templates = len(operands), {}

        def place_of(array: Array) -> Place:
            operands.append(self.value_of(array, backend if not isinstance(array, np.ndarray) else CPU))
            return Place(len(operands) - count - 1)

        for position in range(count):
            if not is_stored[position] and any(map(self.changes_by_call, arrays_in(operands[position]))):
                if is_array(array := operands[position]):
                    operands[position] = self.value_of(array, backend)
                    continue
                templates[position], operands[position] = replaced(operands[position], place_of), None
                if any(map(self.changes_by_call, arrays_in(templates[position]))):
                    self.refuse(f"{primitive.name} takes a computed tensor inside another object")
        return lambda function: partial(with_places_filled, function, templates, count)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    def run_aside(self, function: Callable[..., Any], arguments: tuple[Any, ...], kind: str) -> Any:
        if not self.is_watching():
            return function(*arguments)
        with self.paused():
            result = function(*arguments)
            for x in result if kind == "constant" else ():
                self.add_constant(x._array, x._backend)
            if kind == "repeated":
                backends = [x._backend if isinstance(x, Tensor) else None for x in arguments]
                operands = [self.value_of(x._array, on) if on else x for x, on in zip(arguments, backends)]
                made = [result] if isinstance(result, Tensor) else []
                results = [self.enter(x._array, Value(blank(x._array), x._backend), x._array) for x in made]
                call = Call(function.__qualname__, None, partial(_in_python, function, backends), operands, results)
                call.effect = Effect.ACTS
                self.graph.calls.append(call)
        return result

    def note_write(self, tensor: Tensor, root: Value) -> None:
        """For a subclass: the memory of this root has been written through this tensor."""

    def with_settings(self, primitive: Primitive, given: Sequence[Any], operands: list[Any]) -> list[Any]:
        """For a subclass: make values of any operands that are not tensors, but may differ at a replay."""
        return operands
