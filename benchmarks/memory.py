"""The peak memory of each row of steps.py beside PyTorch's, less each library's own import. Linux only.

Usage: python memory.py [a prefix of the rows' names ...]
"""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from harness import OURS
from steps import CASES

STEPS = 20


def megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def reset_peak(t: ModuleType) -> float:
    """Return the memory that importing took. Much loads at the first optimiser, so a step on one number counts too."""
    import_module("scipy.sparse")
    number = t.ones(1, requires_grad=True)
    optimizer = t.optim.Adam([number], fused=True)
    number.sum().backward()
    optimizer.step()
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def peak_here(name: str, library: str) -> float:
    imported = reset_peak(import_module(library))
    step = next(case for case in CASES if case.name == name).builders[library]()
    for _ in range(STEPS):
        step()
    return megabytes("VmHWM") - imported


def peaks(name: str) -> list[float]:
    """Ours and PyTorch's, in MiB, each from a process of its own."""
    command = [sys.executable, __file__, "--worker", name]
    return [float(subprocess.check_output([*command, library])) for library in (OURS, "torch")]


def main() -> int:
    if sys.argv[1:2] == ["--worker"]:
        print(peak_here(*sys.argv[2:]))
        return 0
    short = 0
    for name in [case.name for case in CASES if case.name.startswith(tuple(sys.argv[1:]) or "")]:
        ours, theirs = peaks(name)
        print(f"{name:20} {'ok' if ours <= theirs else 'SHORT':5} | MiB: torch {theirs:.1f}  {OURS} {ours:.1f}")
        short += ours > theirs
    return bool(short)


if __name__ == "__main__":
    sys.exit(main())
