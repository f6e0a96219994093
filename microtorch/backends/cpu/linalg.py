"""Factorisations and solvers by SciPy's LAPACK, which takes matrices by columns. Our threads share out the batch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch._kernels.borrowed import Space, call_each
from microtorch.backends.common.arrays import Array, Shape
from microtorch.backends.cpu import CPU

PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
FOR_COMPLEX = {"orgqr": "ungqr", "syevd": "heevd"}
COLUMNS_A_TASK = 128  # of a right-hand side: enough that reading the matrix again for each task costs little
WORTH_A_LOCK = 100  # nanoseconds of work: on less, threads mostly wait for the lock on OpenBLAS's buffers
UNREAD = Space(4)  # for the status of a routine that cannot fail


def _call(name: str, a: Array, *arguments: Any, batch: Shape | None = None, columns: int = 0) -> None:
    """Run a routine for each matrix of `a`. A dtype among the arguments stands for working space and its length."""
    name = PREFIXES[a.dtype.char] + (FOR_COMPLEX.get(name, name) if a.dtype.kind == "c" else name)
    m, n = a.shape[-2:]
    nanoseconds = m * n * (columns or 32 + min(m, n)) / 16
    if places := [i for i, x in enumerate(arguments) if isinstance(x, np.dtype)]:
        asking, granted = list(arguments), list(arguments)
        wishes = {i: np.zeros((), arguments[i]) for i in reversed(places)}
        for i, wish in wishes.items():
            asking[i : i + 1] = wish, -1  # given this length, a routine only says how much it would like
        call_each(name, (), 0, *asking)
        for i, wish in wishes.items():
            count = int(wish.item().real * (1 + 2**-22)) + 1  # a float32 may have rounded it down
            granted[i : i + 1] = Space(count * wish.itemsize), count
        arguments, nanoseconds = tuple(granted), 300 + 8 * nanoseconds
    elif nanoseconds < WORTH_A_LOCK:
        nanoseconds = 0
    call_each(name, a.shape[:-2] if batch is None else batch, nanoseconds, *arguments)


def _empty(shape: Shape, dtype: np.dtype) -> Array:
    return np.empty((*shape[:-2], shape[-1], shape[-2]), dtype).mT


def _by_columns(a: Array, batch: Shape | None = None) -> Array:
    """A copy for LAPACK to work in."""
    return CPU.copy(a, out=_empty(a.shape if batch is None else batch + a.shape[-2:], a.dtype))


def _lies_by_columns(a: Array) -> bool:
    return a.strides[-2:] == (a.itemsize, a.itemsize * a.shape[-2]) and a.flags.aligned


def _integers(*shape: int) -> Array:
    return np.zeros(shape, np.int32)


def _solved(name: str, b: Array, arguments: Callable[..., tuple[Any, ...]], a: Array, *pivots: Array) -> Array:
    """Solve for groups of columns, so that one matrix can use all our threads.

    `arguments(columns, x, a, *pivots)` gives the routine's, which is to overwrite that many columns at `x`.
    """
    batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = _by_columns(b, batch)
    if not result.size:
        return result
    x = result.mT
    if batch and math.prod(a.shape[:-2]) == 1:  # one matrix serves them all
        x = x.reshape(*[1] * len(batch), -1, x.shape[-1])
    counts = np.minimum(np.arange(x.shape[-2], 0, -COLUMNS_A_TASK, dtype=np.int32), COLUMNS_A_TASK)
    x = x[..., ::COLUMNS_A_TASK, :]  # the first column of each group, so the groups are one more axis of the batch
    aligned = (*[None] * (result.ndim - a.ndim), *[slice(None)] * (a.ndim - 2), None)
    given = arguments(counts[(None,) * len(batch)], x, *[each[aligned] for each in (a, *pivots)])
    _call(name, a, *given, batch=x.shape[:-1], columns=int(counts[0]))
    return result


def cholesky(a: Array) -> tuple[Array, Array]:
    factor, info, n = _by_columns(a), _integers(*a.shape[:-2]), a.shape[-1]
    _call("potrf", a, "L", n, factor, max(n, 1), info)
    if (lost := np.isnan(factor.diagonal(0, -2, -1))).any():  # OpenBLAS does not notice
        info = CPU.first_true(lost | (np.arange(1, n + 1) == info[..., None]))
    return CPU.triangle(factor.mT, 0, False).mT, info


def solve_triangular(a: Array, b: Array, upper: bool, unit: bool) -> Array:
    turned, n, one = _lies_by_columns(a.mT), a.shape[-1], np.ones((), a.dtype)
    a = a.mT if turned else a if _lies_by_columns(a) else _by_columns(a)
    form = "LU"[upper != turned], "NT"[turned], "NU"[unit]
    if b.shape[-1] == 1 and a.shape[:-2] == b.shape[:-2]:  # which spares packing the matrix
        return _solved("trsv", b, lambda _, x, a: (*form, n, a, n, x, 1), a)
    return _solved("trsm", b, lambda k, x, a: ("L", *form, n, k, one, a, n, x, n), a)


def lu_factor(a: Array) -> tuple[Array, Array, Array]:
    *batch, m, n = a.shape
    lu, pivots, info = _by_columns(a), _integers(*batch, min(m, n)), _integers(*batch)
    _call("getrf", a, m, n, lu, max(m, 1), pivots, info)
    return lu, pivots, info


def swap_rows(b: Array, pivots: Array, undo: bool) -> Array | None:
    m, count = b.shape[-2], pivots.shape[-1]
    if not pivots.size or pivots.min() < 1 or pivots.max() > m or count > m:
        return None
    swaps = np.array(pivots, np.int32, order="C")[..., None, :]
    x = _by_columns(b, batch := np.broadcast_shapes(b.shape[:-2], swaps.shape[:-2]))
    _call("laswp", x, b.shape[-1], x, m, 1, count, swaps[(None,) * (len(batch) + 2 - swaps.ndim)], -1 if undo else 1)
    return x


def lu_solve(lu: Array, pivots: Array, b: Array, adjoint: bool) -> Array:
    """The pivots must be as `lu_factor` gave them."""
    n, lu = lu.shape[-1], lu if _lies_by_columns(lu) else _by_columns(lu)
    pivots = np.array(pivots, np.int32, order="C")
    return _solved("getrs", b, lambda k, x, lu, p: ("NC"[adjoint], n, k, lu, n, p, x, n, UNREAD), lu, pivots)


def reflectors(a: Array) -> tuple[Array, Array]:
    *batch, m, n = a.shape
    packed, scales = _by_columns(a), np.empty((*batch, min(m, n)), a.dtype)
    _call("geqrf", a, m, n, packed, max(m, 1), scales, a.dtype, UNREAD)
    return packed, scales


def qr(a: Array, complete: bool) -> tuple[Array, Array]:
    (*batch, m, n), (packed, scales) = a.shape, reflectors(a)
    k = min(m, n)
    q = _empty((*batch, m, m if complete else k), a.dtype)
    CPU.assign(q[..., :k], packed[..., :k])
    _call("orgqr", q, m, q.shape[-1], k, q, max(m, 1), scales, a.dtype, UNREAD)
    return q, CPU.triangle(packed[..., : q.shape[-1], :], 0, False)


def eigh(a: Array, vectors: bool) -> tuple[Array, Array, Array]:
    n, real = a.shape[-1], a.real.dtype
    v, values, info = _by_columns(a), np.empty(a.shape[:-1], real), _integers(*a.shape[:-2])
    spaces = (a.dtype, real, info.dtype) if a.dtype.kind == "c" else (real, info.dtype)
    _call("syevd", a, "NV"[vectors], "L", n, v, max(n, 1), values, *spaces, info)
    return values, v if vectors else None, info


def eig(a: Array, vectors: bool) -> tuple[Array, Array, Array]:
    n, info = a.shape[-1], _integers(*a.shape[:-2])
    values, v = np.empty(a.shape[:-1], a.dtype), _empty(a.shape, a.dtype)
    before, after = ("N", "NV"[vectors], n, _by_columns(a), max(n, 1), values), (UNREAD, 1, v, max(n, 1), a.dtype)
    if a.dtype.kind == "c":
        _call("geev", a, *before, *after, Space(n * a.itemsize), info)
        return values, v if vectors else None, info
    heights = np.empty_like(values)
    _call("geev", a, *before, heights, *after, info)
    if vectors:  # for a pair of conjugates, one column holds the real part of the first's vector and the next the rest
        sign = heights[..., None, :]
        v = np.where(sign > 0, v + 1j * np.roll(v, -1, -1), np.where(sign < 0, np.roll(v, 1, -1) - 1j * v, v))
    return values + 1j * heights, v if vectors else None, info


def svd(a: Array, complete: bool, vectors: bool) -> tuple[Array, Array, Array, Array]:
    *batch, m, n = a.shape
    k, info = min(m, n), _integers(*batch)
    sides = (0, 0) if not vectors else (m, n) if complete else (k, k)
    u, vh = _empty((*batch, m, sides[0]), a.dtype), _empty((*batch, sides[1], n), a.dtype)
    values = np.empty((*batch, k), a.real.dtype)
    reals = [Space(values.itemsize * k * (5 * k + 2 * max(m, n) + 7 if vectors else 7))] * (a.dtype.kind == "c")
    matrices = _by_columns(a), m, values, u, m, vh, max(sides[1], 1)
    _call("gesdd", a, "SA"[complete] if vectors else "N", m, n, *matrices, a.dtype, *reals, Space(32 * k), info)
    return (u, values, vh, info) if vectors else (None, values, None, info)


def ldl_factor(a: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    packed, pivots, info, n = _by_columns(a), _integers(*a.shape[:-1]), _integers(*a.shape[:-2]), a.shape[-1]
    name = "hetrf" if hermitian and a.dtype.kind == "c" else "sytrf"
    _call(name, a, "L", n, packed, max(n, 1), pivots, a.dtype, info)
    return CPU.triangle(packed.mT, 0, False).mT, pivots, info


def ldl_solve(packed: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    n, in_block = packed.shape[-1], pivots < 0
    is_half_done = in_block.cumsum(-1) % 2 == 1  # a block of D has two rows, and both have a negative pivot
    is_outside = (pivots == 0) | (pivots > n) | (pivots < -n)
    if (is_outside | (is_half_done & ~in_block)).any() or is_half_done[..., -1:].any():
        raise ValueError("these are not the pivots of an LDL factorisation")
    name = "hetrs" if hermitian and b.dtype.kind == "c" else "sytrs"
    pivots = np.array(pivots, np.int32, order="C")
    return _solved(name, b, lambda k, x, ld, p: ("L", n, k, ld, n, p, x, n, UNREAD), _by_columns(packed), pivots)
