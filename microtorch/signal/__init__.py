"""Signal processing."""

from microtorch._missing import publish as _publish
from microtorch.signal import windows

__all__ = ["windows"]

_publish(__name__)
