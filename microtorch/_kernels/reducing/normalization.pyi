import numpy as np

def forward(
    x: np.ndarray, weight: np.ndarray, bias: np.ndarray, across: bool, centred: bool, eps: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray] | None: ...
def backward(
    grad: np.ndarray, x: np.ndarray, weight: np.ndarray, across: bool, centred: bool, eps: float
) -> tuple[np.ndarray, np.ndarray] | None: ...
