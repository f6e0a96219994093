"""Reading images and volumes at any coordinates. These run from -1 to 1 across each axis, and x comes first."""

import math
from collections.abc import Sequence

from microtorch.core.seam import composite
from microtorch.core.tensor import Tensor, describe
from microtorch.formulas import arithmetic
from microtorch.ops.arguments import check_floating, check_one_dtype, integers_of, narrowed, widened
from microtorch.ops.elementwise.activations import hardtanh
from microtorch.ops.elementwise.primitives import sum_of
from microtorch.ops.making.creation import arange
from microtorch.ops.moving.joining import stack
from microtorch.ops.moving.rearranging import pad
from microtorch.ops.sliding.resizing import cubic

MODES, PADDING_MODES = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _brought_in(at: Tensor, extent: int, padding_mode: str, align_corners: bool) -> Tensor:
    """Positions, in elements, moved to where the padding takes their values from. Zeros leave them as they are."""
    if padding_mode == "zeros":
        return at
    low, span = (0, extent - 1) if align_corners else (-0.5, extent)
    if padding_mode == "reflection" and span:
        at = low + span - ((at - low).abs().fmod(2 * span) - span).abs()
    return hardtanh(at.nan_to_num(0), 0, extent - 1)


def _neighbours(
    along: Tensor, extent: int, mode: str, padding_mode: str, align_corners: bool
) -> tuple[Tensor, Tensor | None]:
    """For coordinates `(batch, 1, points)` along one axis, their neighbours' positions and weights, down axis 1."""
    at = (along + 1) * ((extent - 1) / 2) if align_corners else (along + 1) * (extent / 2) - 0.5
    if mode == "bicubic":
        first, steps = at.detach().floor(), arange(-1, 3, dtype=at.dtype, device=at.device).unsqueeze(1)
        weights = cubic((at - first - steps).abs())
        return _brought_in(first + steps, extent, padding_mode, align_corners).round(), weights
    at = _brought_in(at, extent, padding_mode, align_corners)
    if mode == "nearest":
        return at.detach().round(), None
    first, steps = at.detach().floor(), arange(2, dtype=at.dtype, device=at.device).unsqueeze(1)
    return first + steps, (1 - steps).addcmul(at - first, 2 * steps - 1)


@composite("grid_sample")
def grid_sample(
    input: Tensor, grid: Tensor, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool | None = None
) -> Tensor:
    """Read `(N, C, H, W)` at each point of `grid`, `(N, H', W', 2)`; or read volumes at points of three coordinates.

    `mode` is "bilinear", "nearest" or, for images, "bicubic". Outside are "zeros", the "border", or a "reflection".
    -1 and 1 are the outer edges of the outer pixels, or with `align_corners` their centres.
    """
    check_floating("grid_sample", input)
    check_one_dtype("grid_sample", input, grid)
    if mode not in MODES or padding_mode not in PADDING_MODES:
        raise ValueError(f"grid_sample: expected one of {MODES} and of {PADDING_MODES}, got {mode!r}, {padding_mode!r}")
    rank, extents, ranks = input.ndim - 2, input._shape[2:], (2,) if mode == "bicubic" else (2, 3)
    if (
        rank not in ranks
        or grid.ndim != input.ndim
        or (len(grid), grid._shape[-1]) != (len(input), rank)
        or 0 in extents
    ):
        raise RuntimeError(f"grid_sample: cannot read {describe(input)} at a grid {describe(grid)} in mode {mode!r}")

    # A margin of zeros serves every neighbour that is outside. The other modes give those no weight.
    (batch, channels), planes = input._shape[:2], pad(widened(input), (1, 1) * rank).flatten(2)
    coordinates = widened(grid).flatten(1, -2).mT.contiguous().split(1, 1)[::-1]
    places = weights = None
    for along, extent in zip(coordinates, extents):
        at, shares = _neighbours(along, extent, mode, padding_mode, bool(align_corners))
        at = at.nan_to_num_(-1).clamp_(-1, extent).add_(1).long()
        places = at if places is None else ((places * (extent + 2)).unsqueeze(2) + at.unsqueeze(1)).flatten(1, 2)
        weights = (
            shares if weights is None or shares is None else (weights.unsqueeze(2) * shares.unsqueeze(1)).flatten(1, 2)
        )
    assert places is not None
    values = planes.gather(2, places.flatten(1).unsqueeze(1).expand(-1, channels, -1))
    if weights is not None:
        values = sum_of(arithmetic.mul)((2,), False, 1, values.unflatten(2, places._shape[1:]), weights.unsqueeze(1))
    elif grid.requires_grad:  # its gradient is zero, which is not the same as having none
        values = values + grid.flatten()[:0].sum()
    return narrowed(values.view(batch, channels, *grid._shape[1:-1]), input)


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Return the grid by which `grid_sample` gives a result of `size`, through the maps `(N, 2, 3)` or `(N, 3, 4)`."""
    check_floating("affine_grid", theta)
    sizes = integers_of("affine_grid", (size,))
    extents, rank = sizes[2:], len(sizes) - 2
    if rank not in (2, 3) or theta._shape != (sizes[0], rank, rank + 1) or min(sizes) < 1:
        raise ValueError(f"affine_grid: theta, {describe(theta)}, does not suit the size {sizes}")
    axes = [theta.new_ones(extents)]
    for axis, n in enumerate(extents):
        centres = arange(1 - n, n, 2, dtype=widened(theta).dtype, device=theta.device) / max(n - bool(align_corners), 1)
        axes.append(narrowed(centres, theta).view(n, *[1] * (rank - axis - 1)).expand(extents))
    points = stack(axes[::-1], -1).view(math.prod(extents), rank + 1)
    return (points @ theta.mT).view(len(theta), *extents, rank)
