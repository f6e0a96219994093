"""Block-sparse, routed and quantised layers, each beside the plainer way to the same result."""

import sys
import warnings
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from harness import OURS, Case, Work, main
from products import as_csr, normal, on, operands, random_graph

import microtorch
from microtorch import nn, quant
from microtorch.contraction import Routed

BLOCK = (16, 16)


def pruned(size: int, density: float) -> np.ndarray:
    kept = np.random.default_rng(0).random([size // n for n in BLOCK]) < density
    return normal((size, size)) * np.kron(kept, np.ones(BLOCK, bool))


def block_product(name: str, target: float, peer: str) -> Case:
    def build(library: str) -> Work:
        t = import_module(OURS if library == "csr" else library)
        matrix, x = t.from_numpy(pruned(2048, 0.1)), t.from_numpy(normal((2048, 256), 1))
        a = matrix.to_sparse_csr() if library == "csr" else matrix.to_sparse_bsr(BLOCK)
        return lambda: a @ x

    return Case(f"blocks/{name}", target, on(build, peer))


def block_training(target: float, batch: int, size: int, density: float) -> Case:
    """Forward, both gradients and a step of SGD, whose rate is too small to change the answer."""

    def build(library: str) -> Work:
        layer: nn.Module = nn.Linear(size, size)
        layer.weight.data = microtorch.from_numpy(pruned(size, density))
        if library == OURS:
            layer = nn.SparseLinear.from_linear(layer, microtorch.sparse_bsr, BLOCK)
        x, upstream = operands(OURS, (batch, size), (batch, size))
        optimizer = microtorch.optim.SGD(layer.parameters(), lr=1e-12)

        def work() -> Any:
            optimizer.zero_grad()
            given = x.detach().requires_grad_()
            layer(given).backward(upstream)
            optimizer.step()
            return given.grad

        return work

    return Case("blocks/training", target, on(build, "dense"))


def solve_by_levels(target: float, rows: int) -> Case:
    def build(library: str) -> Work:
        sp = import_module("scipy.sparse")
        lower = (sp.tril(random_graph(rows, 16), -1) / 32 + sp.eye_array(rows)).astype("float32").tocsr()
        a, (b,) = as_csr(OURS, lower), operands(OURS, (rows, 1))
        if library != OURS:
            microtorch.set_num_threads(1)
        return lambda: microtorch.triangular_solve(b, a, upper=False)[0]

    return Case("solve/one-column", target, on(build, "one_thread"))


def routed(target: float, rows: int, experts: int, k: int, n: int) -> Case:
    """The experts are separate copies of one matrix, so that one dense product gives the same answer."""

    def build(library: str) -> Work:
        x, matrix = operands(OURS, (rows, k), (k, n))
        stack, routes = matrix.repeat(experts, 1, 1), microtorch.randint(experts, (rows,))
        if library == OURS:
            return lambda: microtorch.einsum("mk,mkn->mn", x, Routed(stack, routes))
        return lambda: x @ matrix

    return Case(f"routed/{experts}-experts", target, on(build, "dense"))


def mixture(target: float, tokens: int, experts: int, width: int, hidden: int) -> Case:
    """Forward and backward through two-layer experts, of which each token takes two. PyTorch loops over them."""

    def build(library: str) -> Work:
        t = import_module(library)
        shapes = (tokens, width), (tokens, 2), (experts, width, hidden), (experts, hidden, width)
        x, gates, up, down = operands(library, *shapes)
        routes = t.from_numpy(np.random.default_rng(0).random((tokens, experts)).argsort()[:, :2].copy())
        # The loop has a parameter for each expert, which spares it the gradients of slices.
        weights = [up, down] if library == OURS else [w.clone() for w in (*up, *down)]
        leaves = [leaf.requires_grad_() for leaf in (x, gates, *weights)]

        def forward() -> Any:
            if library == OURS:
                inner = t.einsum("mk,mtkn->mtn", x, Routed(up, routes)).relu()
                return t.einsum("mtn,mtnk,mt->mk", inner, Routed(down, routes), gates)
            y = t.zeros_like(x)
            for expert, (first, second) in enumerate(zip(weights, weights[experts:])):
                row, turn = t.where(routes == expert)
                y.index_add_(0, row, (x[row] @ first).relu() @ second * gates[row, turn, None])
            return y

        return lambda: t.autograd.grad(forward().square().mean(), leaves)[0]

    return Case(f"mixture/{experts}-experts", target, on(build, "torch"), 1e-3)


def quantised(size: int, rows: int, dtype: str, group: int | None, rounds: bool) -> Case:
    def build(library: str) -> Work:
        microtorch.manual_seed(0)
        layer: nn.Module = nn.Linear(size, size).requires_grad_(False)
        small = quant.quantize_model(layer, dtype, group, quantize_inputs=rounds)
        layer.weight.copy_(small.weight)
        return partial(small if library == OURS else layer, *operands(OURS, (rows, size)))

    return Case(f"layer/{size}/{rows}/{dtype}{'-rounded' * rounds}", 1.0, on(build, "float32"), 2e-2)


CASES = [
    block_product("csr", 2.0, "csr"),
    block_product("pytorch", 1.0, "torch"),
    block_training(1.0, 256, 1024, 0.2),
    solve_by_levels(1.0, 200_000),
    routed(0.8, 4096, 8, 256, 512),
    routed(0.8, 2048, 64, 256, 256),
    mixture(2.0, 2048, 8, 256, 512),
    mixture(2.0, 512, 32, 128, 256),
    *[
        quantised(size, rows, *scheme)
        for size in (256, 1024)
        for rows in (1, 16, 128)
        for scheme in (("int8", None, False), ("int4", 32, False), ("int8", None, True))
    ],
]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    sys.exit(main(CASES))
