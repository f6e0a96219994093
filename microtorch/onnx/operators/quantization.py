"""Operators that go between real numbers and codes."""

from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor
from microtorch.onnx.operators.elementwise import saturated
from microtorch.onnx.operators.table import operator
from microtorch.onnx.tensors import dtype_of

_spread_over_bytes = Primitive("DynamicQuantizeLinear", "spread_over_bytes(x)")


def _aligned(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, for the tensor, an axis or blocks along it, in a shape that broadcasts with `x`."""
    if block_size:
        return values.repeat_interleave(block_size, axis).narrow(axis, 0, x.size(axis))
    return values.view(()) if values.numel() == 1 else values.view(-1, *[1] * (x.ndim - 1 - axis % x.ndim))


@operator("QuantizeLinear", frozen=[1, 2])
def quantize_linear(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, precision: int = 0, saturate: int = 1,
) -> Tensor:  # fmt: skip
    dtype = zero_point.dtype if zero_point is not None else dtype_of(output_dtype) if output_dtype else dtypes.uint8
    working = dtype_of(precision) if precision else scale.dtype
    steps = (x.detach().to(working) / _aligned(scale, x, axis, block_size).to(working)).float()
    zero = 0 if zero_point is None else _aligned(zero_point.float(), x, axis, block_size)
    if dtype.is_floating_point:
        return saturated(steps + zero, dtype, saturate)
    return (steps.round() + zero).clamp(dtypes.iinfo(dtype).min, dtypes.iinfo(dtype).max).to(dtype)


@operator("DequantizeLinear", frozen=[0, 1, 2])
def dequantize_linear(
    x: Tensor, scale: Tensor, zero_point: Tensor | None = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:  # fmt: skip
    steps = x.float() if zero_point is None else x.float() - _aligned(zero_point.float(), x, axis, block_size)
    return (steps * _aligned(scale.float(), x, axis, block_size)).to(
        dtype_of(output_dtype) if output_dtype else scale.dtype
    )


@operator("DynamicQuantizeLinear", most_outputs=3)
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _spread_over_bytes(x.float())
