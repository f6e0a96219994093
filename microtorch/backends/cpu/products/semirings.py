"""Semiring contractions and factored operands on the blocked driver."""

from functools import cache
from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job
from microtorch._kernels.products import semirings
from microtorch.backends.common.arrays import Array
from microtorch.backends.common.semirings import REUSED, Factored, count_terms

MOST_WINNING_TERMS = 2**31 - 1  # a tile counts them in lanes as wide as float32


def _reduce_terms(semiring: str, a: Array, b: Array, out: Array, winners: Array) -> Job | None:
    terms = count_terms(a, b)
    if a.shape == b.shape or (winners is not None and terms > MOST_WINNING_TERMS * out.size):
        return None  # with no rows or columns, a tile would be one lane
    return semirings.contract(semiring, a, b, out, winners, checks=terms >= REUSED * max(a.size, b.size))


def contract_factored(semiring: str, a: Array, b: Array, out: Array, winners: Array = None) -> Job | Array:
    if winners is not None and count_terms(a, b) > MOST_WINNING_TERMS * out.size:
        raise NotImplementedError(f"cannot find a winner among more than {MOST_WINNING_TERMS} resolved terms")
    readable = [_readable(x, out.dtype) if isinstance(x, Factored) else x for x in (a, b)]
    job = semirings.contract(semiring, readable[0], readable[1], out, winners)
    # A job that reads converted copies could not be run again on new values.
    pairs = [zip(x.factors, y.factors) for x, y in zip((a, b), readable) if isinstance(x, Factored)]
    return job if all(given[0] is read[0] for each in pairs for given, read in each) else job.run()


def _readable(x: Factored, dtype: np.dtype) -> Factored:
    def factor(array: Array, *how: Any) -> tuple:
        if array.itemsize <= 2 and not x.is_affine:
            return array, _values_of(array.dtype, dtype), *how
        return array.astype(np.float64 if x.is_affine else dtype, copy=False), None, *how

    return x._replace(factors=[factor(*each) for each in x.factors])


@cache
def _values_of(stored: np.dtype, dtype: np.dtype) -> np.ndarray:
    """What each bit pattern of a narrow dtype stands for."""
    return np.arange(256**stored.itemsize, dtype=f"u{stored.itemsize}").view(stored).astype(dtype)
