"""Recording the primitives that a model calls, with the sizes that follow its open axes as formulas.

A trace holds plain integers. So the model is traced at several sizes of each open axis, and an integer that differs
between traces is fitted as `factor * (a product of open sizes) + offset`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from microtorch.core import dtypes
from microtorch.core.grad_mode import no_grad
from microtorch.core.primitive import Primitive
from microtorch.core.seam import Operation, Transform
from microtorch.core.tensor import Tensor, describe
from microtorch.nn import Module, RNNBase
from microtorch.onnx.open_sizes import OpenNumber, plain

Sizes = dict[str, int]  # of the open axes, by name
Run = Callable[[list[Tensor]], list[Tensor]]


class Untraceable(NotImplementedError):
    """The model depends on its inputs' sizes or values in a way that the graph cannot say."""


@dataclass(frozen=True)
class FittedSize:
    factor: Fraction
    axes: tuple[str, ...]
    offset: int


@dataclass(frozen=True)
class Unknown:
    """What differs between traces in a way that no formula fits. That matters only if the graph needs it."""

    seen: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Wire:
    """A tensor in a trace. One that no step makes has `data`: its contents in each trace."""

    number: int
    dtype: dtypes.dtype
    shape: tuple[Any, ...]
    data: tuple[Tensor, ...] = ()


class Noted(NamedTuple):
    name: str
    arguments: tuple[Any, ...]
    results: tuple[Any, ...]


class Trace(NamedTuple):
    inputs: tuple[Wire, ...]
    calls: tuple[Noted, ...]
    outputs: tuple[Wire, ...]


class Notes:
    def __init__(self, model: Module) -> None:
        self.calls: list[Noted] = []
        self.known: dict[int, tuple[Tensor, int, Wire]] = {}  # holding a tensor keeps its id its own
        self.state = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
        self.numbers = itertools.count()
        self.paused = False

    def define(self, tensor: Tensor, data: tuple[Tensor, ...] = ()) -> Wire:
        value = Wire(next(self.numbers), tensor.dtype, tensor._array.shape, data)
        self.known[id(tensor)] = tensor, tensor._version, value
        return value

    def value_of(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self.known:
            twins = (twin for twin, _, _ in reversed(self.known.values()) if twin._array is item._array)
            if (twin := next(twins, None)) is not None:  # `detach` and `data` are not primitives
                return self.value_of(twin)
            return self.define(item, (item if id(item) in self.state else item.detach().clone(),))
        _, version, value = self.known[id(item)]
        if item._version != version:
            raise NotImplementedError(f"onnx.export: {describe(item)} was changed in place through a view of it")
        return value

    def note(self, name: str, arguments: Sequence[Any], result: Any) -> None:
        results = result if isinstance(result, tuple) else (result,)
        self.calls.append(Noted(name, tuple(arguments), tuple(x if x is None else self.define(x) for x in results)))

    def primitive(self, primitive: Primitive, *arguments: Any) -> Any:
        arguments = plain(arguments, OpenNumber.taken)  # a cache may hold open sizes from an earlier run, too
        if self.paused or primitive.creates:  # what is created counts as a constant, or as filled to an open size
            return primitive(*arguments)
        operands, written = arguments[primitive.labelled :], primitive.written(arguments)
        values = [self.value_of(x) for x in (operands[1:] if primitive.key == "Write" else operands)]
        result = primitive(*arguments)
        if written or isinstance(result, Tensor | tuple):  # a tensor that is written counts as a new value
            self.note(primitive.key, values, written or result)
        return result

    def quantized_layer(self, forward: Operation, layer: Module, input: Tensor) -> Tensor:
        if self.paused:
            return forward(layer, input)
        self.paused = True
        result = forward(layer, input)
        self.note("QuantizedLinear", [self.value_of(input), layer, self.value_of(layer.bias)], result)
        self.paused = False
        return result

    def recurrent_layer(self, forward: Operation, layer: RNNBase, input: Any, hx: Any = None) -> Any:
        """ONNX has no projection, so a layer with one is traced step by step."""
        if self.paused or layer.proj_size or not isinstance(input, Tensor):
            return forward(layer, input, hx)
        weights = [x for own in layer.all_weights for x in own]
        self.paused = True
        output, state = forward(layer, input, hx)
        operands = input, *(hx if isinstance(hx, tuple | list) else (hx, None)), *weights
        results = output, *(state if isinstance(state, tuple) else [state])
        self.note("rnn", [layer, *map(self.value_of, operands)], results)
        self.paused = False
        return output, state


def trace(model: Module, run: Run, inputs: list[Tensor], recorder: Notes | None = None) -> Trace:
    recorder, inputs = recorder or Notes(model), [x.detach().clone() for x in inputs]
    ports = tuple(map(recorder.define, inputs))
    layers: dict[str, Any] = {"QuantizedLinear": recorder.quantized_layer, "rnn": recorder.recurrent_layer}
    with no_grad(), Transform(layers, recorder.primitive):
        outputs = run(inputs)
    return Trace(ports, tuple(recorder.calls), tuple(map(recorder.value_of, outputs)))


def fit(numbers: Sequence[int], sizes: Sequence[Sizes]) -> FittedSize | Unknown:
    for count in (1, 2, 3):
        for axes in itertools.combinations_with_replacement(sizes[0], count):
            products = [math.prod(at[axis] for axis in axes) for at in sizes]
            factor = Fraction(numbers[-1] - numbers[0], products[-1] - products[0])
            offsets = {number - factor * product for number, product in zip(numbers, products)}
            if len(offsets) == 1 and (offset := offsets.pop()).denominator == 1:
                return FittedSize(factor, axes, int(offset))
    return Unknown(tuple(numbers))


def _merge(items: Sequence[Any], sizes: Sequence[Sizes]) -> Any:
    """One description of what stands at the same place in each trace. In the last, every open size is smaller."""
    first = items[0]
    if any(type(item) is not type(first) for item in items):
        return Unknown(tuple(items))
    if isinstance(first, Wire) and len({item.number for item in items}) == 1:
        shape = _merge([item.shape for item in items], sizes)
        return Wire(first.number, first.dtype, shape, tuple(data for item in items for data in item.data))
    if isinstance(first, slice):
        return slice(*_merge([(item.start, item.stop, item.step) for item in items], sizes))
    if isinstance(first, tuple | list) and len({len(item) for item in items}) == 1:
        parts = [_merge(column, sizes) for column in zip(*items)]
        return first._make(parts) if hasattr(first, "_make") else tuple(parts)
    if all(item is first or (isinstance(first, int | float | str) and item == first) for item in items):
        return first
    return fit(items, sizes) if type(first) is int else Unknown(tuple(items))


def outline(traced: Trace) -> tuple[Any, ...]:
    """Which ops run, and on which tensors."""
    calls = [
        (call.name, len(call.results), *(x.number if isinstance(x, Wire) else None for x in call.arguments))
        for call in traced.calls
    ]
    return *calls, *(x.number for x in traced.outputs)


def merged(traces: Sequence[Trace], sizes: Sequence[Sizes]) -> Trace:
    if len(set(map(outline, traces))) > 1:
        raise Untraceable("onnx.export: the model runs different ops at different sizes of the open axes")
    return _merge(traces, sizes)
