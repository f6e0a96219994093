"""Whole training steps, each in every way to run it. Usage: python steps.py [a name's start]

Ours are eager, with the loss in `compile`, and with the step in `capture`. The peers are PyTorch, PyTorch with the loss
in `torch.compile`, and JAX with the step in `jit`. torch.compile needs a C++ compiler, and minutes the first time.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import models
from harness import OURS, Case, main
from training import cnn, gcn, gpt, jax_step, lstm, perceptron, pinn, step_of, tolerance

ABOUT: dict[str, tuple[str, str]] = {}  # each case's title, and its size


def case(name: str, title: str, size: str, make: Callable[..., Any], *sizes: Any) -> Case:
    problem = make(*sizes) if sizes else make
    builders = {
        "torch": partial(step_of, "torch", problem),
        "inductor": partial(step_of, "torch", problem, "compile"),
        "jax": partial(jax_step, make, *sizes),
        OURS: partial(step_of, OURS, problem),
        **{f"{OURS}_{wrap}": partial(step_of, OURS, problem, wrap) for wrap in ("compile", "capture")},
    }
    if make is pinn:
        del builders["inductor"]  # it has no double backward
    ABOUT[name] = title, size
    return Case(name, 1, builders, tolerance(name))


CASES = [
    case("mlp-tiny", "Tiny MLP", "2-32-32-2, batch 32", perceptron, [2, 32, 32, 2], 32),
    case("policy", "PPO update", "two 17-64-64 networks, batch 64", models.policy),
    case("pinn", "Physics-informed", "1-32-32-32-1, second derivatives at 256 points", pinn, [1, 32, 32, 32, 1], 256),
    case("ode", "Neural ODE", "80 calls of 2-50-2, batch 20", models.ode),
    case("mlp-mnist", "MNIST MLP", "784-256-128-10, batch 128", perceptron, [784, 256, 128, 10], 128),
    case("recommender", "Recommender", "30,000 embeddings, batch 1,024", models.recommender),
    case("lstm", "LSTM", "128 wide, 32 steps, batch 32", lstm, 128, 32, 32),
    case("cnn", "CNN", "2 layers, 28 x 28, batch 64", cnn, 32, 64),
    case("gcn", "Graph convolution", "20,000 nodes, sparse", gcn, 20_000, 128, 64),
    case("messages", "Message passing", "20,000 edges", models.messages),
    case("mobile", "MobileNet", "3 blocks, 64 x 64, batch 32", models.mobile),
    case("resnet", "ResNet", "5 blocks, 32 x 32, batch 32", models.resnet),
    case("gpt", "GPT", "4 layers of 128, 12 x 64 tokens", gpt, 4, 128, 4, 64, 12),
    case("llama", "Llama", "2 layers of 192, 8 x 128 tokens", models.llama),
    case("mlp-wide", "Wide MLP", "1024-2048-2048-10, batch 256", perceptron, [1024, 2048, 2048, 10], 256),
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main(CASES))
