"""Convolutions whose groups have too few output channels to repay a GEMM's packing."""

from microtorch._kernels.sliding import stencils
from microtorch.backends.common.arrays import Array
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend

MOST_OUTPUTS = 3


def _suits(windows: Array, planes: Array) -> bool:
    """A stencil's vectors lie along rows. Where those are short, a GEMM's can lie along a long kernel instead."""
    if planes.ndim > 5 or planes.dtype.char not in "fd" or not windows.size or planes.shape[2] > MOST_OUTPUTS:
        return False
    return planes.shape[-1] > 2 or windows.size < 32 * planes.size


def _with_rows(array: Array, rank: int) -> Array:
    return array if rank == 5 else array[:, :, :, None]


def weigh_windows(windows: Array, kernel: Array, bias: Array, out: Array) -> tuple[()]:
    if not _suits(windows, out):
        Backend.weigh_windows(CPU, windows, kernel, bias, out)
        return ()
    stencils.apply(_with_rows(windows, out.ndim), kernel, bias, _with_rows(out, out.ndim))
    return ()


def sum_windows(windows: Array, grad: Array, out: Array, accumulate: bool) -> tuple[()]:
    if not _suits(windows, grad):
        Backend.sum_windows(CPU, windows, grad, out, accumulate)
        return ()
    windows, grad = _with_rows(windows, grad.ndim), _with_rows(grad, grad.ndim)
    sums = stencils.correlate(windows, grad).reshape(out.shape)
    out[...] = out + sums if accumulate else sums
    return ()
