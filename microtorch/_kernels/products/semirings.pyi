from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job

def contract(
    semiring: str, a: Any, b: Any, out: np.ndarray, winners: np.ndarray | None = None, checks: bool = False
) -> Job: ...
