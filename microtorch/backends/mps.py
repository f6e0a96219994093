"""For scripts that look for Apple's GPUs, which microtorch does not use."""


def is_available() -> bool:
    """Return False."""
    return False


is_built = is_available
