"""Transposed convolution as a few plain ones, which read their windows in place and form no array of shares."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.common.sliding import Geometry, Slide
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend
from microtorch.backends.reference.sliding.convolution import split_groups


def _phases(extent: int, slide: Slide) -> Iterator[tuple[slice, slice, Slide]]:
    """Split the input's positions by their remainder modulo the stride, since each kind meets its own taps.

    Give the positions, the taps (last first), and the windows over the output's gradient that match them.
    """
    common = math.gcd(slide.stride, slide.dilation)
    period = slide.stride // common
    for first in range(min(period, slide.size)):
        taps = range(first, slide.size, period)
        offset = taps[-1] * slide.dilation - slide.padding
        start = offset % slide.stride
        count = len(range(start, extent, slide.stride))
        windows = Slide(count, len(taps), 1, slide.dilation // common, offset // slide.stride)
        yield slice(start, None, slide.stride), slice(taps[-1], None, -period), windows


def convolve_transposed(grad: Array, weight: Array, bias: Array, geometry: Geometry) -> Array:
    # The plain convolutions pad with zeros, and zero times an infinite weight is NaN.
    if not np.isfinite(weight).all():
        return Backend.convolve_transposed(CPU, grad, weight, bias, geometry)
    rank = len(geometry.slides)
    out = np.empty((len(grad), geometry.groups * weight.shape[1], *geometry.extents), grad.dtype)
    phases = list(itertools.product(*map(_phases, geometry.extents, geometry.slides)))
    if len(phases) < math.prod(s.stride for s in geometry.slides):  # some positions meet no tap
        out[...] = 0 if bias is None else bias.reshape(-1, *[1] * rank)
    channels_last = np.moveaxis(split_groups(weight, 0, geometry.groups), 2, -1)
    for phase in phases:
        positions, taps, slides = zip(*phase)
        kernel = np.moveaxis(CPU.contiguous_copy(channels_last[:, :, *taps]), -1, 1)
        CPU.slide_kernel(grad, kernel, bias, slides, out[:, :, *positions])
    return out
