"""Operators that make, reshape, cut and index tensors."""

import math
from typing import Literal

import numpy as np

from microtorch import ops
from microtorch.core import dtypes
from microtorch.core.tensor import Tensor, describe
from microtorch.nn import functional
from microtorch.onnx.operators.table import Integers, integers, operator
from microtorch.onnx.tensors import dtype_of
from microtorch.ops.arguments import axis_of


@operator("Shape")
def shape(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return ops.tensor(np.array(x._shape[start:end], np.int64), device=x.device)


@operator("Size")
def size(x: Tensor) -> Tensor:
    return x.new_full((), x.numel(), dtype=dtypes.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    value = ops.zeros((), dtype=dtypes.float32) if value is None else value
    return shape.new_full(integers(shape), value.item(), dtype=value.dtype)


@operator("Range", frozen=[0, 1, 2])
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1] = 1) -> Tensor:
    first, stop, step = start.item(), limit.item(), delta.item()
    stop = stop if (stop - first) * step > 0 else first
    return ops.arange(first, stop, step, dtype=start.dtype, device=start.device)


@operator("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x._shape[axis] for axis, n in enumerate(integers(shape))])


@operator("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    if abs(axis) > x.ndim:
        raise IndexError(f"Flatten: axis {axis} is out of range for {describe(x)}")
    return x.reshape(math.prod(x._shape[:axis]), math.prod(x._shape[axis:]))


@operator("Squeeze")
def squeeze(x: Tensor, axes: Integers | None = None) -> Tensor:
    if axes is None:
        return x.squeeze()
    chosen = sorted({axis_of("Squeeze", axis, x.ndim) for axis in integers(axes)})
    if any(x._shape[axis : axis + 1] != (1,) for axis in chosen):
        raise RuntimeError(f"Squeeze: the axes {integers(axes)} of {describe(x)} do not all have size 1")
    return x.squeeze(chosen)


@operator("Unsqueeze")
def unsqueeze(x: Tensor, axes: Integers) -> Tensor:
    axes = integers(axes)
    for axis in sorted(axis_of("Unsqueeze", axis, x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.T if perm is None else x.permute(perm)


@operator("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(np.broadcast_shapes(x._shape, tuple(integers(shape))))


@operator("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(integers(repeats))


@operator("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return ops.cat(parts, axis)


@operator("Split", most_outputs=None)
def split(
    x: Tensor, split: Integers | None = None, *, axis: int = 0, num_outputs: int | None = None, outputs: int
) -> tuple[Tensor, ...]:
    count, extent = num_outputs or outputs, x.size(axis)
    most = -(-extent // count)
    return x.split(integers(split) or [max(0, min(most, extent - i * most)) for i in range(count)], axis)


@operator("Slice")
def slice_(
    x: Tensor, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Tensor | None = None
) -> Tensor:
    count = len(starts := integers(starts))
    bounds = zip(starts, integers(ends), integers(steps) or [1] * count, strict=True)
    for given, (start, end, step) in zip(integers(axes) or range(count), bounds, strict=True):
        axis = axis_of("Slice", given, x.ndim)
        if step < 0:  # the same elements, taken forwards from the flipped tensor
            last = x._shape[axis] - 1
            start, end, _ = slice(max(start, -last - 1), end, step).indices(last + 1)
            x, start, end, step = x.flip(axis), last - start, last - end, -step
        x = x[(*[slice(None)] * axis, slice(start, end, step))]
    return x


@operator("Pad", frozen=[2])
def pad(
    x: Tensor,
    pads: Integers,
    value: Tensor | float | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    amounts, chosen = integers(pads), integers(axes) or range(x.ndim)
    for given, before, after in zip(chosen, amounts[: len(chosen)], amounts[len(chosen) :], strict=True):
        axis = axis_of("Pad", given, x.ndim)
        if not before and not after:
            continue
        if mode == "constant":
            for clip in (max, min):  # a negative amount may cut into what the other side adds
                margins = [0, 0] * (x.ndim - 1 - axis) + [clip(before, 0), clip(after, 0)]
                x = functional.pad(x, margins, value=value.item() if isinstance(value, Tensor) else value or 0)
        else:
            kept = np.arange(x._shape[axis])[max(-before, 0) : x._shape[axis] + min(after, 0)]
            x = x.index_select(axis, ops.tensor(np.pad(kept, (max(before, 0), max(after, 0)), mode), device=x.device))
    return x


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    return (x.triu if upper else x.tril)(0 if k is None else int(k.item()))


@operator("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x[(*[slice(None)] * axis_of("Gather", axis, x.ndim), indices)]


def _from_front(indices: Tensor, extent: int) -> Tensor:
    return ops.where(indices < 0, indices + extent, indices).long()


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_front(indices, x.size(axis)))


@operator("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batch = [
        ops.arange(n, device=x.device).view(n, *[1] * (indices.ndim - 2 - axis))
        for axis, n in enumerate(x._shape[:batch_dims])
    ]
    return x[(*batch, *indices.unbind(-1))]


Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    places = _from_front(indices, x.size(axis))
    if reduction == "none":
        return x.scatter(axis, places, updates)
    return x.scatter_reduce(axis, places, updates, REDUCTIONS[reduction])


@operator("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    if reduction == "none":
        result = x.clone()
        result[indices.unbind(-1)] = updates
        return result
    leading = x._shape[: indices.size(-1)]
    rows = ops.arange(math.prod(leading), device=x.device).view(leading)[indices.unbind(-1)].reshape(-1, 1)
    table = x.reshape(math.prod(leading), math.prod(x._shape[len(leading) :]))
    terms = updates.reshape(len(rows), table.size(1))
    return table.scatter_reduce(0, rows.expand_as(terms), terms, REDUCTIONS[reduction]).view(x._shape)


@operator("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.flatten() if axis is None else x).index_select(axis or 0, condition.nonzero().flatten())


@operator("Unique", most_outputs=4)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    x, dim = x.flatten() if axis is None else x, axis or 0
    _, inverse, counts = x.detach().unique(True, True, True, axis)
    places = ops.arange(len(inverse), device=x.device)
    firsts = counts.scatter_reduce(0, inverse, places, "amin", include_self=False)
    if not sorted:
        firsts, order = firsts.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return x.index_select(dim, firsts), firsts, inverse, counts


@operator("EyeLike", frozen=[0])
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    rows, columns = (ops.arange(n, device=x.device) for n in x._shape)
    return (rows[:, None] + k == columns).to(dtype_of(dtype) if dtype else x.dtype)


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@operator("OneHot", frozen=[1])
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes = ops.arange(int(depth.item()), device=indices.device)
    chosen = _from_front(indices.long(), len(classes)).unsqueeze(-1) == classes
    return ops.where(chosen, values[1], values[0]).movedim(-1, axis)
