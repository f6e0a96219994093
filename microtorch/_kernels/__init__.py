"""Compiled CPU kernels: arrays in, arrays out. Nothing here knows of Tensor."""

from importlib.util import find_spec

if find_spec(f"{__name__}.runtime") is None:
    raise ImportError(
        f"microtorch in {__path__[0].rsplit('/', 2)[0]} is source that has not been compiled for this Python. "
        "To use an installed copy, start Python in another folder; or run `make build` in this one"
    )
