from collections.abc import Callable
from typing import Any

import numpy as np

NAMES: tuple[str, ...]

class Elementwise:
    def __init__(self, name: str, fallback: Callable[..., Any]) -> None: ...
    def __call__(self, *operands: Any, out: np.ndarray | None = None) -> np.ndarray: ...
