"""Training steps in harder conditions: shared cores, another thread pool, a long run, a job ten times the size.

Usage: python stress.py [busy] [threads] [blas] [steady] [tenfold]. Linux only.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import product

import numpy as np
from harness import OURS, Work
from memory import megabytes, reset_peak
from models import policy
from training import Problem, cnn, gcn, gpt, lstm, perceptron, step_of

import microtorch

SECONDS, WARM_UP, LONG_RUN = 2, 6, 50_000
SIZED: dict[str, Callable[[int], Problem]] = {
    "mlp, batch": lambda n: perceptron([784, 256, 128, 10], 128 * n),
    "cnn, batch": lambda n: cnn(32, 64 * n),
    "gpt, length": lambda n: gpt(4, 128, 4, 64 * n, 12),
    "gpt, depth": lambda n: gpt(4 * n, 128, 4, 64, 12),
    "lstm, length": lambda n: lstm(128, 32 * n, 32),
    "gcn, nodes": lambda n: gcn(20_000 * n, 128, 64),
}
MODES = ("eager", "compile", "capture")


def mean_seconds(work: Work) -> float:
    """The mean and not the median, which would hide stalls."""
    for _ in range(WARM_UP):
        work()
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def busy() -> None:
    cores = len(os.sched_getaffinity(0))
    for name in ("mlp, batch", "gpt, length"):
        step = step_of(OURS, SIZED[name](1))
        alone = mean_seconds(step)
        for count in sorted({1, cores}):
            rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
            try:
                slowdown = mean_seconds(step) / alone
            finally:
                for rival in rivals:
                    rival.kill()
                    rival.wait()
            print(f"busy     {name.partition(',')[0]} beside {count} busy on {cores} cores: {slowdown:.2f}x the time")


def threads() -> None:
    step, usual = step_of(OURS, SIZED["mlp, batch"](1)), microtorch.get_num_threads()
    before = mean_seconds(step)
    microtorch.set_num_threads(8 * usual)
    print(f"threads  mlp with {8 * usual} threads for {usual}: {mean_seconds(step) / before:.2f}x the time")
    microtorch.set_num_threads(usual)


def blas() -> None:
    step, matrix = step_of(OURS, SIZED["mlp, batch"](1)), np.random.default_rng(0).random((256, 256), np.float32)
    apart = mean_seconds(step) + mean_seconds(lambda: matrix @ matrix)
    together = mean_seconds(lambda: (step(), matrix @ matrix))
    print(f"blas     mlp and NumPy's 256 cubed in turn: {together / apart:.2f}x the two apart")


def steady() -> None:
    for (name, problem), mode in product({"tiny mlp": perceptron([2, 32, 32, 2], 32), "policy": policy}.items(), MODES):
        step, sizes = step_of(OURS, problem, mode), []
        for steps in (100, LONG_RUN):
            for _ in range(steps):
                step()
            sizes.append(megabytes("VmRSS"))
        print(f"steady   {name}, {mode}: {sizes[1] - sizes[0]:+.2f} MiB over {LONG_RUN:,} steps")


def tenfold() -> None:
    for name, mode in product(SIZED, ("eager", "capture")):
        small, large = (
            np.array(subprocess.check_output([sys.executable, __file__, "--sized", name, n, mode]).split(), float)
            for n in ("1", "10")
        )
        print("tenfold  {}, {}: {:.1f}x the time, {:.1f}x the memory".format(name, mode, *large / small))


def main() -> None:
    if sys.argv[1:2] == ["--sized"]:
        before = reset_peak(microtorch)
        name, factor, mode = sys.argv[2:]
        print(mean_seconds(step_of(OURS, SIZED[name](int(factor)), mode)), megabytes("VmHWM") - before)
        return
    for trial in (busy, threads, blas, steady, tenfold):
        if trial.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            trial()


if __name__ == "__main__":
    main()
