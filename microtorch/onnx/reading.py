"""Reading an ONNX file, and checking its nodes and inputs against the operators and types that we have."""

import inspect
import os
from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple, get_args, get_origin

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.onnx.operators import OPERATORS
from microtorch.onnx.operators.table import Step
from microtorch.onnx.tensors import dtype_of, tensor_of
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


def kind_of(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _attributes(node: NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {key: value.decode(errors="replace") if isinstance(value, bytes) else value for key, value in values.items()}


def constant_of(node: NodeProto) -> Tensor:
    ((key, value),) = _attributes(node).items()
    if key not in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        raise NotImplementedError(f"Constant with {key}")
    return tensor_of(value) if key == "value" else tensor(np.array(value, np.float32 if "float" in key else np.int64))


def step_of(node: NodeProto, opset: int) -> Step:
    """Raises NotImplementedError, naming what we lack."""
    kind, keywords, outputs = kind_of(node), _attributes(node), list(node.output)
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
