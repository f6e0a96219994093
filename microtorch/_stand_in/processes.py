"""`torch.multiprocessing`: Python's own, and `spawn`."""

import multiprocessing
import signal
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

globals().update({name: getattr(multiprocessing, name) for name in multiprocessing.__all__})


class ProcessException(Exception):
    def __init__(self, msg: str, error_index: int = -1, pid: int | None = None, exit_code: int = 1) -> None:
        super().__init__(msg)
        self.msg, self.error_index, self.pid, self.exit_code = msg, error_index, pid, exit_code


class ProcessRaisedException(ProcessException):
    """A spawned process raised an exception, whose traceback is in this one's message."""


class ProcessExitedException(ProcessException):
    """A spawned process exited with a code other than 0, or was killed."""


def _run(function: Callable[..., Any], number: int, args: tuple[Any, ...], errors: Connection) -> None:
    try:
        function(number, *args)
    except KeyboardInterrupt:  # the parent has it too
        pass
    except Exception:
        errors.send(traceback.format_exc()[-4000:])  # no more than a pipe holds unread
        raise SystemExit(1) from None


class ProcessContext:
    """The processes that `spawn` started."""

    def __init__(self, processes: list[Any], errors: list[Connection]) -> None:
        self.processes, self._errors = processes, errors
        self._running = {process.sentinel: number for number, process in enumerate(processes)}

    def pids(self) -> list[int]:
        """Return each process's id."""
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait for any of them, and return whether all have ended. If one failed, end the others, and raise."""
        for sentinel in wait(list(self._running), timeout) if self._running else ():
            process = self.processes[number := self._running.pop(sentinel)]
            process.join()
            if not process.exitcode:
                continue
            for other in self.processes:
                for stop, patience in (other.terminate, grace_period or 0), (other.kill, 30):
                    other.join(patience)
                    stop()
                other.join()
            try:
                text = self._errors[number].recv() if self._errors[number].poll() else None
            except EOFError:
                text = None
            if text is not None:
                raise ProcessRaisedException(f"spawn: process {number} raised:\n{text}", number, process.pid)
            how = f"exit code {code}" if (code := process.exitcode) > 0 else f"signal {signal.Signals(-code).name}"
            raise ProcessExitedException(f"spawn: process {number} ended with {how}", number, process.pid, code)
        return not self._running


def spawn(
    fn: Callable[..., Any],
    args: tuple[Any, ...] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Run `fn(i, *args)` in a new process for each `i` below `nprocs`. Wait for them, or else return them."""
    context: Any = multiprocessing.get_context(start_method)
    processes, pipes = [], []
    for number in range(nprocs):
        ours, theirs = context.Pipe(False)
        processes.append(context.Process(target=_run, args=(fn, number, args, theirs), daemon=daemon))
        processes[-1].start()
        pipes.append(ours)
        theirs.close()
    started = ProcessContext(processes, pipes)
    while join and not started.join():
        pass
    return None if join else started


start_processes = spawn
