"""The speed targets on a GPU, against PyTorch on the same card. Usage: python gpu.py [gemm eager capture graph | a row]

Needs microtorch with CuPy, and a CUDA build of torch. A call queues REPEATS products or steps and then waits for the
GPU, so each time printed is that of REPEATS. A target is PyTorch's time divided by ours.
"""

import sys
import warnings
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from harness import OURS, Case, Work, main
from products import normal, on
from training import LEARNING_RATE, Problem, cnn, gpt, initial_value, lstm, perceptron

REPEATS = 20


def synchronised(t: Any, work: Work) -> Work:
    def repeat() -> Any:
        for _ in range(REPEATS):
            answer = work()
        t.cuda.synchronize()
        return answer

    return repeat


def gemm(size: int, dtype: str, tolerance: float) -> Case:
    def build(library: str) -> Work:
        t = import_module(library)
        t.set_float32_matmul_precision("highest")
        a, b = (t.from_numpy(normal((size, size), seed)).to("cuda", getattr(t, dtype)) for seed in range(2))
        products = synchronised(t, lambda: a @ b)
        return lambda: products()[::64].float()

    return Case(f"gemm/{size}-{dtype}", 0.95, on(build, "torch"), tolerance)


def steps(problem: Problem, mode: str, library: str) -> Work:
    """The answer compared is the first parameter's gradient, after the same number of steps."""
    t = import_module(library)
    t.backends.cudnn.allow_tf32 = False  # so that both libraries compute in float32
    model, loss = problem(SimpleNamespace(nn=t.nn, from_numpy=lambda array: t.from_numpy(array).to("cuda")))
    parameters = list(model.to("cuda").parameters())
    with t.no_grad():
        for index, parameter in enumerate(parameters):
            parameter.copy_(t.from_numpy(initial_value(tuple(parameter.shape), index)))
    optimizer = t.optim.Adam(parameters, lr=LEARNING_RATE, fused=True, capturable=mode == "graph")

    def step() -> Any:
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        return parameters[0].grad

    if mode == "capture":
        step = t.capture(step)
    side = t.cuda.Stream()
    side.wait_stream(t.cuda.current_stream())
    with t.cuda.stream(side):
        for _ in range(3):
            step()
    t.cuda.synchronize()
    if mode != "graph":
        return synchronised(t, step)
    optimizer.zero_grad()
    with t.cuda.graph(graph := t.cuda.CUDAGraph()):
        gradient = step()

    def replay(_keeps_its_tensors_alive: Work = step) -> Any:
        graph.replay()
        return gradient

    return synchronised(t, replay)


def training(name: str, problem: Problem) -> list[Case]:
    def case(row: str, target: float, theirs: str, ours: str) -> Case:
        modes = {"torch": theirs, OURS: ours}
        return Case(row, target, {key: partial(steps, problem, mode, key) for key, mode in modes.items()}, 1e-2)

    return [
        case(f"eager/{name}", 1.5, "eager", "eager"),
        case(f"capture/{name}", 5.0, "eager", "capture"),
        case(f"graph/{name}", 1.0, "graph", "graph"),
    ]


CASES = [
    *(gemm(size, *precision) for size in (4096, 8192) for precision in (("float32", 1e-4), ("bfloat16", 1e-2))),
    *training("tiny", perceptron([2, 32, 32, 2], 32)),
    *training("mnist", perceptron([784, 256, 128, 10], 128)),
    *training("cnn", cnn(32, 64)),
    *training("gpt", gpt(depth=4, width=128, heads=4, length=64, batch=12)),
    *training("lstm", lstm(128, 32, 32)),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if "--worker" not in sys.argv:
        for name in ("torch", OURS):
            if not import_module(name).cuda.is_available():
                sys.exit(f"{name} finds no GPU, or is installed without CUDA")
        print(import_module(OURS).cuda.get_device_name())
    sys.exit(main(CASES))
