import numpy as np

from microtorch._kernels.jobs import Job

def matmul(
    a: np.ndarray,
    b: np.ndarray,
    trans_a: bool = False,
    trans_b: bool = False,
    batch: tuple[int, ...] | None = None,
    addend: np.ndarray | None = None,
    alpha: complex = 1,
    beta: complex = 1,
) -> Job | None: ...
def contract(
    a: np.ndarray,
    b: np.ndarray,
    out: np.ndarray,
    addend: np.ndarray | None = None,
    alpha: complex = 1,
    beta: complex = 1,
) -> Job | None: ...
def gemm(
    a: np.ndarray,
    b: np.ndarray,
    c: np.ndarray | None,
    alpha: complex,
    beta: complex,
    trans_a: bool,
    trans_b: bool,
    batch: tuple[int, ...] | None,
    /,
    out: np.ndarray | None = None,
) -> Job | None: ...
def emulate_pairs(mode: bool, /) -> None: ...
def has_pairs() -> bool: ...
