"""The ranks of a job: joining them, waiting for them, and ending them all when one fails.

MPI waits for ever on a rank that has left or is doing something else. So each collective comes with a checksum of what
it is, and a rank that exits tells the others how many it has taken part in.
"""

import atexit
import os
import sys
import time
import zlib
from collections.abc import Callable
from datetime import timedelta
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from microtorch._kernels import runtime

LAUNCHED_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "WORLD_SIZE")  # from MPICH's mpiexec, Open MPI's and torchrun


class World:
    """This process's place among the ranks. It lasts until the process exits, as MPI does."""

    def __init__(self) -> None:
        if not is_available():
            raise RuntimeError('init_process_group: needs mpi4py; from the source folder, run pip install ".[mpi]"')
        self.mpi = import_module("mpi4py.MPI")
        self.comm = self.mpi.COMM_WORLD.Dup()  # so that the script's own use of MPI cannot meet ours
        self.rank: int = self.comm.rank
        self.size: int = self.comm.size
        self.is_open, self.timeout, self.started = False, 0.0, 0
        self.departed: dict[int, int] = {}  # for each rank that has left, how many collectives it started
        self.notice = np.zeros(2, np.int64)
        self.listening = self.comm.Irecv(self.notice) if self.size > 1 else None
        if self.size > 1:
            self.report_error, sys.excepthook = sys.excepthook, self._abort
            atexit.register(self._leave, os.getpid())
        self._share_cores()

    def _share_cores(self) -> None:
        host = self.comm.Split_type(self.mpi.COMM_TYPE_SHARED)
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        sharers = sum(not cores.isdisjoint(theirs) for theirs in host.allgather(cores))
        if not os.environ.get("OMP_NUM_THREADS"):
            runtime.set_num_threads(min(runtime.get_num_threads(), max(1, runtime.default_thread_count() // sharers)))
        self.local_rank: int = host.rank
        host.Free()

    def _abort(self, *exception: Any) -> None:
        try:
            print(f"Rank {self.rank} of {self.size} failed, which ends the job:", file=sys.stderr)
            self.report_error(*exception)
            sys.stderr.flush()
            sys.stdout.flush()
            time.sleep(0.1)  # for the launcher to pass the text on
        finally:
            self.comm.Abort(1)

    def _listen(self) -> None:
        while self.listening is not None and self.listening.Test():
            self.departed[int(self.notice[0])] = int(self.notice[1])
            self.listening = self.comm.Irecv(self.notice) if len(self.departed) < self.size - 1 else None

    def _leave(self, process: int) -> None:
        if os.getpid() != process or self.mpi.Is_finalized():
            return
        notice = np.array([self.rank, self.started], np.int64)
        sends = [self.comm.Isend(notice, rank) for rank in range(self.size) if rank != self.rank]
        while not self.mpi.Request.Testall(sends) or self.listening is not None:
            self._listen()
            time.sleep(0.002)  # MPI's own wait would spin, on a core that a rank still at work can use

    def check_present(self, number: int, what: str) -> None:
        """Raise if a rank has left before the collective with this number."""
        self._listen()
        for rank, count in self.departed.items():
            if count < number:
                raise RuntimeError(f"{what}: rank {rank} has exited without taking part")


class Work:
    """A collective under way. `start` begins it, and `finish` delivers its result."""

    def __init__(self, what: str, start: Callable[[Any], Any], finish: Callable[[], Any] = lambda: None) -> None:
        self._world = world = current(what)
        world.started += 1
        self._what, self._number, self._finish = what, world.started, finish
        self._checksums = np.array([1, -1], np.int64) * zlib.crc32(what.encode())
        self._check = world.comm.Iallreduce(world.mpi.IN_PLACE, self._checksums, world.mpi.MAX)
        self._request = start(world.comm)
        _unfinished[self] = start  # MPI goes on using the buffers, even if the caller drops them

    def is_completed(self) -> bool:
        """Let MPI make progress, and return whether the result is in place."""
        if self not in _unfinished:
            return True
        checked = self._check.Test()
        if checked and self._checksums.sum():  # the largest is not the smallest
            raise RuntimeError(f"{self._what}: another rank is in a different collective, or has other tensors")
        if not (checked and self._request.Test()):
            self._world.check_present(self._number, self._what)
            return False
        del _unfinished[self]
        self._finish()
        return True

    def wait(self) -> bool:
        """Wait until the result is in place."""
        timeout, began = self._world.timeout, time.monotonic()
        while not self.is_completed():
            if time.monotonic() - began > timeout:
                raise RuntimeError(f"{self._what}: timed out after {timeout:g} seconds of waiting for the other ranks")
            os.sched_yield()
        return True


_world: World | None = None
_unfinished: dict[Work, Any] = {}


def current(op: str, group: Any = None) -> World:
    if _world is None or not _world.is_open:
        raise ValueError(f"{op}: the process group is not initialised; call init_process_group() first")
    if group is not None:
        raise NotImplementedError(f"{op}: there is only the group of all ranks, so group must be None")
    return _world


def is_available() -> bool:
    """Return whether mpi4py is installed."""
    return find_spec("mpi4py") is not None


def is_initialized() -> bool:
    """Return whether `init_process_group` has been called, and the group not destroyed since."""
    return _world is not None and _world.is_open


def init_process_group(
    backend: str | None = None,
    init_method: str | None = None,
    timeout: timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    *,
    device_id: Any = None,
) -> None:
    """Join the ranks that `mpiexec` started; without it, be a world of one. They meet on MPI, whatever `backend` says.

    Unless `OMP_NUM_THREADS` is set, ranks that share cores divide them. From here on, an uncaught exception ends the
    whole job, and a collective that waits longer than `timeout` (30 minutes) raises one.
    """
    global _world
    if is_initialized():
        raise ValueError("init_process_group: the process group is already initialised")
    _world = world = _world or World()
    sizes = {"world_size": world_size} | {name: int(os.environ.get(name, -1)) for name in LAUNCHED_SIZES}
    wrong = [f"{name} is {size}" for name, size in sizes.items() if size not in (-1, world.size)]
    if wrong := wrong + [f"rank is {rank}"] * (rank not in (-1, world.rank)):
        raise ValueError(
            f"init_process_group: {wrong[0]}, but MPI makes this rank {world.rank} of {world.size}; "
            "start the script with the mpiexec of the MPI that mpi4py uses"
        )
    os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.local_rank), WORLD_SIZE=str(world.size))
    world.is_open, world.timeout = True, (timeout or timedelta(minutes=30)).total_seconds()


def destroy_process_group(group: None = None) -> None:
    """Stop using collectives. MPI itself ends when the process does."""
    current("destroy_process_group", group).is_open = False


def get_rank(group: None = None) -> int:
    """Return this process's number, from 0."""
    return current("get_rank", group).rank


def get_world_size(group: None = None) -> int:
    """Return the number of ranks."""
    return current("get_world_size", group).size
