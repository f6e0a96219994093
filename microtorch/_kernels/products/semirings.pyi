from typing import Any

import numpy as np

MOST_RANK: int

def contract(
    semiring: str, a: Any, b: Any, out: np.ndarray, winners: np.ndarray | None = None, no_nan: bool = False
) -> None: ...
