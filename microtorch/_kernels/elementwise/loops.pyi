from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job, Preparer

class UfuncLoop(Preparer):
    def __init__(self, function: np.ufunc, cost: int) -> None: ...

def where(condition: Any, yes: Any, no: Any, out: np.ndarray | None = None) -> Job | None: ...
