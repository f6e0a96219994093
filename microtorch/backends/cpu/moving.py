"""Viewing, joining, gathering and scattering on the CPU's kernels."""

import math
from typing import Any, NamedTuple, cast

import numpy as np

from microtorch._kernels.elementwise.chains import Chain
from microtorch._kernels.jobs import Job
from microtorch._kernels.moving import assembling, indexed, masks, views
from microtorch.backends.common.arrays import FLOAT32, Array, along, is_half, is_real_float
from microtorch.backends.cpu import CPU
from microtorch.backends.cpu.elementwise import COPY, chain_of
from microtorch.backends.cpu.staging import in_turn
from microtorch.formulas import TABLE

ADD, WHERE = (cast(Chain, chain_of(TABLE[name])) for name in ("add", "where"))
ALL = slice(None)
FEW = 512  # elements, which NumPy has moved by several indices before a job for them is prepared
SPARSE = 256  # where fewer than one element in so many takes a term, widening them all is slower than NumPy's `add.at`
WIDENED_AT_ONCE = 1 << 18  # elements, whose float32 copy stays in the level 2 caches
MOST_PARTS = 8  # in which a 16-bit destination is widened: their copy then takes a quarter of its own memory


def contiguous_copy(array: Array) -> Job | None:
    return COPY(array, out=np.empty(array.shape, array.dtype))


def triangle(x: Array, diagonal: int, lower: bool) -> Job | None:
    out = np.empty(x.shape, x.dtype)
    if x.flags.c_contiguous:
        return masks.triangle(x, diagonal, lower, out)
    return in_turn(COPY(x, out=out), masks.triangle(out, diagonal, lower, out))


def argwhere(x: Array) -> Array | None:
    mask = x if x.dtype.kind == "b" or not x.ndim else CPU.elementwise(TABLE["ne"])(x, 0)
    return masks.argwhere(mask if mask.flags.c_contiguous else CPU.contiguous_copy(mask))


def scatter(
    x: Array, axis: int, index: Array, values: Array, wraps: bool, slices: bool, adds: bool, is_new: bool = False
) -> Job | None:
    job = indexed.scatter(x, axis, index, values, wraps, slices, adds, is_new)
    if job is not None or not (adds and is_half(x.dtype) and values.dtype == x.dtype and values.size):
        return job
    values = views.expand(values, (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]) if slices else index.shape)
    if values is None or np.may_share_memory(x, values) or np.may_share_memory(x, index):
        return None
    if not slices and index.shape[axis] == 1:  # no two terms meet
        if (fetching := indexed.gather(x, axis, index, wraps)) is None:
            return None
        sums: Array = fetching.result
        storing = indexed.scatter(x, axis, index, sums, wraps, False, False, is_new=True)
        return in_turn(fetching, ADD(sums, values, out=sums), storing)
    if SPARSE * values.size < x.size or COPY(x, out=x) is None:  # a copy declines an `x` that overlaps itself
        return None
    adding = _added_in_float32(x, axis, index, values, wraps, slices)
    return adding if is_new else in_turn(indexed.checking(x, axis, index, wraps), adding)


def _added_in_float32(x: Array, axis: int, index: Array, values: Array, wraps: bool, slices: bool) -> Job | None:
    """Widen, add and narrow, in parts along another axis, which all use the same two buffers."""
    cut = int(axis == 0) % x.ndim
    values_cut = cut + index.ndim - 1 if slices and cut > axis else cut
    parts = [(x, index, values)]
    if cut != axis and x.size + values.size > WIDENED_AT_ONCE:
        extent = values.shape[values_cut]
        step = -(-extent // min(MOST_PARTS, (x.size + values.size) // WIDENED_AT_ONCE))
        spans = [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        parts = [
            (x[along(cut, span)], index if slices else index[along(cut, span)], values[along(values_cut, span)])
            for span in spans
        ]
    buffers, jobs = [np.empty_like(parts[0][i], FLOAT32) for i in (0, 2)], []
    for part, places, terms in parts:
        corners: list[Any] = [(*map(slice, like.shape), ...) for like in (part, terms)]  # `...` keeps 0-d an array
        sums, wide = (buffer[corner] for buffer, corner in zip(buffers, corners))
        adding = indexed.scatter(sums, axis, places, wide, wraps, slices, True, is_new=True)
        jobs += [COPY(part, out=sums), COPY(terms, out=wide), adding, COPY(sums, out=part)]
    return in_turn(*jobs)


class OneIndex(NamedTuple):
    """An advanced index, restated as one integer index along one axis of a view."""

    view: Array
    axis: int
    positions: Array
    locating: Job | None = None  # fills in the positions, where they combine several indices

    def before(self, job: Job | None) -> Job | None:
        return job if self.locating is None else self.locating.then(job)


def _by_axis(x: Array, indices: tuple[Any, ...]) -> dict[int, Array] | None:
    """The arrays in an index, by the first axis that each applies to. None if the rest is not just whole axes."""
    found, axis = {}, 0
    for place, item in enumerate(indices):
        if type(item) is np.ndarray and item.ndim:
            found[axis], width = item, item.ndim if item.dtype.kind == "b" else 1
            if item.dtype.kind == "b" and item.shape != x.shape[axis : axis + width]:
                return None
        elif item is ... and not any(later is ... for later in indices[place + 1 :]):
            later = [n.ndim if type(n) is np.ndarray and n.dtype.kind == "b" else 1 for n in indices[place + 1 :]]
            width = x.ndim - axis - sum(later)
        elif type(item) is slice and item == ALL:
            width = 1
        else:
            return None
        if width < 0 or (axis := axis + width) > x.ndim:
            return None
    return found


def _as_one_index(x: Array, indices: tuple[Any, ...], by_axis: dict[int, Array]) -> OneIndex | None:
    (first, item), *others = by_axis.items()
    if not others and item.dtype.kind != "b":
        return OneIndex(x, first, item)
    if not others:
        merged = views.view(x, (*x.shape[:first], item.size, *x.shape[first + item.ndim :]))
        if merged is not None:
            flat = (item if item.flags.c_contiguous else CPU.contiguous_copy(item)).reshape(-1)
            return OneIndex(merged, first, cast(Array, masks.argwhere(flat, compact=True))[:, 0])
    integers: dict[int, Array] = {}
    for axis, item in by_axis.items():
        integers.update(enumerate(CPU.argwhere(item).T if item.dtype.kind == "b" else [item], axis))
    try:
        shape = np.broadcast(*integers.values()).shape
    except ValueError:
        return None
    # The view has one axis in place of those indexed, which steps through all the memory that they span.
    places = [place for place, item in enumerate(indices) if type(item) is np.ndarray]
    axis = first if places[-1] - places[0] < len(places) else 0  # indices that are apart put their axes first
    unit = math.gcd(*[x.strides[d] for d in integers if x.shape[d] > 1]) or x.itemsize
    span = 1 + sum([(x.shape[d] - 1) * x.strides[d] for d in integers]) // unit
    kept = [(x.shape[d], x.strides[d]) for d in range(x.ndim) if d not in integers]
    view = views.strided(x, *zip(*kept[:axis], (span, unit), *kept[axis:]))
    positions = np.empty(shape, np.int32 if span < 2**31 else np.int64)
    locating = indexed.locate(x, integers, unit, positions)
    return None if view is None or locating is None else OneIndex(view, axis, positions, locating)


def _is_small(x: Array, indices: tuple[Any, ...]) -> bool:
    """Whether few elements are picked, as far as that shows at a glance."""
    most = 1
    for item in indices:
        if type(item) is np.ndarray and item.itemsize > 1:  # a mask picks no element twice
            most *= item.size
    return most * x.size <= FEW or (
        len(indices) == x.ndim and all(type(n) is np.ndarray and n.ndim == 1 and n.size <= FEW for n in indices)
    )


def pick(x: Array, *indices: Any) -> Job | None:
    by_axis = None if _is_small(x, indices) else _by_axis(x, indices)
    one = by_axis and _as_one_index(x, indices, by_axis)
    return one.before(indexed.take(one.view, one.axis, one.positions, True)) if one else None


def put(x: Array, values: Array, indices: tuple[Any, ...], adds: bool) -> Job | None:
    by_axis = None if _is_small(x, indices) or type(values) is not np.ndarray else _by_axis(x, indices)
    if not by_axis or not x.flags.writeable:
        return None
    (axis, mask), *others = by_axis.items()
    if mask.dtype.kind == "b" and not (others or adds or values.ndim) and is_real_float(x.dtype):
        mask = mask[(..., *[None] * (x.ndim - axis - mask.ndim))]
        return WHERE(mask, values, x, out=x)
    one = _as_one_index(x, indices, by_axis)
    if one and adds and is_half(x.dtype) and one.view.size > x.size:
        return None  # widening the view would rewrite the memory between the elements of `x`
    is_checked = mask.dtype.kind == "b" or bool(others)  # the positions are then our own
    return one and one.before(scatter(one.view, one.axis, one.positions, values, True, True, adds, is_checked))


def scatter_add(destination: Array, index: Any, values: Array) -> Job | None:
    return put(destination, values, index if type(index) is tuple else (index,), True)


address, strided, reshape, view, expand = views.address, views.strided, views.view, views.view, views.expand
diagonal, unfold, split, unbind = views.diagonal, views.unfold, views.split, views.unbind
concatenate, stack = assembling.concatenate, assembling.stack
pad, flip, splice = assembling.pad, assembling.flip, assembling.splice
take, gather, repeated_indices = indexed.take, indexed.gather, masks.repeated_indices
scatter_reduce = indexed.scatter_reduce
