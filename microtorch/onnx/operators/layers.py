"""Convolution, pooling, resizing and normalisation."""

import math
from collections.abc import Sequence
from typing import Any, Literal

from microtorch import ops
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.nn import functional
from microtorch.onnx.operators.table import operator
from microtorch.ops.arguments import widened
from microtorch.ops.reducing.statistics import var_mean

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID"]
Sizes = Sequence[int] | None
Margins = list[tuple[int, int]]


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _given_margins(pads: Sizes, rank: int) -> Margins:
    return list(zip(pads[:rank], pads[rank:], strict=True)) if pads else [(0, 0)] * rank


def _geometry(
    x: Tensor, kernel: Sequence[int], auto_pad: str, pads: Sizes, strides: Sizes, dilations: Sizes
) -> tuple[Margins, Sequence[int], Sequence[int], list[int]]:
    """The margins, strides and dilations, and how far a window reaches."""
    strides, dilations = strides or [1] * len(kernel), dilations or [1] * len(kernel)
    reaches = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilations, strict=True)]
    if not auto_pad.startswith("SAME"):
        return _given_margins(pads, len(kernel)), strides, dilations, reaches
    totals = [max(0, (n - 1) // step * step + reach - n) for n, step, reach in zip(x._shape[2:], strides, reaches)]
    return [_halves(total, auto_pad) for total in totals], strides, dilations, reaches


def _padded(x: Tensor, margins: Margins, value: float = 0) -> Tensor:
    amounts = [n for margin in reversed(margins) for n in margin]
    return functional.pad(x, amounts, value=value) if any(amounts) else x


def _of_rank(name: str, x: Tensor) -> Any:
    if not hasattr(functional, f"{name}{x.ndim - 2}d"):
        raise NotImplementedError(f"not implemented for {x.ndim - 2} spatial dimensions")
    return getattr(functional, f"{name}{x.ndim - 2}d")


@operator("Conv")
def conv(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, auto_pad: AutoPad = "NOTSET", dilations: Sizes = None,
    group: int = 1, kernel_shape: Sizes = None, pads: Sizes = None, strides: Sizes = None,
) -> Tensor:  # fmt: skip
    margins, strides, dilations, _ = _geometry(x, kernel_shape or w._shape[2:], auto_pad, pads, strides, dilations)
    even = [min(margin) for margin in margins]
    x = _padded(x, [(before - n, after - n) for (before, after), n in zip(margins, even)])
    return _of_rank("conv", x)(x, w, b, strides, even, dilations, group)


@operator("ConvTranspose")
def conv_transpose(
    x: Tensor, w: Tensor, b: Tensor | None = None, *, auto_pad: AutoPad = "NOTSET", dilations: Sizes = None,
    group: int = 1, kernel_shape: Sizes = None, output_padding: Sizes = None, output_shape: Sizes = None,
    pads: Sizes = None, strides: Sizes = None,
) -> Tensor:  # fmt: skip
    margins, strides, dilations, _ = _geometry(x, kernel_shape or w._shape[2:], "NOTSET", pads, strides, dilations)
    whole = _of_rank("conv_transpose", x)(x, w, None, strides, 0, 0, group, dilations)
    extras = output_padding or [0] * len(margins)
    if not output_shape and auto_pad.startswith("SAME"):
        output_shape = [n * step for n, step in zip(x._shape[2:], strides)]
    if output_shape:
        totals = [
            n + extra - wanted for n, extra, wanted in zip(whole._shape[2:], extras, output_shape[-len(extras) :])
        ]
        margins = [_halves(total, auto_pad) if total > 0 else (0, total) for total in totals]
    result = _padded(whole, [(-before, extra - after) for (before, after), extra in zip(margins, extras)])
    return result if b is None else result + _by_channel(b, result)


def _windows(
    x: Tensor, margins: Margins, strides: Sequence[int], reaches: list[int], ceil_mode: int
) -> tuple[list[int], Margins]:
    """How many windows there are, and how far the last goes past the padding.

    With `ceil_mode` it may, if it starts before the input ends.
    """
    counts, extras = [], []
    for n, (before, after), step, reach in zip(x._shape[2:], margins, strides, reaches, strict=True):
        room = before + n + after - reach
        last = (min(room + step - 1, before + n - 1) if ceil_mode else room) // step
        counts.append(max(last + 1, 0))
        extras.append((0, max(0, last * step - room)))
    return counts, extras


@operator("MaxPool")
def max_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0,
    dilations: Sizes = None, pads: Sizes = None, storage_order: int = 0, strides: Sizes = None,
) -> Tensor:  # fmt: skip
    """`storage_order` bears only on the indices, and a node that asks for those is refused."""
    margins, strides, dilations, reaches = _geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    counts, extras = _windows(x, margins, strides, reaches, ceil_mode)
    if 0 in counts:
        return x.new_empty(*x._shape[:2], *counts)
    lowest = -math.inf if x.dtype.is_floating_point else dtypes.iinfo(x.dtype).min
    x = _padded(x, [(before, after + extra) for (before, after), (_, extra) in zip(margins, extras)], lowest)
    if x.ndim == 4:
        return functional.max_pool2d(x, kernel_shape, strides, 0, dilations)
    for axis, (reach, step, gap) in enumerate(zip(reaches, strides, dilations), 2):
        x = x.unfold(axis, reach, step)[..., ::gap].amax(-1)
    return x


@operator("AveragePool")
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0,
    count_include_pad: int = 0, dilations: Sizes = None, pads: Sizes = None, strides: Sizes = None,
) -> Tensor:  # fmt: skip
    margins, strides, dilations, reaches = _geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    counts, extras = _windows(x, margins, strides, reaches, ceil_mode)
    if 0 in counts:
        return x.new_empty(*x._shape[:2], *counts)

    def sums(planes: Tensor, margin_value: int) -> Tensor:
        planes = _padded(_padded(planes, margins, margin_value), extras)
        return _of_rank("conv", x)(planes, x.new_ones(1, 1, *kernel_shape), None, strides, 0, dilations)

    means = sums(x.flatten(0, 1).unsqueeze(1), 0) / sums(x.new_ones(1, 1, *x._shape[2:]), count_include_pad)
    return means.view(*x._shape[:2], *means._shape[2:])


operator("GlobalAveragePool")(lambda x: x.mean(tuple(range(2, x.ndim)), True))
operator("GlobalMaxPool")(lambda x: x.amax(tuple(range(2, x.ndim)), True))
operator("GlobalLpPool")(lambda x, *, p=2: x.norm(p, tuple(range(2, x.ndim)), True))


@operator("LpPool")
def lp_pool(
    x: Tensor, *, kernel_shape: Sequence[int], auto_pad: AutoPad = "NOTSET", ceil_mode: int = 0,
    dilations: Sizes = None, p: int = 2, pads: Sizes = None, strides: Sizes = None,
) -> Tensor:  # fmt: skip
    margins, strides, dilations, reaches = _geometry(x, kernel_shape, auto_pad, pads, strides, dilations)
    powers = _padded(_padded(x.abs() ** p, margins), _windows(x, margins, strides, reaches, ceil_mode)[1])
    means = average_pool(powers, kernel_shape=kernel_shape, dilations=dilations, strides=strides)
    return (means * math.prod(kernel_shape)) ** (1 / p)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


@operator("BatchNormalization", frozen=[3, 4])
def batch_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-5,
    momentum: float = 0.9, spatial: Literal[1] = 1, training_mode: Literal[0] = 0,
) -> Tensor:  # fmt: skip
    factor = scale * (variance + epsilon).rsqrt()
    return ((x - _by_channel(mean, x)) * _by_channel(factor, x) + _by_channel(bias, x)).to(x.dtype)


@operator("InstanceNormalization")
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return functional.group_norm(x, x.size(1), scale, bias, epsilon)


@operator("GroupNormalization")
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Tensor:
    """In opset 18 the scale and the bias had a value for each group, not each channel."""
    scale, bias = (values.repeat_interleave(x.size(1) // len(values)) for values in (scale, bias))
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization", most_outputs=3)
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5,
    stash_type: Literal[1] = 1, outputs: int,
) -> tuple[Tensor, ...]:  # fmt: skip
    shape = x._shape[axis:]
    if scale._shape == shape and (bias is None or bias._shape == shape):
        result = functional.layer_norm(x, shape, scale, bias, epsilon)
    else:
        result = functional.layer_norm(x, shape, eps=epsilon) * scale + (0 if bias is None else bias)
    if outputs == 1:
        return (result,)
    variance, mean = var_mean(widened(x), tuple(range(-len(shape), 0)), correction=0, keepdim=True)
    return result, mean.float(), (variance + epsilon).rsqrt().float()


@operator("RMSNormalization")
def rms_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: Literal[1] = 1
) -> Tensor:
    return functional.rms_norm(x, x._shape[axis:], eps=epsilon).to(scale.dtype) * scale


@operator("LpNormalization")
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = x.norm(p, axis, True)
    return x / ops.where(norm == 0, 1, norm)


@operator("LRN")
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1
) -> Tensor:
    """A window of even size reaches further forwards, where that of `nn` reaches further back."""
    return functional.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    variance, mean = var_mean(x, tuple(axes), correction=0, keepdim=True)
    return (x - mean) / (variance.sqrt() + epsilon)


Reduction = Literal["none", "sum", "mean"]
NO_CLASS = -(2**63)


@operator("NegativeLogLikelihoodLoss", frozen=[2])
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = NO_CLASS,
    reduction: Reduction = "mean",
) -> Tensor:  # fmt: skip
    return functional.nll_loss(x, target.long(), weight, ignore_index=ignore_index, reduction=reduction)


@operator("SoftmaxCrossEntropyLoss", frozen=[2], most_outputs=2)
def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int = NO_CLASS,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor]:  # fmt: skip
    logs = x.log_softmax(1)
    return nll_loss(logs, target, weight, ignore_index=ignore_index, reduction=reduction), logs
