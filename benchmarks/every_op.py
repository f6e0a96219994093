"""Every row of the op table beside PyTorch, worst first. Usage: python every_op.py [a pattern of rows' names ...]

Each row is timed forward, and with its backward pass, on a tiny sample and on large ones in four layouts. A large
sample is the row's own `large`, or else one of its tiny samples, grown.
"""

from __future__ import annotations

import argparse
import pickle
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from harness import OURS

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from table import all_rows
from table.growing import LAYOUTS, samples_by_layout, work_of
from table.row import call, substitute, x

ROWS = all_rows()
LARGE = 1 << 19  # elements in an operand or a result
SECONDS_A_TIMING = 0.006


class Trial(NamedTuple):
    row: int
    layout: str
    sample: call
    dtype: str
    backward: bool

    def __str__(self) -> str:
        args, kwargs = substitute(self.sample, lambda operand: x(*operand.shape))
        sample = ", ".join([*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())])
        return f"{ROWS[self.row]!s:38} {self.layout:10} {'both' if self.backward else 'forward':7} {sample[:90]}"


class Outcome(NamedTuple):
    seconds: float
    mebibytes: float
    magnitude: float  # of the answer, which shows that both libraries did the same work


def peak_mebibytes(t: ModuleType, work: Callable[[], Any]) -> float:
    """Each library's own allocator is asked, since both keep their pages. PyTorch's leaves out C++'s own space."""
    if t.__name__ == OURS:
        usage = import_module("microtorch._kernels.memory").usage
        before = usage()[0]
        work()
        return (usage()[1] - before) / 2**20
    with t.autograd.profiler.profile(profile_memory=True) as session:
        work()
    events = sorted(session.kineto_results.events(), key=lambda event: event.start_ns())
    return np.cumsum([event.nbytes() for event in events if event.name() == "[memory]"]).max(initial=0) / 2**20


def measure(t: ModuleType, trial: Trial, memory: bool) -> Outcome | str:
    try:
        work = work_of(t, ROWS[trial.row], trial.sample, trial.layout, trial.dtype, trial.backward)
        answer = work()
        magnitude = sum(float(part.detach().abs().double().nan_to_num(0, 0, 0).sum()) for part in answer[:1]
                        if part.dtype != t.bool)  # fmt: skip
    except Exception as error:
        return repr(error)
    if memory:
        return Outcome(0, peak_mebibytes(t, work), magnitude)
    times, repeats = [], 10 if trial.layout == "tiny" else 1
    while sum(times) < SECONDS_A_TIMING or (len(times) < 3 and sum(times) < 10 * SECONDS_A_TIMING):
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        times.append(time.perf_counter() - start)
    return Outcome(min(times) / repeats, 0, magnitude)


def outcomes(library: str, trials: list[Trial], memory: bool) -> list[Outcome | str]:
    """Measure in a process of its own."""
    request = pickle.dumps((library, trials, memory))
    return pickle.loads(subprocess.check_output([sys.executable, __file__, "--worker"], input=request))


def report(trials: list[Trial], ours: list[Any], theirs: list[Any], memory: bool, shown: int) -> int:
    lines, faults = [], 0
    for trial, mine, peer in zip(trials, ours, theirs):
        if isinstance(peer, str):
            continue
        tolerance = 5e-2 if "float16" in trial.dtype else 1e-2
        if isinstance(mine, str) or not np.isclose(mine.magnitude, peer.magnitude, tolerance, tolerance):
            print("DIFFERS", trial, mine if isinstance(mine, str) else f"{mine.magnitude} != {peer.magnitude}")
            faults += 1
        elif memory:  # a mebibyte more for each keeps small peaks from counting
            ratio = (peer.mebibytes + 1) / (mine.mebibytes + 1)
            lines.append((ratio, f"MiB {peer.mebibytes:6.1f} {mine.mebibytes:6.1f}  {trial}", trial.layout))
        else:
            times = f"us {peer.seconds * 1e6:9,.1f} {mine.seconds * 1e6:9,.1f}"
            lines.append((peer.seconds / mine.seconds, f"{times}  {trial}", trial.layout))
    target = 0.5 if memory else 1.0
    for ratio, line, _ in sorted(lines)[:shown]:
        print(f"{ratio:5.2f}x  {line}")
    for layout in LAYOUTS:
        if len(ratios := np.array([ratio for ratio, _, kind in lines if kind == layout])):
            mean, short, halved = np.exp(np.log(ratios).mean()), (ratios < target).sum(), (ratios < target / 2).sum()
            print(f"{layout:10} geometric mean {mean:.2f}x; of {len(ratios)}, {short} below {target}x and {halved} "
                  f"below {target / 2}x")  # fmt: skip
    return bool(faults or any(ratio < target for ratio, _, _ in lines))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "patterns", nargs="*", default=[""], help="of 'table module/row name', such as ordering/ or pad"
    )
    parser.add_argument("--dtype", default="float32", help="rows without it take their own first")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS, choices=LAYOUTS)
    parser.add_argument("--memory", action="store_true", help="compare peaks, of which ours may be twice PyTorch's")
    parser.add_argument("--show", type=int, default=60, help="so many of the worst")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        library, trials, memory = pickle.load(sys.stdin.buffer)
        pickle.dump([measure(import_module(library), trial, memory) for trial in trials], sys.stdout.buffer)
        return 0
    trials = []
    for index, row in enumerate(ROWS):
        if not row.in_pytorch or not any(re.search(pattern, f"{row.family}/{row}") for pattern in args.patterns):
            continue
        dtype = args.dtype if args.dtype in row.dtypes else row.dtypes[0]
        samples = list(samples_by_layout(row, dtype, LARGE))
        if all(layout == "tiny" for layout, _ in samples):
            print("no large sample:", row)
        passes = (False, True)[: 1 + (row.order > 0 and "float" in dtype)]
        trials += [
            Trial(index, *found, dtype, back) for found in samples if found[0] in args.layouts for back in passes
        ]
    return report(trials, *[outcomes(name, trials, args.memory) for name in (OURS, "torch")], args.memory, args.show)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main())
