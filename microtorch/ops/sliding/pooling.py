"""Pooling of every kind, over the last dimensions of ([batch,] channels, *extents)."""

import inspect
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
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe, is_grad_enabled
from microtorch.formulas import arithmetic
from microtorch.ops.arguments import (
    Shape,
    check_floating,
    check_index,
    check_real,
    check_tensors,
    integers_of,
    is_empty,
    narrowed,
    widened,
)
from microtorch.ops.elementwise.comparison import where
from microtorch.ops.making.creation import arange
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


def _named(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = op
    return composite(op)(function)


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


def _largest_in_volumes(input: Tensor, axes: tuple[Slide | Taps, ...], return_indices: bool) -> Any:
    """The kernels take two axes, so each slice is pooled, and then the depth."""
    *others, depth, height, width = input._shape
    shape, area = (*others, *(axis.windows for axis in axes)), axes[1].windows * axes[2].windows
    volumes, down = input.reshape(math.prod(others), depth, height, width), (axes[0], Slide(area, 1))
    if not return_indices:
        return _largest(_largest(volumes, axes[1:], False).flatten(2), down, False).view(shape)
    slices, within = _largest(volumes, axes[1:], True)
    values, chosen = _largest(slices.flatten(2), down, True)
    within = within + arange(depth, device=input.device).view(depth, 1, 1) * (height * width)
    return values.view(shape), within.flatten(1).take_along_dim(chosen.flatten(1), 1).view(shape)


def _largest(input: Tensor, axes: tuple[Slide | Taps, ...], return_indices: bool) -> Any:
    if len(axes) == 3:
        return _largest_in_volumes(input, axes, return_indices)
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


def _define_avg_pool(rank: int) -> Callable[..., Tensor]:
    op = f"avg_pool{rank}d"

    @remembered
    def avg_pool(
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """Return the mean of each window, or its sum over `divisor_override`. `stride` is `kernel_size` by default."""
        return _average(op, rank, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)

    return _named(op, avg_pool)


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

    return _named(op, max_pool)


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

    return _named(f"adaptive_avg_pool{rank}d", average), _named(f"adaptive_max_pool{rank}d", largest)


def _with_indices(pool: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(pool)

    def both(*args: Any, **kwargs: Any) -> Any:
        return pool(**signature.bind(*args, **kwargs).arguments | {"return_indices": True})

    both.__signature__ = signature  # type: ignore[attr-defined]
    both.__doc__ = f"`{pool.__name__}`, which returns the indices too."
    return _named(f"{pool.__name__}_with_indices", both)


def _define_lp_pool(rank: int) -> Callable[..., Tensor]:
    op = f"lp_pool{rank}d"

    def lp_pool(
        input: Tensor, norm_type: float, kernel_size: Sizes, stride: Sizes | None = None, ceil_mode: bool = False
    ) -> Tensor:
        """Return `sum(input ** norm_type) ** (1 / norm_type)` of each window. A sum of zero passes no gradient."""
        check_floating(op, input)
        slides = _slides(op, rank, input, kernel_size, stride, 0, 1, ceil_mode)
        if math.isinf(norm_type):
            sign = math.copysign(1, norm_type)
            return _largest(input.abs() * sign, slides, False) * sign
        sums = _average_pool(widened(input) ** norm_type, slides, True, None) * math.prod(x.size for x in slides)
        return narrowed(where(sums == 0, 0, sums) ** (1 / norm_type), input)

    return _named(op, lp_pool)


def _define_max_unpool(rank: int) -> Callable[..., Tensor]:
    op = f"max_unpool{rank}d"

    def max_unpool(
        input: Tensor,
        indices: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        output_size: Sequence[int] | None = None,
    ) -> Tensor:
        """Put maxima back at the indices that max pooling gave, among zeros. `output_size` is that of its input."""
        _check_input(op, rank, input)
        check_index(op, indices)
        if indices._shape != input._shape:
            raise RuntimeError(
                f"{op}: expected an index for each element of {describe(input)}, got {describe(indices)}"
            )
        sizes, paddings = sizes_of(op, "kernel_size", kernel_size, rank), sizes_of(op, "padding", padding, rank, 0)
        strides = sizes if stride is None else sizes_of(op, "stride", stride, rank)
        usual = [
            (n - 1) * step + k - 2 * pad for n, step, k, pad in zip(input._shape[-rank:], strides, sizes, paddings)
        ]
        given = usual if output_size is None else integers_of(op, (output_size,))
        extents = given[-rank:]
        if len(given) not in (rank, input.ndim) or any(
            abs(n - m) >= step for n, m, step in zip(extents, usual, strides)
        ):
            raise ValueError(f"{op}: output_size must be within a stride of {usual}, got {output_size}")
        planes = input.new_zeros(*input._shape[:-rank], math.prod(extents))
        return planes.scatter(-1, indices.flatten(-rank), input.flatten(-rank)).unflatten(-1, extents)

    return _named(op, max_unpool)


def _fractional_starts(shifts: Tensor, room: int, count: int) -> Tensor:
    """For each plane's shift from 0 to 1, where its windows start: evenly from 0 to `room`, but for the rounding."""
    step, numbers = room / max(count - 1, 1), arange(count, dtype=shifts.dtype, device=shifts.device)
    return where(numbers == count - 1, room, ((numbers + shifts) * step).long() - (shifts * step).long())


def _define_fractional(rank: int) -> Callable[..., Any]:
    op = f"fractional_max_pool{rank}d"

    def fractional(
        input: Tensor,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> Any:
        """Return the maxima of `output_size` windows, whose uneven steps are drawn for each plane (Graham, 2014)."""
        check_floating(op, input)
        slides, planes = _slides(op, rank, input, kernel_size, 1, 0, 1, False), input._shape[:-rank]
        if output_size is None:
            if output_ratio is None:
                raise ValueError(f"{op}: expected either output_size or output_ratio")
            output_size = [int(n) for n in np.multiply(input._shape[-rank:], output_ratio)]
        counts = sizes_of(op, "output_size", output_size, rank)
        if any(count > slide.windows for count, slide in zip(counts, slides)):
            raise RuntimeError(f"{op}: {counts} windows of size {kernel_size} do not fit in {describe(input)}")
        shifts = widened(input.new_empty(*planes, rank).uniform_() if _random_samples is None else _random_samples)
        shifts = shifts.detach().reshape(*planes, rank).split(1, -1)[:: -1 if rank == 2 else 1]  # in PyTorch's order
        places = input.new_zeros(*planes, 1, dtype=dtypes.int64)
        for shift, slide, count in zip(shifts, slides, counts):
            starts = _fractional_starts(shift, slide.windows - 1, count)
            places = (places.unsqueeze(-1) * slide.windows + starts.unsqueeze(-2)).flatten(-2)
        found = [x.flatten(-rank).gather(-1, places).unflatten(-1, counts) for x in _largest(input, slides, True)]
        return tuple(found) if return_indices else found[0]

    return _named(op, fractional)


def local_response_norm(input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """Divide by `(k + alpha * mean(input ** 2)) ** beta`, where the mean is over `size` neighbouring channels."""
    check_floating("local_response_norm", input)
    if input.ndim < 3 or size < 1:
        raise ValueError(
            f"local_response_norm: expected (batch, channels, *) and a size, got {describe(input)}, {size}"
        )
    if not input.numel():
        return input
    wide = widened(input)
    slides = Slide(input._shape[1], size, padding=size // 2), Slide(math.prod(input._shape[2:]), 1)
    sums = _average_pool(wide.square().flatten(2), slides, True, 1).view(input._shape)
    return narrowed(wide * (k + alpha / size * sums) ** -beta, input)


avg_pool2d, avg_pool3d = map(_define_avg_pool, (2, 3))
max_pool1d, max_pool2d, max_pool3d = map(_define_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_max_pool1d = _define_adaptive(1)
adaptive_avg_pool2d, adaptive_max_pool2d = _define_adaptive(2)
adaptive_avg_pool3d, adaptive_max_pool3d = _define_adaptive(3)
lp_pool1d, lp_pool2d, lp_pool3d = map(_define_lp_pool, (1, 2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = map(_define_max_unpool, (1, 2, 3))
fractional_max_pool2d, fractional_max_pool3d = map(_define_fractional, (2, 3))
max_pool1d_with_indices = _with_indices(max_pool1d)
max_pool2d_with_indices = _with_indices(max_pool2d)
max_pool3d_with_indices = _with_indices(max_pool3d)
adaptive_max_pool1d_with_indices = _with_indices(adaptive_max_pool1d)
adaptive_max_pool2d_with_indices = _with_indices(adaptive_max_pool2d)
adaptive_max_pool3d_with_indices = _with_indices(adaptive_max_pool3d)
fractional_max_pool2d_with_indices = _with_indices(fractional_max_pool2d)
fractional_max_pool3d_with_indices = _with_indices(fractional_max_pool3d)
