"""Optimisers."""

from microtorch.optim.adam import Adam, AdamW
from microtorch.optim.optimizer import Optimizer
from microtorch.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
