"""Data-parallel efficiency on this host: 2 single-threaded ranks against 1, on MPI and on PyTorch's Gloo.

Each rank has a batch of its own, so the efficiency is one rank's time for a step over two ranks' time.
"""

from __future__ import annotations

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from products import normal
from training import labels

ENVIRONMENT = {
    "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo", "FI_TCP_IFACE": "lo", "UCX_TLS": "self,sm",
}  # fmt: skip


def make_model(nn: Any) -> Any:
    """The network of examples/train_cnn.py."""
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def run_rank(library: str, store: str, batch: int, steps: int) -> None:
    """Print the mean seconds of a step, from the median of runs of ten. One rank trains the plain model."""
    t, rank, size = import_module(library), int(os.environ["PMI_RANK"]), int(os.environ["PMI_SIZE"])
    model = make_model(t.nn)
    if size > 1:
        t.distributed.init_process_group("gloo", f"file://{store}", world_size=size, rank=rank)
        model = t.nn.parallel.DistributedDataParallel(model)
    optimizer = t.optim.Adam(model.parameters(), fused=True)
    x, y = t.from_numpy(normal((batch, 1, 28, 28), rank)), t.from_numpy(labels(10, batch, seed=rank))
    times = []
    for _ in range(1 + max(1, steps // 10)):
        start = time.perf_counter()
        for _ in range(10):
            optimizer.zero_grad()
            t.nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        times.append((time.perf_counter() - start) / 10)
    if rank == 0:
        print(statistics.median(times[1:]))
    if size > 1:
        t.distributed.barrier()  # or Gloo may abort, when one rank leaves before the other
        t.distributed.destroy_process_group()


def mpiexec() -> str:
    found = shutil.which("mpiexec", path=os.path.dirname(sys.executable))
    return found or sys.exit('needs the mpiexec of the extra: pip install ".[mpi]"')


def seconds_a_step(library: str, ranks: int, batch: int, steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [mpiexec(), "-localhost", "127.0.0.1", "-n", str(ranks), sys.executable, __file__]
        command += [f"--batch={batch}", f"--steps={steps}", "--rank-of", library, f"{folder}/store"]
        return float(subprocess.check_output(command, env=os.environ | ENVIRONMENT, text=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=64, help="of each rank")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--rank-of", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return run_rank(*args.rank_of, args.batch, args.steps)
    print("| Library | 1 rank, ms a step | 2 ranks, ms a step | Efficiency |\n|---|---|---|---|")
    for library, name in ("microtorch", "microtorch on MPI"), ("torch", "PyTorch on Gloo"):
        if find_spec(library):
            one, two = (seconds_a_step(library, ranks, args.batch, args.steps) for ranks in (1, 2))
            print(f"| {name} | {1e3 * one:.1f} | {1e3 * two:.1f} | {one / two:.0%} |", flush=True)


if __name__ == "__main__":
    main()
