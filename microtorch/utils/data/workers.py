"""Processes that load batches. Each has a pipe of its own, so no lock is shared, and one that dies is noticed."""

import multiprocessing
import os
import pickle
import random
import signal
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from queue import SimpleQueue
from threading import Thread
from typing import Any, NamedTuple

import numpy as np

from microtorch._kernels.runtime import set_num_threads
from microtorch.ops.making.sampling import manual_seed, use_pytorch_numbers


class WorkerInfo(NamedTuple):
    id: int
    num_workers: int
    seed: int
    dataset: Any


class NewPass(NamedTuple):
    seed: int | None  # with None, the worker's streams go on
    as_pytorch: bool


class Raised:
    """Stands in a pass for a batch that could not be made."""

    def __init__(self, error: BaseException) -> None:
        self.held = [error]  # whoever raises it takes it out, or its traceback would keep the pass alive in a cycle


def attempt(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args)
    except StopIteration as error:  # which the caller's loop would take for the end of the pass
        return Raised(RuntimeError(f"DataLoader: making a batch raised {error!r}").with_traceback(error.__traceback__))
    except Exception as error:
        return Raised(error)


class Failure(NamedTuple):
    """An exception on its way to the parent. Not every one can be pickled, so its text goes too."""

    pickled: bytes
    text: str
    at_start: bool = False  # the worker was not set up, so none of its batches can be trusted

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        text = "".join(traceback.format_exception(error))
        try:
            return cls(pickle.dumps(error), text)
        except Exception:
            return cls(b"", text)

    def exception(self, number: int) -> BaseException:
        note = f"Raised in DataLoader worker {number}:\n{self.text}"
        try:
            error = pickle.loads(self.pickled)
        except Exception:
            error = None
        if not isinstance(error, Exception) or isinstance(error, StopIteration):  # neither may end a loop quietly
            return RuntimeError(note)
        error.add_note(note)
        return error


_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """In a loader's worker, return its `id`, `num_workers`, `seed` and `dataset`. Elsewhere, return None."""
    return _info


def _seed_everything(seed: int, number: int, as_pytorch: bool) -> None:
    random.seed(seed)
    if as_pytorch:
        use_pytorch_numbers()  # which a spawned worker does not inherit
        high, low = divmod(seed - number, 2**32)
        np.random.seed(np.random.SeedSequence([number, low, high, 0]).generate_state(4))
    else:
        np.random.seed(divmod(seed, 2**32))
    manual_seed(seed)
    if pytorch := sys.modules.get("torch"):  # torchvision's transforms draw from it
        pytorch.manual_seed(seed)
        pytorch.set_num_threads(1)


def _serve(pipe: Connection, number: int, count: int, fetcher: Any, initialise: Callable[[int], Any] | None) -> None:
    """A worker's life. Threads tend the pipe, so that neither side ever blocks on a write that the other ignores."""
    global _info
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C, and ends us
    set_num_threads(1)
    tasks, replies, parent = SimpleQueue[bytes](), SimpleQueue[bytes](), multiprocessing.parent_process()
    assert parent is not None

    def receive() -> None:
        with suppress(EOFError, OSError):
            while parent.sentinel not in wait([pipe, parent.sentinel]):
                tasks.put(pipe.recv_bytes())
        os._exit(0)  # the parent is gone

    def send() -> None:
        with suppress(OSError):
            while True:
                pipe.send_bytes(replies.get())

    for job in receive, send:
        Thread(target=job, daemon=True).start()
    while message := tasks.get():
        task = None
        try:
            if not isinstance(task := pickle.loads(message), NewPass):
                replies.put(pickle.dumps(fetcher(task), pickle.HIGHEST_PROTOCOL))
                continue
            if task.seed is not None:
                _info = WorkerInfo(number, count, task.seed, fetcher.dataset)
                _seed_everything(task.seed, number, task.as_pytorch)
            if initialise is not None:
                initialise(number)
            initialise, fetcher.stream = None, None
        except BaseException as error:
            replies.put(pickle.dumps(Failure.of(error)._replace(at_start=isinstance(task, NewPass))))


def _end(owner: int, processes: list[Any], pipes: list[Connection], patience: float) -> None:
    if os.getpid() != owner:  # a later fork inherited the pool
        return
    for pipe in pipes:
        with suppress(OSError):
            pipe.send_bytes(b"")
    for process, pipe in zip(processes, pipes):
        process.join(patience)
        process.kill()
        process.join()
        pipe.close()


class Pool:
    """Workers that each answer their tasks in order. They end when the pool is closed or dropped."""

    def __init__(self, context: Any, count: int, fetcher: Any, initialise: Callable[[int], Any] | None) -> None:
        self.processes: list[Any] = []
        self.pipes: list[Connection] = []
        self.abandon = weakref.finalize(self, _end, os.getpid(), self.processes, self.pipes, 0)
        for number in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, number, count, fetcher, initialise), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def close(self) -> None:
        """Let idle workers exit by themselves, which flushes what they have printed."""
        _end(os.getpid(), self.processes, self.pipes, 1)
        self.abandon.detach()

    def send(self, number: int, task: Any) -> None:
        with suppress(ConnectionError):  # `receive` reports the death
            self.pipes[number].send(task)

    def _wait(self, number: int, timeout: float | None) -> list[Any]:
        return wait([self.pipes[number], *(process.sentinel for process in self.processes)], timeout)

    def answers_within(self, number: int, timeout: float) -> bool:
        return bool(self._wait(number, timeout))

    def receive(self, number: int) -> Any:
        """A worker's next batch, or its error as a `Raised`. A death or a failed start is raised here."""
        pipe, ready = self.pipes[number], self._wait(number, None)
        try:
            message = pipe.recv_bytes() if pipe in ready else None
        except (EOFError, OSError):
            message = None
        if message is None:
            dead = number if pipe in ready else [process.sentinel for process in self.processes].index(ready[0])
            self.processes[dead].join(1)
            raise RuntimeError(
                f"DataLoader worker {dead} exited unexpectedly, with code {self.processes[dead].exitcode}"
            )
        if not isinstance(reply := attempt(pickle.loads, message), Failure):
            return reply
        if reply.at_start:
            raise reply.exception(number)
        return Raised(reply.exception(number))
