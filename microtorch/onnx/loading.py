"""An ONNX model as a Module."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto

from microtorch.core import aside
from microtorch.core.tensor import Tensor, wrap
from microtorch.nn import Module, Parameter
from microtorch.onnx.operators import OPERATORS
from microtorch.onnx.operators.control import DEEPEST
from microtorch.onnx.operators.table import Step
from microtorch.onnx.reading import (
    ABSENT,
    HERE,
    LAST_OPSET,
    UNUSED,
    Port,
    Source,
    constant_of,
    flattened,
    graphs_of,
    kind_of,
    malformed,
    outdated,
    outer_names,
    read,
    step_of,
)
from microtorch.onnx.rewriting import rewritten
from microtorch.onnx.tensors import NIBBLES, tensor_of
from microtorch.onnx.weights import Initialisers, is_setting
from microtorch.ops import empty, stack

# A call's inputs are checked first, so these can only come from a node whose own types or settings make no sense.
NONSENSE = (TypeError, AttributeError, KeyError, ArithmeticError)
LACKING = "onnx.load: the model needs what we lack: "


class Imported(Module):
    """Runs an ONNX graph. Call it with tensors, in the order of `input_names` or by those names.

    It returns a tensor, or a tuple in the order of `output_names`.
    """

    def __init__(self, model: ModelProto, trainable: bool = True) -> None:
        super().__init__()
        model = flattened(model)
        self._build(model, model.graph, trainable, 0)

    def _build(self, model: ModelProto, graph: GraphProto, trainable: bool, depth: int) -> None:
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), LAST_OPSET)
        if not 0 <= opset < 2**31:
            raise ValueError(f"onnx.load: the model is damaged: its opset is {opset}")
        lacking = set(outdated(graph, opset)) | ({"sparse initialisers"} if graph.sparse_initializer else set())

        def each(make: Callable[[Any], Any], items: Any) -> list[tuple[Any, Any]]:
            made = []
            for item in items:
                try:
                    made.append((item, make(item)))
                except NotImplementedError as error:
                    lacking.add(str(error).removeprefix(LACKING))
            return made

        def with_bodies(node: NodeProto) -> Step:
            step = step_of(node, opset)
            for key, inner in graphs_of(node).items():
                step.keywords[key] = body = Subgraph(model, inner, trainable, depth + 1)
                self.add_module(self._attribute_for(f"{node.name}_{key}".lstrip("_")), body)
            return step

        stored = {proto.name: value for proto, value in each(tensor_of, graph.initializer)}
        constants = each(constant_of, [node for node in graph.node if kind_of(node) == "Constant"])
        if depth:  # ONNX need not say what a body's inputs are
            self._ports: dict[str, Any] = dict.fromkeys([*(x.name for x in graph.input), *sorted(outer_names(graph))])
        else:
            self._ports = {info.name: port for info, port in each(Port.of, graph.input)}
            each(Port.of, [info for info in graph.output if info.type.WhichOneof("value") not in (None, "tensor_type")])
        steps = each(with_bodies, [node for node in graph.node if kind_of(node) != "Constant"])
        self._steps = [step for _, step in steps]
        nibbles = {proto.name for proto in graph.initializer if proto.data_type in NIBBLES}
        nibbles |= {node.output[0] for node, _ in constants if node.attribute[0].t.data_type in NIBBLES}
        readers = {step.kind for step in self._steps if nibbles.intersection(step.inputs)} - {"DequantizeLinear"}
        if lacking := lacking | {f"{kind} on 4-bit integers" for kind in readers}:
            raise NotImplementedError(LACKING + ", ".join(sorted(lacking)))

        self.input_names = [name for name in self._ports if name not in stored]
        self.output_names = [info.name for info in graph.output]
        self._members: dict[str, str] = {}  # the attribute that holds each named tensor
        initialisers = Initialisers(model, self._steps)
        self._settings = {name for name in self._ports if initialisers.is_only_a_setting(name)}
        for name, value in stored.items():
            may_learn = trainable and value.is_floating_point() and value.dtype.itemsize > 1
            self._hold(name, Parameter(value, initialisers.is_weight(name, value)) if may_learn else value, True)
        for node, value in constants:
            self._hold(node.output[0], value, False)
        if any(HERE in step.inputs for step in self._steps):
            self._hold(HERE, empty(0, device="cpu"), False)
        self._check_order()
        for name in stored:
            if getattr(self, self._members[name]).requires_grad:
                self._part_from_settings(name, initialisers.reads[name])
        constant = {node.output[0]: value for node, value in constants}
        if not trainable:
            constant |= {name: value for name, value in stored.items() if name not in self._ports}
        self._steps = rewritten(self._steps, self.output_names, constant, trainable)
        self._plan(set() if trainable else set(constant))

    def _attribute_for(self, name: str) -> str:
        attribute = re.sub(r"\W", "_", name) or "_"
        while hasattr(self, attribute):
            attribute += "_"
        return attribute

    def _hold(self, name: str, value: Tensor, persistent: bool) -> None:
        self._members[name] = attribute = self._attribute_for(name)
        if isinstance(value, Parameter):
            self.register_parameter(attribute, value)
        else:
            self.register_buffer(attribute, value, persistent)

    def _part_from_settings(self, name: str, reads: list[tuple[Step, int]]) -> None:
        """Exporters store equal tensors once, so a weight of ones may also be a variance. That must stay as it is."""
        copy = f"{name}{UNUSED}setting"
        for step, place in reads:
            if is_setting(step, place):
                step.inputs[place] = copy
                if copy not in self._members:
                    self._hold(copy, getattr(self, self._members[name]).detach().clone(), False)

    def _check_order(self) -> None:
        made = {ABSENT, *self._members, *self._ports}
        for step in self._steps:
            if unknown := [name for name in step.inputs if name not in made]:
                raise ValueError(
                    f"onnx.load: the {step.kind} node {step.name!r} reads {unknown[0]!r} before it is made"
                )
            if again := made.intersection(step.outputs) - {UNUSED}:
                raise ValueError(f"onnx.load: the {step.kind} node {step.name!r} makes {min(again)!r} a second time")
            made.update(step.outputs)
        if unknown := [name for name in self.output_names if name not in made or name == ABSENT]:
            raise ValueError(f"onnx.load: nothing makes the output {unknown[0]!r}")

    def _plan(self, constant: set[str]) -> None:
        """Find the steps that need not run every time, the weights to pack, and where each value can be dropped."""
        last_use: dict[str, Step] = {}
        settled = constant.copy()  # by the constants and by shapes
        for step in self._steps:
            last_use |= dict.fromkeys(step.inputs + step.outputs, step)
            inputs = set(step.inputs) - {ABSENT}
            if constant and OPERATORS[step.kind].settles and (step.kind == "Shape" or inputs <= settled):
                step.last_run.append((None, None, None))
                settled.update(step.outputs)
                constant.update(step.outputs if inputs <= constant else ())
            weights = set(_at(step.inputs, OPERATORS[step.kind].packed)) - {ABSENT} - constant
            if "kept" in step.keywords and all(self._is_packable(name, step) for name in weights):
                step.keywords["kept"] = {}
        for name, last in last_use.items():
            if name != ABSENT and name not in self.output_names:
                last.finished.append(name)

    def _is_packable(self, name: str, step: Step) -> bool:
        """A float weight that trains is not, since a change through `.data` would leave its packed form stale."""
        if name not in self._members:
            return False
        return self._members[name] in self._buffers or step.kind not in ("MatMul", "Gemm")

    def _held(self) -> dict[str, Any]:
        return {name: self.__dict__[attribute] for name, attribute in self._members.items()}

    def _named(self, args: Sequence[Tensor], kwargs: dict[str, Tensor]) -> dict[str, Tensor]:
        """A call's inputs, checked."""
        given = dict(zip(self.input_names, args), **kwargs)
        if (kwargs or len(args) != len(self.input_names)) and (
            len(given) != len(args) + len(kwargs) or not {*self.input_names} <= given.keys() <= self._ports.keys()
        ):
            raise TypeError(
                f"onnx model: takes {self.input_names}, but got {len(args)} inputs and {list(kwargs)} by name"
            )
        for name, value in given.items():
            self._ports[name].check(name, value)
        return given

    def _run(self, values: dict[str, Any]) -> list[Tensor]:
        values[ABSENT], fetch = None, values.__getitem__
        for kind, node, inputs, outputs, keywords, finished, last_run in self._steps:
            try:
                if last_run:
                    result = _run_if_changed(kind, list(map(fetch, inputs)), keywords, last_run)
                else:
                    result = OPERATORS[kind].function(*map(fetch, inputs), **keywords)
            except NONSENSE as error:
                raise malformed(kind, node or outputs[0], error) from error
            except Exception as error:
                error.add_note(f"in the {kind} node {node or outputs[0]!r}")
                raise
            if isinstance(result, tuple):
                if len(result) < len(outputs):
                    raise malformed(kind, node, f"it names {len(outputs)} outputs, but makes {len(result)}")
                values.update(zip(outputs, result))
            else:
                values[outputs[0]] = result
            for name in finished:
                del values[name]
        return list(map(fetch, self.output_names))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        results = self._run(self._held() | self._named(args, kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}, nodes={len(self._steps)}"


class Subgraph(Imported):
    """A branch, or the body of a loop. What it reads from the graphs around it are its last inputs."""

    def __init__(self, model: ModelProto, graph: GraphProto, trainable: bool, depth: int) -> None:
        Module.__init__(self)
        if depth > DEEPEST:
            raise NotImplementedError(f"branches and loops more than {DEEPEST} deep")
        stored = {proto.name for proto in graph.initializer}
        self._own = [info.name for info in graph.input if info.name not in stored]
        self._declared = [Port.of(info) if info.type.tensor_type.elem_type else None for info in graph.output]
        self._build(model, graph, trainable, depth)

    def run_within(self, outer: dict[str, Any], *inputs: Any) -> list[Any]:
        held = self._held()
        own, results = set(map(id, held.values())), self._run(outer | held | dict(zip(self._own, inputs, strict=True)))
        return [x.clone() if id(x) in own else x for x in results]  # a weight is not ours to hand out

    def stacked(self, place: int, parts: list[Tensor], device: Any) -> Tensor:
        """An output from each of a loop's trips. If there were none, its declaration gives its form."""
        dtype, shape = self._declared[place] or (None, None)
        return stack(parts) if parts else empty(0, *(n or 0 for n in shape or ()), dtype=dtype, device=device)


Graph = Imported  # the name by which earlier pickles know it


def lent(x: Tensor) -> Tensor:
    """The same memory through an array that does not own it, which marks it as not ours to hand out."""
    return wrap(x._array.view(), x._backend)


@aside.constant
def _run_if_changed(kind: str, inputs: list[Any], keywords: dict[str, Any], last_run: list[Any]) -> tuple[Tensor, ...]:
    key = inputs[0]._shape if kind == "Shape" else list(map(id, inputs))
    known, _, results = last_run[0]
    if key != known:
        result = OPERATORS[kind].function(*inputs, **keywords)
        results = tuple(map(lent, result if isinstance(result, tuple) else [result]))
        last_run[0] = key, None if kind == "Shape" else inputs, results  # an id is unique only while it is held
    return results


def _at(names: list[str], places: Any) -> list[str]:
    return [names[place] for place in places if place < len(names)]


def load(model: Source) -> Module:
    """Return an ONNX model, from a path, bytes, a file or a `ModelProto`, as a Module that trains.

    Its float initialisers are its parameters, with `_` for each character of a name that Python does not allow.
    Those that are constants, masks or statistics start with `requires_grad=False`. A model that needs operators or
    types which we lack is refused with one NotImplementedError that lists them all.
    """
    return Imported(read(model))
