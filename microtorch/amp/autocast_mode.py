"""Choosing each op's precision."""

import warnings
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager, nullcontext
from typing import Self

from microtorch.amp.precisions import CASTABLE, RULES, state
from microtorch.backends.cuda import discovery
from microtorch.core import dtypes
from microtorch.core.attributes import device
from microtorch.core.seam import Transform


def _known(op: str, device_type: str) -> str:
    if device_type not in state.dtypes:
        raise RuntimeError(f"{op}: device_type must be 'cpu' or 'cuda', not {device_type!r}")
    return device_type


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Return whether this thread is within an enabled `autocast` block for that kind of device."""
    return device(device_type).type in state.enabled


def get_autocast_dtype(device_type: str) -> dtypes.dtype:
    """Return the dtype that `autocast` lowers to on that kind of device."""
    return state.dtypes[_known("get_autocast_dtype", device_type)]


@contextmanager
def _block(kind: str, enabled: bool, dtype: dtypes.dtype) -> Iterator[None]:
    before = state.enabled, state.dtypes
    state.enabled, state.dtypes = before[0] | {kind} if enabled else before[0] - {kind}, {**before[1], kind: dtype}
    try:
        with Transform(RULES) if enabled and not before[0] else nullcontext():
            yield
    finally:
        state.enabled, state.dtypes = before


class autocast(ContextDecorator):
    """Within the block or the decorated function, products run in `dtype`, and losses in float32.

    `dtype` is bfloat16 on the CPU and float16 on a GPU unless given. Parameters keep their dtype, and so do their
    gradients; float64 is left alone. Casts are never cached, so `cache_enabled` changes nothing.
    """

    def __init__(
        self,
        device_type: str,
        dtype: dtypes.dtype | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        default = state.dtypes[_known("autocast", device_type)]
        dtype = dtype or default
        if enabled and device_type == "cuda" and not discovery.survey()[0]:
            warnings.warn("autocast: CUDA is not available, so autocast is disabled", stacklevel=2)
            enabled = False
        if enabled and dtype not in CASTABLE[: 3 if device_type == "cuda" else 2]:
            warnings.warn(f"autocast: {dtype} is not supported on {device_type}, so autocast is disabled", stacklevel=2)
            enabled = False
        self._arguments = device_type, bool(enabled), dtype

    def __enter__(self) -> Self:
        block = _block(*self._arguments)
        block.__enter__()
        state.blocks.append(block)
        return self

    def __exit__(self, *exception: object) -> None:
        state.blocks.pop().__exit__(None, None, None)
