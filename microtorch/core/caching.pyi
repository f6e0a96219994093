from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from microtorch.core.tensor import Tensor

T = TypeVar("T")

def lend(array: Any) -> Any: ...
def borrow(array: np.ndarray) -> np.ndarray: ...

class WeightCache:
    def get(self, key: Any, tensors: Sequence[Tensor | None], make: Callable[[], T]) -> T: ...
