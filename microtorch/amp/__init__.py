"""Mixed precision: products in 16 bits, with a scaled loss to keep small gradients from vanishing."""

from microtorch._missing import publish as _publish
from microtorch.amp.autocast_mode import autocast
from microtorch.amp.grad_scaler import GradScaler

__all__ = ["GradScaler", "autocast"]

_publish(__name__)
