"""Mixed precision: products in 16 bits, with a scaled loss to keep small gradients from vanishing."""

from microtorch._missing import publish as _publish
from microtorch.amp.autocast_mode import (
    autocast,
    get_autocast_dtype as get_autocast_dtype,
    is_autocast_enabled as is_autocast_enabled,
)
from microtorch.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast"]  # as in PyTorch, the two functions are public at the top level alone

_publish(__name__)
