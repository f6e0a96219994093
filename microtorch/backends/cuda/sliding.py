"""Convolution as cuBLAS's products of windows, and pooling and resizing in one launch, for up to three axes."""

import math
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array, Shape, is_half, narrow
from microtorch.backends.common.sliding import MOST_CACHED, Geometry, Slide, Taps, taps_of
from microtorch.backends.cuda.compiling import FLOAT_TYPES, Kernel, kernel
from microtorch.backends.cuda.launching import blocks_for, float_type
from microtorch.backends.cuda.products import CudaProducts

MOST_WINDOW_ELEMENTS = 1 << 27  # that are copied at once
_COLUMNS, _POOL = "22q2Q", "q" + "3q5Q" * 3 + "2Q"
FIELDS = {"Unfold": _COLUMNS, "Fold": f"{_COLUMNS}Q", "WeighTaps": _POOL, "MaxPool": f"{_POOL}Q", "Unpool": "3q3Q"}


@cache
def sliding_kernel(name: str, dtype: np.dtype) -> Kernel:
    return kernel(f"{name}<{FLOAT_TYPES[dtype.name]}>", FIELDS[name])


def _suits(axes: Sequence[Any], *arrays: Array) -> bool:
    dtype = arrays[0].dtype
    return (
        len(axes) <= 3 and bool(float_type(dtype)) and all(x is None or (x.size and x.dtype == dtype) for x in arrays)
    )


def _batches(samples: int, channels: int, slides: tuple[Slide, ...]) -> Iterator[slice]:
    step = max(MOST_WINDOW_ELEMENTS // (channels * math.prod(s.windows * s.size for s in slides)), 1)
    return (slice(start, start + step) for start in range(0, samples, step))


@lru_cache(maxsize=MOST_CACHED)
def _table(axes: tuple[Slide | Taps, ...], extents: Shape) -> tuple[bytes, list[tuple[int, bool]]]:
    """The arrays of three axes' `Taps`, end to end; and their fields, each with whether it is a place among those."""
    table, fields = b"", []
    for taps in [taps_of(Slide(1, 1), 1)] * (3 - len(axes)) + list(map(taps_of, axes, extents)):
        fields += [(taps.extent, False), (taps.windows, False), (taps.gap, False)]
        for array, dtype in zip((taps.starts, taps.lengths, taps.offsets, taps.weights, taps.divisors), "qqqdd"):
            fields.append((0, False) if array is None else (len(table), True))
            table += b"" if array is None else np.asarray(array, dtype).tobytes()
    return table, fields


class CudaSliding(CudaProducts):
    # A convolution's products have the axes (samples, groups, output channels, input channels and taps, windows).

    def _slide(self, name: str, planes: Array, columns: Array, slides: tuple[Slide, ...], *bias: Array) -> None:
        count = planes.size if name == "Fold" else math.prod(planes.shape[:2]) * columns.shape[-1]
        axes = [(1, Slide(1, 1))] * (3 - len(slides)) + list(zip(planes.shape[2:], slides))
        fields = [value for extent, slide in axes for value in (extent, *slide)]
        steps = columns.strides[0] // columns.itemsize, columns.strides[3] // columns.itemsize
        found, pointers = sliding_kernel(name, planes.dtype), self.pointers(planes, columns, *bias)
        self.run(found, blocks_for(count), count, planes.shape[1], *steps, *fields, *pointers)

    def _columns(self, planes: Array, geometry: Geometry, samples_inside: bool = False) -> Array:
        """Room for the windows. A sum over samples wants those next to the windows, so that the two axes make one."""
        (samples, channels, *_), (_, slides, groups) = planes.shape, geometry
        rows, windows = channels // groups * math.prod(s.size for s in slides), math.prod(s.windows for s in slides)
        if samples_inside:
            return self.xp.ndarray((groups, 1, rows, samples, windows), planes.dtype).transpose(3, 0, 1, 2, 4)
        return self.xp.ndarray((samples, groups, 1, rows, windows), planes.dtype)

    def _unfolded(self, x: Array, geometry: Geometry, samples_inside: bool = False) -> Array:
        columns = self._columns(x, geometry, samples_inside)
        self._slide("Unfold", self.dense(x), columns, geometry.slides)
        return columns

    def convolve(self, x: Array, weight: Array, bias: Array, geometry: Geometry) -> Array:
        _, slides, groups = geometry
        if not _suits(slides, x, weight, bias) or not all(s.windows for s in slides):
            return super().convolve(x, weight, bias, geometry)
        out = self.xp.ndarray((len(x), len(weight), *(s.windows for s in slides)), x.dtype)
        weight, planes = _as_weight(weight, groups), _as_planes(out, groups)
        bias = None if bias is None else bias.reshape(groups, -1, 1, 1)
        for batch in _batches(len(x), x.shape[1], slides):
            self.contract(weight, self._unfolded(x[batch], geometry), planes[batch], bias)
        return out

    def convolve_transposed(self, grad: Array, weight: Array, bias: Array, geometry: Geometry) -> Array:
        extents, slides, groups = geometry
        if not _suits(slides, grad, weight, bias):
            return super().convolve_transposed(grad, weight, bias, geometry)
        out = self.xp.ndarray((len(grad), groups * weight.shape[1], *extents), grad.dtype)
        weight, planes, bias = _as_weight(weight, groups), _as_planes(grad, groups), self.dense(bias)
        for batch in _batches(len(out), out.shape[1], slides):
            shares = self.contract(weight, planes[batch], self._columns(out[batch], geometry))
            self._slide("Fold", out[batch], shares, slides, bias)
        return out

    def convolve_weight(self, x: Array, grad: Array, geometry: Geometry) -> Array:
        _, slides, groups = geometry
        if not _suits(slides, x, grad):
            return super().convolve_weight(x, grad, geometry)
        out = self.xp.ndarray((grad.shape[1], x.shape[1] // groups, *(s.size for s in slides)), x.dtype)
        total, planes = _as_weight(out, groups), _as_planes(grad, groups)
        for batch in _batches(len(x), x.shape[1], slides):
            self.contract(
                planes[batch], self._unfolded(x[batch], geometry, True), total, total if batch.start else None
            )
        return out

    def _pooled(self, name: str, x: Array, axes: tuple[Slide | Taps, ...], *indices: Array) -> Array:
        x, (table, fields) = self.dense(x), _table(axes, x.shape[-len(axes) :])
        out, start = self.xp.ndarray(_pooled_shape(x, axes), x.dtype), self.address(self.stored(table))
        taps = [start + value if is_place else value for value, is_place in fields]
        found = sliding_kernel(name, x.dtype)
        self.run(found, blocks_for(out.size), out.size, *taps, *self.pointers(x, out, *indices))
        return out

    def weigh_taps(self, x: Array, axes: tuple[Taps, ...]) -> Array:
        return self._pooled("WeighTaps", x, axes) if axes and _suits(axes, x) else super().weigh_taps(x, axes)

    def max_pool(self, x: Array, axes: tuple[Slide | Taps, ...], with_indices: bool) -> Array | tuple[Array, Array]:
        if not _suits(axes, x):
            return super().max_pool(x, axes, with_indices)
        indices = self.xp.ndarray(_pooled_shape(x, axes), np.int64) if with_indices else None
        out = self._pooled("MaxPool", x, axes, indices)
        return (out, indices) if with_indices else out

    def unpool(self, values: Array, indices: Array, extents: Shape) -> Array:
        if not _suits((), values) or indices.dtype != np.int64:
            return super().unpool(values, indices, extents)
        self.note_unordered_sum()
        values, indices, rank = self.dense(values), self.dense(indices), len(extents)
        out = self.xp.zeros((*values.shape[:-rank], *extents), FLOAT32 if is_half(values.dtype) else values.dtype)
        sizes = values.size, math.prod(values.shape[-rank:]), math.prod(extents)
        found = sliding_kernel("Unpool", values.dtype)
        self.run(found, blocks_for(values.size), *sizes, *self.pointers(values, indices, out))
        return narrow(out, values)


def _pooled_shape(x: Array, axes: tuple[Slide | Taps, ...]) -> Shape:
    return (*x.shape[: -len(axes)], *[axis.windows for axis in axes])


def _as_weight(array: Array, groups: int) -> Array:
    return array.reshape(groups, len(array) // groups, -1, 1)


def _as_planes(array: Array, groups: int) -> Array:
    return array.reshape(len(array), groups, array.shape[1] // groups, 1, -1)
