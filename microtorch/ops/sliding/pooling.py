"""Max, average and adaptive pooling over the last dimensions of ([batch,] channels, *extents)."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from microtorch.backends.common.sliding import Geometry, Slide
from microtorch.core import dtypes
from microtorch.core.primitive import Primitive
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import check_floating, check_real, check_tensors, is_empty, narrowed, widened
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import tensor
from microtorch.ops.sliding.convolution import Sizes, convolve, sizes_of

OutputSize = int | Sequence[int | None]  # None keeps an extent

_max_pool = Primitive(
    "MaxPool",
    "max_pool(x, slides)",
    x=lambda grad, extras, x_shape, slides: _unpool(grad, *extras, x_shape[-len(slides) :]),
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
    slides = []
    for n, k, step, gap, pad in zip(
        input._shape[-rank:], sizes, strides, sizes_of(op, "dilation", dilation, rank), paddings
    ):
        if pad > k // 2:
            raise RuntimeError(f"{op}: padding {padding} must be at most half of kernel_size {size}")
        room = n + 2 * pad - (k - 1) * gap - 1
        # With ceil_mode a last window may overhang, if it starts before the input ends.
        windows = (min(room + step - 1, n + pad - 1) if ceil_mode else room) // step + 1
        if windows < 1:
            raise RuntimeError(f"{op}: kernel_size {size} with dilation {dilation} does not fit in {describe(input)}")
        slides.append(Slide(windows, k, step, gap, pad))
    return tuple(slides)


def _window_sums(input: Tensor, slides: tuple[Slide, ...]) -> Tensor:
    """Convolve each plane with ones."""
    others, extents = input._shape[: -len(slides)], input._shape[-len(slides) :]
    ones = input.new_ones(1, 1, *(slide.size for slide in slides))
    sums = convolve(input.reshape(-1, 1, *extents), ones, None, Geometry(extents, slides))
    return sums.view(others + sums._shape[2:])


def _divided(sums: Tensor, counts: list[np.ndarray]) -> Tensor:
    """Divide by the number of elements in each window, given its length along each axis."""
    divisors = functools.reduce(np.multiply.outer, counts)
    uniform = divisors.size and divisors.min() == divisors.max()
    return sums / (int(divisors.max()) if uniform else tensor(divisors, dtype=sums.dtype, device=sums.device))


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
    sums = _window_sums(widened(input), slides)
    if divisor is not None:
        return narrowed(sums / divisor, input)
    counts = []
    for extent, slide in zip(input._shape[-rank:], slides):
        starts, margin = np.arange(slide.windows) * slide.stride - slide.padding, slide.padding * count_include_pad
        counts.append(np.minimum(starts + slide.size, extent + margin) - np.maximum(starts, -margin))
    return narrowed(_divided(sums, counts), input)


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
        values, indices = _max_pool(input, slides)
        return (values, indices.long()) if return_indices else values

    max_pool.__name__ = max_pool.__qualname__ = op
    return max_pool


def _adaptive_windows(
    op: str, rank: int, input: Tensor, output_size: OutputSize
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each dimension, where each window starts and how long it is."""
    check_floating(op, input)
    _check_input(op, rank, input)
    extents = input._shape[-rank:]
    sizes = output_size if isinstance(output_size, Sequence) else (output_size,) * rank
    if len(sizes) != rank or any(size is not None and operator.index(size) < 0 for size in sizes):
        raise RuntimeError(f"{op}: output_size must be {rank} sizes that are not negative, got {output_size}")
    found = []
    for extent, size in zip(extents, sizes):
        count = extent if size is None else size
        starts = np.arange(count) * extent // max(count, 1)
        found.append((starts, -(-np.arange(1, count + 1) * extent // max(count, 1)) - starts))
    return found


def _regular(
    input: Tensor, windows: list[tuple[np.ndarray, np.ndarray]], zeros: bool
) -> tuple[Tensor, tuple[Slide, ...]]:
    """Lay uneven windows end to end, at one length. A short one repeats its last element, or is filled with `zeros`."""
    slides = []
    for axis, (starts, lengths) in enumerate(windows, -len(windows)):
        longest, steps = int(lengths.max(initial=1)), np.diff(starts)
        stride = int(steps.max(initial=1))
        if (lengths != longest).any() or (steps != stride).any():
            stride, taps = longest, np.arange(longest)
            places = starts[:, None] + np.minimum(taps, lengths[:, None] - 1)
            input = input[..., tensor(places.ravel(), device=input.device), *[slice(None)] * (-axis - 1)]
            if zeros:
                inside = (taps < lengths[:, None]).reshape(-1, *[1] * (-axis - 1))
                input = where(tensor(inside, device=input.device), input, 0)
        slides.append(Slide(len(starts), longest, stride))
    return input, tuple(slides)


def _define_adaptive(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Any]]:
    def average(input: Tensor, output_size: OutputSize) -> Tensor:
        """Return the means of windows that cover the input evenly, `output_size` of them."""
        windows = _adaptive_windows(average.__name__, rank, input, output_size)
        if all(len(starts) == 1 for starts, _ in windows):
            return input.mean(tuple(range(-rank, 0)), True)
        sums = _window_sums(*_regular(widened(input), windows, True))
        return narrowed(_divided(sums, [lengths for _, lengths in windows]), input)

    def largest(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        """Return the maxima of windows that cover the input evenly, and on request their indices in the plane."""
        windows = _adaptive_windows(largest.__name__, rank, input, output_size)
        values, indices = _max_pool(*_regular(input, windows, False))
        if not return_indices:
            return values
        extents = input._shape[-rank:]
        places, _ = _regular(tensor(np.arange(np.prod(extents)).reshape(extents), device=input.device), windows, False)
        return values, places.reshape(-1)[indices.long()]

    average.__name__ = average.__qualname__ = f"adaptive_avg_pool{rank}d"
    largest.__name__ = largest.__qualname__ = f"adaptive_max_pool{rank}d"
    return average, largest


max_pool1d, max_pool2d = map(_define_max_pool, (1, 2))
adaptive_avg_pool1d, adaptive_max_pool1d = _define_adaptive(1)
adaptive_avg_pool2d, adaptive_max_pool2d = _define_adaptive(2)
