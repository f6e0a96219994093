"""What a graph needs besides its launches: memory that stays its own, and numbers that change between replays."""

import struct
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from microtorch.backends.common.arrays import Array
from microtorch.backends.cuda.compiling import THREADS, kernel
from microtorch.backends.cuda.launching import Launching

MOST_DRAWS, MOST_GROUPS = 1 << 16, 1024
SETTINGS = struct.Struct("=7d")  # of an optimiser's rule, as in updates.cu
STORE = kernel("Store", f"Qq{8 * THREADS}s")


def packed(settings: Sequence[Any]) -> bytes:
    return SETTINGS.pack(*settings, *[0] * (7 - len(settings)))


class Lease:
    """A block, in use for as long as this object lives."""

    def __init__(self, block: Any) -> None:
        self.block = block


class Capture:
    """A replay uses the addresses that were recorded, so no block leaves here while the graph lives.

    Once its array is freed, a block is used again within the graph, but only on the same stream: the launches of two
    streams may run at once. A pool of CuPy's would do that too, but it gives its spare blocks back to the driver when
    memory is short. `allocate(size)` returns a block, with its address `ptr`.
    """

    def __init__(self, backend: Launching, allocate: Callable[[int], Any]) -> None:
        self._backend, self._allocate = backend, allocate
        self._spare: defaultdict[tuple[int, int], list[Any]] = defaultdict(list)
        self._addresses: set[int] = set()
        # Made now: a block taken during the capture may be one that earlier launches write to.
        self._keys = backend.xp.zeros(MOST_DRAWS, np.uint64)
        self._sources: list[Callable[[], int]] = []  # of each draw's key
        self._settings, self._written = backend.xp.zeros(MOST_GROUPS * SETTINGS.size, np.uint8), b""
        self.settings: list[Sequence[Any]] = []  # of each optimiser's group, in turn; a replay uses what is here
        self.has_fixed_settings = False  # whether some launch holds them as plain numbers all the same
        self.kept: list[Any] = []  # what the launches read, and was made outside the graph's own memory

    def lease(self, size: int, stream: int) -> Lease:
        spare = self._spare[size, stream]
        lease = Lease(spare.pop() if spare else self._allocate(size))
        self._addresses.add(lease.block.ptr)
        weakref.finalize(lease, spare.append, lease.block).atexit = False
        return lease

    def made(self, array: Array) -> bool:
        """Whether an array was allocated during the capture."""
        return array.size > 0 and self._backend.address(array) in self._addresses

    def next_key(self, source: np.random.Generator) -> int:
        """For a `Draw` kernel: where its key is stored."""
        if len(self._sources) == MOST_DRAWS:
            raise RuntimeError(f"a graph can draw at most {MOST_DRAWS} times")
        self._sources.append(source.bit_generator.random_raw)
        return self._backend.address(self._keys) + 8 * (len(self._sources) - 1)

    def next_settings(self, settings: Sequence[Any]) -> int:
        """For a `Step` kernel: where its settings are stored."""
        if len(self.settings) == MOST_GROUPS:
            raise RuntimeError(f"a graph can step at most {MOST_GROUPS} groups of parameters")
        self.settings.append(settings)
        return self._backend.address(self._settings) + SETTINGS.size * (len(self.settings) - 1)

    def renew(self) -> None:
        """Before a replay. The keys come from the host's generators, so a replay draws what eager mode would."""
        if self._sources:
            self._store(self._keys, struct.pack(f"={len(self._sources)}Q", *[draw() for draw in self._sources]))
        if (settings := b"".join(map(packed, self.settings))) != self._written:
            self._store(self._settings, settings)
            self._written = settings

    def _store(self, array: Array, words: bytes) -> None:
        for start in range(0, len(words), 8 * THREADS):
            part = words[start : start + 8 * THREADS]
            self._backend.run(STORE, 1, self._backend.address(array) + start, len(part) // 8, part)
