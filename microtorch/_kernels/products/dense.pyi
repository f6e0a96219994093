from collections.abc import Callable

import numpy as np

def matmul(
    a: np.ndarray,
    b: np.ndarray,
    trans_a: bool = False,
    trans_b: bool = False,
    batch: tuple[int, ...] | None = None,
    addend: np.ndarray | None = None,
    alpha: complex = 1,
    beta: complex = 1,
) -> np.ndarray | None: ...
def contract(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    addend: np.ndarray | None = None,
    alpha: complex = 1,
    beta: complex = 1,
) -> np.ndarray | None: ...
def in_front_of(fallback: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]: ...
