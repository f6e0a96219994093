"""The CPU backend: the reference, with compiled kernels in front wherever they apply."""

import numpy as np

from microtorch.backends.cpu.dense import Dense
from microtorch.backends.cpu.elementwise import Chains
from microtorch.backends.cpu.fused import Fused
from microtorch.backends.cpu.moving import Moves
from microtorch.backends.cpu.normalization import FusedNormalization
from microtorch.backends.cpu.planes import Planes
from microtorch.backends.cpu.semirings import Semirings
from microtorch.backends.cpu.sequences import Sequences
from microtorch.backends.cpu.sparse import Sparse
from microtorch.backends.cpu.stencils import Stencils
from microtorch.backends.cpu.transposed import Transposed
from microtorch.backends.cpu.winograd import Winograd


class Cpu(
    Winograd,
    Transposed,
    Fused,
    Semirings,
    Stencils,
    Planes,
    Sequences,
    FusedNormalization,
    Moves,
    Dense,
    Chains,
    Sparse,
):
    """One base for each family of kernels."""


CPU = Cpu(np, "cpu", None)
