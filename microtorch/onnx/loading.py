"""An ONNX model as a Module."""

import inspect
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner

from microtorch.core.tensor import Tensor, describe, wrap
from microtorch.nn import Module, Parameter
from microtorch.onnx.operators import OPERATORS
from microtorch.onnx.operators.table import Step
from microtorch.onnx.rewriting import rewritten
from microtorch.onnx.tensors import NIBBLES, dtype_of, tensor_of
from microtorch.ops.creation import tensor

Source = str | os.PathLike[str] | bytes | IO[bytes] | ModelProto
FIRST_OPSET, LAST_OPSET = 11, 29
TYPE_ATTRIBUTES = ("to", "output_dtype", "precision")
ABSENT, UNUSED = "", "\0"  # the names of an input and of an output that a node leaves out


def read(source: Source) -> ModelProto:
    if isinstance(source, ModelProto):
        return source
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
    try:  # onnx itself refuses external data that is outside the model's folder, or is too short
        model = onnx.load_model_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
    except DecodeError:
        raise ValueError(f"onnx.load: {name} is truncated, or is not an ONNX file") from None
    except (onnx.checker.ValidationError, ValueError) as error:
        raise ValueError(f"onnx.load: cannot read the external data of {name}: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"onnx.load: {name} is truncated, or is not an ONNX file: it has no graph or no opset")
    return model


def _kind(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {key: value.decode(errors="replace") if isinstance(value, bytes) else value for key, value in values.items()}


def _constant(node: NodeProto) -> Tensor:
    ((key, value),) = _attributes(node).items()
    if key not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise NotImplementedError(f"Constant with {key}")
    return tensor_of(value) if key == "value" else tensor(np.array(value, np.float32 if "float" in key else np.int64))


def _step(node: NodeProto, opset: int) -> Step:
    """Raises NotImplementedError, naming what we lack."""
    kind, keywords, outputs = _kind(node), _attributes(node), list(node.output)
    if kind not in OPERATORS or "+" in kind:  # those are the runs of nodes that we fuse
        raise NotImplementedError(kind)
    while outputs and not outputs[-1]:
        outputs.pop()
    if not outputs:
        raise ValueError(f"onnx.load: the {kind} node {node.name!r} is malformed: it has no output")
    if len(outputs) > (OPERATORS[kind].most_outputs or len(outputs)):
        raise NotImplementedError(f"{kind} with {len(outputs)} outputs")
    signature = inspect.signature(OPERATORS[kind].function)
    for key, value in keywords.items():
        annotation = signature.parameters[key].annotation if key in signature.parameters else Literal[None]
        if get_origin(annotation) is Literal and value not in get_args(annotation):
            raise NotImplementedError(f"{kind} with {key}={value!r}")
        if key in TYPE_ATTRIBUTES and value:
            dtype_of(value)
        keywords[key] = tensor_of(value) if isinstance(value, TensorProto) else value
    for name, parameter in zip(node.input, signature.parameters.values()):
        if name and parameter.annotation is None:
            raise NotImplementedError(f"{kind} with {parameter.name}")
    context = {"opset": opset, "outputs": len(outputs), "kept": None}
    keywords |= {key: value for key, value in context.items() if key in signature.parameters}
    try:
        signature.bind(*node.input, **keywords)
    except TypeError as error:
        raise ValueError(f"onnx.load: the {kind} node {node.name!r} is malformed: {error}") from None
    return Step(kind, node.name, list(node.input), [name or UNUSED for name in outputs], keywords, [], [])


class Port(NamedTuple):
    """What a graph says of an input. None is an open size."""

    dtype: Any
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, info: ValueInfoProto) -> "Port":
        if not info.type.HasField("tensor_type"):
            raise NotImplementedError(f"a value of {info.type.WhichOneof('value')}")
        declared = info.type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
        return cls(dtype_of(declared.elem_type), shape if declared.HasField("shape") else None)

    def check(self, name: str, value: Any) -> None:
        """Any floating-point type will do for another, since the module may have been cast."""
        if not isinstance(value, Tensor):
            raise TypeError(f"onnx model: input {name!r} must be a Tensor, not {type(value).__name__}")
        if value._shape == self.shape and value.dtype is self.dtype:
            return
        shape = value._shape if self.shape is None else self.shape
        fits = len(shape) == value.ndim and all(n in (None, m) for n, m in zip(shape, value._shape))
        if not fits or not (value.dtype is self.dtype or (value.is_floating_point() and self.dtype.is_floating_point)):
            raise RuntimeError(f"onnx model: input {name!r} is {describe(value)}, not {self.dtype._name} {shape}")


class Graph(Module):
    """Runs an ONNX graph. Call it with tensors, in the order of `input_names` or by those names.

    It returns a tensor, or a tuple in the order of `output_names`.
    """

    def __init__(self, model: ModelProto, trainable: bool = True) -> None:
        super().__init__()
        model = inliner.inline_local_functions(model) if model.functions else model
        graph = model.graph
        opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), LAST_OPSET)
        lacking = set(_outdated(graph, opset)) | ({"sparse initialisers"} if graph.sparse_initializer else set())

        def each(make: Callable[[Any], Any], items: Any) -> list[tuple[Any, Any]]:
            made = []
            for item in items:
                try:
                    made.append((item, make(item)))
                except NotImplementedError as error:
                    lacking.add(str(error))
            return made

        stored = {proto.name: value for proto, value in each(tensor_of, graph.initializer)}
        constants = each(_constant, [node for node in graph.node if _kind(node) == "Constant"])
        self._ports = {info.name: port for info, port in each(Port.of, graph.input)}
        steps = each(lambda node: _step(node, opset), [node for node in graph.node if _kind(node) != "Constant"])
        self._steps = [step for _, step in steps]
        nibbles = {proto.name for proto in graph.initializer if proto.data_type in NIBBLES}
        nibbles |= {node.output[0] for node, _ in constants if node.attribute[0].t.data_type in NIBBLES}
        readers = {step.kind for step in self._steps if nibbles.intersection(step.inputs)} - {"DequantizeLinear"}
        if lacking := lacking | {f"{kind} on 4-bit integers" for kind in readers}:
            raise NotImplementedError(f"onnx.load: the model needs what we lack: {', '.join(sorted(lacking))}")

        self.input_names = [name for name in self._ports if name not in stored]
        self.output_names = [info.name for info in graph.output]
        self._members: dict[str, str] = {}  # the attribute that holds each named tensor
        frozen = {name for step in self._steps for name in _at(step.inputs, OPERATORS[step.kind].frozen)}
        for name, value in stored.items():
            learns = trainable and value.is_floating_point() and value.dtype.itemsize > 1
            self._hold(name, Parameter(value, name not in frozen) if learns else value, True)
        for node, value in constants:
            self._hold(node.output[0], value, False)
        self._check_order()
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
        values[ABSENT], read = None, values.__getitem__
        for kind, node, inputs, outputs, keywords, finished, last_run in self._steps:
            try:
                if last_run:
                    result = _run_if_changed(kind, list(map(read, inputs)), keywords, last_run)
                else:
                    result = OPERATORS[kind].function(*map(read, inputs), **keywords)
            except Exception as error:
                error.add_note(f"in the {kind} node {node or outputs[0]!r}")
                raise
            if isinstance(result, tuple):
                values.update(zip(outputs, result))
            else:
                values[outputs[0]] = result
            for name in finished:
                del values[name]
        return list(map(read, self.output_names))

    def forward(self, *args: Tensor, **kwargs: Tensor) -> Any:
        results = self._run(self._held() | self._named(args, kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    def extra_repr(self) -> str:
        return f"inputs={self.input_names}, outputs={self.output_names}, nodes={len(self._steps)}"


def lent(x: Tensor) -> Tensor:
    """The same memory through an array that does not own it, which marks it as not ours to hand out."""
    return wrap(x._array.view(), x._backend)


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


def _outdated(graph: onnx.GraphProto, opset: int) -> Iterator[str]:
    """Operators whose form in this opset is not one that they had in any opset from the first to the last of ours."""
    for kind in {_kind(node) for node in graph.node if _kind(node) in OPERATORS and onnx.defs.has(_kind(node))}:
        nearest = min(max(opset, FIRST_OPSET), LAST_OPSET)
        forms = {
            onnx.defs.get_schema(kind, n).since_version if onnx.defs.has(kind, n) else None for n in (opset, nearest)
        }
        if len(forms) > 1 or None in forms:
            yield f"{kind} of opset {opset}"


def load(model: Source) -> Module:
    """Return an ONNX model, from a path, bytes, a file or a `ModelProto`, as a Module that trains.

    Its float initialisers are its parameters, with `_` for each character of a name that Python does not allow.
    Those that are statistics, scales or settings start with `requires_grad=False`. A model that needs operators or
    types which we lack is refused with one NotImplementedError that lists them all.
    """
    return Graph(read(model))
