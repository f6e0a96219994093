"""The CPU backend: the reference, with compiled kernels in front wherever they apply."""

import numpy as np

from microtorch.backends.cpu.dense import Dense
from microtorch.backends.cpu.normalization import FusedNormalization
from microtorch.backends.cpu.planes import Planes


class Cpu(
    Planes,
    FusedNormalization,
    Dense,
):
    """One base for each family of kernels."""


CPU = Cpu(np, "cpu", None)
