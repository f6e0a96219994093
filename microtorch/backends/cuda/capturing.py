"""What a graph needs besides its launches: memory that stays its own, and fresh random keys."""

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.reference import Backend

MOST_GENERATORS = 16


class Lease:
    """A block, in use for as long as this object lives."""

    def __init__(self, block: Any) -> None:
        self.block = block


class Capture:
    """A replay uses the addresses that were recorded, so no block leaves here while the graph lives.

    A block is used again within the graph once its array is freed. A pool of CuPy's would do that too, but it gives
    its spare blocks back to the driver when memory is short. `allocate(size)` returns a block, with its address `ptr`.
    """

    def __init__(self, backend: Backend, allocate: Callable[[int], Any]) -> None:
        self._backend, self._allocate = backend, allocate
        self._spare: defaultdict[int, list[Any]] = defaultdict(list)
        self._addresses: set[int] = set()
        # Made now: a block taken during the capture may be one that earlier launches write to.
        self._keys = backend.xp.zeros(MOST_GENERATORS, np.uint64)
        self._sources: list[np.random.Generator] = []
        self._draws = 0

    def lease(self, size: int) -> Lease:
        spare = self._spare[size]
        lease = Lease(spare.pop() if spare else self._allocate(size))
        self._addresses.add(lease.block.ptr)
        weakref.finalize(lease, spare.append, lease.block).atexit = False
        return lease

    def made(self, array: Array) -> bool:
        """Whether an array was allocated during the capture."""
        return array.size > 0 and self._backend.address(array) in self._addresses

    def next_draw(self, source: np.random.Generator) -> tuple[int, int, int]:
        """For a `Draw` kernel: where its key is stored, no key of its own, and its site."""
        if source not in self._sources:
            if len(self._sources) == MOST_GENERATORS:
                raise RuntimeError(f"a graph can draw from at most {MOST_GENERATORS} generators")
            self._sources.append(source)
        self._draws += 1
        return self._backend.address(self._keys) + 8 * self._sources.index(source), 0, self._draws

    def renew_keys(self) -> None:
        """Before a replay. The keys come from the host's generators, so seeds and saved states govern replays too."""
        for slot, source in enumerate(self._sources):
            self._keys[slot : slot + 1].fill(np.uint64(source.bit_generator.random_raw()))
