"""Function transforms, eager beside `torch.func`, and captured beside compiled JAX. Run it as `run.py` is run."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
from harness import OURS, Case, Work, main
from products import normal
from training import initial_value, labels, stack

IMAGES, DIGITS = normal((64, 1, 28, 28)), labels(10, 64)
CNN = [(16, 1, 3, 3), (16,), (32, 16, 3, 3), (32,), (10, 32 * 5 * 5), (10,)]
MEMBERS, ROWS, MLP = 64, normal((32, 16)), [16, 32, 32, 4]
POINTS, FIELD = normal((1000, 3)), [3, 64, 64, 1]

Problem = Callable[[Any], tuple[Callable[..., Any], list[np.ndarray]]]  # library -> a function and its arguments


def values(shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    return [initial_value(shape, index) for index, shape in enumerate(shapes)]


def mlp_values(widths: list[int]) -> list[np.ndarray]:
    return values([shape for i, o in pairwise(widths) for shape in ((o, i), (o,))])


def members() -> list[np.ndarray]:
    return [np.stack([value * np.float32(1 + i / MEMBERS) for i in range(MEMBERS)]) for value in mlp_values(MLP)]


def stateless(t: Any, model: Any) -> Callable[..., Any]:
    names = [name for name, _ in model.named_parameters()]
    return lambda parameters, x: t.func.functional_call(model, dict(zip(names, parameters)), x)


def per_sample(t: Any) -> Any:
    """Each image's own gradients. Every problem gives a list, whose first item is compared."""
    layers = [layer for i, o in ((1, 16), (16, 32)) for layer in (t.nn.Conv2d(i, o, 3), t.nn.ReLU(), t.nn.MaxPool2d(2))]
    model = stateless(t, t.nn.Sequential(*layers, t.nn.Flatten(), t.nn.Linear(*CNN[4][::-1])))
    gradient = t.func.grad(lambda p, x, y: t.nn.functional.cross_entropy(model(p, x[None]), y[None]))
    return lambda x, y, *p: t.func.vmap(gradient, (None, 0, 0))(p, x, y), [IMAGES, DIGITS, *values(CNN)]


def per_sample_in_jax(jax: Any) -> Any:
    def loss(p: Any, x: Any, y: Any) -> Any:
        x = x[None]
        for weight, bias in (p[:2], p[2:4]):
            x = jax.nn.relu(jax.lax.conv(x, weight, (1, 1), "VALID") + bias[:, None, None])
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        return -jax.nn.log_softmax(p[4] @ x.ravel() + p[5])[y]

    return lambda x, y, *p: jax.vmap(jax.grad(loss), (None, 0, 0))(p, x, y), [IMAGES, DIGITS, *values(CNN)]


def ensemble(t: Any) -> Any:
    """Each member's gradients, on one batch."""
    model = stateless(t, stack(t, MLP, t.nn.ReLU))
    gradient = t.func.grad(lambda p, x: model(p, x).square().mean())
    return lambda x, *p: t.func.vmap(gradient, (0, None))(p, x), [ROWS, *members()]


def ensemble_in_jax(jax: Any) -> Any:
    network = import_module("in_jax").stack
    gradient = jax.grad(lambda p, x: (network(p, x, jax.nn.relu) ** 2).mean())
    return lambda x, *p: jax.vmap(gradient, (0, None))(p, x), [ROWS, *members()]


def laplacian(t: Any) -> Any:
    model = stateless(t, stack(t, FIELD, t.nn.Tanh))

    def at_points(points: Any, *p: Any) -> Any:
        return [t.func.vmap(lambda x: t.func.hessian(lambda x: model(p, x)[0])(x).diagonal().sum())(points)]

    return at_points, [POINTS, *mlp_values(FIELD)]


def laplacian_in_jax(jax: Any) -> Any:
    network = import_module("in_jax").stack

    def at_points(points: Any, *p: Any) -> Any:
        return [jax.vmap(lambda x: jax.hessian(lambda x: network(p, x, jax.numpy.tanh)[0])(x).trace())(points)]

    return at_points, [POINTS, *mlp_values(FIELD)]


def work(library: str, problem: Problem, captured: bool = False) -> Work:
    t = import_module(library)
    function, arrays = problem(t)
    function, tensors = t.capture(function) if captured else function, list(map(t.from_numpy, arrays))
    return lambda: function(*tensors)[0]


def jax_work(problem: Problem) -> Work:
    jax = import_module("jax")
    function, arrays = problem(jax)
    compiled, data = jax.jit(function), list(map(jax.numpy.asarray, arrays))
    return lambda: jax.block_until_ready(compiled(*data))[0]


def cases(name: str, ours: Problem, theirs: Problem) -> list[Case]:
    eager = {library: partial(work, library, ours) for library in ("torch", OURS)}
    captured = {"jax": partial(jax_work, theirs), OURS: partial(work, OURS, ours, True)}
    return [Case(f"func/eager/{name}", 2.0, eager), Case(f"func/captured/{name}", 1.0, captured)]


CASES = [
    *cases("per_sample", per_sample, per_sample_in_jax),
    *cases("ensemble", ensemble, ensemble_in_jax),
    *cases("laplacian", laplacian, laplacian_in_jax),
]

if __name__ == "__main__":
    sys.exit(main(CASES))
