"""Viewing, joining, gathering and scattering in reference form."""

import itertools
from collections.abc import Sequence
from typing import Any

from microtorch.backends.common.arrays import Array, Shape, along, widen
from microtorch.backends.common.moving import Runs
from microtorch.backends.reference.base import Arrays


def _slice_of(start: int, count: int, step: int) -> slice:
    """The slices that a run reads, each once."""
    stop = start + (count * step if step else min(count, 1))
    return slice(start, stop if stop >= 0 else None, step or 1)


class Moving(Arrays):
    def view(self, x: Array, shape: Shape) -> Array:
        view = self.reshape(x, shape)
        if view is None:
            strides = tuple(stride // x.itemsize for stride in x.strides)
            raise ValueError(f"strides {strides} allow no view of shape {shape}; use reshape(), which copies")
        return view

    def expand(self, x: Array, shape: Shape) -> Array:
        extra = len(shape) - x.ndim
        if extra < 0 or min(shape, default=0) < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[extra:])):
            raise ValueError(f"cannot expand to {shape}")
        strides = [stride if n == m else 0 for n, m, stride in zip(x.shape, shape[extra:], x.strides)]
        return self.strided(x, shape, [0] * extra + strides)

    def diagonal(self, x: Array, offset: int, i: int, j: int) -> Array:
        matrices = self.xp.moveaxis(x, (i, j), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
        shape, strides = matrices.shape, matrices.strides
        return self.strided(matrices, (*shape[:-2], min(shape[-2:])), (*strides[:-2], sum(strides[-2:])))

    def unfold(self, x: Array, axis: int, size: int, step: int) -> Array:
        shape, strides = [*x.shape, size], [*x.strides, x.strides[axis]]
        shape[axis] = (x.shape[axis] - size) // step + 1
        strides[axis] *= step if shape[axis] > 1 else 1
        return self.strided(x, shape, strides)

    def split(self, x: Array, axis: int, sizes: Shape) -> tuple[Array, ...]:
        return tuple([x[along(axis, slice(end - n, end))] for n, end in zip(sizes, itertools.accumulate(sizes))])

    def unbind(self, x: Array, axis: int) -> tuple[Array, ...]:
        return tuple([x[(*along(axis, i), ...)] for i in range(x.shape[axis])])

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        """Join arrays of one dtype into a contiguous one."""
        shape = list(parts[0].shape)
        shape[axis] = sum(part.shape[axis] for part in parts)
        return self.xp.concatenate(parts, axis, out=self.xp.empty(shape, parts[0].dtype))

    def stack(self, axis: int, *parts: Array) -> Array:
        return self.concatenate([part[along(axis, None)] for part in parts], axis)

    def pad(self, x: Array, shape: Shape, corner: Shape, value: Array = None) -> Array:
        """An array of this shape, with `x` from that corner on, and around it `value`, or else zeros."""
        whole = self.xp.zeros(shape, x.dtype)
        if value is not None:
            self.assign(whole, value)
        self.assign(whole[(*[slice(start, start + n) for start, n in zip(corner, x.shape)], ...)], x)
        return whole

    def flip(self, x: Array, axes: Shape) -> Array:
        return self.contiguous_copy(x[(*(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)), ...)])

    def splice(self, x: Array, runs: Runs) -> Array:
        """A new array that has these runs of the slices of `x`."""
        for axis, listed in enumerate(runs):
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            parts = [self.expand(x[along(axis, _slice_of(*run))], (*before, run[1], *after)) for run in listed]
            x = parts[0] if len(parts) == 1 else self.concatenate(parts, axis)
        return x if runs and len(runs[-1]) > 1 else self.contiguous_copy(x)

    def triangle(self, x: Array, diagonal: int, lower: bool) -> Array:
        if x.ndim < 2:
            raise ValueError("expected at least 2 dimensions")
        if not x.size:
            return x.copy()
        rows, columns = x.shape[-2:]
        below = self.xp.tri(rows, columns, min(max(diagonal if lower else diagonal - 1, -rows), columns), bool)
        zero = False if x.dtype.kind == "b" else 0
        return self.where(below, x, zero) if lower else self.where(below, zero, x)

    def argwhere(self, x: Array) -> Array:
        """A row of coordinates for each element that is not zero."""
        return self.xp.ascontiguousarray(self.xp.argwhere(widen(x)))

    def repeated_indices(self, counts: Array) -> Array:
        """Each index of a vector, as often as its count says."""
        ends = self.xp.cumsum(counts)
        if counts.size and counts.min() < 0:
            raise ValueError(f"repeats must not be negative, got {counts.min()}")
        return self.xp.searchsorted(ends, self.xp.arange(int(ends[-1]) if ends.size else 0), "right")

    def check_indices(self, index: Array, size: int, wraps: bool = False) -> None:
        """With `wraps`, a negative index counts from the end. CuPy checks nothing by itself."""
        if index.size:
            for extreme in (int(index.min()), int(index.max())):
                if not (-size if wraps else 0) <= extreme < size:
                    raise IndexError(f"index {extreme} is out of bounds for a dimension of size {size}")

    def checked(self, x: Array, indices: tuple[object, ...]) -> tuple[object, ...]:
        """An advanced index into `x`, once its bounds are checked. NumPy checks as it indexes, where CuPy wraps."""
        return indices

    def take(self, x: Array, axis: int, index: Array, wraps: bool = False) -> Array:
        """The slices of `x` that `index` names. Its axes take the place of `axis`."""
        self.check_indices(index, x.shape[axis], wraps)
        slices = self.xp.ascontiguousarray(x[along(axis, index.reshape(-1))])
        return slices.reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))

    def gather(self, x: Array, axis: int, index: Array, wraps: bool = False) -> Array:
        """For each element of `index`, the one of `x` in the same place but for that position along `axis`."""
        return self.xp.ascontiguousarray(x[self._places(x, axis, index, wraps)])

    def scatter(
        self,
        x: Array,
        axis: int,
        index: Array,
        values: Array,
        wraps: bool,
        slices: bool,
        adds: bool,
        is_new: bool = False,
    ) -> None:
        """Assign or add `values` to what `take`, with `slices`, or else `gather`, would read.

        A bad index changes nothing, unless `x` `is_new`, and so is dropped with the error.
        """
        index, values = self.apart(index, x), self.apart(values, x)
        if slices:
            self.check_indices(index, x.shape[axis], wraps)
        places = along(axis, index) if slices else self._places(x, axis, index, wraps)
        if adds:
            self.scatter_add(x, places, values)
        else:
            self.assign_at(x, places, values)

    def scatter_reduce(self, x: Array, axis: int, index: Array, values: Array, how: str) -> None:
        """Let the elements of a new array `x` that `gather` would read meet `values` in the ufunc named `how`."""
        getattr(self.xp, how).at(x, self._places(x, axis, index, False), values)

    def pick(self, x: Array, *indices: Any) -> Array:
        """`x[indices]`, where some are arrays of integers or masks."""
        return x[self.checked(x, indices)]

    def put(self, x: Array, values: Array, indices: tuple[Any, ...], adds: bool) -> None:
        """Assign or add `values` to what `pick` would read."""
        # NumPy allows for overlap with every index but a lone mask.
        if len(indices) == 1 and hasattr(indices[0], "dtype") and indices[0].dtype.kind == "b":
            values, indices = self.apart(values, x), (self.apart(indices[0], x),)
        if adds:
            self.scatter_add(x, self.checked(x, indices), values)
        else:
            self.assign_at(x, self.checked(x, indices), values)

    def assign_at(self, x: Array, places: tuple[Any, ...], values: Array) -> None:
        """Of the values for a repeated place, NumPy keeps the last."""
        x[places] = values

    def _places(self, x: Array, axis: int, index: Array, wraps: bool) -> tuple[Array, ...]:
        size = x.shape[axis]
        return self.places(self.xp.where(index < 0, index + size, index) if wraps else index, axis, size)

    def places(self, index: Array, axis: int, size: int) -> tuple[Array, ...]:
        """The advanced index of each element's own position, but for `index` along `axis`."""
        try:
            self.check_indices(index, size)
        except IndexError as error:
            raise ValueError(error) from None  # where PyTorch raises a RuntimeError
        grid = self.grid(index.shape)
        return (*grid[:axis], index, *grid[axis + 1 :])
