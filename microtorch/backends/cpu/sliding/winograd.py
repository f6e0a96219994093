"""Float32 convolutions with a 3 by 3 kernel by Winograd's F(2x2, 3x3) (Lavin and Gray, 2016).

Each 2 by 2 tile of the result takes 16 products in place of 36, as 16 GEMMs over channels. The transforms only add
and halve, so rounding errors are about as small as a direct sum's. They would turn an infinity into NaN, so a result
that is not finite is computed again directly.
"""

import numpy as np

from microtorch._kernels.sliding import winograd
from microtorch.backends.common.arrays import FLOAT32, Array
from microtorch.backends.common.sliding import Geometry, Slide
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend

_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
FROM_TAPS = np.kron(_ONE_AXIS, _ONE_AXIS)  # a kernel's 16 components from its 9 taps
FEWEST_CHANNELS = 16  # below these, the transforms cost more than they save
FEWEST_TILES = 192


def _suits(x: Array, outputs: int, groups: int, slides: tuple[Slide, ...]) -> bool:
    return (
        x.dtype == FLOAT32
        and groups == 1
        and [(s.size, s.stride, s.dilation) for s in slides] == [(3, 1, 1)] * 2
        and min(x.shape[1], outputs) >= FEWEST_CHANNELS
        and min(s.windows for s in slides) >= 4
        and len(x) * slides[0].windows * slides[1].windows >= 4 * FEWEST_TILES
    )


def slide_kernel(x: Array, kernel: Array, bias: Array, slides: tuple[Slide, ...], out: Array) -> tuple[()]:
    suits = _suits(x, out.shape[1], len(kernel), slides) and out.flags.c_contiguous
    if not (suits and _slide_by_tiles(np.ascontiguousarray(x), kernel[0], bias, slides, out)):
        Backend.slide_kernel(CPU, x, kernel, bias, slides, out)
    return ()


def _slide_by_tiles(x: Array, kernel: Array, bias: Array, slides: tuple[Slide, ...], out: Array) -> bool:
    outputs, inputs = kernel.shape[:2]
    lines = -(-outputs // 16)
    weights = np.zeros((16, inputs, 16 * (lines + (lines % 8 == 0))), FLOAT32)  # rows must not share cache sets
    CPU.contract(FROM_TAPS.reshape(16, 1, 1, 3, 3), kernel.swapaxes(0, 1), weights[..., :outputs, None, None])
    bias = None if bias is None else np.ascontiguousarray(bias)
    return winograd.convolve(x, weights, bias, out, slides[0].padding, slides[1].padding)


def convolve_weight(x: Array, grad: Array, geometry: Geometry) -> Array:
    inputs, outputs = x.shape[1], grad.shape[1]
    if not _suits(x, outputs, geometry.groups, geometry.slides):
        return Backend.convolve_weight(CPU, x, grad, geometry)
    padding = (slide.padding for slide in geometry.slides)
    slices = winograd.correlate(np.ascontiguousarray(x), np.ascontiguousarray(grad), *padding)
    sums = CPU.sum(slices, (0,), False)
    result = CPU.matmul(sums.reshape(16, -1), FROM_TAPS, trans_a=True).reshape(outputs, inputs, 3, 3)
    return result if np.isfinite(result).all() else Backend.convolve_weight(CPU, x, grad, geometry)
