"""Makes `import torch` give microtorch. It loads only in that mode, and no other part of the package imports it.

`names.py` says what each of PyTorch's modules and names is here, and `importing.py` makes modules from that. `site` is
put on the path, so that child processes find us too, and so that package metadata shows a PyTorch.
"""

import os
import sys

from microtorch._stand_in import extensions
from microtorch._stand_in.importing import SITE, Finder
from microtorch.core import dtypes
from microtorch.nn import Dropout, Dropout1d, Dropout2d
from microtorch.ops.making.sampling import use_pytorch_numbers
from microtorch.ops.moving import indexing

FROM_MPIEXEC = {  # what `torchrun` sets, and where MPICH and Open MPI put that
    "RANK": ("PMI_RANK", "OMPI_COMM_WORLD_RANK"),
    "WORLD_SIZE": ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


def activate() -> None:
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    if sys.modules.get("torch") is not None:
        raise RuntimeError(
            "microtorch cannot stand in for PyTorch, which is already imported. Restart Python, or the notebook's "
            "kernel, and ask for microtorch before anything imports torch"
        )
    use_pytorch_numbers()
    dtypes.PRINTED_PACKAGE = "torch"
    indexing.reads_lists_as_pytorch = True
    Dropout1d.__bases__ = Dropout2d.__bases__ = Dropout.__bases__  # in PyTorch, neither is a kind of `Dropout`
    extensions.guard()
    for name, sources in FROM_MPIEXEC.items():
        for source in os.environ.keys() & sources:
            os.environ.setdefault(name, os.environ[source])
    sys.meta_path.insert(0, Finder())
    if SITE not in sys.path:
        sys.path.insert(min(1, len(sys.path)), SITE)  # the first place is the script's own folder
    inherited = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != SITE]
    os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *inherited])
