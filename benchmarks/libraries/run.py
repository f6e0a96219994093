"""Run each library's task unedited on PyTorch and on microtorch, check that the two print the same, and time them.

Usage: python run.py [--rounds N] [--write] [library ...]. A time is the whole process's, start-up included. `--write`
puts the table in docs/performance.md. Each library is installed once, in its own folder under build/libraries.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from statistics import geometric_mean

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs" / "performance.md"
LIBRARIES = {  # with what else the task needs
    "einops": [],
    "torchdiffeq": [],
    "skorch": [],
    "stable-baselines3": [],
    "torchmetrics": ["pillow"],
    "torchvision": [],
    "timm": [],
    "transformers": ["accelerate"],
    "pytorch-lightning": [],
    "torch_geometric": [],
    "safetensors": [],
}
NUMBER = re.compile(r"(?<!\S)-?\d[\d.]*(?:e[-+]\d+)?(?!\S)")
TOLERANCE, SMALL = 1e-3, 0.1  # on a difference as a share of its number, or of SMALL if that is more

# The extension in PyPI's torchvision loads only beside a CUDA build. Without it, the import needs these two declared.
ON_PYTORCH = """
import importlib.util, os, runpy, sys, torch
for name in ("nms", "qnms") if not torch.version.cuda and importlib.util.find_spec("torchvision") else ():
    torch.library.define(f"torchvision::{name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
sys.path[0] = os.path.dirname(sys.argv[1])
runpy.run_path(sys.argv[1], run_name="__main__")
"""


def installed(library: str) -> Path:
    """The folder with the library's latest release that suits our PyTorch, and whatever it needs that we lack."""
    folder, pip = HERE.parents[1] / "build" / "libraries" / library, [sys.executable, "-m", "pip", "install", "--quiet"]
    if not folder.exists():
        wanted = [library, *LIBRARIES[library], f"torch=={metadata.version('torch')}"]
        plan = json.loads(subprocess.check_output([*pip, "--dry-run", "--report", "-", *wanted]))["install"]
        if pins := ["{name}=={version}".format(**each["metadata"]) for each in plan]:
            subprocess.run([*pip, "--no-deps", "--target", folder, *pins], check=True)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def timed(command: list[str | Path], folder: Path) -> tuple[float, str]:
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[-1]} failed:\n{done.stderr}")
    return time.perf_counter() - start, done.stdout


def largest_difference(library: str, expected: str, printed: str) -> float:
    """Stop unless the words are the same and the numbers are close."""
    pairs = [(float(a), float(b)) for a, b in zip(NUMBER.findall(expected), NUMBER.findall(printed))]
    largest = max(abs(a - b) / max(abs(a), SMALL) for a, b in pairs)
    if NUMBER.sub("", expected) != NUMBER.sub("", printed) or largest > TOLERANCE:
        sys.exit(f"{library} differs. On PyTorch:\n{expected}\nOn microtorch:\n{printed}")
    return largest


def row(library: str, rounds: int) -> str:
    folder, script = installed(library), HERE / f"with_{library.replace('-', '_')}.py"
    commands = ["-c", ON_PYTORCH, script], ["-m", "microtorch", script]
    runs = [[timed(command, folder) for command in commands] for _ in range(rounds)]
    (theirs, expected), (ours, printed) = map(min, zip(*runs))
    difference = largest_difference(library, expected, printed)
    version = next(iter(metadata.distributions(name=library, path=[str(folder), *sys.path]))).version
    name = f"[{library}](../benchmarks/libraries/{script.name})"
    return f"| {name} | {version} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.1f}x | {difference:.0e} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=list(LIBRARIES))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--write", action="store_true")
    options, page = parser.parse_args(), PAGE.read_text()
    if unknown := set(options.libraries) - set(LIBRARIES):
        parser.error(f"no task for {', '.join(unknown)}; there are {', '.join(LIBRARIES)}")
    for library in options.libraries:
        print(line := row(library, options.rounds), flush=True)
        page = re.sub(rf"^\| \[{library}\].*", line, page, count=1, flags=re.MULTILINE)
    if options.write:
        mean = geometric_mean(map(float, re.findall(r"libraries/with_.* ([\d.]+)x \|", page)))
        PAGE.write_text(re.sub(r"(?<=Over the libraries, the geometric mean is )[\d.]+x", f"{mean:.1f}x", page))


if __name__ == "__main__":
    main()
