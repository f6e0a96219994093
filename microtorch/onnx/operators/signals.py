"""Fourier transforms and their windows. ONNX holds a complex number as a last axis of two."""

import math
from collections.abc import Callable

from microtorch import fft, ops
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.onnx.operators.table import operator
from microtorch.onnx.tensors import dtype_of
from microtorch.ops.arguments import axis_of, widened
from microtorch.ops.elementwise import complex_parts


@operator("DFT")
def dft(
    x: Tensor, length: Tensor | None = None, axis: Tensor | int | None = None, *, inverse: int = 0, onesided: int = 0,
    opset: int,
) -> Tensor:  # fmt: skip
    given = axis.item() if isinstance(axis, Tensor) else (1 if opset < 20 else -2) if axis is None else axis
    parts = widened(x).unbind(-1)
    signal = parts[0] if len(parts) == 1 else complex_parts.complex(*parts)
    transform = [[fft.fft, fft.rfft], [fft.ifft, fft.irfft]][bool(inverse)][bool(onesided)]
    y = transform(signal, None if length is None else int(length.item()), axis_of("DFT", int(given), x.ndim))
    return (ops.stack([y.real, y.imag], -1) if y.is_complex() else y.unsqueeze(-1)).to(x.dtype)


@operator("STFT", frozen=[2])
def stft(
    x: Tensor, step: Tensor, window: Tensor | None = None, length: Tensor | None = None, *, onesided: int = 1
) -> Tensor:
    size = int(length.item()) if length is not None else x.size(1) if window is None else len(window)
    frames = (x if x.ndim == 3 else x[..., None]).unfold(1, size, int(step.item())).mT
    return dft(frames if window is None else frames * window[:, None], axis=2, onesided=onesided, opset=17)


def _cosines(size: Tensor, periodic: int, element_type: int, *weights: float) -> Tensor:
    n = int(size.item())
    angles = ops.arange(n, dtype=dtypes.float64, device=size.device) * 2 * math.pi / (n - (not periodic))
    return ops.stack([w * (k * angles).cos() for k, w in enumerate(weights)]).sum(0).to(dtype_of(element_type))


def _window(*weights: float) -> Callable[..., Tensor]:
    return lambda size, *, periodic=1, output_datatype=1: _cosines(size, periodic, output_datatype, *weights)


operator("HannWindow")(_window(0.5, -0.5))
operator("BlackmanWindow")(_window(0.42, -0.5, 0.08))


@operator("HammingWindow")
def hamming_window(
    size: Tensor, *, alpha: float = 0.54, beta: float = 0.46, output_datatype: int = 1, periodic: int = 1, opset: int
) -> Tensor:
    """Its weights were fixed before opset 29."""
    return _cosines(size, periodic, output_datatype, *((alpha, -beta) if opset >= 29 else (25 / 46, -21 / 46)))
