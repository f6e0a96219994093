"""Finding a GPU, or saying why there is none."""

import threading
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from microtorch.backends.cuda.gpu import Gpu

INSTALL = 'in microtorch\'s folder run `pip install ".[cuda13]"`, or ".[cuda12]" if nvidia-smi shows CUDA 12'
NEEDED = {"cupy": "CuPy", "cuda.bindings.nvrtc": "cuda-bindings", "nvmath.bindings.cublas": "nvmath-python"}
in_use: "Gpu | None" = None
_opening = threading.Lock()


def is_built() -> bool:
    """Return whether CuPy is installed, without importing it."""
    return find_spec("cupy") is not None


@cache
def survey() -> tuple[int, str]:
    """The number of usable GPUs, and the reason if that is zero."""
    for module, package in NEEDED.items():
        try:
            import_module(module)
        except ImportError as error:
            absent = isinstance(error, ModuleNotFoundError) and module.startswith(str(error.name))
            return 0, f"{package} {'is not installed' if absent else f'does not load ({error})'}; {INSTALL}"
    no_gpu = "CuPy is installed, but finds no GPU{}; check for an NVIDIA card and its driver with nvidia-smi"
    try:
        return import_module("cupy").cuda.runtime.getDeviceCount(), no_gpu.format("")
    except RuntimeError as error:
        return 0, no_gpu.format(f" ({error})")


def gpu(index: int | None = None) -> "Gpu":
    """The process's GPU, made current in this thread. The first call chooses it."""
    global in_use
    if in_use is None:
        count, reason = survey()
        if not count:
            raise RuntimeError(f"device 'cuda' is not available: {reason}")
        if not 0 <= (index or 0) < count:
            raise RuntimeError(f"device 'cuda:{index}' is not available: the number of GPUs is {count}")
        with _opening:
            in_use = in_use or import_module("microtorch.backends.cuda.gpu").Gpu(index or 0)
    if index is not None and index != in_use.index:
        # CuPy computes on the current device wherever an array lives, and no op switches devices.
        raise RuntimeError(
            f"device 'cuda:{index}' is not available: a process uses one GPU, and this one uses cuda:{in_use.index}"
        )
    in_use.make_current()
    return in_use
