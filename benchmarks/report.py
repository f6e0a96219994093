"""Write a benchmark's table in docs/performance.md, from what the benchmark printed.

Usage: python steps.py | python report.py steps, which also measures memory and draws the chart. Likewise for run, which
also measures the processor's limits, and for operations.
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

from floors import FLOORS
from harness import OURS, Case
from matplotlib.figure import Figure
from memory import peaks
from steps import ABOUT

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs" / "performance.md"
NAMES = {"torch": "PyTorch", "numpy": "NumPy", "jax": "JAX", "scipy": "SciPy", "onnxruntime": "ONNX Runtime"}
NAMES |= {"tropical_gemm": "tropical-gemm"}
BARS = {  # each one's label and colour
    "inductor": ("torch.compile", "#e69f00"),
    "jax": ("JAX, compiled", "#999999"),
    OURS: ("microtorch", "#56b4e9"),
    f"{OURS}_capture": ("microtorch, captured", "#005a9c"),
}
Results = dict[str, dict[str, float]]  # microseconds, by case and then by implementation


def read(text: str, cases: list[Case]) -> Results:
    results = {
        name: {library: float(time.replace(",", "")) for library, time in re.findall(r"(\w+) (\S+)", times)}
        for name, times in re.findall(r"^(\S+) +target \S+ +\w+ +[\d.]+x \| us: (.*)$", text, re.MULTILINE)
    }
    if missing := {case.name for case in cases} - set(results):
        raise SystemExit(f"no result for {', '.join(sorted(missing))}")
    return results


def against_fastest(times: dict[str, float]) -> tuple[str, float]:
    """The fastest peer, and its time divided by ours."""
    peer = min(set(times) - {OURS}, key=times.__getitem__)
    return NAMES[peer], times[peer] / times[OURS]


def rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"


def table(heading: list[str], rows: list[list[str]], of_words: tuple[int, ...]) -> str:
    """Its columns are of numbers, but for those `of_words`."""
    head, *body = ("| " + " | ".join(row) + " |" for row in (heading, *rows))
    return "\n".join([head, "|" + "".join("---|" if i in of_words else "--:|" for i in range(len(heading))), *body])


def chart(results: Results) -> Figure:
    figure = Figure(figsize=(8, 8.5), layout="constrained")
    axes = figure.subplots()
    for place, (library, (label, colour)) in enumerate(BARS.items()):
        ratios = {row: own["torch"] / own[library] for row, own in enumerate(results.values()) if library in own}
        rows, lengths = [row + 0.21 * (place - 1.5) for row in ratios], [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh(rows, lengths, 0.2, left=1, color=colour, label=label)
        axes.bar_label(bars, [f"{ratio:.{int(ratio < 10)}f}" for ratio in ratios.values()], padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="times as fast as eager PyTorch", ylim=(len(results) - 0.5, -0.5))
    axes.set(xlim=(axes.get_xlim()[0] / 1.1, None), title="A whole training step: forward, backward and Adam")
    ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50) if tick > axes.get_xlim()[0]]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(results)), [ABOUT[name][0] for name in results])
    axes.minorticks_off()
    axes.legend(loc="lower right")
    return figure


def steps_table(results: Results) -> str:
    chart(results).savefig(PAGE.with_suffix(".png"), dpi=100)
    libraries, rows = ["torch", "inductor", "jax", OURS, f"{OURS}_compile", f"{OURS}_capture"], []
    for name, times in results.items():
        cells = [rounded(times[library] / 1000) if library in times else "" for library in libraries]
        rows.append(["{}: {}".format(*ABOUT[name]), *cells, "{1:.0f}, {0:.0f}".format(*peaks(name))])
    ways = ["PyTorch", "`torch.compile`", "JAX", "microtorch", "with `compile`", "with `capture`"]
    return table(["A step, in ms", *ways, "Peak MiB: PyTorch, microtorch"], rows, (0,))


def measure_limits(sizes: list[int]) -> list[float]:
    """Operations a second, then bytes a second at each size."""
    with tempfile.TemporaryDirectory() as folder:
        program, flags = Path(folder, "peak"), ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, HERE / "peak.c", "-o", program], check=True)
        return list(map(float, subprocess.check_output([program, *map(str, sizes)]).split()))


def run_table(results: Results) -> str:
    """Without the training steps, which steps.py has."""
    names, rows = [name for name in results if not name.startswith("train/")], []
    peak, *bandwidths = measure_limits([int(FLOORS[name][1]) for name in names])
    for name, bandwidth in zip(names, bandwidths):
        (operations, size), ours, (peer, ratio) = FLOORS[name], results[name][OURS], against_fastest(results[name])
        share = 1e6 * max(operations / peak, size / bandwidth) / ours
        rows.append([name, rounded(ours), peer, f"{ratio:.2f}x", f"{share:.0%}"])
    return (
        f"The measured peak is {peak / 1e9:.0f} GFLOP/s in float32. Reading runs at {min(bandwidths) / 1e9:.0f} to "
        f"{max(bandwidths) / 1e9:.0f} GB/s, by the size of what is read.\n\n"
    ) + table(["Product", "Our time, µs", "Fastest peer", "Ratio", "Share of the limit"], rows, (0, 2))


def operations_table(results: Results) -> str:
    ratios, rows = {name: against_fastest(times)[1] for name, times in results.items()}, []
    kinds = [(kind, list(names)) for kind, names in groupby(ratios, lambda name: name.partition("/")[0])]
    for kind, names in [*kinds, ("all", list(ratios))]:
        least, mean = min(names, key=ratios.__getitem__), geometric_mean(map(ratios.__getitem__, names))
        rows.append([kind, str(len(names)), f"{mean:.2f}x", f"{ratios[least]:.2f}x, {least}"])
    return table(["Kind", "Operations", "Geometric mean", "Least"], rows, (0, 3))


def main(benchmark: str) -> None:
    write = {"steps": steps_table, "run": run_table, "operations": operations_table}[benchmark]
    results, mark = read(sys.stdin.read(), import_module(benchmark).CASES), f"<!-- report.py {benchmark} -->"
    before, _, after = PAGE.read_text().split(mark)
    PAGE.write_text(f"{before}{mark}\n{write(results)}\n\n{mark}{after}")


if __name__ == "__main__":
    main(*sys.argv[1:])
