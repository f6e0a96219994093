"""The quantised linear layer, and turning a model's layers into it."""

import copy
from collections.abc import Iterable
from typing import Any

from microtorch.backends.common.fused import Coded
from microtorch.core import dtypes
from microtorch.core.caching import WeightCache
from microtorch.core.levels import is_transforming
from microtorch.core.primitive import Primitive
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe, type_name
from microtorch.fused import Plan, QuantizedTensor, Spec
from microtorch.fused.operands import TypeLike, stored
from microtorch.nn.modules.linear import Linear
from microtorch.nn.modules.module import Module
from microtorch.nn.parameter import Parameter
from microtorch.ops.arguments import check_tensors
from microtorch.ops.moving.mutation import is_differentiated
from microtorch.quant.weights import group_length, low_bit_format, quantize_as

# A plan's call takes longer than a small layer's product, so inference goes round it. The codes settle the device.
_inferred = Primitive(
    "QuantizedMatMul",
    lambda backend, src, codes, kept, bias, round_src: backend.coded_linear(src, kept, bias, round_src),
    name="FusedMatMul",
)


class QuantizedLinear(Module):
    """`Linear` with a frozen weight of shape (out_features, in_features), as `quantize` gives it.

    With `quantize_inputs`, each input is rounded to int8 and the product is one of integers. Gradients reach the
    input and the bias. The names in its state give the type and the group size, so no other kind of layer loads it.
    """

    bias: Parameter | None

    def __init__(self, weight: QuantizedTensor, bias: Tensor | None = None, quantize_inputs: bool = False) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedTensor):
            raise TypeError(f"QuantizedLinear: weight must be a QuantizedTensor, not {type_name(weight)}")
        form, group, zero = low_bit_format("QuantizedLinear", weight.dtype), weight.group_size[1], weight.zero_point
        if (
            (weight.ndim, weight.scale is None, isinstance(zero, QuantizedTensor)) != (2, False, False)
            or not weight.group_size == weight.zero_point_group_size == (1, group)
            or (form.bits == 4 and weight.packed_axis != -1)
        ):
            raise ValueError(f"QuantizedLinear: expected a matrix with scales in groups along its rows, got {weight}")
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            check_tensors("QuantizedLinear", bias=bias)
            if bias.shape != (self.out_features,):
                raise ValueError(f"QuantizedLinear: bias is {describe(bias)}, for {self.out_features} output features")
        if quantize_inputs and not form.is_integer:
            raise NotImplementedError(f"QuantizedLinear: quantize_inputs needs integer weights, not {form.name}")
        self.weight_dtype, self.group_size, self.quantize_inputs = form.name, group, quantize_inputs
        self._names = f"weight_{form.name}", f"scale_{group}", f"zero_point_{group}"
        # 8-bit floats are held as bytes, or casting the module would change them.
        codes = weight.data if form.is_integer else weight.data.view(dtypes.uint8)
        for name, tensor in zip(self._names, (codes, weight.scale, stored(zero))):
            self.register_buffer(name, tensor)
        self.register_parameter("bias", bias if bias is None or isinstance(bias, Parameter) else Parameter(bias))
        self._plan = WeightCache()

    @property
    def quantized_weight(self) -> QuantizedTensor:
        """The weight's codes, scales and zero points."""
        codes, scale, zero_point = (self._buffers[name] for name in self._names)
        scale = scale.float() if scale.dtype is dtypes.float64 else scale
        shape = self.out_features, self.in_features
        return QuantizedTensor(
            codes, scale, zero_point, dtype=self.weight_dtype, shape=shape, group_size=self.group_size
        )

    @property
    def weight(self) -> Tensor:
        """A dequantised copy, for a parent that reads its layer's weight instead of calling the layer."""
        return self.quantized_weight.dequantize(self._buffers[self._names[1]].dtype)

    @composite("QuantizedLinear")
    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            check_tensors("QuantizedLinear", input=input)
        dtype, bias = input.dtype, self.bias
        if input._shape[-1:] != (self.in_features,) or not dtype.is_floating_point:
            raise RuntimeError(
                f"QuantizedLinear: expected floats with {self.in_features} features, got {describe(input)}"
            )
        if input.ndim == 1:
            return QuantizedLinear.forward(self, input[None])[0]  # an override of forward has run already
        buffers = [*self._buffers.values()]
        key = dtype, self.quantize_inputs, id(bias)  # the plan holds the bias, so its id stays its own
        plan, kept = self._plan.get(key, buffers, lambda: self._planned(dtype))
        if kept is None or is_transforming() or is_differentiated(input, bias, buffers[1]):
            return plan(input)
        return _inferred(input, buffers[0], kept, bias, self.quantize_inputs)

    def _planned(self, dtype: dtypes.dtype) -> tuple[Plan, Coded | None]:
        """The plan and, where `_inferred` can do the same work, the weights as the plan keeps them."""
        weights, src = self.quantized_weight.mT, Spec((..., self.in_features), dtype)
        plan = Plan(src, weights, self.bias, quantize_src=self.quantize_inputs)
        return plan, plan._kept(weights) if dtype is dtypes.float32 and not is_transforming() else None

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_plan": WeightCache()})

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"dtype={self.weight_dtype!r}, group_size={self.group_size}, quantize_inputs={self.quantize_inputs}"
        )


def quantize_model(
    model: Module,
    dtype: TypeLike,
    group_size: int | None = None,
    *,
    quantize_inputs: bool = False,
    skip: Iterable[str] = (),
    transposed: Iterable[type[Module]] = (),
) -> Module:
    """Return a copy of a model in which each `Linear` is a `QuantizedLinear`. The model itself is not changed.

    `dtype` and `group_size` are as for `quantize`. Layers at or below the names in `skip` stay as they are, and so
    do subclasses of `Linear` and layers that were given a `forward` of their own, which may differ.

    `transposed` lists further classes to replace: those that compute `input @ weight + bias`, as GPT-2's `Conv1D` does.
    """
    if not isinstance(model, Module):
        raise TypeError(f"quantize_model: model must be a Module, not {type_name(model)}")
    low_bit_format("quantize_model", dtype)
    group_length("quantize_model", group_size, 1)
    named = dict(model.named_modules(remove_duplicate=False))
    skip = [skip] if isinstance(skip, str) else list(skip)
    if unknown := [name for name in skip if name not in named]:
        raise ValueError(f"quantize_model: skip names {unknown[0]!r}, which is not in the model")
    skipped = {layer for name in skip for layer in named[name].modules()}
    skipped |= {layer for layer in named.values() if "forward" in vars(layer)}
    kinds: list[Any] = [Linear, transposed] if isinstance(transposed, type) else [Linear, *transposed]
    if wrong := [kind for kind in kinds if not (isinstance(kind, type) and issubclass(kind, Module))]:
        raise TypeError(f"quantize_model: transposed must list classes of Module, got {wrong[0]!r}")
    layers = {layer: name for name, layer in named.items() if type(layer) in kinds and layer not in skipped}

    # Told that these layers have copies already, deepcopy puts them wherever the originals are, and copies no weight.
    copies: dict[int, Any] = {}
    for layer, name in layers.items():
        op, matrix = f"quantize_model: {name or 'model'}.weight", getattr(layer, "weight", None)
        if not isinstance(matrix, Tensor) or matrix.ndim != 2:
            raise ValueError(f"{op}: {type_name(layer)} has no such matrix")
        weight = quantize_as(op, matrix if type(layer) is Linear else matrix.mT, dtype, group_size)
        bias = copy.deepcopy(getattr(layer, "bias", None), copies)
        copies[id(layer)] = QuantizedLinear(weight, bias, quantize_inputs)
    for layer in layers:
        for name in ("training", *(name for name in vars(layer) if name.endswith("_hooks"))):
            setattr(copies[id(layer)], name, copy.deepcopy(getattr(layer, name), copies))
    return copy.deepcopy(model, copies)
