from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job

def update(name: str, groups: tuple[tuple[tuple[Any, ...], int, int], ...], *arrays: np.ndarray) -> Job | None: ...
