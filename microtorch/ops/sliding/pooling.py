"""Max, average and adaptive pooling over the last dimensions of ([batch,] channels, *extents)."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from microtorch.backends import Array, Backend
from microtorch.backends.common.sliding import Slide, Taps, TapsCache, taps_of
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.formulas import arithmetic
from microtorch.ops.arguments import Shape, check_floating, check_real, check_tensors, is_empty
from microtorch.ops.sliding.convolution import Sizes, sizes_of

OutputSize = int | Sequence[int | None]  # None keeps an extent


@TapsCache
def _means(extents: Shape, slides: tuple[Slide, ...], counts_padding: bool, divisor: int | None) -> tuple[Taps, ...]:
    """There are none where the one window is the whole plane, which a plain mean does faster."""
    axes: list[Taps] = []
    if divisor is None and all(slide == (1, n, slide.stride, 1, 0) for n, slide in zip(extents, slides)):
        return ()
    for extent, slide in zip(extents, slides):
        starts, margin = np.arange(slide.windows) * slide.stride - slide.padding, slide.padding * counts_padding
        counts = np.minimum(starts + slide.size, extent + margin) - np.maximum(starts, -margin)
        if divisor is not None:
            counts = np.full(slide.windows, 1 if axes else divisor)
        axes.append(taps_of(slide, extent).replaced(divisors=counts))
    return tuple(axes)


@TapsCache
def coverings(extents: Shape, counts: Shape) -> tuple[Taps, ...]:
    """For the means of so many windows, which cover each axis evenly."""
    axes = []
    for extent, count in zip(extents, counts):
        starts = np.arange(count) * extent // max(count, 1)
        lengths = -(-np.arange(1, count + 1) * extent // max(count, 1)) - starts
        axes.append(Taps.of_ones(extent, starts, lengths, lengths))
    return tuple(axes)


def spread_over(grad: Tensor, axes: tuple[Taps, ...]) -> Tensor:
    """The gradient of weighted sums of taps."""
    return _weigh_taps(grad, tuple([taps.transposed for taps in axes]))


def _window_means(
    backend: Backend, x: Array, slides: tuple[Slide, ...], counts_padding: bool, divisor: int | None
) -> Array:
    extents = x.shape[-len(slides) :]
    if axes := _means[extents, slides, counts_padding, divisor]:
        return backend.weigh_taps(x, axes)
    return backend.sum_of(arithmetic.copy, [x], tuple(range(x.ndim - len(slides), x.ndim)), True, math.prod(extents))


def _means_gradient(
    grad: Tensor, x_shape: Shape, slides: tuple[Slide, ...], counts_padding: bool, divisor: int | None
) -> Tensor:
    extents = x_shape[-len(slides) :]
    axes = _means[extents, slides, counts_padding, divisor]
    return spread_over(grad, axes) if axes else (grad / math.prod(extents)).expand(x_shape)


# Taps are made inside the primitives, from the arrays' own shapes, so that an export sees only settings.
_weigh_taps = Primitive("WeighTaps", "weigh_taps(x, axes)", x=spread_over)
_average_pool = Primitive("AveragePool", _window_means, x=_means_gradient)
_adaptive_average_pool = Primitive(
    "AdaptiveAveragePool",
    lambda backend, x, counts: backend.weigh_taps(x, coverings[x.shape[-len(counts) :], counts]),
    x=lambda grad, x_shape, counts: spread_over(grad, coverings[x_shape[-len(counts) :], counts]),
)
_max_pool = Primitive(
    "MaxPool",
    "max_pool(x, axes, with_indices)",
    x=lambda grad, extras, x_shape, axes: _unpool(grad, *extras, x_shape[-len(axes) :]),
)
_unpool: Primitive = Primitive(
    "MaxPoolBackward",
    "unpool(values, indices, extents)",
    values=lambda grad, indices, extents: _pooled_at(grad, indices, len(extents)),
)
_pooled_at: Primitive = Primitive(
    "MaxPoolGather",
    "pooled_at(x, indices, rank)",
    x=lambda grad, indices, x_shape, rank: _unpool(grad, indices, x_shape[-rank:]),
)


def _check_input(op: str, rank: int, input: Tensor) -> None:
    check_tensors(op, input=input)
    check_real(op, input)
    if input.ndim not in (rank + 1, rank + 2) or 0 in input._shape[-rank - 1 :]:
        raise RuntimeError(
            f"{op}: expected {rank + 1}D or {rank + 2}D input (only the batch may be empty), got {describe(input)}"
        )


def _slides(
    op: str,
    rank: int,
    input: Tensor,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
) -> tuple[Slide, ...]:
    _check_input(op, rank, input)
    sizes, paddings = sizes_of(op, "kernel_size", size, rank), sizes_of(op, "padding", padding, rank, 0)
    strides = sizes if stride is None or is_empty(stride) else sizes_of(op, "stride", stride, rank)
    gaps, slides = sizes_of(op, "dilation", dilation, rank), []
    for n, k, step, gap, pad in zip(input._shape[-rank:], sizes, strides, gaps, paddings):
        if pad > k // 2:
            raise RuntimeError(f"{op}: padding {padding} must be at most half of kernel_size {size}")
        room = n + 2 * pad - (k - 1) * gap - 1
        # With ceil_mode a last window may overhang, if it starts before the input ends.
        windows = (min(room + step - 1, n + pad - 1) if ceil_mode else room) // step + 1
        if windows < 1:
            raise RuntimeError(f"{op}: kernel_size {size} with dilation {dilation} does not fit in {describe(input)}")
        slides.append(Slide(windows, k, step, gap, pad))
    return tuple(slides)


def _largest(input: Tensor, axes: tuple[Slide | Taps, ...], return_indices: bool) -> Any:
    if not return_indices and not (input.requires_grad and is_grad_enabled()):
        return _max_pool(input, axes, False)
    values, indices = _max_pool(input, axes, True)
    return (values, indices.long()) if return_indices else values


def _average(
    op: str,
    rank: int,
    input: Tensor,
    size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Tensor:
    check_floating(op, input)
    if divisor == 0:
        raise RuntimeError(f"{op}: divisor_override must not be zero")
    slides = _slides(op, rank, input, size, stride, padding, 1, ceil_mode)
    return _average_pool(input, slides, bool(count_include_pad), divisor)


@remembered
def avg_pool1d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the mean of each window. `stride` is `kernel_size` by default."""
    return _average("avg_pool1d", 1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None)


@remembered
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Return the mean of each window, or its sum over `divisor_override`. `stride` is `kernel_size` by default."""
    return _average(
        "avg_pool2d", 2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def _define_max_pool(rank: int) -> Callable[..., Any]:
    op = f"max_pool{rank}d"

    @remembered
    def max_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """Return the largest element of each window, and on request its index in the flattened plane.

        `stride` is `kernel_size` by default. Padding is never chosen.
        """
        slides = _slides(op, rank, input, kernel_size, stride, padding, dilation, ceil_mode)
        if input.dtype is dtypes.bool_:
            raise NotImplementedError(f"{op}: not implemented for {describe(input)}")
        return _largest(input, slides, return_indices)

    max_pool.__name__ = max_pool.__qualname__ = op
    return max_pool


def _adaptive_sizes(op: str, rank: int, input: Tensor, output_size: OutputSize) -> Shape:
    check_floating(op, input)
    _check_input(op, rank, input)
    given = output_size if isinstance(output_size, Sequence) else (output_size,) * rank
    sizes = tuple([n if size is None else operator.index(size) for n, size in zip(input._shape[-rank:], given)])
    if len(given) != rank or min(sizes) < 0:
        raise RuntimeError(f"{op}: output_size must be {rank} sizes that are not negative, got {output_size}")
    return sizes


def _covering_slide(extent: int, count: int) -> Slide | Taps:
    """The windows of adaptive pooling, as a slide if they tile the axis: ONNX has an operator for those."""
    if count and not extent % count:
        return Slide(count, extent // count, extent // count)
    return coverings[(operator.index(extent),), (operator.index(count),)][0]


def _define_adaptive(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Any]]:
    last_axes, ones = tuple(range(-rank, 0)), (1,) * rank

    @remembered
    def average(input: Tensor, output_size: OutputSize) -> Tensor:
        """Return the means of windows that cover the input evenly, `output_size` of them."""
        sizes = _adaptive_sizes(average.__name__, rank, input, output_size)
        if sizes == ones:
            return input.mean(last_axes, True)
        return _adaptive_average_pool(input, tuple(map(operator.index, sizes)))

    @remembered
    def largest(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        """Return the maxima of windows that cover the input evenly, and on request their indices in the plane."""
        sizes = _adaptive_sizes(largest.__name__, rank, input, output_size)
        return _largest(input, tuple(map(_covering_slide, input._shape[-rank:], sizes)), return_indices)

    average.__name__ = average.__qualname__ = f"adaptive_avg_pool{rank}d"
    largest.__name__ = largest.__qualname__ = f"adaptive_max_pool{rank}d"
    return average, largest


max_pool1d, max_pool2d = map(_define_max_pool, (1, 2))
adaptive_avg_pool1d, adaptive_max_pool1d = _define_adaptive(1)
adaptive_avg_pool2d, adaptive_max_pool2d = _define_adaptive(2)
