"""Semiring contractions and factored operands on the blocked driver."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from microtorch._kernels.products import semirings
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.semirings import REUSED, Factor, Factored, count_terms
from microtorch.backends.cpu import CPU
from microtorch.backends.reference import Backend

MOST_WINNING_TERMS = 2**31 - 1  # a tile counts them in lanes as wide as float32


def _reduce_terms(semiring: str, a: Array, b: Array, out: Array, winners: Array) -> tuple[()]:
    terms = count_terms(a, b)
    if a.shape == b.shape or (winners is not None and terms > MOST_WINNING_TERMS * out.size):
        Backend._reduce_terms(CPU, semiring, a, b, out, winners)  # with no rows or columns, a tile would be one lane
        return ()
    worth_checking = winners is None and semiring != "log" and terms >= REUSED * max(a.size, b.size)
    semirings.contract(semiring, a, b, out, winners, worth_checking and _is_tame(semiring, a, b))
    return ()


def packs_factors(dtype: np.dtype, factors: Sequence[Factor]) -> bool:
    return dtype in (np.float32, np.float64) and all(f.array.ndim <= semirings.MOST_RANK for f in factors)


def contract_factored(semiring: str, a: Array, b: Array, out: Array, winners: Array = None) -> tuple[()]:
    if winners is not None and count_terms(a, b) > MOST_WINNING_TERMS * out.size:
        raise NotImplementedError(f"cannot find a winner among more than {MOST_WINNING_TERMS} resolved terms")
    a, b = (
        Factored(x.shape, [_readable(f, out.dtype) for f in x.factors]) if isinstance(x, Factored) else x
        for x in (a, b)
    )
    semirings.contract(semiring, a, b, out, winners)
    return ()


def _is_tame(semiring: str, *operands: Array) -> bool:
    """Whether no term can be NaN: there is none in the operands, nor any infinity but the semiring's zero."""
    return all(x.min() > -math.inf if semiring == "min_plus" else x.max() < math.inf for x in operands)


def _readable(factor: Factor, dtype: np.dtype) -> tuple:
    array, indices, clamps = factor
    if array.itemsize <= 2:
        return array, _values_of(array.dtype, dtype), indices, clamps
    return array.astype(dtype, copy=False), None, indices, clamps


@cache
def _values_of(stored: np.dtype, dtype: np.dtype) -> np.ndarray:
    """What each bit pattern of a narrow dtype stands for."""
    return np.arange(256**stored.itemsize, dtype=f"u{stored.itemsize}").view(stored).astype(dtype)
