import numpy as np

Arrays = tuple[np.ndarray | None, ...]

def supports(weight: np.ndarray) -> bool: ...
def forward(
    mode: str, steps: np.ndarray, weight: np.ndarray, bias: np.ndarray, trace: Arrays, state: Arrays, output: np.ndarray
) -> None: ...
def backward(
    mode: str,
    steps: np.ndarray,
    weight: np.ndarray,
    trace: Arrays,
    state: Arrays,
    grad: np.ndarray,
    slopes: np.ndarray,
    hidden_slopes: np.ndarray,
) -> None: ...
