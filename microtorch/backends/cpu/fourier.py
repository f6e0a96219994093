"""Fourier transforms by SciPy, a piece of the batch at a time, on our threads."""

import numpy as np
import scipy.fft

from microtorch._kernels.borrowed import share_out
from microtorch._kernels.runtime import get_num_threads
from microtorch.backends.common.arrays import Array, Shape, along
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend

SMALLEST_PIECE, LARGEST_PIECE = 1 << 17, 1 << 20  # bytes: each piece costs some Python, which holds the GIL


def fourier(x: Array, axes: Shape, kind: str, length: int, scale: float, mirrored: float) -> Array | None:
    if x.nbytes < 2 * SMALLEST_PIECE:
        return None
    axis = next((i for i, n in enumerate(x.shape) if n > 1 and i not in axes), None)
    if axis is None:  # one large signal, which only SciPy's own threads can share. They sleep when they are idle
        with scipy.fft.set_workers(get_num_threads()):
            return Backend.fourier(CPU, x, axes, kind, length, scale, mirrored)
    shape = [n if i != axes[-1] else length // 2 + 1 if kind == "rfft" else length for i, n in enumerate(x.shape)]
    out: Array = np.empty(shape, x.real.dtype if kind == "irfft" else np.promote_types(x.dtype, "F"))
    step = max(1, shape[axis] * min(max(x.nbytes // 8, SMALLEST_PIECE), LARGEST_PIECE) // x.nbytes)

    def transform(start: int) -> None:
        piece = along(axis, slice(start, start + step))
        Backend.fourier(CPU, x[piece], axes, kind, length, scale, mirrored, out=out[piece])

    share_out(transform, range(0, shape[axis], step))
    return out
