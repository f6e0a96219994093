"""The emitters of convolution, pooling, normalisation, attention and quantised layers."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch.backends import CPU
from microtorch.backends.common.reducing import channel_shape
from microtorch.backends.common.sliding import Slide, taps_of
from microtorch.core import dtypes
from microtorch.fused.operands import stored
from microtorch.onnx.building import Builder
from microtorch.onnx.emitters import emitter, swapped
from microtorch.onnx.tracing import FittedSize, Wire
from microtorch.ops.sliding.pooling import coverings
from microtorch.ops.sliding.resizing import WEIGHING_RANKS, taps_for
from microtorch.quant import QuantizedLinear


def _sliding(slides: Any, afters: list[Any]) -> dict[str, Any]:
    return {
        "kernel_shape": [slide.size for slide in slides],
        "strides": [slide.stride for slide in slides],
        "dilations": [slide.dilation for slide in slides],
        "pads": [slide.padding for slide in slides] + afters,
    }


def _afters(slides: Any, extents: Any) -> list[int]:
    """The padding after each axis: as before it, unless that would give another number of windows."""
    afters = []
    for slide, n in zip(slides, extents):
        if not (isinstance(n, int) and isinstance(slide.windows, int)):  # open; `export` checks the outcome
            afters.append(slide.padding)
            continue
        least = slide.reach - slide.padding - n
        afters.append(slide.padding if least <= slide.padding < least + slide.stride else max(least, 0))
    return afters


@emitter("Convolution")
def _convolution(g: Builder, y: Wire, x: Wire, weight: Wire, bias: Wire | None, geometry: Any) -> str:
    slides = geometry.slides
    return g.add(
        "Conv", x, weight, bias, group=g.fixed(geometry.groups), **_sliding(slides, _afters(slides, x.shape[2:]))
    )


@emitter("ConvolutionTransposed")
def _transposed(g: Builder, y: Wire, x: Wire, weight: Wire, bias: Wire | None, geometry: Any) -> str:
    slides, extents = g.fixed(geometry.slides), g.fixed(geometry.extents)
    extras = [n - slide.reach + 2 * slide.padding for n, slide in zip(extents, slides)]
    sliding = _sliding(slides, [slide.padding for slide in slides])
    return g.add("ConvTranspose", x, weight, bias, group=geometry.groups, output_padding=extras, **sliding)


def _in_a_batch(g: Builder, y: Wire, x: Wire, rank: int, pool: Callable[[Any], str]) -> str:
    return pool(x) if len(x.shape) == rank + 2 else g.reshape(pool(g.reshape(x, (1, *x.shape))), y.shape)


@emitter("MaxPool")
def _max_pool(g: Builder, y: Wire, x: Wire, slides: Any, _with_indices: bool) -> str:
    if not all(isinstance(slide, Slide) for slide in slides):  # adaptive windows, of several lengths
        result = g.name_of(x)
        for axis, slide in enumerate(g.fixed(slides), len(x.shape) - len(slides)):
            places, _, _ = taps_of(slide, g.fixed(x.shape[axis])).spelt_out()
            result = g.reduce("ReduceMax", g.add("Gather", result, g.constant(places), axis=axis), [axis + 1], False)
        return result
    sliding = _sliding(slides, _afters(slides, x.shape[-len(slides) :]))
    return _in_a_batch(g, y, x, len(slides), lambda images: g.add("MaxPool", images, **sliding))


@emitter("AveragePool")
def _average_pool(g: Builder, y: Wire, x: Wire, slides: Any, counts_padding: bool, divisor: int | None) -> str:
    rank, paddings = len(slides), [slide.padding for slide in slides]
    sliding = _sliding(slides, afters := _afters(slides, x.shape[-rank:]))
    del sliding["dilations"]

    def pool(images: Any) -> str:
        if divisor is not None:
            means = g.add("AveragePool", images, count_include_pad=1, **sliding)
            return g.add("Mul", means, g.operand(math.prod(sliding["kernel_shape"]) / divisor, y.dtype))
        if not counts_padding or afters == paddings:
            return g.add("AveragePool", images, count_include_pad=int(counts_padding), **sliding)
        # The padding counts, but not what a last window has beyond it.
        overhangs = [0] * rank + [max(after - padding, 0) for after, padding in zip(afters, paddings)]
        padded = g.add("Pad", images, g.integers([0, 0, *paddings, 0, 0, *map(min, afters, paddings)]))
        return g.add("AveragePool", padded, count_include_pad=0, **sliding | {"pads": overhangs})

    return _in_a_batch(g, y, x, rank, pool)


@emitter("AdaptiveAveragePool")
def _adaptive_average_pool(g: Builder, y: Wire, x: Wire, counts: Any) -> str:
    return _weigh_taps(g, y, x, coverings[g.fixed(x.shape[-len(counts) :]), g.fixed(counts)])


@emitter("Resize")
def _resize(g: Builder, y: Wire, x: Wire, resizing: Any) -> str:
    """Where the sizes are open, only repeating each element a whole number of times is sure to be the same in ONNX."""
    extents = x.shape[2:]
    factors = resizing.factors or list(map(_ratio, y.shape[2:], extents))
    is_open = not all(isinstance(n, int) for n in extents)
    if is_open and resizing.mode.startswith("nearest") and all(factor % 1 == 0 for factor in factors):
        scales = g.constant(np.array([1, 1, *factors], np.float32))
        return g.add("Resize", x, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    axes = taps_for[g.fixed(extents), g.fixed(resizing)]
    if resizing.mode in WEIGHING_RANKS:
        return _weigh_taps(g, y, x, axes)
    result = g.name_of(x)
    for axis, taps in enumerate(axes, 2):
        result = g.add("Gather", result, g.constant(taps.starts), axis=axis)
    return result


def _ratio(size: Any, extent: Any) -> float:
    """NaN if it may change with the open sizes."""
    if isinstance(size, int) and isinstance(extent, int):
        return size / extent
    if not (isinstance(size, FittedSize) and isinstance(extent, FittedSize) and size.axes == extent.axes):
        return math.nan
    ratio = size.factor / extent.factor
    return float(ratio) if size.offset == ratio * extent.offset else math.nan


@emitter("WeighTaps")
def _weigh_taps(g: Builder, y: Wire, x: Wire, axes: Any) -> str:
    wide = y.dtype if y.dtype is dtypes.float64 else dtypes.float32
    result = g.cast(x, wide)
    for axis, taps in enumerate(g.fixed(axes), len(x.shape) - len(axes)):
        lined_up, (places, weights, exists) = (..., *[None] * (len(x.shape) - axis - 1)), taps.spelt_out()
        terms = g.add("Gather", result, g.constant(places), axis=axis)
        if (weights != 1).any():
            terms = g.add("Mul", terms, g.constant(weights.astype(wide._numpy)[lined_up]))
        if not exists.all():
            terms = g.add("Where", g.constant(exists[lined_up]), terms, g.operand(0, wide))
        result = g.reduce("ReduceSum", terms, [axis + 1], False)
        if taps.divisors is not None:
            result = g.add("Div", result, g.constant(taps.divisors.astype(wide._numpy)[lined_up]))
    return g.cast(result, y.dtype)


@emitter("Normalization")
def _normalization(g: Builder, y: Wire, x: Wire, weight: Wire | None, bias: Wire | None, grouping: Any) -> str:
    over_last = grouping.shape[1:] == grouping.affine_shape[1:] == (1, 1, x.shape[-1]) and not grouping.across
    if g.opset >= 17 and over_last and grouping.centred and weight is not None and len(weight.shape) == 1:
        return g.add("LayerNormalization", x, weight, bias, axis=-1, epsilon=grouping.eps)
    result = g.reshape(x, grouping.shape)
    if grouping.centred:
        result = g.add("Sub", result, g.reduce("ReduceMean", result, grouping.axes, True))
    variance = g.reduce("ReduceMean", g.add("Mul", result, result), grouping.axes, True)
    result = g.add("Div", result, g.add("Sqrt", g.add("Add", variance, g.operand(grouping.eps, y.dtype))))
    for op, values in (("Mul", weight), ("Add", bias)):
        result = result if values is None else g.add(op, result, g.reshape(values, grouping.affine_shape))
    return g.reshape(result, y.shape)


@emitter("FixedNormalization")
def _fixed_normalization(
    g: Builder, y: Wire, x: Wire, mean: Wire, variance: Wire, weight: Wire | None, bias: Wire | None, eps: float
) -> str:
    dtype, shape = dtypes.promote_types(y.dtype, dtypes.float32), channel_shape(x.shape)[1:]
    spread = g.add("Sqrt", g.add("Add", g.cast(variance, dtype), g.operand(eps, dtype)))
    scale = g.add("Div", g.operand(1, dtype) if weight is None else g.cast(weight, dtype), spread)
    result = g.add("Sub", g.cast(x, dtype), g.reshape(g.cast(mean, dtype), shape))
    result = g.add("Mul", result, g.reshape(scale, shape))
    result = result if bias is None else g.add("Add", result, g.reshape(g.cast(bias, dtype), shape))
    return g.cast(result, y.dtype)


@emitter("Attention")
def _attention(
    g: Builder, y: Wire, query: Wire, key: Wire, value: Wire, mask: Wire | None, seeds: Any, settings: Any
) -> str:
    if seeds is not None:
        raise NotImplementedError("onnx.export: attention with dropout is not supported")
    wide = dtypes.promote_types(y.dtype, dtypes.float32)
    hidden = g.operand(-math.inf, wide)
    scaled = g.add("Mul", g.cast(query, wide), g.operand(settings.scale, wide))
    scores = g.add("MatMul", scaled, swapped(g, g.cast(key, wide), len(key.shape)))
    if mask is not None and mask.dtype is dtypes.bool_:
        scores = g.add("Where", mask, scores, hidden)
    elif mask is not None:
        scores = g.add("Add", scores, g.cast(mask, wide))
    if settings.causal:
        rows = g.reshape(g.count_to(query.shape[-2]), (-1, 1))
        scores = g.add("Where", g.add("Less", rows, g.count_to(key.shape[-2])), hidden, scores)
    weights = g.add("Softmax", scores, axis=-1)
    if mask is not None:  # a query that sees no key gives zeros
        blind = g.add("Equal", g.reduce("ReduceMax", scores, [-1], True), hidden)
        weights = g.add("Where", blind, g.operand(0, wide), weights)
    result = g.add("MatMul", weights, g.cast(value, wide))
    return g.cast(result, y.dtype)


@emitter("QuantizedLinear")
def _quantized_linear(g: Builder, y: Wire, x: Wire, layer: QuantizedLinear, bias: Wire | None) -> str:
    """MatMulNBits takes unsigned codes, in blocks of 16 to 256. A longer group becomes blocks that share a scale."""
    weight, rows, columns = layer.quantized_weight, layer.out_features, layer.in_features
    block = math.gcd(256, layer.group_size) if layer.group_size < columns else 32
    if "int" not in weight.dtype or block < 16 or y.dtype is dtypes.float64:
        warnings.warn(f"onnx.export: MatMulNBits cannot hold {weight}, so it is written as floats", stacklevel=2)
        result = g.add("MatMul", x, g.initializer(weight.dequantize(y.dtype).numpy(force=True).T))
        return result if bias is None else g.add("Add", result, bias)

    bits, blocks = int(weight.dtype[-1]), -(-columns // block)
    middle = 2 ** (bits - 1) if weight.dtype.startswith("int") else 0  # moves signed codes up to unsigned ones
    data = weight.data.numpy(force=True).view(np.uint8) ^ np.uint8(middle | middle << 4 if bits == 4 else middle)
    data = np.pad(data, [(0, 0), (0, blocks * block * bits // 8 - data.shape[1])]).reshape(rows, blocks, -1)

    def by_block(values: Any) -> np.ndarray:
        groups = np.broadcast_to(values, (rows, -(-columns // layer.group_size)))
        return groups[:, np.arange(blocks) * block // layer.group_size]

    scale, zero_point = (
        None if part is None else part.numpy(force=True) for part in map(stored, (weight.scale, weight.zero_point))
    )
    zero = by_block(middle + (0 if zero_point is None else zero_point.astype(int))).astype(np.uint8)
    zero = CPU.pack_pairs(zero) if bits == 4 else zero
    stored_parts = map(g.initializer, (data, by_block(scale).astype(y.dtype._numpy), zero))
    level = 4 if layer.quantize_inputs else 0
    return g.add(
        "MatMulNBits", x, *stored_parts, None, bias,
        domain="com.microsoft", K=columns, N=rows, bits=bits, block_size=block, accuracy_level=level,
    )  # fmt: skip
