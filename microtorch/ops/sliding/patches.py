"""Cutting images into patches, and adding patches up into images. Both are indexing, by one table of places."""

import math

from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, check_tensors
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.sliding.convolution import Sizes, sizes_of


def _places(
    op: str, input: Tensor, extents: Shape, kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> tuple[Tensor, Shape]:
    """The index in a padded plane of each element (a row) of each patch (a column), and the margins for `pad`."""
    sizes, gaps = sizes_of(op, "kernel_size", kernel_size, 2), sizes_of(op, "dilation", dilation, 2)
    steps, (top, left) = sizes_of(op, "stride", stride, 2), sizes_of(op, "padding", padding, 2, 0)
    padded = extents[0] + 2 * top, extents[1] + 2 * left
    reaches = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps)]
    if reaches[0] > padded[0] or reaches[1] > padded[1]:
        raise RuntimeError(f"{op}: kernel_size {sizes} with dilation {gaps} does not fit in padded planes of {padded}")
    rows, columns = (
        arange(0, reach, gap, device=input.device).unsqueeze(1) + arange(0, n - reach + 1, step, device=input.device)
        for n, reach, gap, step in zip(padded, reaches, gaps, steps)
    )
    places = rows[:, None, :, None] * padded[1] + columns[:, None]
    return places.reshape(math.prod(sizes), -1), (left, left, top, top)


def unfold(input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1) -> Tensor:
    """Copy each patch of `([batch,] channels, height, width)` to a column of `([batch,] channels * area, patches)`."""
    check_tensors("unfold", input=input)
    if input.ndim not in (3, 4) or 0 in input._shape[-3:]:
        raise RuntimeError(f"unfold: expected 3D or 4D input (only the batch may be empty), got {describe(input)}")
    places, margins = _places("unfold", input, input._shape[-2:], kernel_size, dilation, padding, stride)
    planes = (pad(input, margins) if any(margins) else input).flatten(-2)
    columns = planes.index_select(-1, places.flatten())
    return columns.view(*input._shape[:-3], input._shape[-3] * len(places), places._shape[1])


def fold(
    input: Tensor, output_size: Sizes, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The transpose of `unfold`: add each column to its patch of an image of `output_size`."""
    check_tensors("fold", input=input)
    height, width = extents = sizes_of("fold", "output_size", output_size, 2)
    places, margins = _places("fold", input, extents, kernel_size, dilation, padding, stride)
    area, count = places._shape
    if input.ndim not in (2, 3) or input._shape[-2] % area or input._shape[-1] != count:
        raise RuntimeError(f"fold: expected ([batch,] channels * {area}, {count}), got {describe(input)}")
    planes, padded = (*input._shape[:-2], input._shape[-2] // area), (height + 2 * margins[2], width + 2 * margins[0])
    zeros, columns = input.new_zeros(*planes, math.prod(padded)), input.reshape(*planes, area * count)
    sums = zeros.index_add(-1, places.flatten(), columns).unflatten(-1, padded)
    return pad(sums, [-margin for margin in margins]) if any(margins) else sums
