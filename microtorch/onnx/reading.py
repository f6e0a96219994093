"""Reading an ONNX file, and checking its nodes and inputs against the operators and types that we have."""

import functools
import inspect
import os
from collections import Counter
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner

from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.onnx.operators import OPERATORS
from microtorch.onnx.operators.table import Step
from microtorch.onnx.tensors import dtype_of, tensor_of
from microtorch.ops.making.creation import tensor

Source = str | os.PathLike[str] | bytes | IO[bytes] | ModelProto
FIRST_OPSET, LAST_OPSET = 7, 29
TYPE_ATTRIBUTES = ("to", "dtype", "output_datatype", "output_dtype", "precision", "softmax_precision")
ABSENT, UNUSED = "", "\0"  # the names of an input and of an output that a node leaves out
HERE = "\0here"  # an empty tensor on the model's device, for the nodes that make a tensor from nothing
MOST_NODES = 1_000_000  # once a model's functions are written out. The largest real models have tens of thousands
NODE_BYTES = 2048  # of attributes, which count as one more node


def read(source: Source) -> ModelProto:
    if isinstance(source, ModelProto):
        return source
    if not isinstance(source, str | os.PathLike | bytes) and not hasattr(source, "read"):
        raise TypeError(f"onnx.load: expected a path, bytes, a file or a ModelProto, got {type_name(source)}")
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
    try:  # onnx itself refuses external data that is outside the model's folder, or is too short
        model = onnx.load_model_from_string(source) if isinstance(source, bytes) else onnx.load(source, "protobuf")
    except DecodeError:
        raise ValueError(f"onnx.load: {name} is truncated, or is not an ONNX file") from None
    except (onnx.checker.ValidationError, ValueError, TypeError, OverflowError, RuntimeError) as error:
        raise ValueError(f"onnx.load: cannot read the external data of {name}: {error}") from None
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"onnx.load: {name} is truncated, or is not an ONNX file: it has no graph or no opset")
    return model


def _check_text(message: Any) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    for field, content in message.ListFields():
        if field.type in (field.TYPE_STRING, field.TYPE_MESSAGE) and field.name != "doc_string":
            for item in [content] if isinstance(content, str | bytes | Message) else content:
                item = item.name if isinstance(item, TensorProto) else item  # listing its fields would copy its data
                if isinstance(item, bytes):
                    raise ValueError(f"onnx.load: the model is damaged: its {field.name} {item[:40]!r} is not text")
                if isinstance(item, Message):
                    _check_text(item)


def _flattened_size(model: ModelProto) -> int:
    """How many nodes `flattened` would write, which can double with each level of functions.

    A size counts nodes under "", and under a name the uses of that attribute of the function around them.
    """
    aliases = {"ai.onnx": ""}
    functions = {(aliases.get(f.domain, f.domain), f.name, f.overload): f for f in model.functions}

    def of_attribute(attribute: AttributeProto) -> Counter[str]:
        if attribute.ref_attr_name:
            return Counter([attribute.ref_attr_name])
        inner = [node for graph in (attribute.g, *attribute.graphs) for node in graph.node]
        return of_nodes(inner) + Counter({"": attribute.ByteSize() // NODE_BYTES})

    @functools.cache
    def of_function(key: tuple[str, str, str]) -> Counter[str]:
        return of_nodes(functions[key].node)

    def of_nodes(nodes: Any) -> Counter[str]:
        total = Counter({"": len(nodes)})
        for node in nodes:
            key = aliases.get(node.domain, node.domain), node.op_type, node.overload
            uses = of_function(key) if key in functions else Counter(x.name for x in node.attribute)
            total[""] += uses[""]
            for attribute in [*node.attribute, *(functions[key].attribute_proto if key in functions else ())]:
                total.update({name: n * uses[attribute.name] for name, n in of_attribute(attribute).items()})
        return total

    return of_nodes(model.graph.node)[""]


def flattened(model: ModelProto) -> ModelProto:
    """The model with its own functions written out in place."""
    _check_text(model)
    if not model.functions:
        return model
    try:
        if _flattened_size(model) <= MOST_NODES:
            return inliner.inline_local_functions(model)
    except (onnx.checker.ValidationError, RuntimeError, ValueError, IndexError) as error:
        raise ValueError(f"onnx.load: the model's functions are malformed: {error}") from None
    raise ValueError(f"onnx.load: the model's functions come to more than {MOST_NODES:,} nodes when written out")


def malformed(kind: str, name: str, problem: Any) -> ValueError:
    return ValueError(f"onnx.load: the {kind} node {name!r} is malformed: {problem}")


def kind_of(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


@functools.cache
def _attribute_types(kind: str) -> dict[str, int]:
    """By name, over all the opsets, in which no attribute has changed its type."""
    opsets = [n for n in range(FIRST_OPSET, LAST_OPSET + 1) if onnx.defs.has(kind, n)]
    declared: list[Any] = [x for n in opsets for x in onnx.defs.get_schema(kind, n).attributes.values()]
    return {x.name: int(x.type) for x in declared}


def _attributes(node: NodeProto) -> dict[str, Any]:
    for attribute in node.attribute:
        wanted = _attribute_types(kind_of(node)).get(attribute.name, attribute.type)
        is_whole_number = (attribute.type, wanted) == (AttributeProto.INT, AttributeProto.FLOAT)
        if attribute.ref_attr_name or not attribute.type or (attribute.type != wanted and not is_whole_number):
            raise malformed(kind_of(node), node.name, f"its attribute {attribute.name!r} has the wrong type")
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {key: _decoded(value) for key, value in values.items()}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decoded, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def graphs_of(node: NodeProto) -> dict[str, onnx.GraphProto]:
    return {attribute.name: attribute.g for attribute in node.attribute if attribute.type == AttributeProto.GRAPH}


def outer_names(graph: onnx.GraphProto) -> set[str]:
    """What a node's graph, or one within that, reads from the graphs around it."""
    known, outer = {ABSENT, *(x.name for x in graph.input), *(x.name for x in graph.initializer)}, set()
    for node in graph.node:
        outer |= set(node.input).union(*map(outer_names, graphs_of(node).values())) - known
        known.update(node.output)
    return outer | {info.name for info in graph.output} - known


def constant_of(node: NodeProto) -> Tensor:
    if len(node.attribute) != 1 or len(node.output) != 1:
        raise malformed("Constant", node.name, "it must have one attribute and one output")
    ((key, value),) = _attributes(node).items()
    if key not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise NotImplementedError(f"Constant with {key}")
    return tensor_of(value) if key == "value" else tensor(np.array(value, np.float32 if "float" in key else np.int64))


def step_of(node: NodeProto, opset: int) -> Step:
    """Raises NotImplementedError, naming what we lack."""
    kind, keywords, inputs, outputs = kind_of(node), _attributes(node), list(node.input), list(node.output)
    if kind not in OPERATORS or "+" in kind:  # those are the runs of nodes that we fuse
        raise NotImplementedError(kind)
    if kind == "Scan" and opset < 9:  # it also ran over a batch
        raise NotImplementedError(f"Scan of opset {opset}")
    while outputs and not outputs[-1]:
        outputs.pop()
    if not outputs:
        raise malformed(kind, node.name, "it has no output")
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
        if not name and parameter.default is parameter.empty:
            raise malformed(kind, node.name, f"its input {parameter.name!r} is left out")
    inputs += [HERE] * (kind in ("RandomNormal", "RandomUniform")) + [ABSENT] * (2 - len(inputs)) * (kind == "Loop")
    outer = sorted(set().union(*map(outer_names, graphs_of(node).values())))
    context = {"opset": opset, "outputs": len(outputs), "kept": None, "outer": outer}
    keywords |= {key: value for key, value in context.items() if key in signature.parameters}
    try:
        signature.bind(*inputs, **keywords)
    except TypeError as error:
        raise malformed(kind, node.name, error) from None
    return Step(kind, node.name, inputs + outer, [name or UNUSED for name in outputs], keywords, [], [])


class Port(NamedTuple):
    """What a graph says of an input. None is an open size."""

    dtype: Any
    shape: tuple[int | None, ...] | None

    @classmethod
    def of(cls, info: ValueInfoProto) -> "Port":
        if not info.type.WhichOneof("value"):
            raise ValueError(f"onnx.load: the model is damaged: its input {info.name!r} has no type")
        if not info.type.HasField("tensor_type"):
            raise NotImplementedError(f"a value of {info.type.WhichOneof('value')}")
        declared = info.type.tensor_type
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
        return cls(dtype_of(declared.elem_type), shape if declared.HasField("shape") else None)

    def check(self, name: str, value: Any) -> None:
        """Any floating-point type will do for another, since the module may have been cast."""
        if not isinstance(value, Tensor):
            raise TypeError(f"onnx model: input {name!r} must be a Tensor, not {type_name(value)}")
        if value._shape == self.shape and value.dtype is self.dtype:
            return
        shape = value._shape if self.shape is None else self.shape
        fits = len(shape) == value.ndim and all(n in (None, m) for n, m in zip(shape, value._shape))
        if not fits or not (value.dtype is self.dtype or (value.is_floating_point() and self.dtype.is_floating_point)):
            raise RuntimeError(f"onnx model: input {name!r} is {describe(value)}, not {self.dtype._name} {shape}")


def outdated(graph: onnx.GraphProto, opset: int) -> Iterator[str]:
    """Operators whose form in this opset is not one that they had in any opset from the first to the last of ours."""
    for kind in {kind_of(node) for node in graph.node if kind_of(node) in OPERATORS and onnx.defs.has(kind_of(node))}:
        nearest = min(max(opset, FIRST_OPSET), LAST_OPSET)
        forms = {
            onnx.defs.get_schema(kind, n).since_version if onnx.defs.has(kind, n) else None for n in (opset, nearest)
        }
        if len(forms) > 1 or None in forms:
            yield f"{kind} of opset {opset}"
