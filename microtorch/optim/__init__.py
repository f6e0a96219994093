"""Optimisers, and in `lr_scheduler` the schedules for their rates."""

from microtorch._missing import publish as _publish
from microtorch.optim import lr_scheduler
from microtorch.optim.adam import Adam, AdamW
from microtorch.optim.adaptive import Adadelta, Adagrad, RMSprop
from microtorch.optim.lbfgs import LBFGS
from microtorch.optim.optimizer import Optimizer
from microtorch.optim.sgd import SGD

__all__ = ["LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]

_publish(__name__, lr_scheduler.__name__)
