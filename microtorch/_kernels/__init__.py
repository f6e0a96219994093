"""Compiled CPU kernels: arrays in, arrays out. Nothing here knows of Tensor."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from microtorch._kernels import (
        attention,
        fused,
        lowbit,
        normalization,
        planes,
        ranking,
        recurrent,
        semirings,
        sparse_dense,
        sparse_sparse,
        stencils,
        winograd,
    )

if find_spec(f"{__name__}.runtime") is None:
    raise ImportError(
        f"microtorch in {__path__[0].rsplit('/', 2)[0]} is source that has not been compiled for this Python. "
        "To use an installed copy, start Python in another folder; or run `make build` in this one"
    )


def __getattr__(name: str) -> ModuleType:
    """Load a family of kernels when it is first used, since few programs use them all."""
    if find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
