"""ONNX's standard backend interface: `prepare(model).run(inputs)`, with NumPy arrays in and out."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx.backend.base import BackendRep, namedtupledict

from microtorch.backends import CPU
from microtorch.compiler.capturing import Opportunist
from microtorch.core import aside
from microtorch.core.attributes import backend_of
from microtorch.core.tensor import Tensor, wrap
from microtorch.onnx.loading import Imported, lent
from microtorch.onnx.reading import LAST_OPSET, Source, read
from microtorch.ops.making.creation import tensor

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _array(value: Any) -> np.ndarray:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


class Prepared(BackendRep):
    """A model for inference. Its weights are constants, which are packed at the first run.

    Input shapes that come a second time are traced, as by `capture`, and from then on replayed.
    """

    def __init__(self, model: Source, device: str) -> None:
        self._device = None if device.lower() == "cpu" else device.lower()
        self._graph = Imported(read(model), trainable=False).to(self._device)
        self._constants = {name: lent(value) for name, value in self._graph._held().items()}
        self._outputs = namedtupledict("Outputs", self._graph.output_names)
        self._compute = Opportunist(partial(_computed, self._graph, self._constants))

    def _tensor(self, value: Any) -> Tensor:
        array = value if type(value) is np.ndarray else _array(value)
        shares = self._device is None and array.dtype.isnative and array.flags.aligned
        return wrap(array.view(), CPU) if shares else tensor(array, device=self._device)

    def run(self, inputs: Sequence[Any] | Mapping[str, Any] | np.ndarray) -> tuple[Any, ...]:  # type: ignore[override]
        """Take the inputs in order or by name. The outputs can be read by place or by name."""
        graph = self._graph
        if type(inputs) is not list and isinstance(inputs, Mapping):
            given = graph._named((), {name: self._tensor(value) for name, value in inputs.items()})
        else:
            given = graph._named(list(map(self._tensor, [inputs] if isinstance(inputs, np.ndarray) else inputs)), {})
        return self._outputs(*map(_owned, self._compute(given)))


def _computed(model: Imported, constants: dict[str, Tensor], given: dict[str, Tensor]) -> list[Tensor]:
    aside.constant(tuple)(constants.values())
    return model._run(constants | given)


def _owned(result: Any) -> Any:
    """An output may be a view of a weight or of an input, which its new owner must not be able to change."""
    if type(result) is list:  # a sequence, which the graph did not declare as one
        return list(map(_owned, result))
    if result._backend is not CPU:
        return result.numpy(force=True)
    return result._array if result._array.base is None else result.clone()._array


def prepare(model: Source, device: str = "CPU") -> Prepared:
    """Return the model ready to run on "CPU" or "CUDA"."""
    return Prepared(model, device)


def run_model(model: Source, inputs: Any, device: str = "CPU") -> tuple[Any, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int = LAST_OPSET,
) -> tuple[Any, ...]:
    """Run one node. `outputs_info` is not needed: the operator decides its outputs' types and shapes."""
    given = dict(zip(filter(None, node.input), map(_array, inputs), strict=True))
    ports = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    graph = helper.make_graph([node], "node", ports, [helper.make_empty_tensor_value_info(x) for x in node.output if x])
    return run_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset_version)]), given, device)


def supports_device(device: str) -> bool:
    """Return whether this device is here to run on."""
    try:
        backend_of(device.lower())
    except RuntimeError:
        return False
    return True


def is_compatible(model: Source, device: str = "CPU") -> bool:
    """Return whether we have every operator and type that the model needs."""
    try:
        Imported(read(model), trainable=False)
    except NotImplementedError:
        return False
    return supports_device(device)
