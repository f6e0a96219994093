"""The rarer ways to cut, join and turn tensors, and lists of positions in them."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import numpy as np

from microtorch.core import dtypes
from microtorch.core.promotion import result_type
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import axis_of, integers_of
from microtorch.ops.binding import attribute, bind, op
from microtorch.ops.making.creation import Options, arange, ones, tensor
from microtorch.ops.moving.broadcasting import atleast_2d, listed
from microtorch.ops.moving.joining import cat, stack
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.reducing.ordering import searchsorted

__all__ = [
    "adjoint", "atleast_3d", "block_diag", "combinations", "diagflat", "dsplit", "dstack", "hsplit", "nonzero_static",
    "rot90", "split_with_sizes", "tril_indices", "triu_indices", "unravel_index", "vander", "vsplit",
]  # fmt: skip


def _split(op: str, input: Tensor, axis: int, indices_or_sections: Any) -> tuple[Tensor, ...]:
    if input.ndim <= axis or (op == "vsplit" and input.ndim < 2):
        raise RuntimeError(f"{op}: {describe(input)} has too few dimensions")
    is_count = isinstance(indices_or_sections, int | np.integer) and indices_or_sections > 0
    if is_count and input._shape[axis] % indices_or_sections:
        raise RuntimeError(f"{op}: dimension {axis} of {describe(input)} has no {indices_or_sections} equal parts")
    return input.tensor_split(indices_or_sections, axis)


@op(remembered=True)
def vsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """Cut the first dimension into so many equal views, or at the indices listed."""
    return _split("vsplit", input, 0, indices_or_sections)


@op(remembered=True)
def hsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """Cut the second dimension, or a vector, as `vsplit` does the first."""
    return _split("hsplit", input, int(input.ndim > 1), indices_or_sections)


@op(remembered=True)
def dsplit(input: Tensor, indices_or_sections: Any) -> tuple[Tensor, ...]:
    """Cut the third dimension, as `vsplit` does the first."""
    return _split("dsplit", input, 2, indices_or_sections)


@op(remembered=True)
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """`split`, into the sizes listed."""
    return input.split(list(split_sizes), dim)


@op(is_method=False, remembered=True)
def atleast_3d(*tensors: Any) -> Any:
    """View each tensor with at least three dimensions: a vector lies along the second, and a matrix gains a last."""
    results = tuple(x if x.ndim > 2 else atleast_2d(x).unsqueeze(-1) for x in listed("atleast_3d", tensors))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


@op(is_method=False, remembered=True)
def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the third dimension, after `atleast_3d`."""
    return cat(atleast_3d(tensors), 2)


@op(is_method=False, remembered=True)
def block_diag(*tensors: Tensor) -> Tensor:
    """Return the matrix of zeros with these along its diagonal, where a vector is one row."""
    blocks = atleast_2d(listed("block_diag", tensors))
    if any(block.ndim > 2 for block in blocks):
        raise RuntimeError(f"block_diag: expected at most 2 dimensions, got {', '.join(map(describe, tensors))}")
    edges = [0, *itertools.accumulate(block._shape[1] for block in blocks)]
    rows = [pad(block, (start, edges[-1] - stop)) for block, (start, stop) in zip(blocks, itertools.pairwise(edges))]
    return cat(rows).to(result_type(*listed("block_diag", tensors))) if rows else ones(1, 0)


@op(remembered=True)
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """Return the matrix with all the elements as its diagonal."""
    return input.flatten().diag(offset)


@op(remembered=True)
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Return a copy turned by `k` right angles, from the first of `dims` towards the second."""
    axes = [axis_of("rot90", dim, input.ndim) for dim in dims]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise RuntimeError(f"rot90: expected two dimensions of {describe(input)}, got {dims}")
    flipped = input.flip([[], axes[1:], axes, axes[:1]][k % 4])
    return flipped.transpose(*axes) if k % 2 else flipped


@op(remembered=True)
def adjoint(input: Tensor) -> Tensor:
    """Return the conjugate, with its last two dimensions swapped."""
    return (input.mT if input.ndim else input).conj()


bind("mH", property(adjoint))


@attribute
def H(self: Tensor) -> Tensor:
    """A matrix's conjugate transpose."""
    if self.ndim not in (0, 2):
        raise RuntimeError(f"H: expected a matrix, got {describe(self)}; mH takes a batch")
    return adjoint(self)


@op(is_method=False, remembered=True)
def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """Return a row for each element of a vector, with its powers from `N - 1` down to 0, or else up."""
    if x.ndim != 1 or (N or 0) < 0:
        raise RuntimeError(f"vander: expected a vector and no negative N, got {describe(x)} and {N}")
    count = len(x) if N is None else N
    powers = pad(x.unsqueeze(1).expand(-1, count), (1, -1) if count else (0, 0), value=1).cumprod(1)
    return powers if increasing else powers.flip(1)


@op(is_method=False)
def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """Return a row for each way to choose `r` of a vector's elements, in order."""
    if input.ndim != 1 or r < 0:
        raise RuntimeError(f"combinations: expected a vector and no negative r, got {describe(input)} and {r}")
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    places = np.fromiter(itertools.chain.from_iterable(choose(range(len(input)), r)), np.int64)
    return input[tensor(places.reshape(len(places) // r, r) if r else places, device=input.device)]


def _triangle_indices(triangle: Callable[[Tensor, int], Tensor], shape: Any, offset: int, options: Options) -> Tensor:
    places = triangle(ones(shape, dtype=dtypes.bool_), offset).nonzero().T.contiguous()
    return tensor(places, **options)


def tril_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """Return the rows, and below them the columns, of the elements that `tril` keeps in a matrix of this shape."""
    return _triangle_indices(Tensor.tril, (row, col), offset, options)


def triu_indices(row: int, col: int, offset: int = 0, **options: Unpack[Options]) -> Tensor:
    """Return the rows, and below them the columns, of the elements that `triu` keeps in a matrix of this shape."""
    return _triangle_indices(Tensor.triu, (row, col), offset, options)


@op(is_method=False)
def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """Return the coordinates, in this shape, of indices into its flattened form."""
    sizes = integers_of("unravel_index", (shape,))
    if indices.dtype._category != dtypes.INTEGER or min(sizes, default=1) < 1:
        raise ValueError(f"unravel_index: expected integers and sizes above 0, got {describe(indices)} and {sizes}")
    return tuple(indices.long() // math.prod(sizes[axis + 1 :]) % n for axis, n in enumerate(sizes))


@op()
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """`nonzero`, cut to `size` rows or filled up to them, so that the shape does not depend on the values."""
    if size < 0:
        raise RuntimeError(f"nonzero_static: size must not be negative, got {size}")
    if not input.numel() or not input.ndim:
        return input.new_full((size, input.ndim), fill_value, dtype=dtypes.int64)
    places = searchsorted(input.bool().flatten().cumsum(0), arange(1, size + 1, device=input.device))
    return stack(unravel_index(places, input._shape), 1).masked_fill((places == input.numel()).unsqueeze(1), fill_value)
