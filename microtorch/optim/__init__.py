"""Optimisers, and in `lr_scheduler` the schedules for their rates."""

from microtorch._missing import publish as _publish
from microtorch.optim import lr_scheduler, swa_utils
from microtorch.optim.adam import Adam, AdamW
from microtorch.optim.adam_variants import Adamax, NAdam, RAdam, SparseAdam
from microtorch.optim.adaptive import Adadelta, Adagrad, RMSprop
from microtorch.optim.classical import ASGD, Rprop
from microtorch.optim.lbfgs import LBFGS
from microtorch.optim.matrices import Adafactor, Muon
from microtorch.optim.optimizer import Optimizer
from microtorch.optim.sgd import SGD

__all__ = [
    "ASGD", "LBFGS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "Optimizer",
    "RAdam", "RMSprop", "Rprop", "SparseAdam", "lr_scheduler", "swa_utils",
]  # fmt: skip

_publish(__name__, lr_scheduler.__name__, swa_utils.__name__)
