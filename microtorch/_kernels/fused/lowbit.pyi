from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job

class Records:
    def __init__(
        self,
        codes: np.ndarray,
        form: Any,
        shape: tuple[int, ...],
        packed_axis: int,
        group: int,
        scale: np.ndarray | None,
        zero: np.ndarray | None,
        integers: bool,
        with_sums: bool,
    ) -> None: ...
    def linear(self, a: np.ndarray, bias: np.ndarray | None) -> Job | None: ...
    def multiply_integers(
        self, a: np.ndarray, scale: np.ndarray | None, zero: np.ndarray | None, finish: Any
    ) -> Job | None: ...
    def multiply(self, a: np.ndarray, turned: bool, finish: Any) -> Job | None: ...

def spread_over_bytes(x: np.ndarray) -> Job | None: ...
