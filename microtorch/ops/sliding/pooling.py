"""Max, average and adaptive pooling over the last dimensions of ([batch,] channels, *extents)."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from microtorch.backends.common.sliding import REMEMBERED, Slide, Taps, taps_of
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.ops.arguments import Shape, check_floating, check_real, check_tensors, is_empty
from microtorch.ops.sliding.convolution import Sizes, sizes_of

OutputSize = int | Sequence[int | None]  # None keeps an extent

weigh_taps: Primitive = Primitive(
    "WeighTaps", "weigh_taps(x, axes)", x=lambda grad, axes: weigh_taps(grad, tuple([a.transposed for a in axes]))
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
    if not isinstance(input, Tensor) or input.dtype.is_complex:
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
    gaps = sizes_of(op, "dilation", dilation, rank)
    slides = _fitted(op, input._shape[-rank:], sizes, strides, paddings, gaps, bool(ceil_mode))
    if slides is None:
        raise RuntimeError(f"{op}: kernel_size {size} with dilation {dilation} does not fit in {describe(input)}")
    return slides


@lru_cache(REMEMBERED)
def _fitted(
    op: str, extents: Shape, sizes: Shape, strides: Shape, paddings: Shape, gaps: Shape, ceil_mode: bool
) -> tuple[Slide, ...] | None:
    slides = []
    for n, k, step, gap, pad in zip(extents, sizes, strides, gaps, paddings):
        if pad > k // 2:
            raise RuntimeError(f"{op}: padding {paddings} must be at most half of kernel_size {sizes}")
        room = n + 2 * pad - (k - 1) * gap - 1
        # With ceil_mode a last window may overhang, if it starts before the input ends.
        slides.append(Slide((min(room + step - 1, n + pad - 1) if ceil_mode else room) // step + 1, k, step, gap, pad))
    return tuple(slides) if min(slide.windows for slide in slides) > 0 else None


@lru_cache(REMEMBERED)
def _means(extents: Shape, slides: tuple[Slide, ...], counts_padding: bool, divisor: int | None) -> tuple[Taps, ...]:
    """There are none where the one window is the whole plane."""
    axes: list[Taps] = []
    if divisor is None and all(slide == (1, n, slide.stride, 1, 0) for n, slide in zip(extents, slides)):
        return ()
    for extent, slide in zip(extents, slides):
        starts, margin = np.arange(slide.windows) * slide.stride - slide.padding, slide.padding * counts_padding
        counts = np.minimum(starts + slide.size, extent + margin) - np.maximum(starts, -margin)
        if divisor is not None:
            counts = np.full(slide.windows, 1 if axes else divisor)
        axes.append(replace(taps_of(slide, extent), divisors=counts))
    return tuple(axes)


def _largest(input: Tensor, axes: tuple[Slide | Taps, ...], return_indices: bool) -> Any:
    values, indices = _max_pool(input, axes, bool(return_indices or (input.requires_grad and is_grad_enabled())))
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
    axes = _means(input._shape[-rank:], slides, bool(count_include_pad), divisor)
    return weigh_taps(input, axes) if axes else input.mean(tuple(range(-rank, 0)), True)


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
    if type(output_size) is int and output_size >= 0:
        return (output_size,) * rank
    given = output_size if isinstance(output_size, Sequence) else (output_size,) * rank
    sizes = tuple([n if size is None else operator.index(size) for n, size in zip(input._shape[-rank:], given)])
    if len(given) != rank or min(sizes) < 0:
        raise RuntimeError(f"{op}: output_size must be {rank} sizes that are not negative, got {output_size}")
    return sizes


@lru_cache(REMEMBERED)
def _covering(extent: int, count: int) -> Taps:
    """So many windows that cover an axis evenly, for their means."""
    starts = np.arange(count) * extent // max(count, 1)
    lengths = -(-np.arange(1, count + 1) * extent // max(count, 1)) - starts
    return Taps.of_ones(extent, starts, lengths, lengths)


def _covering_slide(extent: int, count: int) -> Slide | Taps:
    """The same windows, as a slide if they tile the axis: that can be exported with its size left open."""
    return Slide(count, extent // count, extent // count) if count and not extent % count else _covering(extent, count)


def _define_adaptive(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Any]]:
    last_axes, ones = tuple(range(-rank, 0)), (1,) * rank

    def average(input: Tensor, output_size: OutputSize) -> Tensor:
        """Return the means of windows that cover the input evenly, `output_size` of them."""
        sizes = _adaptive_sizes(average.__name__, rank, input, output_size)
        if sizes == ones:
            return input.mean(last_axes, True)
        return weigh_taps(input, tuple(map(_covering, input._shape[-rank:], sizes)))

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
