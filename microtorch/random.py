"""The default generator, which serves every device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from microtorch._missing import publish as _publish
from microtorch.ops.making.sampling import (
    get_rng_state,
    initial_seed,
    manual_seed,
    seed,
    set_rng_state,
    use_pytorch_numbers,
)

__all__ = ["fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state", "use_pytorch_numbers"]


@contextmanager
def fork_rng(devices: Any = None, enabled: bool = True, *, device_type: str = "cuda") -> Iterator[None]:
    """Restore the default generator when the block ends. All devices share it, so naming some changes nothing."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)


_publish(__name__)
