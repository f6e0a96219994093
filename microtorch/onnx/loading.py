"""An ONNX model as a Module."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from onnx import ModelProto

from microtorch.core import aside
from microtorch.core.tensor import Tensor, wrap
from microtorch.nn import Module, Parameter
from microtorch.onnx.operators import OPERATORS
from microtorch.onnx.operators.table import Step
from microtorch.onnx.reading import (
    ABSENT,
    LAST_OPSET,
    UNUSED,
    Port,
    Source,
    constant_of,
    flattened,
    kind_of,
    malformed,
    outdated,
    read,
    step_of,
)
from microtorch.onnx.rewriting import rewritten
from microtorch.onnx.tensors import NIBBLES, tensor_of
from microtorch.onnx.weights import Initialisers, is_setting

# A call's inputs are checked first, so these can only come from a node whose own types or settings make no sense.
NONSENSE = (TypeError, AttributeError, KeyError, ArithmeticError)


class Imported(Module):
    """Runs an ONNX graph. Call it with tensors, in the order of `input_names` or by those names.

    It returns a tensor, or a tuple in the order of `output_names`.
    """

    def __init__(self, model: ModelProto, trainable: bool = True) -> None:
        super().__init__()
        model = flattened(model)
        graph = model.graph
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), LAST_OPSET)
        lacking = set(outdated(graph, opset)) | ({"sparse initialisers"} if graph.sparse_initializer else set())

        def each(make: Callable[[Any], Any], items: Any) -> list[tuple[Any, Any]]:
            made = []
            for item in items:
                try:
                    made.append((item, make(item)))
                except NotImplementedError as error:
                    lacking.add(str(error))
            return made

        stored = {proto.name: value for proto, value in each(tensor_of, graph.initializer)}
        constants = each(constant_of, [node for node in graph.node if kind_of(node) == "Constant"])
        self._ports = {info.name: port for info, port in each(Port.of, graph.input)}
        steps = each(lambda node: step_of(node, opset), [node for node in graph.node if kind_of(node) != "Constant"])
        self._steps = [step for _, step in steps]
        nibbles = {proto.name for proto in graph.initializer if proto.data_type in NIBBLES}
        nibbles |= {node.output[0] for node, _ in constants if node.attribute[0].t.data_type in NIBBLES}
        readers = {step.kind for step in self._steps if nibbles.intersection(step.inputs)} - {"DequantizeLinear"}
        if lacking := lacking | {f"{kind} on 4-bit integers" for kind in readers}:
            raise NotImplementedError(f"onnx.load: the model needs what we lack: {', '.join(sorted(lacking))}")

        self.input_names = [name for name in self._ports if name not in stored]
        self.output_names = [info.name for info in graph.output]
        self._members: dict[str, str] = {}  # the attribute that holds each named tensor
        initialisers = Initialisers(model, self._steps)
        for name, value in stored.items():
            may_learn = trainable and value.is_floating_point() and value.dtype.itemsize > 1
            self._hold(name, Parameter(value, initialisers.is_weight(name, value)) if may_learn else value, True)
        for node, value in constants:
            self._hold(node.output[0], value, False)
        self._check_order()
        for name in stored:
            if getattr(self, self._members[name]).requires_grad:
                self._part_from_settings(name, initialisers.reads[name])
        constant = {node.output[0]: value for node, value in constants}
        if not trainable:
            constant |= {name: value for name, value in stored.items() if name not in self._ports}
        self._steps = rewritten(self._steps, self.output_names, constant, trainable)
        self._plan(set() if trainable else set(constant))

    def _hold(self, name: str, value: Tensor, persistent: bool) -> None:
        attribute = re.sub(r"\W", "_", name) or "_"
        while hasattr(self, attribute):
            attribute += "_"
        self._members[name] = attribute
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
        if unknown := [name for name in self.output_names if name not in made]:
            raise ValueError(f"onnx.load: nothing makes the output {unknown[0]!r}")

    def _plan(self, constant: set[str]) -> None:
        """Find the steps that need not run every time, the weights to pack, and where each value can be dropped."""
        last_use: dict[str, Step] = {}
        settled = constant.copy()  # by the constants and by shapes
        for step in self._steps:
            last_use |= dict.fromkeys(step.inputs + step.outputs, step)
            inputs = set(step.inputs) - {ABSENT}
            if constant and step.kind != "Dropout" and (step.kind == "Shape" or inputs <= settled):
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
