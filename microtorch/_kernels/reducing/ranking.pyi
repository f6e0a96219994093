import numpy as np

MOST_KEPT: int

def top(x: np.ndarray, k: int, largest: bool) -> np.ndarray: ...
