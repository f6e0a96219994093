"""Mixed precision: products in 16 bits, with a scaled loss to keep small gradients from vanishing."""

from microtorch.amp.autocast_mode import autocast
from microtorch.amp.autocast_mode import get_autocast_dtype as get_autocast_dtype
from microtorch.amp.autocast_mode import is_autocast_enabled as is_autocast_enabled
from microtorch.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast"]  # as in PyTorch, the two functions are public at the top level alone
