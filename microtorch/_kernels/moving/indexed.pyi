import numpy as np

from microtorch._kernels.jobs import Job

def checking(whole: np.ndarray, axis: int, index: np.ndarray, wraps: bool) -> Job | None: ...
def take(x: np.ndarray, axis: int, index: np.ndarray, wraps: bool = False) -> Job | None: ...
def gather(x: np.ndarray, axis: int, index: np.ndarray, wraps: bool = False) -> Job | None: ...
def scatter(
    whole: np.ndarray,
    axis: int,
    index: np.ndarray,
    values: np.ndarray,
    wraps: bool,
    slices: bool,
    adds: bool,
    is_new: bool = False,
) -> Job | None: ...
def locate(x: np.ndarray, indices: dict[int, np.ndarray], unit: int, out: np.ndarray) -> Job | None: ...
