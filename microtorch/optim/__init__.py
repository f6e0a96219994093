"""Optimisers, and in `lr_scheduler` the schedules for their rates."""

from microtorch._missing import point_to_the_table as _point_to_the_table
from microtorch.optim import lr_scheduler
from microtorch.optim.adam import Adam, AdamW
from microtorch.optim.adaptive import Adadelta, Adagrad, RMSprop
from microtorch.optim.lbfgs import LBFGS
from microtorch.optim.optimizer import Optimizer
from microtorch.optim.sgd import SGD

__all__ = ["LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler"]

_point_to_the_table(__name__, lr_scheduler.__name__)
