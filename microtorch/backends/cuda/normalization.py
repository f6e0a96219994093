"""Layer, RMS, group and batch normalisation. float64 keeps its reference form, which has no wider type to add up in."""

from functools import cache, lru_cache
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import FLOAT32, Array
from microtorch.backends.common.reducing import Grouping
from microtorch.backends.cuda.compiling import FLOAT_TYPES, Kernel, kernel
from microtorch.backends.cuda.launching import splits_for, stored_as, team
from microtorch.backends.cuda.reducing import FLOAT64, CudaReductions

Dealing = tuple[int, int]  # as in normalization.cu
FIELDS = {"Normalize": "dq2Q2qQ2q4Q", "NormalizeBackward": "dq2Q2q3Q", "AffineBackward": "5Q"}


@cache
def normalizing_kernel(name: str, dtype: np.dtype) -> Kernel:
    return kernel(f"{name}<{FLOAT_TYPES[dtype.name]}>", f"6qQq2q{FIELDS[name]}")


def _dealings(grouping: Grouping) -> tuple[Dealing, Dealing]:
    """Of the elements to the groups that are standardised, and to the weights."""
    samples, groups, planes, run = grouping.shape
    standardized = groups if grouping.across else samples * groups, planes * run
    return standardized, (groups * planes, run) if grouping.by_channel else (run, 1)


@lru_cache(maxsize=4096)
def _plan(count: int, length: int, size: int) -> tuple[int, int, tuple[int, ...]]:
    """For groups of `size` elements: the blocks, the splits, and the leading fields of a `Groups`."""
    members, apart, blocks = team(count, size, length == size or length >= 8)
    splits = splits_for(size, members, blocks)
    return blocks * splits, splits, (count, length, size, splits, members, apart)


class CudaNormalization(CudaReductions):
    def _over_groups(self, name: str, x: Array, dealing: Dealing, *arguments: Any) -> None:
        blocks, splits, fields = _plan(*dealing, x.size // dealing[0])
        found = normalizing_kernel(name, x.dtype)
        parts = self.xp.ndarray((dealing[0], splits, 4), FLOAT64) if splits > 1 else None
        for has_parts in range(1 + (splits > 1)):
            self.run(found, blocks, *fields, *self.pointers(parts), has_parts, *arguments)

    def _affine(self, values: Array) -> tuple[Any, ...]:
        return (0, 0, 0) if values is None else (self.address(values), stored_as(values.dtype), values.itemsize)

    def normalize(self, x: Array, weight: Array, bias: Array, grouping: Grouping) -> tuple[Array, ...]:
        if x.itemsize > 4 or not x.size:
            return super().normalize(x, weight, bias, grouping)
        (x, weight, bias), (groups, weights) = map(self.dense, (x, weight, bias)), _dealings(grouping)
        statistics = [self.xp.ndarray(groups[0], FLOAT32) if grouping.by_channel else None for _ in range(3)]
        out = self.xp.ndarray(x.shape, x.dtype)
        inputs = grouping.eps, grouping.centred, self.address(x), *self._affine(weight), *self._affine(bias)
        self._over_groups("Normalize", x, groups, *weights, *inputs, *self.pointers(out, *statistics))
        return (out, *statistics) if grouping.by_channel else (out,)

    def normalize_backward(
        self, grad: Array, x: Array, weight: Array, grouping: Grouping, *statistics: Array
    ) -> tuple[Array, Array, Array]:
        if x.itemsize > 4 or not x.size or grad.dtype != x.dtype:
            return super().normalize_backward(grad, x, weight, grouping, *statistics)
        (grad, x, weight), (groups, weights) = map(self.dense, (grad, x, weight)), _dealings(grouping)
        out, standards = self.xp.ndarray(x.shape, x.dtype), self.xp.ndarray((groups[0], 2), FLOAT64)
        sums = [self.xp.ndarray(weights[0], FLOAT32) for _ in range(2)]
        inputs = grouping.eps, grouping.centred, self.address(x), *self._affine(weight)
        self._over_groups("NormalizeBackward", x, groups, *weights, *inputs, *self.pointers(grad, out, standards))
        self._over_groups("AffineBackward", x, weights, *groups, *self.pointers(x, grad, standards, *sums))
        return out, *sums
