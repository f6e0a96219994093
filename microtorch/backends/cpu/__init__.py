"""The CPU backend: the reference, with compiled kernels in front wherever they apply."""

import numpy as np

from microtorch.backends.cpu.dense import Dense
from microtorch.backends.cpu.fused import Fused
from microtorch.backends.cpu.moving import Moves
from microtorch.backends.cpu.normalization import FusedNormalization
from microtorch.backends.cpu.planes import Planes
from microtorch.backends.cpu.semirings import Semirings
from microtorch.backends.cpu.sequences import Sequences
from microtorch.backends.cpu.sparse import Sparse


class Cpu(
    Fused,
    Semirings,
    Planes,
    Sequences,
    FusedNormalization,
    Moves,
    Dense,
    Sparse,
):
    """One base for each family of kernels."""


CPU = Cpu(np, "cpu", None)
