import numpy as np

Rows = list[list[np.ndarray]]

def sgd(
    rows: Rows, lr: float, momentum: float, dampening: float, weight_decay: float, nesterov: bool, maximize: bool
) -> Rows: ...
def adam(
    rows: Rows, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, decoupled: bool, maximize: bool
) -> Rows: ...
