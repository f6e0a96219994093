"""From shapes and strides to cuBLAS: any sum of products becomes one strided, batched call.

Each axis joins one of the call's four: rows, columns, the sum, or the batch. Axes can share one only where their
strides line up, so the planner tries the orders in which the arrays store them, and copies as little as it can.
A gradient over broadcast axes puts those in the sum, and so needs no batch-sized temporary. Strides count elements.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from microtorch.backends.common.arrays import Shape, contiguous_strides

A, B, C = range(3)
LARGEST_INT = 2**31 - 1
Strided = tuple[Shape, Shape]  # a shape, and strides in bytes


class BlasAxis(NamedTuple):
    size: int
    strides: tuple[int | None, ...]  # in A, B and C; None where that array lacks the axis


class BlasCall(NamedTuple):
    """The arguments of cublasGemmStridedBatchedEx, whose matrices are column-major. With `swapped`, B goes first."""

    swapped: bool
    trans_a: bool
    trans_b: bool
    m: int
    n: int
    k: int
    lda: int
    ldb: int
    ldc: int
    stride_a: int
    stride_b: int
    stride_c: int
    batch: int


class BlasPlan(NamedTuple):
    call: BlasCall | None  # None where there is nothing to add up
    # For each of A, B and C that cuBLAS cannot address, a view of it. The call uses a contiguous copy of that view.
    copies: tuple[Strided | None, ...]


class _Matrices(NamedTuple):
    """One array as a batch of matrices."""

    row_major: bool
    leading: int
    stride: int
    copied: Sequence[BlasAxis] | None = None


def broadcast_strides(shape: Shape, strides: Shape, rank: int) -> Shape:
    return (0,) * (rank - len(shape)) + tuple(0 if n == 1 else stride for n, stride in zip(shape, strides))


def _size(axes: Sequence[BlasAxis]) -> int:
    return math.prod(axis.size for axis in axes)


def _merged(axes: Sequence[BlasAxis], array: int) -> int | None:
    """The stride of the one axis that these make, outermost first, if they make one."""
    steps = [axis.strides[array] or 0 for axis in axes]
    lined_up = all(outer == inner * axis.size for outer, inner, axis in zip(steps, steps[1:], axes[1:]))
    return (steps[-1] if steps else 0) if lined_up else None


def _matrices(array: int, batch: list[BlasAxis], rows: list[BlasAxis], columns: list[BlasAxis]) -> _Matrices:
    height, width = _size(rows), _size(columns)
    stride, down, across = (_merged(axes, array) for axes in (batch, rows, columns))
    if stride is not None and stride >= 0 and down is not None and across is not None:
        for row_major, length, count, step, leading in (
            (True, width, height, across, down),
            (False, height, width, down, across),
        ):
            leading = leading if count > 1 else length
            # cuBLAS promises nothing for results that interleave.
            apart = array != C or not batch or stride >= leading * count
            if (step == 1 or length == 1) and length <= leading <= LARGEST_INT and apart:
                return _Matrices(row_major, leading, stride)
    if stride == 0 and array != C:
        return _Matrices(True, width, 0, rows + columns)
    return _Matrices(True, width, height * width, batch + rows + columns)


def _orders(axes: list[BlasAxis], *arrays: int) -> list[list[BlasAxis]]:
    orders = (tuple(sorted(axes, key=lambda axis: -abs(axis.strides[array] or 0))) for array in arrays)
    return [list(order) for order in dict.fromkeys(orders)]


def _groupings(axes: Sequence[BlasAxis]) -> Iterator[tuple[list[BlasAxis], ...]]:
    """Ways to sort the axes into batch, rows, columns and sum. Outer rows and columns may count as batch."""
    shared, rows, columns, summed = (list[BlasAxis]() for _ in range(4))
    for axis in axes:
        in_a, in_b, in_c = (stride is not None for stride in axis.strides)
        (summed if not in_c else shared if in_a == in_b else rows if in_a else columns).append(axis)
    for m, n, k in product(_orders(rows, C, A), _orders(columns, C, B), _orders(summed, A, B)):
        # The innermost axis stays, or a matrix product would become many vector products.
        for i, j in product(range(max(len(m), 1)), range(max(len(n), 1))):
            for batch in _orders(shared + m[:i] + n[:j], C, A, B):
                yield batch, m[i:], n[j:], k


def _plan(axes: Sequence[BlasAxis], itemsize: int) -> BlasPlan:
    axes = [axis for axis in axes if axis.size != 1]
    if not _size(axes):
        return BlasPlan(None, (None, None, None))
    options = []
    for batch, m, n, k in _groupings(axes):
        arrays = _matrices(A, batch, m, k), _matrices(B, batch, k, n), _matrices(C, batch, m, n)
        cost = sum(_size(x.copied) for x in arrays if x.copied is not None)
        options.append(((cost, _size(batch)), arrays, _size(m), _size(n), _size(k)))
    (_, count), (a, b, c), height, width, depth = min(options, key=lambda option: option[0])
    copies = tuple(
        None
        if x.copied is None
        else (tuple(axis.size for axis in x.copied), tuple(itemsize * (axis.strides[i] or 0) for axis in x.copied))
        for i, x in enumerate((a, b, c))
    )
    if c.row_major:  # which cuBLAS sees as its transpose, B'A'
        a, b, height, width = b, a, width, height
    flags = c.row_major, a.row_major != c.row_major, b.row_major != c.row_major
    call = BlasCall(*flags, height, width, depth, a.leading, b.leading, c.leading, a.stride, b.stride, c.stride, count)
    return BlasPlan(call, copies)


def _broadcast_axes(itemsize: int, *arrays: Strided) -> list[BlasAxis]:
    rank = max(len(shape) for shape, _ in arrays)
    shapes = [(1,) * (rank - len(shape)) + shape for shape, _ in arrays]
    axes = []
    for place, (sizes, steps) in enumerate(zip(zip(*shapes), zip(*(broadcast_strides(*x, rank) for x in arrays)))):
        if len(found := set(sizes) - {1}) > 1:
            raise ValueError(
                f"sizes {' and '.join(map(str, sorted(found)))} do not broadcast at dimension {place - rank}"
            )
        strides = tuple(None if n == 1 else step // itemsize for n, step in zip(sizes, steps))
        axes.append(BlasAxis(max(found, default=1), strides))
    return axes


@lru_cache(maxsize=4096)
def plan_contraction(itemsize: int, a: Strided, b: Strided, out: Strided) -> BlasPlan:
    """The plan for `a * b`, summed over the axes where `out` has size 1."""
    return _plan(_broadcast_axes(itemsize, a, b, out), itemsize)


@lru_cache(maxsize=4096)
def plan_matmul(
    itemsize: int, a: Strided, b: Strided, trans_a: bool, trans_b: bool, batch: Shape | None
) -> tuple[Shape, BlasPlan]:
    """The shape of a contiguous result for `Backend.matmul`, and the plan."""
    if len(a[0]) < 2 or len(b[0]) < 2:
        raise ValueError("expected matrices")
    (m, a_down), (k, a_across) = list(zip(*a))[-2:][:: -1 if trans_a else 1]
    (inner, b_down), (n, b_across) = list(zip(*b))[-2:][:: -1 if trans_b else 1]
    if k != inner:
        raise ValueError(f"the inner sizes differ, {k} and {inner}")
    if batch is None:
        batch = tuple(axis.size for axis in _broadcast_axes(itemsize, (a[0][:-2], a[1][:-2]), (b[0][:-2], b[1][:-2])))
    shape = (*batch, m, n)
    left = (*a[0][:-2], m, 1, k), (*a[1][:-2], a_down, 0, a_across)
    right = (*b[0][:-2], 1, n, k), (*b[1][:-2], 0, b_across, b_down)
    return shape, plan_contraction(itemsize, left, right, ((*shape, 1), contiguous_strides((*shape, 1), itemsize)))
