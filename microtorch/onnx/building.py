"""An ONNX graph under construction."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from microtorch.core import dtypes
from microtorch.onnx.carriers import RESULT_TYPES, carrier_of, is_exact
from microtorch.onnx.tensors import dtype_of, element_type_of
from microtorch.onnx.tracing import FittedSize, Unknown, Untraceable, Wire


class Builder:
    def __init__(self, opset: int, reserved: Iterable[str]) -> None:
        self.opset = opset
        self.op = ""  # the primitive that is being written, for messages
        self.nodes: list[NodeProto] = []
        self.initializers: list[TensorProto] = []
        self.names: dict[int, str] = {}  # by a value's number
        self.state: dict[int, str] = {}  # the name of each parameter and buffer, by id
        self.axes: dict[str, tuple[Wire, int]] = {}  # the input and the axis where each open size is read
        self.inexact: set[str] = set()  # the nodes that must compute in a type that cannot hold all their values
        self._types: dict[str, dtypes.dtype] = {}
        self._shared: dict[Any, str] = {}
        taken = set(reserved)
        self.fresh = (name for name in map("/{}".format, itertools.count()) if name not in taken)

    def add(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output. An input is a name, a Wire or None."""
        return self.add_several(1, op, *inputs, **attributes)[0]

    def add_several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node that has this many outputs, all of one type."""
        names = ["" if x is None else x if isinstance(x, str) else self.name_of(x) for x in inputs]
        while names and not names[-1]:
            names.pop()
        for value in attributes.values():
            self.fixed(value)
        first = int(op == "Where")  # the input whose type is the node's
        dtype = self._types[names[first]]
        if (carrier := carrier_of(op, dtype)) is not dtype:
            names[first:] = [self.cast(x, carrier) if self._types.get(x) is dtype else x for x in names[first:]]
            if not is_exact(dtype, carrier):
                self.inexact.add(f"{dtype._name} {op} in {carrier._name}")
        made = dtype_of(attributes["to"]) if op == "Cast" else RESULT_TYPES.get(op, carrier)
        results = self._node(op, names, made, attributes, count)
        return results if carrier is dtype or op in RESULT_TYPES else [self.cast(x, dtype) for x in results]

    def _node(
        self, op: str, inputs: list[str], dtype: dtypes.dtype, attributes: dict[str, Any], count: int = 1
    ) -> list[str]:
        names = list(itertools.islice(self.fresh, count))
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        self._types |= dict.fromkeys(names, dtype)
        return names

    def fixed(self, item: Any) -> Any:
        """Something that must not depend on the open sizes."""
        for part in item if isinstance(item, tuple | list) else ():
            self.fixed(part)
        if isinstance(item, FittedSize | Unknown):
            raise Untraceable(
                f"onnx.export: {self.op} depends on the open axes in a way that cannot be exported. The model may "
                "round a size, or bound it with min() or max()"
            )
        return item

    def constant(self, array: np.ndarray) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._shared:
            (self._shared[key],) = self._node(
                "Constant", [], dtypes.of_array(array.dtype), {"value": numpy_helper.from_array(array)}
            )
        return self._shared[key]

    def initializer(self, array: np.ndarray, name: str = "") -> str:
        self.initializers.append(numpy_helper.from_array(array, name or next(self.fresh)))
        self._types[self.initializers[-1].name] = dtypes.of_array(array.dtype)
        return self.initializers[-1].name

    def _evaluate(self, size: FittedSize) -> str:
        if size not in self._shared:
            places = [self.axes[axis] for axis in size.axes]
            result, *others = (self.add("Gather", self.add("Shape", x), self.integers([i])) for x, i in places)
            for other in others:
                result = self.add("Mul", result, other)
            factor = size.factor
            for op, n, idle in (
                ("Mul", factor.numerator, 1),
                ("Div", factor.denominator, 1),
                ("Add", size.offset, 0),
            ):
                result = result if n == idle else self.add(op, result, self.integers([n]))
            self._shared[size] = result
        return self._shared[size]

    def integers(self, items: Sequence[Any]) -> str:
        """An int64 vector, which may hold formulas."""
        if isinstance(items, Unknown) or not any(isinstance(item, FittedSize) for item in items):
            return self.constant(np.array(self.fixed(items), np.int64))
        parts = [self._evaluate(item) if isinstance(item, FittedSize) else self.integers([item]) for item in items]
        return self.add("Concat", *parts, axis=0)

    def cast(self, x: Any, dtype: dtypes.dtype) -> str:
        """The value in this dtype, which takes no node if it has that already."""
        name = x if isinstance(x, str) else self.name_of(x)
        return name if self._types[name] is dtype else self.add("Cast", name, to=element_type_of(dtype))

    def reshape(self, x: Any, shape: Sequence[Any]) -> str:
        return self.add("Reshape", x, self.integers(shape), **({"allowzero": 1} if self.opset >= 14 else {}))

    def operand(self, item: Any, dtype: dtypes.dtype) -> str:
        """A value, or a number as a scalar of this dtype."""
        if isinstance(item, FittedSize):
            return self.cast(self.reshape(self._evaluate(item), ()), dtype)
        if isinstance(item, Wire):
            return self.name_of(item)
        with np.errstate(over="ignore"):  # a number past the largest float is infinity
            return self.constant(np.array(self.fixed(item), dtype._numpy))

    def reduce(self, op: str, x: Any, axes: Sequence[int], keep: bool) -> str:
        if not axes:
            return self.add("Identity", x)
        if self.opset >= (13 if op == "ReduceSum" else 18):
            return self.add(op, x, self.integers(axes), keepdims=int(keep))
        return self.add(op, x, axes=list(axes), keepdims=int(keep))

    def count_to(self, stop: Any) -> str:
        return self.add("Range", *(self.operand(n, dtypes.int64) for n in (0, stop, 1)))

    def name_of(self, value: Wire) -> str:
        if self.fixed(value).dtype.is_complex:
            raise NotImplementedError(
                f"onnx.export: ONNX has no arithmetic on {value.dtype._name}, which {self.op} takes"
            )
        if value.number not in self.names:
            if not value.data:
                raise NotImplementedError("onnx.export: an op's further results, such as indices, have no ONNX form")
            self.names[value.number] = self._from_data(value)
        self._types[self.names[value.number]] = value.dtype
        return self.names[value.number]

    def _from_data(self, value: Wire) -> str:
        """A tensor that no primitive made: state, a constant, or a filled or counting one of an open size."""
        arrays = [tensor.numpy(force=True) for tensor in value.data]
        first = arrays[0]
        if id(value.data[0]) in self.state:
            return self.initializer(first, self.state[id(value.data[0])])
        if all(array.shape == first.shape and array.tobytes() == first.tobytes() for array in arrays):
            return self.constant(first)
        if first.size and all((array == first.flat[0]).all() for array in arrays):
            return self.add("Expand", self.constant(np.array(first.flat[0])), self.integers(value.shape))
        if first.ndim == 1 and all((array == first[0] + np.arange(len(array))).all() for array in arrays):
            counted = self.cast(self.count_to(value.shape[0]), value.dtype)
            return self.add("Add", counted, self.constant(np.array(first[0]))) if first[0] else counted
        raise Untraceable(
            f"onnx.export: the model makes a {value.dtype._name} tensor of shape {first.shape} that is random, or "
            "depends on the open axes, and is neither filled with one number nor an arange"
        )
