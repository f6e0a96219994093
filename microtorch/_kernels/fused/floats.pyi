from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job

def multiply(a: np.ndarray, b: np.ndarray, finish: Any) -> Job | None: ...

class FloatPanels:
    def __init__(self, weights: np.ndarray, in_pairs: bool) -> None: ...
    def multiply(self, a: np.ndarray, finish: Any) -> Job | None: ...
