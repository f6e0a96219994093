"""Convolutions whose groups have too few output channels to repay a GEMM's packing."""

from microtorch import _kernels
from microtorch.backends.reference import Backend
from microtorch.backends.reference.arrays import Array

MOST_OUTPUTS = 3


def _suits(windows: Array, planes: Array) -> bool:
    """A stencil's vectors lie along rows. Where those are short, a GEMM's can lie along a long kernel instead."""
    if planes.ndim > 5 or planes.dtype.char not in "fd" or not windows.size or planes.shape[2] > MOST_OUTPUTS:
        return False
    return planes.shape[-1] > 2 or windows.size < 32 * planes.size


def _with_rows(array: Array, rank: int) -> Array:
    return array if rank == 5 else array[:, :, :, None]


class Stencils(Backend):
    def weigh_windows(self, windows: Array, kernel: Array, bias: Array, out: Array) -> None:
        if not _suits(windows, out):
            return super().weigh_windows(windows, kernel, bias, out)
        return _kernels.stencils.apply(_with_rows(windows, out.ndim), kernel, bias, _with_rows(out, out.ndim))

    def sum_windows(self, windows: Array, grad: Array, out: Array, accumulate: bool) -> None:
        if not _suits(windows, grad):
            return super().sum_windows(windows, grad, out, accumulate)
        windows, grad = _with_rows(windows, grad.ndim), _with_rows(grad, grad.ndim)
        sums = _kernels.stencils.correlate(windows, grad).reshape(out.shape)
        out[...] = out + sums if accumulate else sums
        return None
