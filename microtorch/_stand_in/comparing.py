"""`--compare`: run a program on PyTorch and on microtorch, and report the times, the memory and where numbers part."""

import math
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from decimal import Decimal
from importlib.machinery import PathFinder
from itertools import zip_longest
from typing import NamedTuple

from microtorch._stand_in.importing import SITE

# No part of these patterns gives digits back to another, which on a long run of digits would take minutes.
NUMBER = r"(?<![\w.])[-+]?(?:(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d{1,4}+)?|nan\b|inf\b)"
# What says how long something took, or when, is expected to differ.
TIMES = re.compile(
    rf"\b(?:time|elapsed|took|duration|eta|dt|fps|speed|throughput)\w*+\W{{1,30}}?{NUMBER}"
    r"|(?<!\d)\d++:\d\d(?::\d\d)?(?:[.,]\d+)?"
    rf"|{NUMBER} ?(?:(?:[mnuµ]?s|secs?|seconds?|mins?|minutes?)\b|\w*+ ?/ ?s(?:ec)?\b)",
    re.IGNORECASE,
)
TOLERANCE = 1e-4  # relative; sums of float32 in another order differ by less


class Run(NamedTuple):
    seconds: float
    mebibytes: float  # of the largest process
    status: int
    lines: list[str]


def _run(title: str, command: list[str], environment: dict[str, str]) -> Run:
    print(f"\n--- on {title} ---", flush=True)
    with suppress(OSError):
        os.lseek(0, 0, os.SEEK_SET)  # so that both runs read all of a file that is their input
    began, lines = time.perf_counter(), []
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, env=environment) as process:
        for line in process.stdout or ():
            lines.append(line.decode(errors="replace").rstrip("\r\n"))
            print(lines[-1], flush=True)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    unit = 2**20 if sys.platform == "darwin" else 2**10
    return Run(time.perf_counter() - began, usage.ru_maxrss / unit, process.returncode, lines)


def _last_digit(number: str) -> float:
    """What one in the last place is worth, for a number that may have been rounded."""
    digits, _, exponent = number.lower().partition("e")
    decimals = len(digits.partition(".")[2])
    return float(f"1e{int(exponent or 0) - decimals}") if decimals else 0


def _agree(first: str, second: str) -> bool:
    if first == second:
        return True
    if first.lstrip("+-").isdigit():
        return Decimal(first) == Decimal(second)  # a float would drop the last digits of a long one
    rounding = 1.001 * min(_last_digit(first), _last_digit(second))
    return math.isclose(float(first), float(second), rel_tol=TOLERANCE, abs_tol=rounding)


def verdict(theirs: list[str], ours: list[str]) -> str:
    """Where the numbers in two outputs first part."""
    found = [
        [(number, i) for i, line in enumerate(lines) for number in re.findall(NUMBER, TIMES.sub("", line))]
        for lines in (theirs, ours)
    ]
    for count, (first, second) in enumerate(zip_longest(*found)):
        if first is None or second is None:
            longer = "PyTorch" if first else "microtorch"
            return f"The first {count} printed numbers agree, and then only {longer} prints more."
        if not _agree(first[0], second[0]):
            return (
                f"The printed numbers first part at line {first[1] + 1}, {first[0]} against {second[0]}, after {count} "
                f"that agree:\n  PyTorch:    {theirs[first[1]]}\n  microtorch: {ours[second[1]]}"
            )
    return f"All {len(found[0])} printed numbers agree." if found[0] else "The program printed no numbers to compare."


def compare(command: list[str]) -> int:
    """Returns the exit status: that of a run that failed, or else 0."""
    if PathFinder.find_spec("torch", [path for path in sys.path if path != SITE]) is None:
        print("microtorch: --compare needs PyTorch, which is not installed", file=sys.stderr)
        return 2
    print("Warning: the program runs twice, so whatever it writes, sends or deletes happens twice.", file=sys.stderr)
    paths = os.pathsep.join(path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != SITE)
    environment = {**os.environ, "PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    environment.setdefault("PYTHONHASHSEED", "0")  # or a set of strings would have another order in each run
    theirs = _run("PyTorch", command, environment)
    ours = _run("microtorch", ["-m", "microtorch", *command], environment)
    print(f"\n{'':12}{'time':>10}{'peak memory':>14}")
    for title, run in ("PyTorch", theirs), ("microtorch", ours):
        failure = f"  failed, with exit status {run.status}" if run.status else ""
        print(f"{title:12}{run.seconds:8.2f} s{run.mebibytes:10.0f} MiB{failure}")
    if not (theirs.status or ours.status):
        print(f"microtorch ran at {theirs.seconds / ours.seconds:.2f}x PyTorch's speed.")
    print(verdict(theirs.lines, ours.lines))
    return theirs.status or ours.status
