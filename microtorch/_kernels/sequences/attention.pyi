from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job

def attend(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    mask: np.ndarray | None,
    seeds: np.ndarray | None,
    options: Any,
) -> Job | None: ...
def attend_backward(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    mask: np.ndarray | None,
    seeds: np.ndarray | None,
    options: Any,
    result: np.ndarray,
    statistics: np.ndarray,
    grad: np.ndarray,
    for_mask: bool,
) -> Job | None: ...
