from typing import Any

import numpy as np

from microtorch._kernels.jobs import Job

def row_numbers(rows: Any) -> Job | None: ...
def row_pointers(rows: np.ndarray, count: int) -> Job | None: ...
def sort_entries(
    coordinates: tuple[np.ndarray, ...], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray | None] | None: ...
