"""Probability distributions, with their samples, densities and divergences. Each has a batch of parameters."""

import sys as _sys
from types import ModuleType as _ModuleType

from microtorch._missing import publish as _publish
from microtorch.distributions import constraint_registry, constraints, derived as _derived, kl, transforms, utils
from microtorch.distributions.classes import *
from microtorch.distributions.constraint_registry import biject_to as biject_to, transform_to as transform_to
from microtorch.distributions.continuous import *
from microtorch.distributions.derived import *
from microtorch.distributions.distribution import *
from microtorch.distributions.gammas import *
from microtorch.distributions.kl import *
from microtorch.distributions.multivariate import *
from microtorch.distributions.transforms import *
from microtorch.distributions.trials import *

# PyTorch has a file for each family, and scripts import from those. Most are named for their class.
_FILES = {
    "ExponentialFamily": "exp_family", "FisherSnedecor": "fishersnedecor", "LKJCholesky": "lkj_cholesky",
    "LowRankMultivariateNormal": "lowrank_multivariate_normal", "StudentT": "studentT",
    "OneHotCategoricalStraightThrough": "one_hot_categorical", "LogitRelaxedBernoulli": "relaxed_bernoulli",
    "RelaxedOneHotCategorical": "relaxed_categorical", "ExpRelaxedCategorical": "relaxed_categorical",
}  # fmt: skip


def _list_in_its_file(family: type) -> None:
    words = "".join(f"_{letter}" if letter.isupper() else letter for letter in family.__name__)
    name = _FILES.get(family.__name__, words[1:].lower())
    module = globals()[name] = _sys.modules.setdefault(f"{__name__}.{name}", _ModuleType(f"{__name__}.{name}"))
    setattr(module, family.__name__, family)


for _value in [*globals().values(), _derived.LogitRelaxedBernoulli, _derived.ExpRelaxedCategorical]:
    if isinstance(_value, type) and issubclass(_value, Distribution):
        _list_in_its_file(_value)
__all__ = [name for name, value in globals().items() if name[0] != "_" and not isinstance(value, _ModuleType)]
_publish(__name__, constraints.__name__, transforms.__name__, utils.__name__)
