"""Seeded random products, to show that the speed is general: odd sizes, tall, deep, batched, either transposed.

Usage: python sweep.py [--rounds N] [--seed N] [--count N]
"""

import argparse
import math
import statistics
import sys
from pathlib import Path

import numpy as np
from harness import Case, Work, judge, measure_all, measure_here
from products import on, operands

MEAN_TARGET, LEAST_TARGET = 1.3, 0.8
MOST_MULTIPLICATIONS = 1e8
BATCH_SECONDS = 0.002
KINDS = {  # the range of each of batch, M, K and N
    "small": ((1, 1), (1, 100), (1, 100), (1, 100)),
    "medium": ((1, 1), (64, 800), (64, 800), (64, 800)),
    "tall": ((1, 1), (1000, 20000), (2, 200), (1, 100)),
    "wide": ((1, 1), (1, 50), (16, 2000), (300, 4000)),
    "deep": ((1, 1), (1, 100), (1000, 30000), (1, 100)),
    "batched": ((4, 500), (2, 100), (2, 100), (2, 100)),
}


def random_product(rng: np.random.Generator, kind: str) -> Case:
    while True:
        batch, m, k, n = (round(math.exp(rng.uniform(*np.log(bounds)))) for bounds in KINDS[kind])
        if batch * m * k * n <= MOST_MULTIPLICATIONS:
            break
    dtype, form = str(rng.choice(["float32", "float64"])), str(rng.choice(["nn", "nt", "tn", "tt"]))
    leading = (batch,) if batch > 1 else ()

    def build(library: str) -> Work:
        stored = [leading + (shape[::-1] if f == "t" else shape) for shape, f in zip(((m, k), (k, n)), form)]
        a, b = (x.mT if f == "t" else x for x, f in zip(operands(library, *stored, dtype=dtype), form))
        return lambda: a @ b

    return Case(f"{kind}/{batch}x{m}x{k}x{n}-{form}-{dtype}", LEAST_TARGET, on(build, "numpy", "torch"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    rng = np.random.default_rng(args.seed)
    cases = [random_product(rng, list(KINDS)[i % len(KINDS)]) for i in range(args.count)]
    if args.worker:
        measure_here(cases, args.worker[0], Path(args.worker[1]), BATCH_SECONDS)
        return 0

    best, ratios = measure_all(cases, args.rounds), {}
    for index, case in enumerate(cases):
        results = {name: best[index, name] for name in case.builders if (index, name) in best}
        met, verdict = judge(case, results)
        if not verdict.endswith("x"):
            raise SystemExit(f"{case.name}: {verdict}")
        ratios[case.name] = float(verdict[:-1])
        if not met:
            times = "  ".join(f"{name} {seconds * 1e6:,.1f}" for name, (seconds, _) in results.items())
            print(f"{case.name:40} SHORT {verdict} | us: {times}")
    for kind in (*KINDS, ""):
        own = [ratio for name, ratio in ratios.items() if name.startswith(kind)]
        mean, below = statistics.geometric_mean(own), sum(ratio < LEAST_TARGET for ratio in own)
        print(f"{kind or 'all':8} geometric mean {mean:.2f}x  least {min(own):.2f}x  {below} of {len(own)} short")
    return int(mean < MEAN_TARGET or below > 0)


if __name__ == "__main__":
    sys.exit(main())
