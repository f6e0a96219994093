"""Diagonals and sliding windows: views whose steps combine two dimensions."""

import math
import operator

from microtorch.backends import Array, Backend
from microtorch.core.primitive import Primitive
from microtorch.core.remembering import remembered
from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import Shape, axis_of
from microtorch.ops.binding import method, op
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.indexing import spread_slices

__all__ = ["diag", "diag_embed", "diagonal", "trace"]


def _embedded(backend: Backend, x: Array, offset: int, i: int, j: int, shape: Shape) -> Array:
    whole = backend.full(x.dtype, shape, 0)
    backend.assign(backend.diagonal(whole, offset, i, j), x)
    return whole


def _windows_laid(backend: Backend, x: Array, axis: int, size: int, step: int, shape: Shape) -> Array:
    """Zeros, but for windows that do not overlap."""
    whole = backend.xp.empty(shape, x.dtype) if x.size == math.prod(shape) else backend.full(x.dtype, shape, 0)
    backend.assign(backend.unfold(whole, axis, size, step), x)
    return whole


@remembered
def _windows_gradient(grad: Tensor, axis: int, size: int, step: int, x_shape: Shape) -> Tensor:
    if size <= step:
        return _lay_windows(grad, axis, size, step, x_shape)
    index = arange(grad._shape[axis], device=grad.device)[:, None] * step + arange(size, device=grad.device)
    return spread_slices(grad.movedim(-1, axis + 1), axis, index, False, x_shape)


_diagonal: Primitive = Primitive(
    "Diagonal",
    "diagonal(x, offset, i, j)",
    view=True,
    x=lambda grad, offset, i, j, x_shape: _embed(grad, offset, i, j, x_shape),
)
_embed: Primitive = Primitive("DiagEmbed", _embedded, x=lambda grad, offset, i, j: _diagonal(grad, offset, i, j))
_lay_windows: Primitive = Primitive(
    "LayWindows", _windows_laid, name="IndexAdd", x=lambda grad, axis, size, step: _unfold(grad, axis, size, step)
)
_unfold: Primitive = Primitive(
    "Unfold",
    "unfold(x, axis, size, step)",
    view=True,
    x=lambda grad, axis, size, step, x_shape: _windows_gradient(grad, axis, size, step, x_shape),
)


def _plane(op: str, dim1: int, dim2: int, rank: int) -> tuple[int, int]:
    i, j = axis_of(op, dim1, rank), axis_of(op, dim2, rank)
    if i == j:
        raise RuntimeError(f"{op}: dimensions {dim1} and {dim2} are the same one of {rank}")
    return i, j


@op(remembered=True)
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """Return a view, as a last dimension, of the diagonal that lies `offset` above the main one."""
    return _diagonal(input, operator.index(offset), *_plane("diagonal", dim1, dim2, input.ndim))


@op(remembered=True)
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Return square matrices of zeros, but for a diagonal that holds the last dimension of `input`."""
    i, j = _plane("diag_embed", dim1, dim2, input.ndim + 1)
    batch, side = iter(input._shape), input.size(-1) + abs(offset)
    return _embed(input, offset, i, j, tuple(side if d in (i, j) else next(batch) for d in range(input.ndim + 1)))


@op(remembered=True)
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """Return the matrix with a vector as its diagonal, or a copy of a matrix's diagonal."""
    if input.ndim not in (1, 2):
        raise RuntimeError(f"diag: expected a vector or a matrix, got {describe(input)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@op(remembered=True)
@composite("trace")
def trace(input: Tensor) -> Tensor:
    """Return the sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise RuntimeError(f"trace: expected a matrix, got {describe(input)}")
    return diagonal(input).sum()


@method
@remembered
def fill_diagonal_(self: Tensor, fill_value: float) -> Tensor:
    """Set a matrix's main diagonal to a number."""
    if self.ndim != 2:
        raise RuntimeError(f"fill_diagonal_: expected a matrix, got {describe(self)}")
    diagonal(self).fill_(fill_value)
    return self


@method
@remembered
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """Return a view of the windows of `size` along a dimension, `step` apart. Each is a new last dimension."""
    axis, size, step = axis_of("unfold", dimension, self.ndim), operator.index(size), operator.index(step)
    if not 0 <= size <= (self._shape or (1,))[axis] or step < 1:
        raise RuntimeError(f"unfold: size {size} and step {step} do not suit dimension {dimension} of {describe(self)}")
    return _unfold(self, axis, size, step) if self.ndim else self.view(1)[:size]
