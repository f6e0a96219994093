import numpy as np

from microtorch._kernels.jobs import Job

def convolve(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, geometry: tuple[object, ...]
) -> Job | None: ...
def convolve_transposed(
    grad: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, geometry: tuple[object, ...]
) -> Job | None: ...
def convolve_weight(x: np.ndarray, grad: np.ndarray, geometry: tuple[object, ...]) -> Job | None: ...
