import numpy as np

from microtorch._kernels.jobs import Job

def normalize_lines(
    x: np.ndarray, weight: np.ndarray | None, bias: np.ndarray | None, eps: float, centred: bool
) -> Job | None: ...
def normalize_lines_backward(
    grad: np.ndarray, x: np.ndarray, weight: np.ndarray | None, eps: float, centred: bool
) -> Job | None: ...
def pool(variance: np.ndarray, mean: np.ndarray, rest: np.ndarray, planes: int) -> Job | None: ...
def coefficients(
    variance: np.ndarray,
    mean: np.ndarray,
    rest: np.ndarray | None,
    weight: np.ndarray | None,
    bias: np.ndarray | None,
    shape: tuple[int, ...],
    planes: int,
    eps: float,
) -> Job | None: ...
def slopes(
    sums: np.ndarray,
    products: np.ndarray,
    factor: np.ndarray,
    scale: np.ndarray,
    rest: np.ndarray,
    planes: int,
    count: float,
) -> Job | None: ...
