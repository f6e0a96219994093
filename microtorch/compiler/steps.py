"""Tracing a whole training step: besides its graph, what it expects of Python's objects and what it leaves in them."""

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np

from microtorch._transforms.trees import leaves, mapped
from microtorch.autograd.anomaly import users_line
from microtorch.compiler.nesting import arrays_in
from microtorch.compiler.replaying import Output, Replay, Settings
from microtorch.compiler.tracing import Tracer
from microtorch.compiler.watching import are_same, counts_of, settings_of, watched
from microtorch.core.attributes import Size, device, layout
from microtorch.core.caching import borrow, is_on_loan, owner_of, watch_caches
from microtorch.core.dtypes import dtype
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, type_name, wrap
from microtorch.graphs.graph import Call, DependsOnValues, Effect, Value
from microtorch.graphs.lowering import add_copy
from microtorch.nn import Module, Parameter
from microtorch.ops.making.sampling import Generator
from microtorch.ops.moving.strides import spans_its_storage
from microtorch.optim import Optimizer

PLAIN_RESULTS = (type(None), int, float, complex, str, bytes, Size, dtype, device)
Holder = int | weakref.ref[Tensor]  # a tensor that outlives the step: its place among the arguments, or itself


class StepTracer(Tracer):
    """Traces one call. The step gets stand-ins for its arguments, since it may also reach those tensors by name."""

    def __init__(self, arguments: Sequence[Tensor]) -> None:
        super().__init__()
        self.arguments, self.replay = arguments, Replay()
        self.stand_ins = [self._stand_in(place, x) for place, x in enumerate(arguments)]
        self.places = {id(x): place for place, x in enumerate(self.stand_ins)}
        self.tensors: dict[int, tuple[weakref.ref[Tensor], Any, bool]] = {}  # each with its array and flag at first
        self.grads: dict[Any, tuple[Holder, bool, Value | None]] = {}  # whether it was read first, and what that gave
        # The mode that was read, or None if it was set first. A module that the step makes for itself is forgotten.
        self.modes: dict[int, tuple[weakref.ref[Module], bool | None]] = {}
        self.optimizers: dict[int, tuple[Optimizer, Any, Any]] = {}  # with settings and counts; the latest is last
        self.followed: set[int] = set()  # optimisers whose settings a replay reads for itself
        self.packed: list[Any] = []  # the owners of weights that a cache has packed
        self.written: set[Value] = set()
        self.repeats = self.draws = False

    def _stand_in(self, place: int, x: Tensor) -> Tensor:
        """Borrowing makes the stand-in a storage of its own, so that its views can be told from those of `x`."""
        twin = x.detach()
        twin.data = wrap(borrow(x._array) if isinstance(x._array, np.ndarray) else x._array.view(), x._backend)
        if x.requires_grad:
            x._hooks(False)  # this gives a leaf its node, so that the two can share it
            twin._take_history(x)
        vars(twin).update(vars(x))
        self.replay.arguments.append((len(self.graph.inputs), place))
        self.add_input(twin._array, x._backend)
        return twin

    def note(self, tensor: Tensor, use: str) -> Tensor:
        if not self.is_watching():
            return tensor
        with self.paused():
            return self._note_storage(tensor) if use == "storage" else self._note(tensor, use)

    def _note_storage(self, tensor: Tensor) -> Tensor:
        """A stand-in knows nothing of the memory around its argument, so there must be none, now or at a replay."""
        for slot, place in self.replay.arguments:
            if self.root_of(tensor._array) is self.graph.inputs[slot]:
                if not spans_its_storage(self.arguments[place]):
                    raise DependsOnValues(
                        "capture: the step uses the storage of an argument that is a slice of another tensor, which a "
                        f"replay could not follow. Pass the whole tensor, or use compile.\n{users_line()}"
                    )
                self.replay.whole_arguments.add(place)
        return self._note(tensor, "memory")

    def _note(self, tensor: Tensor, use: str) -> Tensor:
        """Remember a tensor that outlives the step, and its `grad` as it was at first. Return the one that holds it."""
        place = self.places.get(id(tensor))
        if place is None and self.changes_by_call(tensor._array):
            return tensor
        twin = next((i for i, x in enumerate(self.arguments) if x is tensor), None)
        if twin is not None and use == "add to grad":  # a leaf's node leads to the argument, and not to its stand-in
            place = twin
        if place is None and self.tensors.get(id(tensor), (lambda: None,))[0]() is not tensor:
            self.tensors[id(tensor)] = weakref.ref(tensor), tensor._array, tensor.requires_grad
        if twin is not None and place is None and (tensor.requires_grad or use != "memory"):
            self.replay.named[place := twin] = weakref.ref(tensor)  # its one `grad` serves both ways of reaching it
        if use == "memory":
            return tensor
        holder, tensor = (weakref.ref(tensor), tensor) if place is None else (place, self.arguments[place])
        if (key := id(tensor)) not in self.grads or self._tensor(self.grads[key][0]) is not tensor:
            grad = tensor.grad if use != "set grad" else None
            if grad is not None and (self.lookup(grad._array) or grad.layout is not layout.strided):
                self.refuse("a gradient that it starts with is sparse, or is also another of its tensors")
            value = None if grad is None else self.add_input(grad._array, grad._backend)
            self.grads[key] = holder, use != "set grad", value
        return tensor

    def _tensor(self, holder: Holder) -> Tensor | None:
        return self.arguments[holder] if isinstance(holder, int) else holder()

    def note_write(self, tensor: Tensor, root: Value) -> None:
        self.written.add(root)
        if root in self.held:
            self.replay.written.append(tensor._alias())

    def _note_mode(self, module: Module, is_set: bool) -> None:
        if self.is_watching() and self.modes.get(id(module), (lambda: None,))[0]() is not module:
            self.modes[id(module)] = weakref.ref(module), None if is_set else vars(module)["training"]

    def _note_optimizer(self, optimizer: Optimizer, is_set: bool) -> None:
        if self.is_watching() and is_set:
            self.refuse("it makes an optimiser, or loads one's state")
        elif self.is_watching():
            known = self.optimizers.pop(id(optimizer), None)
            self.optimizers[id(optimizer)] = known or (optimizer, settings_of(optimizer), counts_of(optimizer))

    def _note_cache(self, tensors: Sequence[Tensor | None], is_current: Callable[[], bool]) -> None:
        if self.is_watching():
            arrays = [x._array for x in tensors if x is not None]
            if any(map(self.changes_by_call, arrays)):
                self.refuse("it packs weights that it has computed, or was passed")
            elif not all((value := self.lookup(x)) and value.root.constant is not None for x in arrays):
                self.packed += map(owner_of, arrays)
                self.replay.checks.append(is_current)

    def run_aside(self, function: Callable[..., Any], arguments: tuple[Any, ...], kind: str) -> Any:
        """A scheduler may change the optimisers' settings, since it will do so at each replay too."""
        if kind != "repeated" or not self.is_watching():
            return super().run_aside(function, arguments, kind)
        self._check_settings()
        result = super().run_aside(function, arguments, kind)
        self.repeats |= hasattr(arguments[0], "optimizer")
        self.optimizers = {key: (each, settings_of(each), counts) for key, (each, _, counts) in self.optimizers.items()}
        return result

    def _check_settings(self) -> None:
        if not all(are_same(settings, settings_of(each)) for each, settings, _ in self.optimizers.values()):
            self.refuse("it changes an optimiser's settings by hand")

    def with_settings(self, primitive: Primitive, given: Sequence[Any], operands: list[Any]) -> list[Any]:
        """Our own optimisers' settings are read again at each replay, so a new rate needs no new trace."""
        if primitive.draws and not self.draws:
            self.draws, renewals = True, Generator._renewals
            self.replay.checks.append(lambda: Generator._renewals == renewals)
        if not primitive.key.startswith("Optimizer.step") or not self.optimizers:
            return operands
        optimizer, *_ = next(reversed(self.optimizers.values()))
        numbers = {
            id(x): number for number, group in enumerate(vars(optimizer)["param_groups"]) for x in group["params"]
        }
        runs, start = [], 2
        for _, count, width in operands[1]:
            runs.append((numbers.get(id(given[start])), count, width))
            start += count * width
        if type(optimizer).step is not Optimizer.step or any(number is None for number, _, _ in runs):
            return operands
        self.followed.add(id(optimizer))
        self.replay.settings.append(settings := Settings(optimizer, runs))
        self.graph.calls.append(call := Call("settings", None, settings, [], [Value(None, None)]))
        call.effect = Effect.ACTS
        return [operands[0], call.results[0], *operands[2:]]

    def run(self, step: Callable[[], Any]) -> Any:
        """Make the call, with the recorder started, and return its result with tensors of their own."""
        with ExitStack() as stack:
            stack.callback(self.stop)
            stack.enter_context(watched(Module, "training", self._note_mode))
            stack.enter_context(watched(Optimizer, "param_groups", self._note_optimizer))
            stack.callback(watch_caches, None)
            watch_caches(self._note_cache)
            result = step()
            for x in leaves(result):
                if isinstance(x, Tensor):
                    self.note(x, "memory")
        result = self._fresh(result)
        self._note_leavings()
        return result

    def _output(self, tensor: Tensor, is_own: bool = False) -> int:
        """The place of a tensor among the graph's outputs. With `is_own` it is to share no other's memory."""
        value, outputs = self.value_of(tensor._array, tensor._backend), self.graph.outputs
        is_shared = value.memory is None or any(x.root is value.root and x is not value for x in outputs)
        if is_own and value.form is not None and (is_shared or value.root.constant is not None):
            value = add_copy(self.graph, value)
        if value not in outputs:
            outputs.append(value)
        return outputs.index(value)

    def _fresh(self, result: Any) -> Any:
        """Make the result's tensors outputs of the graph, and return copies, as a replay will."""
        grads = {id(grad._array) for grad in self._final_grads()}
        copies: dict[int, Tensor] = {}

        def fresh(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            is_new_grad = id(x._array) in grads and self.value_of(x._array, x._backend).memory is not None
            return copies.setdefault(id(x._array), x.detach() if is_new_grad else x.detach().clone())

        for x in leaves(result):
            if type(x) not in (Tensor, Parameter) and not isinstance(x, PLAIN_RESULTS):
                self.refuse(f"it returns a {type_name(x)}, which is not a plain tensor, a plain value or a container")
                return result
        self.replay.result = mapped(lambda x: Output(self._output(x, True)) if isinstance(x, Tensor) else x, result)
        return mapped(fresh, result)

    def _final_grads(self) -> list[Tensor]:
        tensors = [self._tensor(holder) for holder, _, _ in self.grads.values()]
        return [x.grad for x in tensors if x is not None and x.grad is not None]

    def _note_leavings(self) -> None:
        """Fill in what a replay checks before it starts, and what it sets after."""
        self._note_tensors()
        self._note_arguments()
        self._note_grads()
        self._note_modes()
        self._note_optimizers()
        self._check_writes()
        sparse = [array for value, array in self.held.items() if value.form is None]
        self.replay.checks += [partial(_has_pattern, array, array.pattern) for array in sparse]
        self.replay.inputs = [self.held.get(value) for value in self.graph.inputs]

    def _note_tensors(self) -> None:
        replay = self.replay
        for reference, array, flag in self.tensors.values():
            if (tensor := reference()) is not None:
                replay.expect_tensor(tensor, array, flag)
                replay.flags += [(reference, not flag)] if tensor.requires_grad != flag else []
                if tensor._array is not array:
                    self.refuse("it gives a tensor other memory, as `p.data = ...` does")

    def _note_arguments(self) -> None:
        replay = self.replay
        for (slot, place), x, twin in zip(replay.arguments, self.arguments, self.stand_ins):
            replay.written_arguments += [place] if self.graph.inputs[slot] in self.written else []
            if self.lookup(twin._array) is not self.graph.inputs[slot]:
                self.refuse("it changes an argument's shape or memory")
                x.data = twin.data
            if twin.requires_grad != x.requires_grad:
                if twin.is_leaf:
                    x.requires_grad = twin.requires_grad
                    replay.flags.append((place, twin.requires_grad))
                else:
                    self.refuse("it writes a tensor that requires grad into an argument")

    def _note_grads(self) -> None:
        slots = {value: slot for slot, value in enumerate(self.graph.inputs)}
        for holder, was_read, old in self.grads.values():
            if (tensor := self._tensor(holder)) is not None:
                same = tensor.grad is not None and self.lookup(tensor.grad._array) is old is not None
                output = -1 if same or tensor.grad is None else self._output(tensor.grad)
                slot = -1 if old is None else slots[old]
                self.replay.add_gradient(holder, was_read, old, slot, old in self.written, not same, output)

    def _note_modes(self) -> None:
        for reference, mode in self.modes.values():
            if (module := reference()) is not None:
                self.replay.modes += [] if mode is None else [(vars(module), mode)]
                self.replay.new_modes += [(vars(module), module.training)] if module.training is not mode else []

    def _note_optimizers(self) -> None:
        self._check_settings()
        for key, (optimizer, settings, counts) in self.optimizers.items():
            if counts != counts_of(optimizer):
                self.refuse(f"{type(optimizer).__name__} counts in Python")
            self.replay.settings += [] if key in self.followed else [Settings(optimizer, None, settings)]
            if self.repeats and key not in self.followed:
                self.refuse(f"it steps a scheduler, and {type(optimizer).__name__}'s rate is part of the trace")
        for each in self.replay.settings:
            each.note_moments()

    def _check_writes(self) -> None:
        written = [self.held[x] for x in self.written & self.held.keys()]
        if any(owner_of(array) is owner for array in written for owner in self.packed):
            self.refuse("it changes weights that it has packed")
        lasting = {id(array) for reference, array, _ in self.tensors.values() if reference() is not None}
        if any(id(array) not in lasting and not is_on_loan(array) for array in written):
            self.refuse("it writes to a NumPy array that it has made itself")

    def keeps_tensors(self) -> bool:
        """Whether anything still holds memory of this call's, now that it is over. Gradients do not count."""
        self.stand_ins, self.places = [], {}
        grads = [part for grad in self._final_grads() for part in _parts(grad)]
        spared = {id(each) for array in grads for each in (array, owner_of(array))}
        inputs = {value for _, _, value in self.grads.values()}
        made = [reference for reference, x, _ in self.blocks.values() if x.constant is None and x not in inputs]

        def is_any_alive() -> bool:
            return any(reference() is not None and id(reference()) not in spared for reference in made)

        for generation in (1, 2):  # what only garbage holds is not kept
            if is_any_alive():
                gc.collect(generation)
        return is_any_alive()


def _has_pattern(matrix: Any, pattern: Any) -> bool:
    return matrix.pattern is pattern


def _parts(tensor: Tensor) -> list[Any]:
    return [tensor._array] if tensor.layout is layout.strided else list(arrays_in(tensor._array))
