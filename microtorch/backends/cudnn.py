"""PyTorch's cuDNN switches, for scripts that set them. microtorch does not use cuDNN, so there is nothing to switch."""

enabled = True
benchmark = False
deterministic = False
allow_tf32 = False


def is_available() -> bool:
    """Return False."""
    return False
