"""PyTorch's way of finding a device of any kind. Ours is always CUDA."""

from microtorch._missing import publish
from microtorch.backends.cuda import is_built
from microtorch.core.attributes import device
from microtorch.cuda import device_count, is_available, synchronize

__all__ = ["current_accelerator", "device_count", "is_available", "synchronize"]

publish(__name__)


def current_accelerator(check_available: bool = False) -> device | None:
    """Return `device("cuda")` if CuPy is installed and, with `check_available`, finds a GPU. Otherwise None."""
    return device("cuda") if (is_available() if check_available else is_built()) else None
