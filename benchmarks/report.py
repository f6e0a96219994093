"""Write a benchmark's table in docs/performance.md. For run.py, also measure limits and memory, and draw the chart.

Usage: python run.py --rounds 5 | python report.py run. Likewise for models, compiled and operations.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from itertools import groupby
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

from floors import FLOORS
from harness import OURS, Case
from matplotlib.figure import Figure
from memory import peaks

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
PEERS = {"torch": "PyTorch", "numpy": "NumPy", "jax": "JAX", "scipy": "SciPy", "onnxruntime": "ONNX Runtime"}
PEERS |= {"inductor": "`torch.compile`"}


class Row(NamedTuple):
    name: str
    target: float
    peer: str
    ratio: float
    seconds: float


def read_rows(text: str, cases: list[Case]) -> list[Row]:
    rows = []
    for name, target, timings in re.findall(r"^(\S+) +target (\S+) +\w+ +[\d.]+x \| us: (.*)$", text, re.MULTILINE):
        times = {library: float(us.replace(",", "")) * 1e-6 for library, us in re.findall(r"(\w+) (\S+)", timings)}
        ours = times.pop(OURS)
        peer = min(times, key=times.__getitem__)
        rows.append(Row(name, float(target), PEERS.get(peer, peer.replace("_", "-")), times[peer] / ours, ours))
    if missing := {case.name for case in cases} - {row.name for row in rows}:
        raise SystemExit(f"no result for {', '.join(sorted(missing))}")
    return rows


def measure_limits(sizes: list[int]) -> list[float]:
    """Operations a second, then bytes a second at each size."""
    with tempfile.TemporaryDirectory() as folder:
        program, flags = Path(folder, "peak"), ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, HERE / "peak.c", "-o", program], check=True)
        return list(map(float, subprocess.check_output([program, *map(str, sizes)]).split()))


def run_table(rows: list[Row]) -> str:
    peak, *bandwidths = measure_limits([int(FLOORS[row.name][1]) for row in rows])
    lines = [
        f"The measured peak is {peak / 1e9:.0f} GFLOP/s in float32. Reading runs at {min(bandwidths) / 1e9:.0f} to "
        f"{max(bandwidths) / 1e9:.0f} GB/s, by the size of what is read.\n",
        "| Row | Our time, µs | Fastest peer | Ratio | Target | | Share of the floor | Peak MiB, ours and PyTorch's |",
        "|---|--:|---|--:|--:|---|--:|--:|",
    ]
    for row, bandwidth in zip(rows, bandwidths):
        operations, size = FLOORS[row.name]
        share = max(operations / peak, size / bandwidth) / row.seconds
        memory = "{:.1f}, {:.1f}".format(*peaks(row.name)) if row.name.startswith("train/") else ""
        verdict = "" if row.ratio >= row.target else "short"
        lines.append(
            f"| {row.name} | {row.seconds * 1e6:,.{int(row.seconds < 1e-4)}f} | {row.peer} | {row.ratio:.2f}x "
            f"| {row.target:g}x | {verdict} | {share:.0%} | {memory} |"
        )
    return "\n".join(lines)


def models_table(rows: list[Row]) -> str:
    lines = ["| Step | Our time, ms | Ratio | Target | | Peak MiB, ours and PyTorch's |", "|---|--:|--:|--:|---|--:|"]
    for row in rows:
        verdict, memory = "" if row.ratio >= row.target else "short", "{:.1f}, {:.1f}".format(*peaks(row.name))
        times = f"{row.seconds * 1e3:.3g} | {row.ratio:.2f}x | {row.target:g}x"
        lines.append(f"| {row.name} | {times} | {verdict} | {memory} |")
    return "\n".join(lines)


def compiled_table(rows: list[Row]) -> str:
    lines = ["| Row | Our time, µs | Fastest peer | Ratio | Target | |", "|---|--:|---|--:|--:|---|"]
    for row in rows:
        time, verdict = f"{row.seconds * 1e6:,.{int(row.seconds < 1e-4)}f}", "" if row.ratio >= row.target else "short"
        lines.append(f"| {row.name} | {time} | {row.peer} | {row.ratio:.2f}x | {row.target:g}x | {verdict} |")
    return "\n".join(lines)


def operations_table(rows: list[Row]) -> str:
    lines = ["| Kind | Rows | Geometric mean | Least | Short of target |", "|---|--:|--:|---|---|"]
    kinds = [(kind, list(own)) for kind, own in groupby(rows, lambda row: row.name.partition("/")[0])]
    for kind, own in [*kinds, ("all", rows)]:
        least, mean = min(own, key=lambda row: row.ratio), geometric_mean(row.ratio for row in own)
        short = ", ".join(row.name for row in own if row.ratio < row.target)
        lines.append(f"| {kind} | {len(own)} | {mean:.2f}x | {least.ratio:.2f}x, {least.name} | {short} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(7, 8), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    for label, colour, met in (("on target", "tab:blue", True), ("short", "tab:orange", False)):
        own = [i for i in places if (rows[i].ratio >= rows[i].target) == met]
        axes.barh(own, [rows[i].ratio - 1 for i in own], left=1, color=colour, label=label)
    axes.scatter([row.target for row in rows], places, marker="|", color="black", label="target", zorder=3)
    axes.axvline(1, color="grey", linewidth=1)
    axes.set(xscale="log", xlabel="the fastest peer's time divided by ours", ylim=(len(rows), -1))
    axes.set_xticks(ticks := [0.7, 1, 1.5, 2, 3, 5], [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(places, [row.name for row in rows])
    axes.minorticks_off()
    axes.legend(loc="upper right")
    return figure


def main(benchmark: str) -> None:
    tables = {"run": run_table, "models": models_table, "compiled": compiled_table, "operations": operations_table}
    rows, mark = read_rows(sys.stdin.read(), import_module(benchmark).CASES), f"<!-- report.py {benchmark} -->"
    before, _, after = PAGE.read_text().split(mark)
    PAGE.write_text(f"{before}{mark}\n{tables[benchmark](rows)}\n\n{mark}{after}")
    if benchmark == "run":
        chart(rows).savefig(PAGE.with_suffix(".png"), dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
