"""The time of `import microtorch` over that of `import numpy`, which it includes. Each is timed in fresh processes."""

import os
import statistics
import subprocess
import sys
import tempfile

ROUNDS = 41
TARGET = 1.5
STATEMENTS = {
    "numpy": "import numpy",
    "microtorch": "import microtorch",
    "with nn, optim and autograd": "from microtorch import autograd, nn, optim",
}


def seconds(statement: str, cache: str) -> float:
    """Bytecode is cached, as it is for an installed package."""
    code = f"import time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    return float(subprocess.check_output([sys.executable, "-P", "-c", code], env=env))


def main() -> int:
    with tempfile.TemporaryDirectory() as cache:
        rounds = [[seconds(statement, cache) for statement in STATEMENTS.values()] for _ in range(ROUNDS + 1)]
    medians = dict(zip(STATEMENTS, map(statistics.median, zip(*rounds[1:]))))  # the first round fills the cache
    for name, median in medians.items():
        print(f"{name:28} {1000 * median:4.0f} ms  {median / medians['numpy']:.2f}x")
    return medians["microtorch"] > TARGET * medians["numpy"]


if __name__ == "__main__":
    sys.exit(main())
