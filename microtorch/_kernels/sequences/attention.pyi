import numpy as np

Arrays = tuple[np.ndarray | None, ...]

def supports(*arrays: np.ndarray) -> bool: ...
def attend(arrays: Arrays, causal: bool, scale: float, dropout: float) -> None: ...
def differentiate(
    arrays: Arrays,
    causal: bool,
    scale: float,
    dropout: float,
    grad: np.ndarray,
    query_grad: np.ndarray,
    key_grads: np.ndarray,
    value_grads: np.ndarray,
) -> None: ...
