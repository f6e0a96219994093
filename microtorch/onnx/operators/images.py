"""Operators that resample and rearrange images, and choose among boxes."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from microtorch import ops
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor
from microtorch.nn import functional
from microtorch.onnx.operators.table import integers, operator
from microtorch.ops.arguments import axis_of, check_floating

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
]  # fmt: skip
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
TIE = 1e-6  # a place this near a half counts as one, as in ONNX Runtime
NEAREST: dict[str, Any] = {
    "round_prefer_floor": lambda at: np.ceil(at.astype(np.float64) - 0.5 - TIE),
    "round_prefer_ceil": lambda at: np.floor(at.astype(np.float64) + 0.5 + TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(rule: str, n: int, length: int, scale: np.float32, start: float, end: float) -> np.ndarray:
    """Where each element of a resized axis lies in the original."""
    at = np.arange(length, dtype=np.float32)
    if rule == "tf_crop_and_resize":
        share = at * (end - start) * (n - 1) / (length - 1) if length > 1 else at + (end - start) / 2 * (n - 1)
        return start * (n - 1) + share
    if rule == "align_corners" or (rule == "pytorch_half_pixel" and length <= 1):
        return at * (n - 1) / (length - 1) if length > 1 else 0 * at
    if rule in ("asymmetric", "tf_half_pixel_for_nn"):
        return (at + 0.5 * (rule != "asymmetric")) / scale
    return (at + 0.5) / scale - 0.5 + (n / 2 * (1 - length / (scale * n)) if rule == "half_pixel_symmetric" else 0)


def _filtered(x: Tensor, axis: int, at: np.ndarray, a: float | None, stretch: float, excludes: int) -> Tensor:
    """Means around these places, under a triangle or the cubic with coefficient `a`, widened by `stretch`."""
    n, reach = x._shape[axis], math.ceil(stretch * (1 if a is None else 2))
    taps = np.floor(at).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = abs(taps - at[:, None]) / stretch
    weights = np.maximum(1 - d, 0)
    if a is not None:
        weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (d - 1) * np.minimum(d - 2, 0) ** 2)
    if excludes:
        weights *= (taps >= 0) & (taps < n)
    totals = weights.sum(1, keepdims=True)
    shares = x.new_tensor(weights / np.where(totals, totals, 1))[(..., *[None] * (x.ndim - 1 - axis))]
    return (x[(*[slice(None)] * axis, ops.tensor(taps.clip(0, n - 1), device=x.device))] * shares).sum(axis + 1)


@operator("Resize", frozen=[1, 2])
def resize(
    x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None, *,
    antialias: int = 0, axes: Sequence[int] | None = None, coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75, exclude_outside: int = 0, extrapolation_value: float = 0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest", nearest_mode: Rounding = "round_prefer_floor",
    opset: int = 11,
) -> Tensor:  # fmt: skip
    """Lengths and places are in float32, the type of `scales`. In float64, 10 times its 0.7 is short of 7."""
    if mode != "nearest":
        check_floating("Resize", x)
    by_size, rule = bool(integers(sizes)), coordinate_transformation_mode
    if opset < 11:  # there was one rule, and no region
        scales, rule = roi, "asymmetric"
    targets = integers(sizes) or ([] if scales is None else scales.tolist())
    chosen = [axis_of("Resize", axis, x.ndim) for axis in axes or range(x.ndim)]
    extents, crops = [x._shape[axis] for axis in chosen], rule == "tf_crop_and_resize"
    region = roi.tolist() if crops and roi is not None else [0] * len(chosen) + [1] * len(chosen)
    factors = [np.float32(t if not by_size else t / n if n else 1) for n, t in zip(extents, targets, strict=True)]
    lengths = targets if by_size else [int(n * factor) for n, factor in zip(extents, factors)]
    if by_size and keep_aspect_ratio_policy != "stretch":
        factors = [(min if keep_aspect_ratio_policy == "not_larger" else max)(factors)] * len(chosen)
        lengths = [int(n * factors[0] + 0.5) for n in extents]
    if lengths == extents and not crops:  # ONNX Runtime and PyTorch both leave it as it is, whatever the scale
        return x
    outside = []
    for axis, n, length, scale, *ends in zip(chosen, extents, lengths, factors, region, region[len(chosen) :]):
        if scale == 1 and length == n and ends == [0, 1]:
            continue
        at, lined_up = _sources(rule, n, length, scale, *ends), (..., *[None] * (x.ndim - 1 - axis))
        outside += [((at < 0) | (at > n - 1))[lined_up]] if crops else []
        stretch = max(1 / float(scale), 1) if antialias and length else 1
        if mode == "cubic" or (mode == "linear" and stretch > 1):
            x = _filtered(x, axis, at, cubic_coeff_a if mode == "cubic" else None, stretch, exclude_outside)
            continue
        rounding = nearest_mode if opset >= 11 else "ceil" if scale < 1 else "floor"
        below = NEAREST[rounding](at) if mode == "nearest" else np.floor(at)
        low, high = (ops.tensor(np.clip(below + i, 0, n - 1).astype(np.int64), device=x.device) for i in (0, 1))
        if mode == "nearest":
            x = x.index_select(axis, low)
        else:
            x = x.index_select(axis, low).lerp(x.index_select(axis, high), x.new_tensor(at - below)[lined_up])
    for mask in outside:
        x = x.masked_fill(ops.tensor(mask, device=x.device), extrapolation_value)
    return x


@operator("Upsample", frozen=[1])
def upsample(x: Tensor, scales: Any, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    return resize(x, ops.as_tensor(scales, device="cpu"), mode=mode, opset=10)


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0,
    mode: Literal["linear", "bilinear", "nearest", "cubic", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:  # fmt: skip
    ours = "bi" + mode if mode in ("linear", "cubic") else mode
    return functional.grid_sample(x, grid.to(x.dtype), ours, padding_mode, bool(align_corners))


@operator("AffineGrid")
def affine_grid(theta: Tensor, size: Tensor, *, align_corners: int = 0) -> Tensor:
    return functional.affine_grid(theta, integers(size), bool(align_corners))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    by_channel = x if mode == "CRD" else x.unflatten(1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(by_channel, blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    return y if mode == "CRD" else y.unflatten(1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2)


@operator("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    for axis, n in zip(axes or range(x.ndim), integers(shape), strict=True):
        before = int((extra := n - x.size(axis)) / 2)
        x = functional.pad(x, [0, 0] * (x.ndim - 1 - axis % x.ndim) + [before, extra - before])
    return x


@operator("NonMaxSuppression", frozen=[3, 4])
def non_max_suppression(
    boxes: Tensor, scores: Tensor, most: Tensor | None = None, overlap: Tensor | None = None,
    least: Tensor | None = None, *, center_point_box: Literal[0, 1] = 0,
) -> Tensor:  # fmt: skip
    """Each choice depends on those before it, so they are made on the host."""
    count, limit = (0 if x is None else x.item() for x in (most, overlap))
    a, b = boxes.chunk(2, -1)
    a, b = (a - b / 2, a + b / 2) if center_point_box else (a.minimum(b), a.maximum(b))
    lows, highs, marks = (np.array(x.tolist(), np.float32).reshape(x._shape) for x in (a, b, scores))
    chosen: list[list[int]] = []
    floor = -math.inf if least is None else least.item()
    for image, label in np.ndindex(marks.shape[:2]):
        low, high, left = lows[image], highs[image], np.argsort(-marks[image, label], kind="stable")
        left, areas, end = left[marks[image, label, left] > floor], (high - low).prod(1), len(chosen) + count
        while len(left) and len(chosen) < end:
            best, left = left[0], left[1:]
            chosen.append([image, label, int(best)])
            shared = (np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])).clip(0).prod(1)
            left = left[shared / np.maximum(areas[left] + areas[best] - shared, np.float32(1e-30)) <= limit]
    return ops.tensor(chosen, dtype=dtypes.int64, device=boxes.device).view(-1, 3)
