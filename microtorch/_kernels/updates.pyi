import numpy as np

Rows = list[list[np.ndarray]]

def sgd(
    rows: Rows, lr: float, momentum: float, dampening: float, weight_decay: float, nesterov: bool, maximize: bool
) -> Rows: ...
def adam(
    rows: Rows, lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, decoupled: bool, maximize: bool
) -> Rows: ...
def rmsprop(
    rows: Rows,
    lr: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    momentum: float,
    centered: bool,
    maximize: bool,
) -> Rows: ...
def adagrad(rows: Rows, lr: float, lr_decay: float, eps: float, weight_decay: float, maximize: bool) -> Rows: ...
def adadelta(rows: Rows, lr: float, rho: float, eps: float, weight_decay: float, maximize: bool) -> Rows: ...
def sum_of_squares(arrays: list[np.ndarray]) -> float | None: ...
