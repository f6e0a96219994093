import numpy as np

from microtorch._kernels.jobs import Job

def distances(a: np.ndarray, b: np.ndarray, order: float) -> Job | None: ...
def distances_backward(
    grad: np.ndarray, a: np.ndarray, b: np.ndarray, result: np.ndarray, order: float
) -> Job | None: ...
