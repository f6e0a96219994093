"""Mixed precision: products in 16 bits, with a scaled loss to keep small gradients from vanishing."""

from microtorch.amp.autocast_mode import autocast, get_autocast_dtype, is_autocast_enabled
from microtorch.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]
