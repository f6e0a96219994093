"""Bringing several tensors to one shape."""

from typing import Any

import numpy as np

from microtorch.core.attributes import Size
from microtorch.core.tensor import Tensor, describe
from microtorch.ops.arguments import check_tensors, integers_of
from microtorch.ops.binding import op
from microtorch.ops.moving.joining import stack

__all__ = ["atleast_1d", "atleast_2d", "broadcast_shapes", "broadcast_tensors", "cartesian_prod", "meshgrid"]


def listed(op: str, tensors: tuple[Any, ...]) -> tuple[Tensor, ...]:
    """Tensors that were passed one by one, or as one sequence."""
    tensors = tuple(tensors[0]) if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    for tensor in tensors:
        check_tensors(op, tensors=tensor)
    return tensors


def broadcast_shapes(*shapes: Any) -> Size:
    """Return the shape to which these shapes broadcast."""
    try:
        return Size(np.broadcast_shapes(*(integers_of("broadcast_shapes", (shape,)) for shape in shapes)))
    except ValueError:
        raise RuntimeError(f"broadcast_shapes: {', '.join(map(str, shapes))} do not broadcast") from None


@op(is_method=False, remembered=True)
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Expand each tensor to the shape to which all of them broadcast."""
    tensors = listed("broadcast_tensors", tensors)
    shape = broadcast_shapes(*(tensor._shape for tensor in tensors))
    return tuple(tensor.expand(shape) for tensor in tensors)


@op(is_method=False, remembered=True)
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Expand each vector along its own dimension of one grid. `indexing="xy"` swaps the first two dimensions."""
    vectors = listed("meshgrid", tensors)
    if indexing not in (None, "ij", "xy"):
        raise RuntimeError(f"meshgrid: indexing must be 'ij' or 'xy', not {indexing!r}")
    if len({(x.dtype, x.device) for x in vectors}) != 1 or any(x.ndim > 1 for x in vectors):
        raise RuntimeError(f"meshgrid: expected vectors of one dtype and device, got {list(map(describe, vectors))}")
    count = len(vectors)
    grids = broadcast_tensors(*(x.view(x.numel(), *[1] * (count - 1 - i)) for i, x in enumerate(vectors)))
    return tuple(grid.transpose(0, 1) for grid in grids) if indexing == "xy" and count > 1 else grids


@op(is_method=False, remembered=True)
def cartesian_prod(*tensors: Tensor) -> Tensor:
    """Return a row for each way to take one element from each vector."""
    return stack([grid.flatten() for grid in meshgrid(*tensors)], 1).squeeze(1)


def _at_least(rank: int, tensors: tuple[Any, ...]) -> Any:
    results = tuple(x.view((1,) * (rank - x.ndim) + x._shape) for x in listed(f"atleast_{rank}d", tensors))
    return results[0] if len(tensors) == 1 and isinstance(tensors[0], Tensor) else results


@op(is_method=False, remembered=True)
def atleast_1d(*tensors: Any) -> Any:
    """View each tensor with at least one dimension."""
    return _at_least(1, tensors)


@op(is_method=False, remembered=True)
def atleast_2d(*tensors: Any) -> Any:
    """View each tensor with at least two dimensions, of which any new ones come first."""
    return _at_least(2, tensors)
