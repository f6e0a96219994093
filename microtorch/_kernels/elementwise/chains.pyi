from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job, Preparer

MOST_INPUTS: int
MOST_PLACES: int

class Chain(Preparer):
    cost: int
    def __init__(
        self,
        arity: int,
        constants: tuple[float, ...],
        calls: list[tuple[str, tuple[int, ...]]],
        is_truth: bool,
        follows_first: bool = True,
    ) -> None: ...
    def sum_of_one(self, x: np.ndarray, axes: tuple[int, ...], keepdims: bool) -> Job | None: ...
    def sum(
        self, operands: tuple[Any, ...], axes: tuple[int, ...], keepdims: bool, divisor: float, dtype: np.dtype | None
    ) -> Job | None: ...
